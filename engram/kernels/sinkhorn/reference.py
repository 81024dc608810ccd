"""The Sinkhorn kernels' contracts in plain PyTorch. They go through the table in runs, to keep temporaries small."""

from typing import Any

import torch
from torch import Tensor

from engram.kernels.shared import rounding
from engram.kernels.sinkhorn import contract as c

_RUN_ELEMENTS = 1 << 24


def _runs(spec: c.RowsSpec, rows: int) -> list[slice]:
    length = max(_RUN_ELEMENTS // spec.width, 1)
    return [slice(start, min(start + length, rows)) for start in range(0, rows, length)]


def _gradient(spec: c.RowsSpec, t: Any, s: Any, run: slice) -> Tensor:
    slots = t.slots[run]
    grad = t.grad[run] if s.dense else t.grad.index_select(0, slots.clamp(min=0))
    return grad.to(spec.real).where(slots[:, None] >= 0, 0)


def _scaled(spec: c.RowsSpec, t: Any, s: Any, run: slice) -> tuple[Tensor, Tensor]:
    """A run of X, and its rows' scales."""
    scale = t.row_scale[run]
    scale = (~(scale <= s.cutoff * t.norm_sum)).to(spec.real) if s.first else scale
    live = scale != 0
    scale = (scale * t.column_scale[-1]).where(live, 0)
    u = s.beta * t.momentum[run] + s.rest * _gradient(spec, t, s, run)
    return (u * t.column_scale[:-1] * scale[:, None]).where(live[:, None], 0), scale


def _norms(rows: Tensor) -> Tensor:
    return rows.square().sum(1).sqrt()


def momentum_kernel(spec: c.MomentumSpec, t: Any, s: Any) -> None:
    for run in _runs(spec, s.rows):
        grad, momentum = _gradient(spec, t, s, run), t.momentum[run]
        idle = _norms(grad) == 0
        t.new_slots[run] = t.slots[run].masked_fill(idle, -1)
        momentum.mul_(s.beta).add_(grad, alpha=s.rest)
        momentum.masked_fill_((idle & (momentum.square().sum(1) < torch.finfo(spec.real).tiny))[:, None], 0)
        t.row_scale[run] = _norms(s.beta * momentum + s.rest * grad)
    t.partial.zero_()[0] = t.row_scale.sum()


def balance_kernel(spec: c.BalanceSpec, t: Any, s: Any) -> None:
    t.partial.zero_()
    for run in _runs(spec, s.rows):
        x, scale = _scaled(spec, t, s, run)
        divisor = _norms(x) + s.eps
        t.new_row_scale[run] = scale / divisor
        t.partial[0] += (x / divisor[:, None]).square().sum(0)


def columns_kernel(spec: c.ColumnsSpec, t: Any, s: Any) -> None:
    squares, most = t.partial.sum(0), torch.finfo(spec.real).max
    common = squares.mean().sqrt()
    common = common.where(common > 0, 1)
    t.column_scale[:-1].mul_(common / (squares.sqrt() + s.eps)).clamp_(max=most)
    t.column_scale[-1] = 1 / common


def descend_kernel(spec: c.DescendSpec, t: Any, s: Any) -> None:
    for run in _runs(spec, s.rows):
        x, _ = _scaled(spec, t, s, run)
        if s.row_step:
            x /= _norms(x)[:, None] + s.eps
        moved = t.table[run] - (s.step_size if t.lr_factor is None else s.step_size * t.lr_factor) * x
        if spec.rounds:
            rows = torch.arange(s.first_row + run.start, s.first_row + run.stop, device=x.device)
            moved = rounding.round_randomly(moved, rounding.noise(t.step, rows, spec.width), spec.table_dtype)
        t.table[run] = moved
