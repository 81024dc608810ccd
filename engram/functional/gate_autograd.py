"""Joins the gate's forward and backward steps, for the custom op and for eager calls alike."""

from typing import Any

from torch import Tensor

from engram.functional import gate_backward, gate_forward, reference, routing, weight_ops
from engram.functional.routing import Route

_NO_GRADIENTS = (None,) * len(gate_forward.Inputs._fields)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:6], *output[1:])
    ctx.options = inputs[6:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    weight_ops.remember_weights(ctx, inputs[3], inputs[4], inputs[9])


def _backward(ctx: Any, grad_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return _NO_GRADIENTS
    x, kv, value, weight, embed, mask, *stats = ctx.saved_tensors
    eps, clamp, residual, zero_centered, num_cores = ctx.options
    route, real = routing.choose_backward(grad_out, x, kv, value, weight, embed, mask), stats[0].dtype
    w = weight if embed is None else weight_ops.fused_weight(route, weight, embed, zero_centered, real)
    if route is Route.REFERENCE:  # the saved statistics are detached, and a second derivative runs through them
        streams, keys, _value = reference.as_streams(x, kv, value, w, stats[0].dim() - 1)
        stats = list(reference.statistics(streams, keys, w.to(real), mask, eps, clamp))

    needed = ctx.needs_input_grad
    wanted = *needed[:3], needed[3] or needed[4]
    inputs = gate_backward.Inputs._make((grad_out, x, kv, value, w, mask, *stats, clamp, residual, wanted, num_cores))
    *grads, partial = gate_backward.gradients(route, inputs)
    if partial is not None and embed is None:
        grads.append(partial.sum(0))
    elif partial is not None:
        grads += weight_ops.weight_gradients(ctx, route, partial, weight, embed)
    return *grads, *_NO_GRADIENTS[len(grads) :]


run_eagerly = routing.differentiate("EngramGate", gate_forward.op, gate_forward.run, _setup, _backward)
