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
    return forward(inputs, options)[:3]


class MixerFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        """Takes each of the `Inputs`, and then the `Options`."""
        tensors, options = arguments[:-1], arguments[-1]
        output = forward.run(tensors, options)
        _save(ctx, tensors, options, output)
        ctx.mark_non_differentiable(output[1])
        return output[:3]

    @staticmethod
    def backward(ctx: Any, grad_out: Any, _: None, grad_scale: Tensor | None, *others: None) -> tuple[Any, ...]:
        saved, needed, owners = ctx.saved_tensors, ctx.needs_input_grad, ctx.main_grad_owners
        inputs = saved[len(plan.Saved._fields) :]
        if grad_out is None:  # only a later call's output was used
            grad_out = torch.zeros_like(inputs[0])
        route = routing.choose_backward(grad_out, grad_scale, *inputs)
        unrounded = owners is not None and route is Route.EAGER
        grads = list(backward((grad_out, grad_scale, *saved), (needed[0], *ctx.options), unrounded, route=route))
        if unrounded:
            grads[3:5] = map(deliver, owners, grads[3:5])
        return tuple([grads[i] if need and i < len(grads) else None for i, need in enumerate(needed)])


def _save(ctx: Any, tensors: tuple[Any, ...], options: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:], *tensors)
    ctx.set_materialize_grads(False)
    ctx.options, ctx.main_grad_owners = options, main_grad_owners(*tensors[3:5])


def _set_up_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _save(ctx, *forward.split(inputs), output)
    ctx.mark_non_differentiable(output[1], *output[3:])


_ARGUMENTS = (
    "Tensor hidden_states, Tensor kv, Tensor? value, Tensor weight_hidden, Tensor weight_embed, Tensor norm_weight, "
    "Tensor conv_weight, Tensor? past_value, Tensor? past_scale, Tensor? token_mask, Tensor? segment, float eps, "
    "float clamp_value, float conv_eps, SymInt dilation, bool residual, bool zero_centered, SymInt num_cores"
)
forward = Op(
    f"mixer_fwd({_ARGUMENTS}) -> ({', '.join(['Tensor'] * 6)})",
    plan.forward,
    plan.check_forward,
    lambda t, o: Formula(t, o).forward(),
)
forward.function = MixerFunction
forward.custom.register_autograd(MixerFunction.backward, setup_context=_set_up_op)
backward = Op(
    f"mixer_bwd(Tensor grad_out, Tensor? grad_scale, Tensor[] saved, bool want_x, {_ARGUMENTS}) -> "
    f"({', '.join(['Tensor'] * 9)})",
    plan.backward,
    plan.check_backward,
    lambda grad_out, grad_scale, saved, t, want_x, o: Formula(t, o).backward(grad_out, grad_scale),
    optional=True,
)
