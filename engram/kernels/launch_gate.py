"""Turns the gate's validated tensors into kernel launches, for every back end.

`kv` holds the keys and the value, or only the keys when `value` is given. `weight` is the fused weight unless
`weight_embed` is given. Statistics and the mask have the tokens' shape.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from engram.kernels import contracts, memory
from engram.kernels.backend import FindKernel
from engram.kernels.launch_weights import as_kernel_weights
from engram.kernels.layout import merge_token_axes, stream_stride, token_rank, with_dense_rows

_UNSAVED = (None, None, None, None)


def forward(
    find: FindKernel,
    x: Tensor,
    kv: Tensor,
    value: Tensor | None,
    weight: Tensor,
    weight_embed: Tensor | None,
    mask: Tensor | None,
    eps: float,
    clamp: float,
    residual: bool,
    zero_centered: bool,
    workers: int,
    *,
    save: bool = True,
    out: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """Return the output and, if `save`, `(dot, gate, rstd_x, rstd_k)`. `out` must have dense rows."""
    hc_mult, hidden_size = weight.shape
    real = contracts.compute_dtype(x.dtype, kv.dtype)
    rank = token_rank(kv, value, hidden_size)
    if out is None:
        out = memory.empty_like(x)
    stats = tuple(x.new_empty((*x.shape[:rank], hc_mult), dtype=real) for _ in range(4)) if save else _UNSAVED
    if not x.numel():
        return out, stats

    if weight_embed is None:
        weight, weight_dtype = weight.to(real).contiguous(), None
    else:
        weight, weight_embed = as_kernel_weights(weight, weight_embed, real)
        weight_dtype = weight.dtype
    kernel = find(contracts.GateForwardSpec(hidden_size, hc_mult, x.dtype, kv.dtype, residual, weight_dtype), x.device)
    options = int(mask is not None), int(save), workers, float(eps), float(clamp), float(zero_centered)
    pending: list[Any] = [(rank, with_dense_rows(x), with_dense_rows(kv), _dense(value), _flags(mask), out, *stats)]
    while pending:
        rank, x, kv, value, mask, *outputs = operands = pending.pop()
        if layout := _layout_scalars(rank, hc_mult, hidden_size, [x], kv, value, [outputs[0]]):
            tensors = x, kv, kv if value is None else value, weight, weight_embed, mask, *outputs
            kernel(contracts.GateForwardTensors._make(tensors), contracts.GateForwardScalars._make((*layout, *options)))
        else:
            pending += _split(*operands)
    return out, stats


def backward(
    find: FindKernel,
    grad_out: Tensor,
    x: Tensor,
    kv: Tensor,
    value: Tensor | None,
    weight: Tensor,
    mask: Tensor | None,
    stats: Sequence[Tensor],
    clamp: float,
    residual: bool,
    wanted: Sequence[bool],
    workers: int,
) -> tuple[Tensor | None, ...]:
    """Return the gradients of `x`, `kv` and `value`, and the partials of the weight's, each only if `wanted`."""
    hc_mult, hidden_size = weight.shape
    real = contracts.compute_dtype(x.dtype, kv.dtype)
    grads = [
        memory.empty_like(tensor) if want and tensor is not None else None
        for tensor, want in zip((x, kv, value), wanted, strict=False)
    ]
    partial = memory.empty(x, (workers, hc_mult, hidden_size), real) if wanted[3] else None
    if not x.numel():
        return *grads, None if partial is None else partial.zero_()

    kernel = find(contracts.GateBackwardSpec(hidden_size, hc_mult, x.dtype, kv.dtype, residual), x.device)
    weight = weight.to(real).contiguous()
    want_x, want_kv, want_value, want_weight = map(int, wanted)
    keys_size, kv_size = hc_mult * hidden_size, (hc_mult + 1) * hidden_size
    grad_layout = (kv_size, keys_size, kv_size) if value is None else (keys_size, 0, hidden_size)
    flags = int(mask is not None), want_x, want_kv, want_kv if value is None else want_value, want_weight
    options = *grad_layout, *flags, workers, float(clamp)
    inputs = with_dense_rows(grad_out), with_dense_rows(x), with_dense_rows(kv), _dense(value), _flags(mask)
    pending: list[Any] = [(token_rank(kv, value, hidden_size), *inputs, *(each.contiguous() for each in stats), *grads)]
    piece: Any = partial
    while pending:
        rank, grad_out, x, kv, value, mask, *stats, grad_x, grad_kv, grad_value = operands = pending.pop()
        if layout := _layout_scalars(rank, hc_mult, hidden_size, [grad_out, x], kv, value, []):
            scalars = contracts.GateBackwardScalars._make((*layout, *options))
            if value is None:
                value, grad_value = kv, grad_kv
            tensors = grad_out, x, kv, value, weight, mask, *stats, grad_x, grad_kv, grad_value, piece
            kernel(contracts.GateBackwardTensors._make(tensors), scalars)
            if partial is not None and piece is not partial:
                partial += piece
        else:
            pending += _split(*operands)
            if partial is not None and piece is partial:
                piece = torch.empty_like(partial.zero_())
    return *grads, partial


def _layout_scalars(
    rank: int, hc_mult: int, width: int, before: list[Tensor], kv: Tensor, value: Tensor | None, after: list[Tensor]
) -> list[int] | None:
    """The token counts, then the strides of `before`, the keys, the value and `after`, as both contracts begin."""
    tensors = [*before, kv, kv if value is None else value, *after]
    strides = [tensor.stride() for tensor in tensors]
    if not (axes := merge_token_axes(kv.shape[:rank], *strides)):
        return None
    rows = [(*tokens, stream_stride(each, rank, width)) for tokens, each in zip(axes.strides, strides, strict=True)]
    keys_place, value_place = len(before), len(before) + 1
    value_offset = hc_mult * rows[keys_place][2] if value is None else 0
    rows[value_place] = value_offset, *axes.strides[value_place]
    return [math.prod(kv.shape[:rank]), axes.inner_tokens, *(scalar for row in rows for scalar in row)]


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else with_dense_rows(tensor)


def _flags(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask.bool().contiguous()


def _split(rank: int, *tensors: Any) -> list[Any]:
    """One launch per index of the first axis, for tokens that two strides can't describe."""
    return [(rank - 1, *(None if each is None else each[i] for each in tensors)) for i in range(len(tensors[0]))]
