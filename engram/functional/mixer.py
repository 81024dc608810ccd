"""The layer's gate and short convolution as one differentiable op."""

from typing import Any

import torch
from torch import Tensor

from engram.dispatch import routing
from engram.dispatch.op import Op
from engram.dispatch.routing import Route
from engram.functional.weights import deliver, main_grad_owners
from engram.kernels.mixer import plan
from engram.kernels.mixer.plan import Inputs, Options
from engram.kernels.mixer.reference import Formula

__all__ = ["Inputs", "Options", "mixer"]


def mixer(inputs: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """`x + u + SiLU(conv(RMSNorm(u)))` for the gated value `u`, which is never stored.

    It takes `Inputs` and `Options`, or plain tuples of the same, which are quicker to make.

    Returns:
        The output, shaped and typed like `x`. The gate, `[B, S, H]`, detached. And the scale, `[B, S, H]`: with the
        value, it is all that a later call needs of these tokens, as its `past_scale` and `past_value`.
    """
    result = forward(inputs, options)
    return result.out, result.gate, result.scale


def _save(ctx: Any, tensors: tuple[Any, ...], options: tuple[Any, ...], result: plan.Result) -> None:
    t, (_, *saved) = tuple.__new__(Inputs, tensors), result
    ctx.save_for_backward(*saved, *tensors)
    ctx.mark_non_differentiable(result.gate, result.statistics, result.fused, result.taps)
    ctx.set_materialize_grads(False)
    ctx.options, ctx.main_grad_owners = options, main_grad_owners(t.weight_hidden, t.weight_embed)


def _gradients(ctx: Any, grad_out: Any, grad_gate: None, grad_scale: Tensor | None, *_: None) -> plan.Gradients:
    saved, (want_x, *_others), owners = ctx.saved_tensors, ctx.needs_input_grad, ctx.main_grad_owners
    t = tuple.__new__(Inputs, saved[len(plan.Saved._fields) :])
    if grad_out is None:  # only a later call's output was used
        grad_out = torch.zeros_like(t.x)
    route = routing.choose_backward(grad_out, grad_scale, *t)
    unrounded = owners is not None and route is Route.EAGER
    grads = backward((grad_out, grad_scale, *saved), (want_x, *ctx.options), unrounded, route=route)
    if not unrounded:
        return grads
    hidden, embed = map(deliver, owners, (grads.weight_hidden, grads.weight_embed))
    return grads._replace(weight_hidden=hidden, weight_embed=embed)


_ARGUMENTS = (
    "Tensor hidden_states, Tensor kv, Tensor? value, Tensor weight_hidden, Tensor weight_embed, Tensor norm_weight, "
    "Tensor conv_weight, Tensor? past_value, Tensor? past_scale, Tensor? token_mask, Tensor? segment, float eps, "
    "float clamp_value, float conv_eps, SymInt dilation, bool residual, bool zero_centered, SymInt num_cores"
)
forward = Op(
    f"mixer_fwd({_ARGUMENTS}) -> ({', '.join('Tensor' for _ in plan.Result._fields)})",
    plan.forward,
    plan.check_forward,
    lambda t, o: Formula(t, o).forward(),
)
forward.differentiable(_save, _gradients)
backward = Op(
    f"mixer_bwd(Tensor grad_out, Tensor? grad_scale, Tensor[] saved, bool want_x, {_ARGUMENTS}) -> "
    f"({', '.join('Tensor' for _ in plan.Gradients._fields)})",
    plan.backward,
    plan.check_backward,
    lambda grad_out, grad_scale, saved, t, want_x, o: Formula(t, o).backward(grad_out, grad_scale),
    optional=True,
)
