"""`RowAdam`'s step."""

from collections.abc import Iterator

import torch
from torch import Tensor

from engram.kernels.declaration import Declaration, Sizes
from engram.kernels.row_adam import plan, reference
from engram.kernels.row_adam.contract import RowAdamSpec
from engram.kernels.samples import ROW_WIDTHS, Samples
from engram.kernels.shared import warps

_STATES = (False, True), (True, True), (True, False)  # `row_wise` and `keeps_mean`
_FIRST, _SIZE = 100, 12


def _sample(spec: RowAdamSpec, draw: Samples) -> Iterator[Tensor]:
    rows = _FIRST + torch.tensor([3, 3, 0, 11, 8, 8, 8, 5, 2, 7] if draw.many else [3], device=draw.device)
    step = torch.tensor(3, device=draw.device)
    lr_factor = draw.floats(spec.real, mean=2) if draw.many else None
    for width in ROW_WIDTHS:
        grad = draw.floats(spec.grad_dtype, len(rows), width)
        weight = draw.floats(spec.dtype, _SIZE, width)
        mean = draw.floats(spec.real, _SIZE, width) if spec.keeps_mean else None
        square = draw.floats(spec.real, _SIZE, 1 if spec.row_wise else width, mean=1.5)
        settings = plan.Settings(0.5, 0.8, 0.9, 0.1, maximize=draw.many, stochastic=draw.many)
        plan.step(draw, plan.Inputs(rows, grad, step, lr_factor, weight, mean, square), _FIRST, settings)
        yield from (each for each in (weight, mean, square) if each is not None)


def _specs(sizes: Sizes) -> list[RowAdamSpec]:
    return [RowAdamSpec(*each, *state) for each in sizes.table_and_sum_dtypes() for state in _STATES]


STEP = Declaration("row_adam", RowAdamSpec, reference.row_adam_kernel, _sample, _specs)
STEP.cpu("row_adam")
STEP.cuda("row_adam", warps.one_for_each_entry, warps.aligned_lanes)
STEP.ascend("row_adam")
