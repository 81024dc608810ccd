"""The formulas in plain, differentiable PyTorch.

Shapes: `x`, `k` and `go` are `[*, H, D]`, `v` is `[*, D]`, `w` is `[H, D]` and `mask` is `[*]`. Results come in the
dtype of `w` or `taps`, which is the compute dtype.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Statistics(NamedTuple):
    """Each `[*, H]`, and zero for a masked token."""

    dot: Tensor
    gate: Tensor
    rstd_x: Tensor
    rstd_k: Tensor


def fused_weight(hidden: Tensor, embed: Tensor, zero_centered: bool, real: torch.dtype) -> Tensor:
    return (hidden.to(real) + int(zero_centered)) * (embed.to(real) + int(zero_centered))


def weight_gradients(grad_w: Tensor, hidden: Tensor, embed: Tensor, zero_centered: bool) -> tuple[Tensor, Tensor]:
    real = grad_w.dtype
    return grad_w * (embed.to(real) + int(zero_centered)), grad_w * (hidden.to(real) + int(zero_centered))


def inverse_rms(rows: Tensor, eps: float, real: torch.dtype) -> Tensor:
    # The derivative of `rsqrt` goes through its cube, which leaves fp32's range much sooner.
    return 1 / (rows.to(real).square().mean(-1) + eps).sqrt()


def statistics(x: Tensor, k: Tensor, w: Tensor, mask: Tensor | None, eps: float, clamp: float) -> Statistics:
    # Masked rows become ones, not zeros, so that their derivatives are finite before they are dropped.
    x, k = _select(mask, x.to(w.dtype), 1), _select(mask, k.to(w.dtype), 1)
    dot = (x * w * k).sum(-1)
    rstd_x, rstd_k = inverse_rms(x, eps, w.dtype), inverse_rms(k, eps, w.dtype)
    z = dot * rstd_x * rstd_k * x.shape[-1] ** -0.5
    g = torch.sigmoid(z.sign() * z.abs().clamp_min(clamp).sqrt())
    return Statistics(*(_select(mask, each, 0) for each in (dot, g, rstd_x, rstd_k)))


def gate_output(x: Tensor, v: Tensor, g: Tensor, mask: Tensor | None, residual: bool) -> Tensor:
    """In the dtype of `x`."""
    gated = g.unsqueeze(-1) * _select(mask, v.to(g.dtype), 0).unsqueeze(-2)
    return _select(mask, (x.to(g.dtype) + gated).to(x.dtype), x) if residual else gated.to(x.dtype)


def gate_gradients(
    go: Tensor,
    x: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    mask: Tensor | None,
    stats: Statistics,
    clamp: float,
    residual: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `x`, `k`, `v` and `w`."""
    width = x.shape[-1]
    passed = go.to(w.dtype)
    go, x, k, v = (_select(mask, each.to(w.dtype), 0) for each in (go, x, k, v))
    dot, g, rstd_x, rstd_k = (each.unsqueeze(-1) for each in stats)
    z = dot * rstd_x * rstd_k * width**-0.5
    root = z.abs().clamp_min(clamp).sqrt()
    grad_g = (go * v.unsqueeze(-2)).sum(-1, keepdim=True)
    grad_z = torch.where(z.abs() < clamp, 0, grad_g * torch.sigmoid(root) * torch.sigmoid(-root) / (2 * root))
    beta = grad_z * rstd_x * rstd_k * width**-0.5
    grad_x = beta * w * k - grad_z * z / width * rstd_x * rstd_x * x
    grad_k = beta * w * x - grad_z * z / width * rstd_k * rstd_k * k
    grad_w = (beta * x * k).reshape(-1, *w.shape).sum(0)
    return _select(mask, passed + grad_x, passed) if residual else grad_x, grad_k, (g * go).sum(-2), grad_w


def _select(mask: Tensor | None, applied: Tensor, masked: Tensor | float) -> Tensor:
    if mask is None:
        return applied
    return torch.where(mask.bool().reshape(*mask.shape, *[1] * (applied.dim() - mask.dim())), applied, masked)


def conv_output(
    u: Tensor, x: Tensor | None, taps: Tensor, segment: Tensor | None, rstd: Tensor, past: int, dilation: int
) -> Tensor:
    """`u` is `[B, past + S, H, D]`, `x` is `[B, S, H, D]`, and `taps` is `[K, H, D]`."""
    u = u.to(taps.dtype)
    y = _convolve(_delayed(u * rstd.unsqueeze(-1), segment, len(taps), dilation), taps)
    out = (u + F.silu(y))[:, past:]
    return out if x is None else x.to(taps.dtype) + out


def conv_gradients(
    go: Tensor, u: Tensor, taps: Tensor, segment: Tensor | None, rstd: Tensor, dilation: int
) -> tuple[Tensor, Tensor]:
    """The gradients of `u` and `taps`."""
    go, u, rstd = go.to(taps.dtype), u.to(taps.dtype), rstd.unsqueeze(-1)
    n = u * rstd
    delayed = _delayed(n, segment, len(taps), dilation)
    y = _convolve(delayed, taps)
    grad_y = go * torch.sigmoid(y) * (1 + y * torch.sigmoid(-y))
    backwards = None if segment is None else segment.flip(1)
    grad_n = _convolve(_delayed(grad_y.flip(1), backwards, len(taps), dilation), taps).flip(1)
    grad_u = go + rstd * (grad_n - n * (grad_n * n).mean(-1, keepdim=True))
    return grad_u, torch.stack([(grad_y * each).sum((0, 1)) for each in delayed])


def _delayed(n: Tensor, segment: Tensor | None, kernel_size: int, dilation: int) -> list[Tensor]:
    """What each tap sees."""
    length = n.shape[1]
    seen = []
    for delay in range((kernel_size - 1) * dilation, -1, -dilation):
        linked = None if segment is None else F.pad(segment, (delay, 0))[:, :length] == segment
        seen.append(_select(linked, F.pad(n, (0, 0, 0, 0, delay, 0)).narrow(1, 0, length), 0))
    return seen


def _convolve(delayed: list[Tensor], taps: Tensor) -> Tensor:
    return sum((tap * seen for tap, seen in zip(taps[1:], delayed[1:], strict=True)), taps[0] * delayed[0])


def as_streams(x: Tensor, kv: Tensor, value: Tensor | None, w: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """Bring any accepted form of the gate's inputs, with `rank` token axes, to `x`, `k` and `v`."""
    hc_mult, width = w.shape
    tokens = x.shape[:rank]
    if value is None:
        kv = kv.reshape(*tokens, hc_mult + 1, width)
        kv, value = kv[..., :hc_mult, :], kv[..., hc_mult, :]
    return x.reshape(*tokens, hc_mult, width), kv.reshape(*tokens, hc_mult, width), value
