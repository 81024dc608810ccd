"""Formulas that several references use, in plain, differentiable PyTorch."""

import torch
from torch import Tensor


def select(mask: Tensor | None, applied: Tensor, masked: Tensor | float) -> Tensor:
    """`mask` covers the leading axes."""
    if mask is None:
        return applied
    return torch.where(mask.bool().reshape(*mask.shape, *[1] * (applied.dim() - mask.dim())), applied, masked)


def inverse_rms(rows: Tensor, eps: float, real: torch.dtype) -> Tensor:
    # The derivative of `rsqrt` goes through its cube, which leaves fp32's range much sooner.
    return 1 / (rows.to(real).square().mean(-1) + eps).sqrt()


def fused_weight(hidden: Tensor, embed: Tensor, zero_centered: bool, real: torch.dtype) -> Tensor:
    return (hidden.to(real) + float(zero_centered)) * (embed.to(real) + float(zero_centered))


def weight_gradients(grad_w: Tensor, hidden: Tensor, embed: Tensor, zero_centered: bool) -> tuple[Tensor, Tensor]:
    real = grad_w.dtype
    return grad_w * (embed.to(real) + float(zero_centered)), grad_w * (hidden.to(real) + float(zero_centered))


def starts_run(rows: Tensor) -> Tensor:
    starts = torch.ones_like(rows, dtype=torch.bool)
    torch.ne(rows[1:], rows[:-1], out=starts[1:])
    return starts


def run_starts(rows: Tensor) -> Tensor:
    """For each entry, the first of its run. Through it, a whole run can write one value to its row, with no sync."""
    run = starts_run(rows).cumsum(0)
    return torch.searchsorted(run, run)
