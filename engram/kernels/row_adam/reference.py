"""Adam on rows in plain PyTorch, with no sync."""

import math
from typing import Any

from torch import Tensor

from engram.kernels.row_adam import contract as c
from engram.kernels.shared import rounding
from engram.kernels.shared.reference import run_starts


def _bias(rate: float, step: Tensor) -> Tensor:
    """`1 - beta^step`, without cancellation."""
    return -(step * (math.log1p(-rate) if rate < 1 else -math.inf)).expm1()


def row_adam_kernel(spec: c.RowAdamSpec, t: Any, s: Any) -> None:
    rows, step = t.rows - s.first, t.step.to(spec.real)
    grad = t.grad.index_select(0, run_starts(rows)).to(spec.real).mul_(s.sign)  # padding repeats its row's work

    def update(moment: Tensor, target: Tensor, rate: float) -> Tensor:
        touched = moment.index_select(0, rows).lerp_(target, rate)
        moment.index_copy_(0, rows, touched)
        return touched

    mean = grad.clone() if t.mean is None else update(t.mean, grad, s.rate1)
    square = update(t.square, grad.square_().mean(1, keepdim=True) if spec.row_wise else grad.square_(), s.rate2)
    lr = s.lr if t.lr_factor is None else s.lr * t.lr_factor
    step_size = lr * _bias(s.rate2, step).sqrt() / _bias(s.rate1, step)
    weight = t.weight.index_select(0, rows).to(spec.real).sub_(mean.div_(square.sqrt_().add_(s.eps)).mul_(step_size))
    if spec.rounds and s.stochastic:
        weight = rounding.round_randomly(weight, rounding.noise(t.step, t.rows, s.width), spec.dtype)
    t.weight.index_copy_(0, rows, weight.to(spec.dtype))
