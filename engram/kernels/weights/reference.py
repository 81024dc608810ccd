"""The weights' formulas in plain, differentiable PyTorch, and the same behind the kernels' contracts."""

from typing import Any

from torch import Tensor

from engram.kernels.shared.reference import fused_weight, weight_gradients
from engram.kernels.weights import contract as c


def reduce(partial: Tensor, hidden: Tensor, embed: Tensor, zero_centered: bool) -> tuple[Tensor, Tensor]:
    return weight_gradients(partial.sum(0), hidden, embed, zero_centered)


def accumulate(
    partial: Tensor, hidden: Tensor, embed: Tensor, grad_hidden: Tensor, grad_embed: Tensor, zero_centered: bool
) -> None:
    terms = reduce(partial, hidden, embed, zero_centered)
    grad_hidden += terms[0]
    grad_embed += terms[1]


def fuse_kernel(spec: c.FusedWeightSpec, t: Any, s: Any) -> None:
    t.fused.copy_(fused_weight(t.weight_hidden, t.weight_embed, bool(s.shift), spec.real))


def reduce_kernel(spec: c.GradWeightReduceSpec, t: Any, s: Any) -> None:
    grads = reduce(t.partial, t.weight_hidden, t.weight_embed, bool(s.shift))
    for target, grad in zip((t.grad_hidden, t.grad_embed), grads, strict=True):
        target.add_(grad) if s.accumulate else target.copy_(grad)
