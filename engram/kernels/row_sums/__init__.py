"""A table's gradient, summed by row."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from engram.kernels.declaration import Declaration, Sizes
from engram.kernels.row_sums import plan, reference
from engram.kernels.row_sums.contract import CHUNK, AddRowsSpec, RowSumsSpec
from engram.kernels.samples import ROW_WIDTHS, Samples
from engram.kernels.shared import warps

_ROWS = 50


def _sample_row_sums(spec: RowSumsSpec, draw: Samples) -> Iterator[Tensor]:
    entries = 5 * CHUNK + 3 if draw.many else 1
    # Over half of the entries share the last row.
    rows, order = draw.integers(torch.int64, entries, below=2 * _ROWS).clamp(max=_ROWS - 1).sort(stable=True)
    for width in ROW_WIDTHS:
        values = draw.floats(spec.dtype, entries, width)
        for slots, size in (None, entries), (rows, _ROWS):
            sums = draw.floats(spec.sum_dtype, size, width)
            plan.sum_runs(draw, values, rows, order, slots, sums)
            yield sums


def _sample_add_rows(spec: AddRowsSpec, draw: Samples) -> Iterable[Tensor]:
    slots = torch.tensor([3, -1, 0, 9, 8, 5, -1, 2, 7] if draw.many else [3], device=draw.device)
    for width in ROW_WIDTHS:
        totals = draw.floats(spec.total_dtype, 10, width)
        unrounded = draw.floats(spec.real, 10, width) if spec.rounds else None
        for filled in 8, 10:
            plan.add_rows(draw, draw.floats(spec.dtype, len(slots), width), slots, totals, unrounded, filled)
        yield from [totals] if unrounded is None else [totals, unrounded]


def _add_rows_specs(sizes: Sizes) -> Iterable[AddRowsSpec]:
    return [AddRowsSpec(sums, table) for table, sums in sizes.table_and_sum_dtypes()]


def _row_sums_specs(sizes: Sizes) -> Iterable[RowSumsSpec]:
    """A sharded table's sums go both ways, for they travel unrounded."""
    return dict.fromkeys(RowSumsSpec(*pair[::way]) for pair in sizes.table_and_sum_dtypes() for way in (1, -1))


def _row_sums_blocks(spec: RowSumsSpec, scalars: Any, sms: int) -> int:
    groups = spec.grid(scalars).items if scalars.carrying else -(-scalars.entries // warps.GROUP)
    return warps.blocks_for(-(-groups * scalars.width // warps.COLUMNS), sms)


SUM = Declaration("row_sums", RowSumsSpec, reference.row_sums_kernel, _sample_row_sums, _row_sums_specs)
SUM.cpu("row_sums")
SUM.cuda("row_sums", _row_sums_blocks, warps.aligned_lanes)
SUM.ascend("row_sums")

ADD = Declaration("add_rows", AddRowsSpec, reference.add_rows_kernel, _sample_add_rows, _add_rows_specs)
ADD.cpu("add_rows")
ADD.cuda("add_rows", warps.one_for_each_entry, warps.aligned_lanes)
ADD.ascend("add_rows")
