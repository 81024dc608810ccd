"""The sums by row: what they take, and their launches."""

import functools
from typing import Any

import torch
from torch import Tensor

from engram import validation
from engram.kernels.plan import Plan
from engram.kernels.row_sums.contract import CHUNK, AddRowsSpec, RowSumsSpec


def check(rows: Tensor, values: Tensor, *options: Any) -> None:
    """The last option is the sums' dtype."""
    if values.ndim != 2:
        raise ValueError(f"values must have shape [entries, width], but got {list(values.shape)}")
    validation.check_float_dtype("values", values.dtype)
    validation.check_float_dtype("dtype", options[-1])
    validation.check_exactly("rows", rows, values.device, torch.int64, values.shape[:1])


def padded_sums(p: Plan, rows: Tensor, values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The rows, sorted. A run's sum is in its first place, and zeros are in the others."""
    (sorted_rows, order), sums = _sorted(p, rows), p.like(values, dtype)
    sum_runs(p, values, sorted_rows, order, None, sums)
    return sorted_rows, sums


def dense_sums(p: Plan, rows: Tensor, values: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """`[size, width]`: each row's sum, and zeros in the rows that have none."""
    (sorted_rows, order), sums = _sorted(p, rows), p.empty((size, values.shape[1]), dtype)
    p.call(Tensor.zero_, sums)
    sum_runs(p, values, sorted_rows, order, sorted_rows, sums)
    return sums


def _sorted(p: Plan, rows: Tensor) -> tuple[Tensor, Tensor]:
    return p.call(functools.partial(torch.sort, stable=True), p.dense(rows), gives=[(rows.shape, torch.int64)] * 2)


def sum_runs(p: Plan, values: Tensor, rows: Tensor, order: Tensor, slots: Tensor | None, sums: Tensor) -> None:
    """Fill the contiguous `sums`. See `RowSumsSpec`."""
    if p.needs(values, spec := RowSumsSpec(values.dtype, sums.dtype)) and sums.numel():
        entries, width = values.shape
        carries = p.empty((-(-entries // CHUNK), width), spec.real)
        given = {"values": p.dense(values), "rows": rows, "order": order, "slots": slots, "carries": carries}
        for carrying in (1, 0) if entries > CHUNK else (0,):
            p.launch(spec, sums=sums, entries=entries, width=width, size=sums.shape[0], carrying=carrying, **given)


def add_rows(p: Plan, values: Tensor, slots: Tensor, totals: Tensor, unrounded: Tensor | None, filled: int) -> None:
    """The tensors are contiguous. See `AddRowsSpec`."""
    if p.needs(values, spec := AddRowsSpec(values.dtype, totals.dtype)):
        sizes = {"entries": values.shape[0], "width": values.shape[1], "filled": filled}
        p.launch(spec, values=values, slots=slots, totals=totals, unrounded=unrounded, **sizes)
        p.call(torch.autograd.graph.increment_version, totals)
