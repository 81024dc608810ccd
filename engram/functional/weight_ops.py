"""The custom ops on the gate's weights: their product, and the reduce step that is its gradient."""

from typing import Any

import torch
from torch import Tensor

from engram.functional import main_grad, reference, routing, validation
from engram.functional.preloading import preload
from engram.functional.routing import Route
from engram.functional.selection import find
from engram.kernels import launch_weights
from engram.kernels.backend import FindKernel
from engram.kernels.contracts import compute_dtype
from engram.kernels.replay import replayable


@replayable(tensor_count=2)
def _launch_fuse(
    find: FindKernel, hidden: Tensor, embed: Tensor, zero_centered: bool, real: torch.dtype
) -> tuple[Tensor]:
    _check_fuse(hidden, embed, real)
    return (launch_weights.fuse(find, hidden, embed, zero_centered, real),)


@replayable(tensor_count=3)
def _launch_reduce(find: FindKernel, partial: Tensor, hidden: Tensor, embed: Tensor, zero_centered: bool) -> Any:
    check_partials(partial, hidden, embed)
    return launch_weights.reduce(find, partial, hidden, embed, zero_centered)


def _fuse(hidden: Tensor, embed: Tensor, zero_centered: bool, real: torch.dtype) -> Tensor:
    return _launch_fuse(find, hidden, embed, zero_centered, real)[0]


def _check_fuse(hidden: Tensor, embed: Tensor, real: torch.dtype) -> None:
    validation.check_weights(hidden, embed)
    if real is not compute_dtype(real):
        raise TypeError(f"dtype must be float32 or float64, but got {real}")


@torch.library.custom_op("engram::fused_weight", mutates_args=())
def fused_weight_op(weight_hidden: Tensor, weight_embed: Tensor, zero_centered: bool, dtype: torch.dtype) -> Tensor:
    return _fuse(weight_hidden, weight_embed, zero_centered, dtype)


@fused_weight_op.register_fake
def _(weight_hidden: Tensor, weight_embed: Tensor, zero_centered: bool, dtype: torch.dtype) -> Tensor:
    _check_fuse(weight_hidden, weight_embed, dtype)
    preload(launch_weights.fuse, weight_hidden, weight_embed, zero_centered, dtype)
    return weight_hidden.new_empty(weight_hidden.shape, dtype=dtype)


def check_partials(partial: Tensor, hidden: Tensor, embed: Tensor, *grads: Tensor) -> None:
    validation.check_weights(hidden, embed)
    validation.check_tensor("grad_w_partial", partial)
    real = compute_dtype(partial.dtype)
    count = partial.shape[0] if partial.dim() == 3 and partial.shape[0] > 0 else 1
    validation.check_exactly("grad_w_partial", partial, hidden.device, real, (count, *hidden.shape))
    for name, grad in zip(("grad_weight_hidden", "grad_weight_embed"), grads, strict=False):
        validation.check_exactly(name, grad, hidden.device, real, hidden.shape)
        validation.check_writable(name, grad)


@torch.library.custom_op("engram::grad_w", mutates_args=())
def grad_w_op(
    partial: Tensor, weight_hidden: Tensor, weight_embed: Tensor, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    """The reduce step into fresh gradients."""
    return _launch_reduce(find, partial, weight_hidden, weight_embed, zero_centered)


@grad_w_op.register_fake
def _(partial: Tensor, weight_hidden: Tensor, weight_embed: Tensor, zero_centered: bool) -> tuple[Tensor, Tensor]:
    check_partials(partial, weight_hidden, weight_embed)
    preload(launch_weights.reduce, partial, weight_hidden, weight_embed, zero_centered)
    return partial.new_empty(weight_hidden.shape), partial.new_empty(weight_hidden.shape)


def accumulate(
    partial: Tensor, hidden: Tensor, embed: Tensor, grad_hidden: Tensor, grad_embed: Tensor, zero_centered: bool
) -> None:
    check_partials(partial, hidden, embed, grad_hidden, grad_embed)
    if grad_hidden.is_contiguous() and grad_embed.is_contiguous() and grad_hidden.data_ptr() != grad_embed.data_ptr():
        launch_weights.reduce(find, partial, hidden, embed, zero_centered, into=(grad_hidden, grad_embed))
        torch.autograd.graph.increment_version((grad_hidden, grad_embed))
    else:
        terms = launch_weights.reduce(find, partial, hidden, embed, zero_centered)
        grad_hidden += terms[0]
        grad_embed += terms[1]


grad_w_reduce_op = torch.library.custom_op(
    "engram::grad_w_reduce", accumulate, mutates_args=("grad_hidden", "grad_embed")
)


@grad_w_reduce_op.register_fake
def _(*arguments: Any) -> None:
    check_partials(*arguments[:5])
    preload(launch_weights.reduce, *arguments[:3], arguments[5])


def fused_weight(route: Route, hidden: Tensor, embed: Tensor, zero_centered: bool, real: torch.dtype) -> Tensor:
    if route is Route.REFERENCE:
        return reference.fused_weight(hidden, embed, zero_centered, real)
    if route is Route.OP:
        return fused_weight_op(hidden, embed, zero_centered, real)
    return (_fuse_eagerly if routing.needs_grad(hidden, embed) else _fuse)(hidden, embed, zero_centered, real)


def remember_weights(ctx: Any, hidden: Tensor, embed: Tensor | None, zero_centered: bool) -> None:
    ctx.zero_centered = zero_centered
    ctx.main_grad_owners = main_grad.owner(hidden), main_grad.owner(embed)


def weight_gradients(ctx: Any, route: Route, partial: Tensor, hidden: Tensor, embed: Tensor) -> tuple[Tensor, ...]:
    """The reduce step of a backward pass whose setup called `remember_weights`."""
    if route is Route.REFERENCE:
        return reference.weight_gradients(partial.sum(0), hidden, embed, ctx.zero_centered)
    if route is Route.OP:
        grads = grad_w_op(partial, hidden, embed, ctx.zero_centered)
    else:
        grads = _launch_reduce(find, partial, hidden, embed, ctx.zero_centered)
    return tuple(map(main_grad.deliver, ctx.main_grad_owners, grads))


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    hidden, embed, zero_centered, _ = inputs
    ctx.save_for_backward(hidden, embed)
    remember_weights(ctx, hidden, embed, zero_centered)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    hidden, embed = ctx.saved_tensors
    route = routing.choose_backward(grad, hidden, embed)
    return *weight_gradients(ctx, route, grad.unsqueeze(0), hidden, embed), None, None


_fuse_eagerly = routing.differentiate("EngramFusedWeight", fused_weight_op, _fuse, _setup, _backward)
