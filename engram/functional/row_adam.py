"""`RowAdam`'s step as an op."""

from engram.dispatch.op import Op
from engram.kernels.row_adam import plan
from engram.kernels.row_adam.plan import Inputs, Settings, check

__all__ = ["Inputs", "Settings", "check", "update"]


def update(t: Inputs, first: int, settings: Settings) -> None:
    _op(t if t.mean is not None else t._replace(mean=t.square.new_empty(0)), (first, *settings))


_op = Op(
    "row_adam(Tensor rows, Tensor grad, Tensor step, Tensor? lr_factor, Tensor(a4!) weight, Tensor(a5!) mean, "
    "Tensor(a6!) square, SymInt first, float lr, float beta1, float beta2, float eps, bool maximize, bool stochastic) "
    "-> ()",
    plan.step,
    check,
    keep=False,
)
