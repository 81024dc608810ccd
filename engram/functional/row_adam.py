"""`RowAdam`'s step as an op."""

import torch
from torch import Tensor

from engram import validation
from engram.dispatch import routing
from engram.dispatch.routing import Route
from engram.dispatch.selection import finder_for
from engram.kernels.contract import compute_dtype
from engram.kernels.row_adam import launch
from engram.kernels.row_adam.contract import RowAdamTensors


def check(t: RowAdamTensors) -> None:
    """The errors name the optimizer's state, which is where a wrong tensor comes from."""
    validation.check_float_dtype("a table", t.weight.dtype)
    device, real, (size, width) = t.weight.device, compute_dtype(t.weight.dtype), t.weight.shape
    if t.mean is not None:
        validation.check_exactly("exp_avg", t.mean, device, real, (size, width))
        validation.check_writable("exp_avg", t.mean)
    validation.check_exactly("exp_avg_sq", t.square, device, real, (size, 1 if t.mean is None else width), (size, 1))
    validation.check_exactly("step", t.step, device, torch.int64, ())
    validation.check_exactly("rows", t.rows, device, torch.int64, t.grad.shape[:1])
    grad_dtype = t.grad.dtype if t.grad.dtype is real else t.weight.dtype
    validation.check_exactly("grad", t.grad, device, grad_dtype, (t.rows.shape[0], width))
    if t.lr_factor is not None:
        validation.check_exactly("lr", t.lr_factor, device, real, ())
    validation.check_writable("a table", t.weight)
    validation.check_writable("exp_avg_sq", t.square)


def update(tensors: RowAdamTensors, first: int, settings: launch.Settings) -> None:
    """For tensors that have passed `check`."""
    if routing.choose(*tensors) is Route.EAGER:
        launch.step(finder_for(tensors.weight), tensors, first, settings)
    else:
        mean = tensors.square.new_empty(0) if tensors.mean is None else tensors.mean
        row_adam_op(*tensors._replace(mean=mean), first, *settings)


@torch.library.custom_op("engram::row_adam", mutates_args=("weight", "mean", "square"))
def row_adam_op(
    rows: Tensor,
    grad: Tensor,
    step: Tensor,
    lr_factor: Tensor | None,
    weight: Tensor,
    mean: Tensor,
    square: Tensor,
    first: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    maximize: bool,
    stochastic: bool,
) -> None:
    kept = None if mean.shape == (0,) else mean
    tensors = RowAdamTensors(rows.contiguous(), grad.contiguous(), step, lr_factor, weight, kept, square)
    check(tensors)
    launch.step(finder_for(weight), tensors, first, launch.Settings(lr, beta1, beta2, eps, maximize, stochastic))
