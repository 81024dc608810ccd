"""The prefetch of a pinned table."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from engram.kernels.declaration import Declaration
from engram.kernels.fetch.contract import IN_FLIGHT, LANES, FetchSpec
from engram.kernels.plan import Plan
from engram.kernels.samples import Samples
from engram.kernels.shared.warps import THREADS


def fetch(p: Plan, rows: Tensor, held: Tensor | None, table: Tensor, values: Tensor) -> None:
    """All of the tensors are contiguous."""
    if p.needs(rows, spec := FetchSpec()):
        sizes = {"total": rows.numel(), "table_rows": len(table), "width": table.shape[1] * table.itemsize}
        p.launch(spec, rows=rows, held=held, table=table, values=values, **sizes)


def _reference(spec: FetchSpec, t: Any, s: Any) -> None:
    read = t.table.index_select(0, t.rows)
    t.values.copy_(read if t.held is None else torch.where((t.rows == t.held).unsqueeze(-1), t.values, read))


def _sample(spec: FetchSpec, draw: Samples) -> Iterable[Tensor]:
    count = 500 if draw.many else 1
    rows, held = draw.integers(torch.int64, 2, count, below=3)
    table, values = draw.floats(torch.bfloat16, 3, 40), draw.floats(torch.bfloat16, count, 40)
    fetch(draw, rows, held if draw.many else None, table, values)
    return [values.view(torch.int16)]


def _blocks(spec: FetchSpec, s: Any, sms: int) -> int:
    """The bus is the limit, and the model's own kernels run meanwhile, so one small block on each SM is the most."""
    return min(-(-s.total * s.width // (THREADS * LANES * IN_FLIGHT)), sms)


FETCH = Declaration("fetch_rows", FetchSpec, _reference, _sample, lambda sizes: [FetchSpec()])
FETCH.cuda("fetch", _blocks, lambda spec: LANES)
