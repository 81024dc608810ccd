"""Launches a step. The count of entries and the rate change from call to call, so no plan is kept."""

from typing import NamedTuple

import torch

from engram.kernels.backends.interface import FindKernel
from engram.kernels.row_adam import contract as c
from engram.kernels.row_adam import reference


class Settings(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    maximize: bool
    stochastic: bool


def step(find: FindKernel, t: c.RowAdamTensors, first: int, settings: Settings) -> None:
    """`t.rows` and `t.grad` are contiguous."""
    if not t.grad.numel():
        return
    (size, width), (lr, beta1, beta2, eps, maximize, stochastic) = t.weight.shape, settings
    row_wise = t.mean is None or t.square.shape[1] != width
    spec = c.RowAdamSpec(t.weight.dtype, t.grad.dtype, row_wise, keeps_mean=t.mean is not None)
    flags, sign = (int(t.lr_factor is not None), int(stochastic)), -1.0 if maximize else 1.0
    scalars = c.RowAdamScalars(len(t.rows), width, first, size, *flags, lr, sign, 1 - beta1, 1 - beta2, eps)
    written = [each for each in (t.weight, t.mean, t.square) if each is not None]
    if all(each.is_contiguous() for each in written):
        find(spec, t.weight.device)(t, scalars)
        torch.autograd.graph.increment_version(written)
    else:  # a contiguous copy would cost the whole table
        reference.row_adam_kernel(spec, t, scalars)
