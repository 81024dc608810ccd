"""The gate's custom ops, and their autograd.

`kv` holds the keys and the value, or only the keys when `value` is given. `weight` is the fused weight unless
`weight_embed` is given.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from engram.functional import reference, routing, settings, validation, weight_ops
from engram.functional.routing import Route
from engram.functional.selection import find
from engram.kernels import launch_gate
from engram.kernels.contracts import compute_dtype
from engram.kernels.layout import token_rank

_INPUTS = (
    "Tensor kv, Tensor? value, Tensor weight, Tensor? weight_embed, Tensor? token_mask, "
    "float eps, float clamp_value, bool residual, bool zero_centered, SymInt num_cores"
)


class Inputs(NamedTuple):
    """The forward ops' arguments."""

    x: Tensor
    kv: Tensor
    value: Tensor | None
    weight: Tensor
    weight_embed: Tensor | None
    mask: Tensor | None
    eps: float
    clamp: float
    residual: bool
    zero_centered: bool
    num_cores: int


def _check(inputs: Inputs) -> tuple[int, ...]:
    validation.check_eps(inputs.eps)
    validation.check_clamp(inputs.clamp)
    settings.check_num_cores("num_cores", inputs.num_cores)
    return validation.check_gate(*inputs[:6])


def run(*inputs: Any, save: bool = True) -> tuple[Tensor, ...]:
    """Return the output, then `dot`, `gate`, `rstd_x` and `rstd_k`. The inputs have been checked."""
    validation.check_mask_values(inputs[5])
    out, stats = launch_gate.forward(find, *inputs, save=save)
    return out, *stats


def run_in_place(*inputs: Any, save: bool) -> Tensor | None:
    """Return the gate if `save`."""
    x, kv, value, _, _, mask = inputs[:6]
    validation.check_mask_values(mask)
    # A kernel may write a stream before it has read the keys and value of the next.
    shared = any(each is not None and each.untyped_storage() is x.untyped_storage() for each in (kv, value))
    direct = x.stride(-1) == 1 and not shared
    out, stats = launch_gate.forward(find, *inputs, save=save, out=x if direct else None)
    if direct:
        torch.autograd.graph.increment_version(x)
    else:
        x.copy_(out)
    return stats[1]


def run_reference(inputs: Inputs) -> tuple[Tensor, ...]:
    w = _reference_weight(inputs)
    x, k, v = reference.as_streams(
        inputs.x, inputs.kv, inputs.value, w, token_rank(inputs.kv, inputs.value, w.shape[1])
    )
    stats = reference.statistics(x, k, w, inputs.mask, inputs.eps, inputs.clamp)
    out = reference.gate_output(x, v, stats.gate, inputs.mask, inputs.residual)
    return out.reshape(inputs.x.shape).contiguous(), *[each.detach() for each in stats]


def _reference_weight(inputs: Inputs) -> Tensor:
    real = compute_dtype(inputs.x.dtype, inputs.kv.dtype)
    if inputs.weight_embed is None:
        return inputs.weight.to(real)
    return reference.fused_weight(inputs.weight, inputs.weight_embed, inputs.zero_centered, real)


