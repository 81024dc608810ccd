"""The gate's backward step: on a kernel, as a custom op, and on the reference."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engram.functional import reference, settings, validation
from engram.functional.preloading import preload
from engram.functional.routing import Route
from engram.functional.selection import find
from engram.kernels import launch_gate
from engram.kernels.backend import FindKernel
from engram.kernels.contracts import compute_dtype
from engram.kernels.replay import replayable


class Inputs(NamedTuple):
    grad_out: Tensor
    x: Tensor
    kv: Tensor  # only the keys when `value` is given
    value: Tensor | None
    weight: Tensor  # the fused weight
    mask: Tensor | None
    dot: Tensor
    gate: Tensor
    rstd_x: Tensor
    rstd_k: Tensor
    clamp: float
    residual: bool
    wanted: Sequence[bool]  # the gradients of x, kv, value and the weight
    num_cores: int


def check(inputs: Inputs) -> None:
    x = inputs.x
    shape = *validation.check_gate(x, inputs.kv, inputs.value, inputs.weight, None, inputs.mask), len(inputs.weight)
    validation.check_exactly("grad_out", inputs.grad_out, x.device, x.dtype, x.shape)
    for name, tensor in zip(("dot", "gate_score", "rstd_x", "rstd_k"), inputs[6:10], strict=True):
        validation.check_exactly(name, tensor, x.device, compute_dtype(x.dtype, inputs.kv.dtype), shape)
    validation.check_clamp(inputs.clamp)
    settings.check_num_cores("num_cores", inputs.num_cores)
    if len(inputs.wanted) != 4:
        raise ValueError(f"wanted must hold four flags, but got {inputs.wanted}")


def gradients(route: Route, inputs: Inputs) -> tuple[Any, ...]:
    """The gradients of `x`, `kv` and `value`, and the weight's partials; `None` where not wanted."""
    if route is Route.EAGER:
        return _launch(find, *inputs)
    grads = op(*inputs) if route is Route.OP else _run_reference(inputs)
    return tuple([grad if want else None for grad, want in zip(grads, inputs.wanted, strict=True)])


@replayable(tensor_count=10)
def _launch(find: FindKernel, *arguments: Any) -> tuple[Tensor | None, ...]:
    inputs = Inputs._make(arguments)
    check(inputs)
    validation.check_mask_values(inputs.mask)
    return launch_gate.backward(find, *inputs[:6], inputs[6:10], *inputs[10:])


def _run_reference(inputs: Inputs) -> tuple[Tensor, ...]:
    stats, w = reference.Statistics(*inputs[6:10]), inputs.weight.to(inputs.dot.dtype)
    x, k, v = reference.as_streams(inputs.x, inputs.kv, inputs.value, w, inputs.dot.dim() - 1)
    grad_x, grad_kv, grad_v, grad_w = reference.gate_gradients(
        inputs.grad_out.reshape(x.shape), x, k, v, w, inputs.mask, stats, inputs.clamp, inputs.residual
    )
    if inputs.value is None:
        grad_kv = torch.cat([grad_kv, grad_v.unsqueeze(-2)], -2)
    grad_x, grad_kv = grad_x.reshape(inputs.x.shape), grad_kv.reshape(inputs.kv.shape)
    return grad_x.to(x.dtype), grad_kv.to(k.dtype), grad_v.to(k.dtype), grad_w.unsqueeze(0)


@torch.library.custom_op(
    "engram::gate_bwd",
    mutates_args=(),
    schema="(Tensor grad_out, Tensor hidden_states, Tensor kv, Tensor? value, Tensor weight_fused, Tensor? token_mask, "
    "Tensor dot, Tensor gate_score, Tensor rstd_x, Tensor rstd_k, float clamp_value, bool residual, bool[] wanted, "
    "SymInt num_cores) -> (Tensor, Tensor, Tensor, Tensor)",
)
def op(*arguments: Any) -> tuple[Tensor, ...]:
    """A gradient that isn't wanted comes back empty."""
    inputs = Inputs._make(arguments)
    grads = _launch(find, *inputs._replace(wanted=tuple(inputs.wanted)))
    return tuple(inputs.x.new_empty(0) if grad is None else grad for grad in grads)


@op.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    inputs = Inputs._make(arguments)
    check(inputs)
    preload(launch_gate.backward, *inputs[:6], inputs[6:10], *inputs[10:])
    partial = inputs.dot.new_empty((inputs.num_cores, *inputs.weight.shape))
    return tuple(
        like.new_empty(like.shape) if want and like is not None else inputs.x.new_empty(0)
        for like, want in zip((inputs.x, inputs.kv, inputs.value, partial), inputs.wanted, strict=True)
    )
