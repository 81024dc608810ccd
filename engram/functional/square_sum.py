"""The square of a tensor's norm, in at least fp32 and with no copy."""

from torch import Tensor

from engram import validation
from engram.dispatch.op import Op
from engram.kernels.square_sum import plan


def square_sum(values: Tensor) -> Tensor:
    """Not differentiable."""
    return _op((values,))


def _check(values: Tensor) -> None:
    validation.check_float_dtype("values", values.dtype)


_op = Op("square_sum(Tensor values) -> Tensor", plan, _check, keep=False)  # a sparse gradient's size is always new