@torch.library.custom_op(
    "engram::gate_fwd",
    mutates_args=(),
    schema=f"(Tensor hidden_states, {_INPUTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def forward_op(*inputs: Any) -> tuple[Tensor, ...]:
    _check(Inputs(*inputs))
    return run(*inputs)


@forward_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    inputs = Inputs(*arguments)
    shape, real = (*_check(inputs), inputs.weight.shape[0]), compute_dtype(inputs.x.dtype, inputs.kv.dtype)
    return inputs.x.new_empty(inputs.x.shape), *(inputs.x.new_empty(shape, dtype=real) for _ in range(4))


def _check_in_place(gate: Tensor | None, *arguments: Any) -> None:
    inputs = Inputs(*arguments)
    shape, real = (*_check(inputs), inputs.weight.shape[0]), compute_dtype(inputs.x.dtype, inputs.kv.dtype)
    validation.check_writable("hidden_states", inputs.x)
    if gate is not None:
        validation.check_exactly("gate", gate, inputs.x.device, real, shape)


@torch.library.custom_op(
    "engram::gate_fwd_inplace",
    mutates_args=("gate", "hidden_states"),
    schema=f"(Tensor(a!)? gate, Tensor(b!) hidden_states, {_INPUTS}) -> ()",
)
def in_place_op(gate: Tensor | None, *inputs: Any) -> None:
    _check_in_place(gate, *inputs)
    computed = run_in_place(*inputs, save=gate is not None)
    if gate is not None and computed is not None:
        gate.copy_(computed)


in_place_op.register_fake(_check_in_place)


class BackwardInputs(NamedTuple):
    """The backward op's arguments."""

    grad_out: Tensor
    x: Tensor
    kv: Tensor
    value: Tensor | None
    weight: Tensor
    mask: Tensor | None
    dot: Tensor
    gate: Tensor
    rstd_x: Tensor
    rstd_k: Tensor
    clamp: float
    residual: bool
    wanted: list[bool]  # the gradients of x, kv, value and the weight
    num_cores: int


def check_backward(inputs: BackwardInputs) -> None:
    x = inputs.x
    shape = *validation.check_gate(x, inputs.kv, inputs.value, inputs.weight, None, inputs.mask), len(inputs.weight)
    validation.check_exactly("grad_out", inputs.grad_out, x.device, x.dtype, x.shape)
    for name, tensor in zip(("dot", "gate_score", "rstd_x", "rstd_k"), inputs[6:10], strict=True):
        validation.check_exactly(name, tensor, x.device, compute_dtype(x.dtype, inputs.kv.dtype), shape)
    validation.check_clamp(inputs.clamp)
    settings.check_num_cores("num_cores", inputs.num_cores)
    if len(inputs.wanted) != 4:
        raise ValueError(f"wanted must hold four flags, but got {inputs.wanted}")


def _launch_backward(inputs: BackwardInputs) -> tuple[Tensor | None, ...]:
    validation.check_mask_values(inputs.mask)
    return launch_gate.backward(find, *inputs[:6], inputs[6:10], *inputs[10:])


@torch.library.custom_op(
    "engram::gate_bwd",
    mutates_args=(),
    schema="(Tensor grad_out, Tensor hidden_states, Tensor kv, Tensor? value, Tensor weight_fused, Tensor? token_mask, "
    "Tensor dot, Tensor gate_score, Tensor rstd_x, Tensor rstd_k, float clamp_value, bool residual, bool[] wanted, "
    "SymInt num_cores) -> (Tensor, Tensor, Tensor, Tensor)",
)
def backward_op(*arguments: Any) -> tuple[Tensor, ...]:
    """A gradient that isn't wanted comes back empty."""
    inputs = BackwardInputs(*arguments)
    check_backward(inputs)
    return tuple(inputs.x.new_empty(0) if grad is None else grad for grad in _launch_backward(inputs))


@backward_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    inputs = BackwardInputs(*arguments)
    check_backward(inputs)
    partial = inputs.dot.new_empty((inputs.num_cores, *inputs.weight.shape))
    return tuple(
        like.new_empty(like.shape) if want and like is not None else inputs.x.new_empty(0)
        for like, want in zip((inputs.x, inputs.kv, inputs.value, partial), inputs.wanted, strict=True)
    )


def gradients(route: Route, inputs: BackwardInputs) -> tuple[Any, ...]:
    """The gradients of `x`, `kv` and `value`, and the weight's partials; `None` where not wanted."""
    if route is Route.EAGER:
        return _launch_backward(inputs)
    grads = backward_op(*inputs) if route is Route.OP else _reference_gradients(inputs)
    return tuple([grad if want else None for grad, want in zip(grads, inputs.wanted, strict=True)])


def _reference_gradients(inputs: BackwardInputs) -> tuple[Tensor, ...]:
    w = inputs.weight.to(inputs.dot.dtype)
    x, k, v = reference.as_streams(inputs.x, inputs.kv, inputs.value, w, inputs.dot.dim() - 1)
    grad_x, grad_kv, grad_v, grad_w = reference.gate_gradients(
        inputs.grad_out.reshape(x.shape),
        x,
        k,
        v,
        w,
        inputs.mask,
        reference.Statistics(*inputs[6:10]),
        inputs.clamp,
        inputs.residual,
    )
    if inputs.value is None:
        grad_kv = torch.cat([grad_kv, grad_v.unsqueeze(-2)], -2)
    grad_x, grad_kv = grad_x.reshape(inputs.x.shape), grad_kv.reshape(inputs.kv.shape)
    return grad_x.to(x.dtype), grad_kv.to(k.dtype), grad_v.to(k.dtype), grad_w.unsqueeze(0)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:6], *output[1:])
    ctx.options = inputs[6:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    weight_ops.remember_weights(ctx, inputs[3], inputs[4], inputs[9])


def _backward(ctx: Any, grad_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return (None,) * len(Inputs._fields)
    *tensors, dot, gate, rstd_x, rstd_k = ctx.saved_tensors
    inputs = Inputs._make((*tensors, *ctx.options))
    x, kv, value, w, embed, mask = tensors
    route = routing.choose_backward(grad_out, *tensors)
    if embed is not None:
        w = weight_ops.fused_weight(route, w, embed, inputs.zero_centered, dot.dtype)
    if route is Route.REFERENCE:  # the saved statistics are detached, and a second derivative runs through them
        streams, keys, _value = reference.as_streams(x, kv, value, w, dot.dim() - 1)
        dot, gate, rstd_x, rstd_k = reference.statistics(streams, keys, w.to(dot.dtype), mask, inputs.eps, inputs.clamp)
    needed = ctx.needs_input_grad
    wanted = [needed[0], needed[1], needed[2], needed[3] or needed[4]]
    *grads, partial = gradients(
        route,
        BackwardInputs(
            grad_out,
            x,
            kv,
            value,
            w,
            mask,
            dot,
            gate,
            rstd_x,
            rstd_k,
            inputs.clamp,
            inputs.residual,
            wanted,
            inputs.num_cores,
        ),
    )
    if partial is not None:
        grads += (
            [partial.sum(0)]
            if embed is None
            else weight_ops.weight_gradients(ctx, route, partial, inputs.weight, embed)
        )
    return *grads, *[None] * (len(Inputs._fields) - len(grads))


run_eagerly = routing.differentiate("EngramGate", forward_op, run, _setup, _backward)
