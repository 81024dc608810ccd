"""What a Sinkhorn step takes, and its launches. Its rate changes with each call, so it is never recorded."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engram import validation
from engram.kernels.contract import Spec, compute_dtype
from engram.kernels.plan import Plan
from engram.kernels.shared.reference import run_starts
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


def check(t: Inputs, *options: Any) -> None:
    """The errors name the optimizer's state, which is where a wrong tensor comes from."""
    validation.check_float_dtype("a table", t.table.dtype)
    if t.table.dim() != 2 or t.table.shape[1] == 0:
        raise ValueError(f"a table must be [rows, width], with a width of at least 1, but got {list(t.table.shape)}")
    device, real, (rows, width) = t.table.device, compute_dtype(t.table.dtype), t.table.shape
    validation.check_exactly("momentum_buffer", t.momentum, device, real, (rows, width))
    validation.check_exactly("step", t.step, device, torch.int64, ())
    if t.grad_rows is not None:
        validation.check_exactly("grad_rows", t.grad_rows, device, torch.int64, t.grad.shape[:1])
    grad_shape = rows if t.grad_rows is None else t.grad_rows.shape[0], width
    validation.check_exactly("grad", t.grad, device, real if t.grad.dtype is real else t.table.dtype, grad_shape)
    if t.lr_factor is not None:
        validation.check_exactly("lr", t.lr_factor, device, real, ())
    validation.check_writable("a table", t.table)
    validation.check_writable("momentum_buffer", t.momentum)


def specs(table: Tensor, grad: Tensor) -> tuple[Spec, ...]:
    sizes = table.shape[1], grad.dtype
    columns = c.ColumnsSpec(compute_dtype(grad.dtype))
    return c.MomentumSpec(*sizes), c.BalanceSpec(*sizes), columns, c.DescendSpec(*sizes, table.dtype)


def step(p: Plan, t: Inputs, o: Options, shard: Shard | None = None) -> None:
    advance, balance, columns, descend = specs(t.table, t.grad)
    has_rows = p.needs(t.table, advance, balance, columns, descend)
    if not has_rows and shard is None:
        return
    launch: Any = p.launch if has_rows else lambda *_, **__: None  # a rank with no rows still takes part in the sums
    (rows, width), table, momentum = t.table.shape, p.dense(t.table), p.dense(t.momentum)
    first_row, table_rows = (0, rows) if shard is None else (shard.first_row, shard.table_rows)
    grad = p.dense(t.grad) if len(t.grad) else t.grad.new_zeros(1, width)  # a kernel's tensors have memory
    parts = min(-(-rows // _LEAST_PART_ROWS), _MOST_CPU_PARTS if table.is_cpu else _MOST_PARTS)
    row_scale, next_scale = (p.empty((rows,), momentum.dtype) for _ in range(2))
    norm_parts, square_parts = momentum.new_empty(parts), momentum.new_empty(parts, width)
    slots, column_scale = p.empty((rows,), torch.int32), momentum.new_ones(width + 1)

    given = {"momentum": momentum, "grad": grad, "rows": rows, "parts": parts, "dense": t.grad_rows is None}
    given |= {"beta": o.beta, "rest": 1 - o.beta}
    launch(advance, slots=_slots(t, first_row), new_slots=slots, row_scale=row_scale, partial=norm_parts, **given)
    norm_sum = norm_parts.sum()
    if shard is not None:
        shard.sum_over_ranks(norm_sum)

    given |= {"slots": slots, "norm_sum": norm_sum, "column_scale": column_scale}
    given |= {"cutoff": o.threshold / max(table_rows, 1), "eps": o.eps}
    for pair in range(o.steps // 2):
        launch(balance, row_scale=row_scale, new_row_scale=next_scale, partial=square_parts, first=pair == 0, **given)
        row_scale, next_scale, squares = next_scale, row_scale, square_parts
        if shard is not None:
            squares = square_parts.sum(0, keepdim=True)
            shard.sum_over_ranks(squares)
        launch(columns, partial=squares, column_scale=column_scale, width=width, parts=len(squares), eps=o.eps)

    given |= {"row_scale": row_scale, "first": o.steps == 1, "row_step": o.steps % 2, "first_row": first_row}
    launch(descend, step=t.step, lr_factor=t.lr_factor, table=table, step_size=o.rate * math.sqrt(width), **given)
    for original, written in (t.table, table), (t.momentum, momentum):
        if written is not original:
            original.copy_(written)
    torch.autograd.graph.increment_version((t.table, t.momentum))


def _slots(t: Inputs, first_row: int) -> Tensor:
    slots = torch.full(t.table.shape[:1], 0 if t.grad_rows is None else -1, dtype=torch.int32, device=t.table.device)
    if t.grad_rows is None:
        return slots
    # Of the entries that name one row, all but the first are padding. They all write the first's number, because
    # CANN has no scatter that takes a minimum.
    return slots.scatter_(0, t.grad_rows - first_row if first_row else t.grad_rows, run_starts(t.grad_rows).int())
