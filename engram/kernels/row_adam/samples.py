"""Inputs for the first-use check."""

from collections.abc import Iterator

import torch
from torch import Tensor

from engram.kernels.backends.interface import FindKernel
from engram.kernels.row_adam import launch
from engram.kernels.row_adam.contract import RowAdamSpec, RowAdamTensors
from engram.kernels.row_sums.samples import WIDTHS
from engram.kernels.samples import Samples

_FIRST, _SIZE = 100, 12


def row_adam(spec: RowAdamSpec, find: FindKernel, draw: Samples) -> Iterator[Tensor]:
    rows = _FIRST + torch.tensor([3, 3, 0, 11, 8, 8, 8, 5, 2, 7] if draw.many else [3], device=draw.device)
    step = torch.tensor(3, device=draw.device)
    lr_factor = draw.floats(spec.real, mean=2) if draw.many else None
    for width in WIDTHS:
        grad = draw.floats(spec.grad_dtype, len(rows), width)
        weight = draw.floats(spec.dtype, _SIZE, width)
        mean = draw.floats(spec.real, _SIZE, width) if spec.keeps_mean else None
        square = draw.floats(spec.real, _SIZE, 1 if spec.row_wise else width, mean=1.5)
        settings = launch.Settings(0.5, 0.8, 0.9, 0.1, maximize=draw.many, stochastic=draw.many)
        launch.step(find, RowAdamTensors(rows, grad, step, lr_factor, weight, mean, square), _FIRST, settings)
        yield from (each for each in (weight, mean, square) if each is not None)
