"""The sums by row in plain PyTorch."""

from typing import Any

import torch

from engram.kernels.row_sums import contract as c
from engram.kernels.shared.reference import run_starts


def row_sums_kernel(spec: c.RowSumsSpec, t: Any, s: Any) -> None:
    if s.carrying:
        return
    first = run_starts(t.rows)
    places = torch.empty_like(first).scatter_(0, t.order, first)
    sums = torch.ops.aten.embedding_dense_backward(t.values.to(spec.real), places, s.entries, -1, False)
    if t.slots is None:
        t.sums.copy_(sums)
    else:
        t.sums.index_copy_(0, t.slots, sums.to(spec.sum_dtype).index_select(0, first))


def add_rows_kernel(spec: c.AddRowsSpec, t: Any, s: Any) -> None:
    # A skipped entry repeats the work of the first.
    entries = torch.where(t.slots >= 0, torch.arange(s.entries, device=t.slots.device), 0)
    slots = t.slots.index_select(0, entries)
    before = t.totals.index_select(0, slots)
    if t.unrounded is not None:
        unrounded = t.unrounded.index_select(0, slots)
        before = torch.where(unrounded.to(before.dtype) == before, unrounded, before)
    after = before.masked_fill_(slots[:, None] >= s.filled, 0).add_(t.values.index_select(0, entries))
    if t.unrounded is not None:
        t.unrounded.index_copy_(0, slots, after)
    t.totals.index_copy_(0, slots, after.to(spec.total_dtype))
