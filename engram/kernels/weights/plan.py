"""The product of the gate's weights, and the reduce step: what they take, and their launches."""

from typing import Any

import torch
from torch import Tensor

from engram import validation
from engram.kernels.contract import compute_dtype, kernel_dtype
from engram.kernels.plan import Plan
from engram.kernels.weights.contract import FusedWeightSpec, GradWeightReduceSpec, WeightsSpec


def check_fuse(hidden: Tensor, embed: Tensor, zero_centered: bool, real: torch.dtype) -> None:
    validation.check_weights(hidden, embed)
    if real is not compute_dtype(real):
        raise TypeError(f"dtype must be float32 or float64, but got {real}")


def fuse(p: Plan, hidden: Tensor, embed: Tensor, zero_centered: bool, real: torch.dtype) -> Tensor:
    spec, fused = FusedWeightSpec(kernel_dtype(real, hidden, embed)), p.empty(hidden.shape, real)
    if p.needs(hidden, spec):
        _launch(p, spec, hidden, embed, zero_centered, fused=fused)
    return fused


def check_reduce(partial: Tensor, hidden: Tensor, embed: Tensor, *others: Any) -> None:
    """`others` is any gradients to add to, and then `zero_centered`."""
    validation.check_weights(hidden, embed)
    validation.check_tensor("grad_w_partial", partial)
    real = compute_dtype(partial.dtype)
    count = partial.shape[0] if partial.dim() == 3 and partial.shape[0] > 0 else 1
    validation.check_exactly("grad_w_partial", partial, hidden.device, real, (count, *hidden.shape))
    for name, grad in zip(("grad_weight_hidden", "grad_weight_embed"), others[:-1], strict=False):
        validation.check_exactly(name, grad, hidden.device, real, hidden.shape)
        validation.check_writable(name, grad)


def reduce(p: Plan, partial: Tensor, hidden: Tensor, embed: Tensor, zero_centered: bool, into: Any = None) -> Any:
    """The two weights' gradients, which are added to the contiguous pair `into` if that is given."""
    spec = GradWeightReduceSpec(kernel_dtype(partial.dtype, hidden, embed))
    grads = into or (p.like(hidden, partial.dtype), p.like(hidden, partial.dtype))
    if p.needs(hidden, spec):
        given = {"partial": p.dense(partial), "partials": len(partial), "accumulate": into is not None}
        _launch(p, spec, hidden, embed, zero_centered, grad_hidden=grads[0], grad_embed=grads[1], **given)
    return grads


def accumulate(
    p: Plan,
    partial: Tensor,
    hidden: Tensor,
    embed: Tensor,
    grad_hidden: Tensor,
    grad_embed: Tensor,
    zero_centered: bool,
) -> None:
    """`reduce`, added to any two gradients. It reads their addresses, so it can't be recorded."""
    if not p.needs(hidden, GradWeightReduceSpec(kernel_dtype(partial.dtype, hidden, embed))):
        return
    if grad_hidden.is_contiguous() and grad_embed.is_contiguous() and grad_hidden.data_ptr() != grad_embed.data_ptr():
        grads = reduce(p, partial, hidden, embed, zero_centered, into=(grad_hidden, grad_embed))
        torch.autograd.graph.increment_version(grads)
    else:
        terms = reduce(p, partial, hidden, embed, zero_centered)
        grad_hidden += terms[0]
        grad_embed += terms[1]


def _launch(p: Plan, spec: WeightsSpec, hidden: Tensor, embed: Tensor, zero_centered: bool, **others: Any) -> None:
    hidden, embed = p.dense(hidden, spec.weight_dtype), p.dense(embed, spec.weight_dtype)
    p.launch(spec, weight_hidden=hidden, weight_embed=embed, size=hidden.numel(), shift=zero_centered, **others)
