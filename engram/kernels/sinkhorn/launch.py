"""The launches of a Sinkhorn step."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from engram.kernels import memory
from engram.kernels.backends.interface import FindKernel
from engram.kernels.contract import compute_dtype
from engram.kernels.row_sums.reference import run_starts
from engram.kernels.sinkhorn import contract as c

# The rows are cut into parts by their count alone, so that the bits of a sum don't depend on the machine's cores.
# A CPU gets longer parts, because each starts with nothing prefetched.
_LEAST_PART_ROWS, _MOST_PARTS, _MOST_CPU_PARTS = 256, 1024, 128


class Inputs(NamedTuple):
    table: Tensor
    momentum: Tensor
    grad: Tensor  # dense, or the values of `grad_rows`
    grad_rows: Tensor | None  # as `engram.optim.gradients.row_gradient` gives them
    step: Tensor
    lr_factor: Tensor | None


class Options(NamedTuple):
    rate: float  # scale · lr
    beta: float
    steps: int
    threshold: float
    eps: float


class Shard(NamedTuple):
    """Where one rank's rows lie in the whole table."""

    first_row: int
    table_rows: int
    sum_over_ranks: Callable[[Tensor], object]  # in place


class StepPlan:
    def __init__(self, table: Tensor, grad: Tensor) -> None:
        self.rows, self.width = table.shape
        self.device = table.device
        self.specs = (
            c.MomentumSpec(self.width, grad.dtype),
            c.BalanceSpec(self.width, grad.dtype),
            c.ColumnsSpec(compute_dtype(grad.dtype)),
            c.DescendSpec(self.width, grad.dtype, table.dtype),
        )

    def run(self, find: FindKernel, inputs: Inputs, options: Options, shard: Shard | None) -> None:
        """The table and the momentum are contiguous."""
        table, momentum, grad, grad_rows, step, lr_factor = inputs
        first_row, table_rows = (0, self.rows) if shard is None else shard[:2]
        # All that can fail comes before the first write. A rank with no rows still takes part in the sums.
        advance, balance, columns, descend = (find(spec, self.device) if self.rows else _skip for spec in self.specs)
        given_slots = self._slots(grad_rows, first_row)
        slots = memory.empty(given_slots, (self.rows,), given_slots.dtype)
        grad = grad.contiguous() if len(grad) else grad.new_zeros(1, self.width)  # a kernel's tensors have memory
        parts = min(-(-self.rows // _LEAST_PART_ROWS), _MOST_CPU_PARTS if table.is_cpu else _MOST_PARTS)
        row_scale, next_scale = (memory.empty(momentum, (self.rows,), momentum.dtype) for _ in range(2))
        norm_parts, square_parts = momentum.new_empty(parts), momentum.new_empty(parts, self.width)
        column_scale = momentum.new_ones(self.width + 1)

        common = self.rows, parts, int(grad_rows is None), options.beta, 1 - options.beta
        advance(
            c.MomentumTensors(momentum, grad, given_slots, slots, row_scale, norm_parts), c.MomentumScalars(*common)
        )
        norm_sum = norm_parts.sum()
        if shard is not None:
            shard.sum_over_ranks(norm_sum)

        matrix = momentum, grad, slots, norm_sum, column_scale
        limits = options.threshold / max(table_rows, 1), options.eps
        for pair in range(options.steps // 2):
            tensors = c.BalanceTensors(*matrix, row_scale, next_scale, square_parts)
            balance(tensors, c.BalanceScalars(*common, int(pair == 0), *limits))
            row_scale, next_scale, squares = next_scale, row_scale, square_parts
            if shard is not None:
                squares = square_parts.sum(0, keepdim=True)
                shard.sum_over_ranks(squares)
            columns(c.ColumnsTensors(squares, column_scale), c.ColumnsScalars(self.width, len(squares), options.eps))

        last = options.steps % 2, options.rate * math.sqrt(self.width), first_row, int(lr_factor is not None)
        scalars = c.DescendScalars._make((*common, int(options.steps == 1), *limits, *last))
        descend(c.DescendTensors(*matrix, row_scale, step, lr_factor, table), scalars)

    def _slots(self, grad_rows: Tensor | None, first_row: int) -> Tensor:
        slots = torch.full((self.rows,), 0 if grad_rows is None else -1, dtype=torch.int32, device=self.device)
        if grad_rows is None:
            return slots
        # Of the entries that name one row, all but the first are padding. They all write the first's number, because
        # CANN has no scatter that takes a minimum.
        local_rows = grad_rows - first_row if first_row else grad_rows
        return slots.scatter_(0, local_rows, run_starts(grad_rows).int())


def _skip(tensors: object, scalars: object) -> None:
    pass
