"""Turns the short convolution's validated tensors into kernel launches, for every back end."""

import torch
from torch import Tensor

from engram.kernels import contracts, memory
from engram.kernels.backend import FindKernel
from engram.kernels.layout import with_dense_rows


def forward(
    find: FindKernel,
    u: Tensor,
    x: Tensor | None,
    taps: Tensor,
    segment: Tensor | None,
    past: int,
    dilation: int,
    eps: float,
    workers: int,
) -> tuple[Tensor, Tensor]:
    """Return the output and `rstd`."""
    batch, total, hc_mult, hidden_size = u.shape
    out = memory.empty(u, (batch, total - past, hc_mult, hidden_size), u.dtype)
    rstd = taps.new_empty((batch, total, hc_mult))
    if not out.numel():
        return out, rstd.zero_()
    x = None if x is None else with_dense_rows(x)
    x_outer, x_inner, x_stream, _ = (0, 0, 0, 0) if x is None else x.stride()
    kernel = find(
        contracts.ConvForwardSpec(hidden_size, hc_mult, len(taps), dilation, u.dtype, x is not None), u.device
    )
    kernel(
        contracts.ConvForwardTensors(u.contiguous(), x, taps.contiguous(), _ids(segment), out, rstd),
        contracts.ConvForwardScalars(
            batch, total - past, past, x_outer, x_inner, x_stream, int(segment is not None), workers, float(eps)
        ),
    )
    return out, rstd


def backward(
    find: FindKernel,
    grad_out: Tensor,
    u: Tensor,
    taps: Tensor,
    segment: Tensor | None,
    rstd: Tensor,
    dilation: int,
    workers: int,
) -> tuple[Tensor, Tensor]:
    """Return the gradient of `u`, and the partials of that of `taps`."""
    batch, length, hc_mult, hidden_size = u.shape
    grad_u = memory.empty_like(u)
    partial = memory.empty(u, (workers, *taps.shape), taps.dtype)
    if not u.numel():
        return grad_u, partial.zero_()
    kernel = find(contracts.ConvBackwardSpec(hidden_size, hc_mult, len(taps), dilation, u.dtype), u.device)
    kernel(
        contracts.ConvBackwardTensors(
            grad_out.contiguous(), u.contiguous(), taps.contiguous(), _ids(segment), rstd.contiguous(), grad_u, partial
        ),
        contracts.ConvBackwardScalars(batch, length, int(segment is not None), workers),
    )
    return grad_u, partial


def _ids(segment: Tensor | None) -> Tensor | None:
    return None if segment is None else segment.to(torch.int32).contiguous()
