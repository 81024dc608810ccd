"""One step of the Sinkhorn optimizer on one rank's rows of a table, in place."""

from engram.dispatch import routing, selection
from engram.dispatch.op import Op
from engram.dispatch.routing import Route
from engram.kernels.plan import Plan
from engram.kernels.sinkhorn import plan
from engram.kernels.sinkhorn.plan import Inputs, Options, Shard, check

__all__ = ["Inputs", "Options", "Shard", "check", "update"]


def update(inputs: Inputs, options: Options, shard: Shard | None) -> None:
    """For inputs that have passed `check`."""
    route = routing.choose(*inputs)
    if route is Route.OP and shard is None:  # an op can't take a process group
        _op(inputs, options, route=route)
    else:
        find = selection.find if route is Route.EAGER else selection.reference
        plan.step(Plan(inputs.table.device, find), inputs, options, shard)


_op = Op(
    "sinkhorn(Tensor(a0!) table, Tensor(a1!) momentum, Tensor grad, Tensor? grad_rows, Tensor step, Tensor? lr_factor, "
    "float rate, float beta, SymInt steps, float threshold, float eps) -> ()",
    plan.step,
    check,
    keep=False,
)
