"""Launches the two kernels that work on the gate's weights."""

import torch
from torch import Tensor

from engram.kernels import contracts
from engram.kernels.backend import FindKernel


def as_kernel_weights(hidden: Tensor, embed: Tensor, real: torch.dtype) -> tuple[Tensor, Tensor]:
    """Contiguous and of one dtype, whose compute dtype is `real`. Ordinary weights are returned as they are."""
    dtype = hidden.dtype
    if dtype is not embed.dtype or (dtype is torch.float64) != (real is torch.float64):
        hidden, embed = hidden.to(real), embed.to(real)
    return hidden.contiguous(), embed.contiguous()


def fuse(find: FindKernel, hidden: Tensor, embed: Tensor, zero_centered: bool, real: torch.dtype) -> Tensor:
    hidden, embed = as_kernel_weights(hidden, embed, real)
    fused = torch.empty_like(hidden, dtype=real)
    kernel = find(contracts.FusedWeightSpec(hidden.dtype), hidden.device)
    kernel(
        contracts.FusedWeightTensors(hidden, embed, fused),
        contracts.FusedWeightScalars(fused.numel(), float(zero_centered)),
    )
    return fused


def reduce(
    find: FindKernel,
    partial: Tensor,
    hidden: Tensor,
    embed: Tensor,
    zero_centered: bool,
    into: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the two weights' gradients, which are added to the contiguous pair `into` if that is given."""
    hidden, embed = as_kernel_weights(hidden, embed, partial.dtype)
    grads = into or (partial.new_empty(hidden.shape), partial.new_empty(hidden.shape))
    kernel = find(contracts.GradWeightReduceSpec(hidden.dtype), hidden.device)
    kernel(
        contracts.GradWeightReduceTensors(partial.contiguous(), hidden, embed, *grads),
        contracts.GradWeightReduceScalars(hidden.numel(), len(partial), int(into is not None), float(zero_centered)),
    )
    return grads
