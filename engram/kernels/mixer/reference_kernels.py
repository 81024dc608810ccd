"""The mixer's formulas behind its kernels' contracts: the fallback, and the yardstick for a kernel's first use."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import reduce
from torch import Tensor

from engram.kernels.gate import reference as gate
from engram.kernels.gate.plan import Statistics
from engram.kernels.mixer import contract as c
from engram.kernels.mixer import reference
from engram.kernels.shared.reference import fused_weight, weight_gradients


def score(spec: c.ScoreSpec, t: Any, s: Any) -> None:
    x, k, v = _scored_rows(spec, t, s)
    t.fused.copy_(fused_weight(t.weight_hidden, t.weight_embed, bool(s.shift), spec.real))
    t.taps.copy_(reference.taps_of(t.norm_weight, t.conv_weight, bool(s.shift), spec.real))
    dot, g, rstd_x, rstd_k = gate.statistics(x, k, t.fused, t.mask, s.eps, s.clamp)
    r = reference.gated_inverse_rms(g, v, t.mask, s.conv_eps)
    t.gate.copy_(g)
    t.scale.copy_(g * r)
    t.statistics.copy_(torch.stack([dot, rstd_x, rstd_k, r]))


def mix(spec: c.MixSpec, t: Any, s: Any) -> None:
    x = None if t.x is None else _streams(spec, t.x, t.gate, s.x_outer, s.x_inner, s.x_stream)
    out = reference.mix(x, _value(spec, t, s), t.gate, t.scale, t.taps, t.segment, spec.dilation)
    t.out.copy_(out.reshape(t.out.shape))


def mix_backward(spec: c.MixBackwardSpec, t: Any, s: Any) -> None:
    go = _streams(spec, t.grad_out, t.gate, s.grad_out_outer, s.grad_out_inner, s.grad_out_stream)
    v = _value(spec, t, s)
    part, terms, grad_taps = reference.mix_gradients(go, v, t.gate, t.scale, t.taps, t.segment, spec.dilation)
    t.grad_value_part.copy_(part)
    whole_tiles = F.pad(terms, (0, -spec.hidden_size % c.TILE))
    t.sums.copy_(reduce(whole_tiles, "... (tiles columns) -> ... tiles", "sum", columns=c.TILE))
    t.partial.zero_()[0].copy_(grad_taps)


def score_backward(spec: c.ScoreBackwardSpec, t: Any, s: Any) -> None:
    go, strides = t.grad_out, (s.grad_out_outer, s.grad_out_inner, s.grad_out_stream)
    go = None if go is None else _streams(spec, go, t.scale, *strides)
    dot, rstd_x, rstd_k, r = t.statistics
    scalars = Statistics(dot, t.scale / r, rstd_x, rstd_k), r, t.scale
    go_dot_v, grad_c = t.sums[:, :, s.past :].sum(-1)
    from_mix = t.grad_value_part[:, s.past :], go_dot_v, grad_c
    grad_x, grad_k, grad_v, grad_w = reference.score_gradients(
        go, _scored_rows(spec, t, s), t.fused, t.mask, scalars, from_mix, s.clamp, s.conv_eps
    )
    if t.grad_x is not None:
        t.grad_x.copy_(grad_x.reshape(t.grad_x.shape))
    t.grad_keys[..., : t.fused.numel()].copy_(grad_k.flatten(2))
    t.grad_value[..., s.grad_value_offset :].copy_(grad_v)
    t.partial.zero_()[0].copy_(grad_w)


def reduce_weights(spec: c.ReduceSpec, t: Any, s: Any) -> None:
    grads = (
        *weight_gradients(t.fused_partial.sum(0), t.weight_hidden, t.weight_embed, bool(s.shift)),
        *reference.conv_weight_gradients(t.taps_partial.sum(0), t.norm_weight, t.conv_weight, bool(s.shift)),
    )
    for target, grad in zip((t.grad_hidden, t.grad_embed, t.grad_norm, t.grad_conv), grads, strict=True):
        target.copy_(grad)


def _streams(spec: c.MixerSpec, tensor: Tensor, scalars: Tensor, *strides: int) -> Tensor:
    """A row for each of the `scalars`."""
    return tensor.as_strided((*scalars.shape, spec.hidden_size), (*strides, 1))


def _value(spec: c.MixerSpec, t: Any, s: Any) -> Tensor:
    shape, start = (*t.scale.shape[:2], spec.hidden_size), t.value.storage_offset() + s.value_offset
    return t.value.as_strided(shape, (s.value_outer, s.value_inner, 1), start)


def _scored_rows(spec: c.MixerSpec, t: Any, s: Any) -> tuple[Tensor, Tensor, Tensor]:
    x = _streams(spec, t.x, t.scale, s.x_outer, s.x_inner, s.x_stream)
    return x, _streams(spec, t.keys, t.scale, s.keys_outer, s.keys_inner, s.keys_stream), _value(spec, t, s)
