"""The ops on the gate's weights: their product, and the reduce step that is its gradient."""

from typing import Any

import torch
from torch import Tensor

from engram import torch_private, validation
from engram.dispatch import routing
from engram.dispatch.op import Op
from engram.dispatch.routing import Route
from engram.kernels.contract import compute_dtype
from engram.kernels.shared.reference import fused_weight
from engram.kernels.weights import plan, reference


def engram_fused_weight(weight_hidden: Tensor, weight_embed: Tensor, *, zero_centered: bool = False) -> Tensor:
    """The product of the two `[H, D]` weights, in fp32 (fp64 for fp64 weights). Differentiable."""
    validation.check_tensor("weight_embed", weight_embed)
    validation.check_weights(weight_hidden, weight_embed)
    validation.check_flags(zero_centered=zero_centered)
    real = compute_dtype(weight_hidden.dtype, weight_embed.dtype)
    return fuse((weight_hidden, weight_embed), (zero_centered, real))


def engram_grad_w_reduce(
    grad_w_partial: Tensor,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    grad_weight_hidden: Tensor,
    grad_weight_embed: Tensor,
    *,
    zero_centered: bool = False,
) -> None:
    """The reduce step: add both weights' gradients to the two fp32 `[H, D]` tensors, in place. Not differentiable."""
    validation.check_flags(zero_centered=zero_centered)
    validation.check_tensor("weight_embed", weight_embed)
    tensors = grad_w_partial, weight_hidden, weight_embed, grad_weight_hidden, grad_weight_embed
    plan.check_reduce(*tensors, zero_centered)
    refuse_gradients("engram_grad_w_reduce", *tensors)
    accumulate(tensors, (zero_centered,))


def refuse_gradients(name: str, *tensors: Tensor | None) -> None:
    if routing.needs_grad(*tensors):
        raise ValueError(
            f"{name} is not differentiable, but an input requires grad. Call it under torch.no_grad(), "
            "or use engram_gate, which has second derivatives."
        )


def weight_gradients(
    route: Route, partial: Tensor, hidden: Tensor, embed: Tensor, zero_centered: bool, owners: Any
) -> tuple[Tensor, ...]:
    """The reduce step of a backward pass."""
    grads = reduce((partial, hidden, embed), (zero_centered,), route=route)
    return grads if owners is None or route is Route.REFERENCE else tuple(map(deliver, owners, grads))


def main_grad_owners(hidden: Tensor, embed: Tensor | None) -> Any:
    """Megatron's convention: a weight may carry a `main_grad` that takes its gradient without rounding.

    This gives `None` if neither weight follows it. Ask in the forward pass: a saved tensor may lose its attributes.
    """
    mark = "grad_added_to_main_grad"
    owners = hidden if hasattr(hidden, mark) else None, embed if hasattr(embed, mark) else None
    return None if owners[0] is None and owners[1] is None else owners


def deliver(weight: Any, grad: Tensor) -> Tensor:
    """Return what autograd should get for one of the `main_grad_owners`."""
    if getattr(weight, "main_grad", None) is None or torch.compiler.is_compiling():
        return grad
    if not (weight.is_leaf and weight.requires_grad and torch_private.will_accumulate(weight)):
        return grad
    weight.main_grad.add_(grad)
    weight.grad_added_to_main_grad = True
    weight.zero_out_wgrad = True  # or the hook would now drop what reaches `.grad` by other paths, such as a penalty
    return torch.zeros_like(weight)  # Megatron's hook insists on a `.grad`


def _save(ctx: Any, tensors: tuple[Any, ...], options: tuple[Any, ...], fused: Tensor) -> None:
    ctx.save_for_backward(*tensors)
    (ctx.zero_centered, _), ctx.main_grad_owners = options, main_grad_owners(*tensors)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
    hidden, embed = ctx.saved_tensors
    route = routing.choose_backward(grad, hidden, embed)
    return weight_gradients(route, grad.unsqueeze(0), hidden, embed, ctx.zero_centered, ctx.main_grad_owners)


fuse = Op(
    "fused_weight(Tensor weight_hidden, Tensor weight_embed, bool zero_centered, ScalarType dtype) -> Tensor",
    plan.fuse,
    plan.check_fuse,
    fused_weight,
)
fuse.differentiable(_save, _gradients)
reduce = Op(
    "grad_w(Tensor partial, Tensor weight_hidden, Tensor weight_embed, bool zero_centered) -> (Tensor, Tensor)",
    plan.reduce,
    plan.check_reduce,
    reference.reduce,
)
accumulate = Op(
    "grad_w_reduce(Tensor partial, Tensor hidden, Tensor embed, Tensor(a3!) grad_hidden, Tensor(a4!) grad_embed, "
    "bool zero_centered) -> ()",
    plan.accumulate,
    plan.check_reduce,
    reference.accumulate,
    keep=False,
)


@fuse.sharded
def _(dtensor: Any, *_: Any) -> Any:
    yield [dtensor.Replicate()], [dtensor.Replicate()] * 2


@reduce.sharded
def _(dtensor: Any, *_: Any) -> Any:
    for each in dtensor.Replicate(), dtensor.Partial():  # it is linear in the partials, so the sum over ranks can wait
        yield [each] * 2, [each, dtensor.Replicate(), dtensor.Replicate()]
