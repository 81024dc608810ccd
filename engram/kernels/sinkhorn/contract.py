"""The four kernels of a Sinkhorn step, for one rank's `rows` × `width` of a table.

`U = beta·M + (1 - beta)·G` is never stored, and neither is the matrix being balanced, which is
`X[i, j] = U[i, j] · column_scale[j] · row_scale[i] · carry`. A masked row has a scale of 0, and is not read.

Each pair of steps would multiply the row scales by about `sqrt(rows / width)` and divide the column scales by as much,
until both left fp32's range. So a column step takes that common factor out, and leaves it as `carry` for the next row
step. It is kept in `column_scale[width]`.

Row `i`'s gradient is row `slots[i] + dense·i` of `grad`, or zero where `slots[i]` is negative.

Slots and row scales are not updated in place: an NPU's scalar unit reads what its kernel also writes past its cache.
"""

from dataclasses import dataclass
from typing import Any

import torch

from engram.kernels.contract import FLOAT, INT, UPDATE, WRITE, Grid, Operand, Spec, compute_dtype


@dataclass(frozen=True)
class RowsSpec(Spec):
    """A pass over the rows, of which each worker takes one run."""

    width: int
    grad_dtype: torch.dtype

    grad = Operand("grad_dtype")
    slots = Operand(torch.int32)
    rows = parts = dense = INT
    beta = FLOAT
    rest = FLOAT  # 1 - beta, which fp32 would compute with a large error

    @property
    def real(self) -> torch.dtype:
        return compute_dtype(self.grad_dtype)

    def grid(self, s: Any) -> Grid:
        return Grid(s.rows, self.width, s.parts)


class MomentumSpec(RowsSpec):
    """`M = beta·M + (1 - beta)·G`.

    A gradient's row counts as zero if its squares sum to zero. A row with no gradient becomes zero once the sum of its
    squares is subnormal: it would never get there by decay, and some CPUs are many times slower on such numbers.
    """

    momentum = Operand("real", UPDATE)
    new_slots = Operand(torch.int32, WRITE)  # also -1 where the gradient is zero
    row_scale = Operand("real", WRITE)  # gets the norms of U's rows
    partial = Operand("real", WRITE)  # [parts]: sums of those norms


class MatrixSpec(RowsSpec):
    """A pass that forms X."""

    momentum = row_scale = Operand("real")
    norm_sum = Operand("real")  # one number, over all ranks
    column_scale = Operand("real")  # [width + 1]
    first = INT  # 1: `row_scale` still holds norms, and stands for 0 where they are at most `cutoff · norm_sum`, else 1
    cutoff = eps = FLOAT


class BalanceSpec(MatrixSpec):
    """A row step, and the sums for the column step after it."""

    new_row_scale = Operand("real", WRITE)
    partial = Operand("real", WRITE)  # [parts, width]: sums of the squares in X's columns, after the row step


@dataclass(frozen=True)
class ColumnsSpec(Spec):
    """A column step. Scales stop at the largest finite number, so that a column of zeros stays one."""

    real: torch.dtype

    partial = Operand("real", UPDATE)  # is left holding anything
    column_scale = Operand("real", UPDATE)
    width = parts = INT
    eps = FLOAT

    def grid(self, s: Any) -> Grid:
        return Grid(1, s.width * s.parts)


@dataclass(frozen=True)
class DescendSpec(MatrixSpec):
    """`table -= step_size · lr_factor · X`. A 16-bit table is rounded as `engram.kernels.shared.rounding` says."""

    table_dtype: torch.dtype

    step = Operand(torch.int64)  # []. In memory, so that a graph's replay can count on.
    lr_factor = Operand("real", flag="has_lr_factor")  # [], in memory for the same reason
    table = Operand("table_dtype", UPDATE)
    row_step = INT  # 1: X's rows are normalised once more
    step_size = FLOAT
    first_row = INT  # this rank's, in the whole table

    @property
    def rounds(self) -> bool:
        return self.table_dtype is not self.real
