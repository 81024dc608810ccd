"""What a step takes, and its launch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from engram import validation
from engram.kernels.contract import compute_dtype
from engram.kernels.plan import Plan
from engram.kernels.row_adam import reference
from engram.kernels.row_adam.contract import RowAdamSpec


class Inputs(NamedTuple):
    """See `RowAdamSpec`. A `mean` that is not kept is `None`, or of the shape `[0]`, as the custom op has it."""

    rows: Tensor
    grad: Tensor
    step: Tensor
    lr_factor: Tensor | None
    weight: Tensor
    mean: Tensor | None
    square: Tensor

    def without_empty_mean(self) -> "Inputs":
        return self if self.mean is None or self.mean.shape != (0,) else self._replace(mean=None)


class Settings(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    maximize: bool
    stochastic: bool


def check(t: Inputs, *options: Any) -> None:
    """The errors name the optimizer's state, which is where a wrong tensor comes from."""
    t = t.without_empty_mean()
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


def step(p: Plan, t: Inputs, first: int, o: Settings) -> None:
    t, (size, width) = t.without_empty_mean(), t.weight.shape
    row_wise = t.mean is None or bool(t.square.shape[1] != width)
    spec = RowAdamSpec(t.weight.dtype, t.grad.dtype, row_wise, keeps_mean=t.mean is not None)
    if not p.needs(t.grad, spec):
        return
    given = t._asdict() | {"rows": p.dense(t.rows), "grad": p.dense(t.grad), "entries": t.rows.shape[0], "first": first}
    given |= {"lr": o.lr, "sign": -1.0 if o.maximize else 1.0, "rate1": 1 - o.beta1, "rate2": 1 - o.beta2}
    written = [each for each in (t.weight, t.mean, t.square) if each is not None]

    def by_reference(kernel: Any, tensors: Any, scalars: Any) -> None:
        """A contiguous copy would cost the whole table."""
        reference.row_adam_kernel(spec, tensors, scalars)

    through = None if all(each.is_contiguous() for each in written) else by_reference
    p.launch(spec, through, width=width, size=size, eps=o.eps, stochastic=o.stochastic, **given)
    torch.autograd.graph.increment_version(written)
