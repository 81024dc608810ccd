"""The mixer's formulas in plain, differentiable PyTorch, and the same behind the contracts, which define the symbols.

`x`, `k` and `go` are `[B, S, H, D]`, `v` is `[B, S, D]`, scalars are `[B, S, H]` and `taps` is `[K, H, D]`. Where the
convolution reads them, `v`, `c` and `segment` have the history in front. Results come in the compute dtype.
"""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor

from engram.kernels.contract import compute_dtype
from engram.kernels.gate import reference as gate
from engram.kernels.gate.plan import Statistics
from engram.kernels.mixer import contract
from engram.kernels.mixer.plan import Inputs, Options
from engram.kernels.shared.reference import fused_weight, select, weight_gradients


def taps_of(norm_weight: Tensor, conv_weight: Tensor, zero_centered: bool, real: torch.dtype) -> Tensor:
    by_tap = rearrange(conv_weight.to(real), "(h d) 1 k -> k h d", h=norm_weight.shape[0])
    return by_tap * (norm_weight.to(real) + float(zero_centered))


def conv_weight_gradients(
    grad_taps: Tensor, norm_weight: Tensor, conv_weight: Tensor, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    by_tap = rearrange(conv_weight.to(grad_taps.dtype), "(h d) 1 k -> k h d", h=norm_weight.shape[0])
    grad_by_tap = grad_taps * (norm_weight.to(grad_taps.dtype) + float(zero_centered))
    return reduce(grad_taps * by_tap, "k h d -> h d", "sum"), rearrange(grad_by_tap, "k h d -> (h d) 1 k")


def gated_inverse_rms(g: Tensor, v: Tensor, mask: Tensor | None, conv_eps: float) -> Tensor:
    """`r`."""
    m = select(mask, v.to(g.dtype), 1).square().mean(-1, keepdim=True)
    return select(mask, 1 / (g * g * m + conv_eps).sqrt(), 0)


def own(tensor: Tensor, past: int) -> Tensor:
    """Without the history. A batched gradient can't take the slice `[:, 0:]`."""
    return tensor.narrow(1, past, tensor.shape[1] - past)


def convolve(n: Tensor, taps: Tensor, segment: Tensor | None, dilation: int) -> Tensor:
    seen = delayed(n, segment, len(taps), dilation)
    return sum((tap * each for tap, each in zip(taps[1:], seen[1:], strict=True)), taps[0] * seen[0])


def short_conv(u: Tensor, x: Tensor | None, n: Tensor, taps: Tensor, segment: Tensor | None, dilation: int) -> Tensor:
    """`x + u + SiLU(conv(n))`, `[B, S, H, D]`. `n`, which is `RMSNorm(u)`, and `segment` have the history in front."""
    out = u + F.silu(own(convolve(n, taps, segment, dilation), n.shape[1] - u.shape[1]))
    return (out if x is None else x + out).to(u.dtype)


def delayed(n: Tensor, segment: Tensor | None, kernel_size: int, dilation: int) -> list[Tensor]:
    """What each tap sees."""
    length = n.shape[1]
    seen = []
    for lag in range((kernel_size - 1) * dilation, -1, -dilation):
        linked = None if segment is None else F.pad(segment, (lag, 0)).narrow(1, 0, length) == segment
        seen.append(select(linked, F.pad(n, (0, 0, 0, 0, lag, 0)).narrow(1, 0, length), 0))
    return seen


def convolution_gradients(
    go: Tensor, n: Tensor, taps: Tensor, segment: Tensor | None, dilation: int, past: int = 0
) -> tuple[Tensor, Tensor]:
    """The gradients of `n` and `taps` in `SiLU(convolve(n, taps))[:, past:]`."""
    y = own(convolve(n, taps, segment, dilation), past)
    grad_y = go * torch.sigmoid(y) * (1 + y * torch.sigmoid(-y))
    seen = delayed(n, segment, len(taps), dilation)
    grad_taps = torch.stack([reduce(grad_y * own(each, past), "b s h d -> h d", "sum") for each in seen])
    backwards = F.pad(grad_y, (0, 0, 0, 0, past, 0)).flip(1)
    return convolve(backwards, taps, None if segment is None else segment.flip(1), dilation).flip(1), grad_taps


def mix(
    x: Tensor | None, v: Tensor, g: Tensor, c: Tensor, taps: Tensor, segment: Tensor | None, dilation: int
) -> Tensor:
    past, v = c.shape[1] - g.shape[1], _for_each_stream(v, c)
    y = convolve(c.unsqueeze(-1) * v, taps, segment, dilation)
    out = g.unsqueeze(-1) * own(v, past) + F.silu(own(y, past))
    return out if x is None else x.to(taps.dtype) + out


def mix_gradients(
    go: Tensor, v: Tensor, g: Tensor, c: Tensor, taps: Tensor, segment: Tensor | None, dilation: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`grad_value_part`, the terms `[2, B, past + S, H, D]` of the two sums, and `grad_taps`."""
    past, go, v = c.shape[1] - g.shape[1], go.to(taps.dtype), _for_each_stream(v, c)
    grad_n, grad_taps = convolution_gradients(go, c.unsqueeze(-1) * v, taps, segment, dilation, past)
    go, grad_n = select(c != 0, F.pad(go, (0, 0, 0, 0, past, 0)), 0), select(c != 0, grad_n, 0)
    terms = F.pad(g, (0, 0, past, 0)).unsqueeze(-1) * go + c.unsqueeze(-1) * grad_n
    return reduce(terms, "b s h d -> b s d", "sum"), torch.stack([go * v, grad_n * v]), grad_taps


def score_gradients(
    go: Tensor | None,
    rows: tuple[Tensor, Tensor, Tensor],
    w: Tensor,
    mask: Tensor | None,
    scalars: tuple[Statistics, Tensor, Tensor],
    from_mix: tuple[Tensor, Tensor, Tensor],
    clamp: float,
    conv_eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `x`, `k`, `v` and `w`.

    `rows` are `x`, `k` and `v`; `scalars` the gate's statistics, `r` and `c`; and `from_mix` is `grad_value_part` and
    the two sums, without the history. `go` is given for the residual.
    """
    x, k, v = (select(mask, each.to(w.dtype), 0) for each in rows)
    (stats, r, c), (grad_value_part, go_dot_v, grad_c) = scalars, (select(mask, each, 0) for each in from_mix)
    grad_g = go_dot_v + grad_c * (conv_eps * r * r) * r
    grad_v = grad_value_part - v * reduce(grad_c * c * c * c, "b s h -> b s 1", "sum") / v.shape[-1]
    grad_x, grad_k, grad_w = gate.score_gradients(grad_g, x, k, w, stats, clamp)
    return grad_x if go is None else select(mask, go.to(w.dtype) + grad_x, go.to(w.dtype)), grad_k, grad_v, grad_w


def _for_each_stream(v: Tensor, c: Tensor) -> Tensor:
    """`[B, past + S, H, D]`, with zeros where `c` is zero."""
    return select(c != 0, v.to(c.dtype).unsqueeze(-2).expand(*c.shape, -1), 0)


class Formula:
    """The whole mixer, for `torch.func`, second derivatives and portable exports.

    It holds what both directions need. A backward pass computes it again: a second derivative runs through it.
    """

    def __init__(self, inputs: Inputs, options: Options) -> None:
        self._inputs, self._options = inputs, options
        real, centered = compute_dtype(inputs.x.dtype, inputs.kv.dtype), options.zero_centered
        self._w = fused_weight(inputs.weight_hidden, inputs.weight_embed, centered, real)
        self._taps = taps_of(inputs.norm_weight, inputs.conv_weight, centered, real)
        x, k, v = self._rows = gate.as_streams(inputs.x, inputs.kv, inputs.value, self._w, 2)
        self._stats = gate.statistics(x, k, self._w, inputs.mask, options.eps, options.clamp)
        self._r = gated_inverse_rms(self._stats.gate, v, inputs.mask, options.conv_eps)
        c = self._c = self._stats.gate * self._r
        if inputs.past_value is not None and inputs.past_scale is not None:
            v, c = torch.cat([inputs.past_value, v], 1), torch.cat([inputs.past_scale, c], 1)
        self._mixed = v, self._stats.gate, c, self._taps, inputs.segment, options.dilation

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """The output, the gate and the scale."""
        x = self._inputs.x
        out = mix(self._rows[0] if self._options.residual else None, *self._mixed)
        return out.reshape(x.shape).to(x.dtype, copy=True), self._stats.gate.detach(), self._c

    def backward(self, grad_out: Tensor, grad_scale: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, options, past = self._inputs, self._options, self._inputs.past()
        go = grad_out.reshape(self._rows[0].shape)
        part, terms, grad_taps = mix_gradients(go, *self._mixed)
        go_dot_v, all_grad_c = terms.sum(-1).unbind()
        grad_c = own(all_grad_c, past) if grad_scale is None else own(all_grad_c, past) + grad_scale
        grad_x, grad_k, grad_v, grad_w = score_gradients(
            go if options.residual else None,
            self._rows,
            self._w,
            inputs.mask,
            (self._stats, self._r, self._c),
            (own(part, past), own(go_dot_v, past), grad_c),
            options.clamp,
            options.conv_eps,
        )
        grad_k = grad_k.reshape(*inputs.kv.shape[:2], self._w.numel())
        return (
            grad_x.reshape(inputs.x.shape),
            *((torch.cat([grad_k, grad_v], -1), None) if inputs.value is None else (grad_k, grad_v)),
            *weight_gradients(grad_w, inputs.weight_hidden, inputs.weight_embed, options.zero_centered),
            *conv_weight_gradients(grad_taps, inputs.norm_weight, inputs.conv_weight, options.zero_centered),
            *((None, None) if inputs.past_value is None else (part[:, :past], all_grad_c[:, :past])),
        )


def score_kernel(spec: contract.ScoreSpec, t: Any, s: Any) -> None:
    x, k, v = _scored_rows(spec, t, s)
    t.fused.copy_(fused_weight(t.weight_hidden, t.weight_embed, bool(s.shift), spec.real))
    t.taps.copy_(taps_of(t.norm_weight, t.conv_weight, bool(s.shift), spec.real))
    dot, g, rstd_x, rstd_k = gate.statistics(x, k, t.fused, t.mask, s.eps, s.clamp)
    r = gated_inverse_rms(g, v, t.mask, s.conv_eps)
    t.gate.copy_(g)
    t.scale.copy_(g * r)
    t.statistics.copy_(torch.stack([dot, rstd_x, rstd_k, r]))


def mix_kernel(spec: contract.MixSpec, t: Any, s: Any) -> None:
    x = None if t.x is None else _streams(spec, t.x, t.gate, s.x_outer, s.x_inner, s.x_stream)
    out = mix(x, _value(spec, t, s), t.gate, t.scale, t.taps, t.segment, spec.dilation)
    t.out.copy_(out.reshape(t.out.shape))


def mix_backward_kernel(spec: contract.MixBackwardSpec, t: Any, s: Any) -> None:
    go = _streams(spec, t.grad_out, t.gate, s.grad_out_outer, s.grad_out_inner, s.grad_out_stream)
    v = _value(spec, t, s)
    part, terms, grad_taps = mix_gradients(go, v, t.gate, t.scale, t.taps, t.segment, spec.dilation)
    t.grad_value_part.copy_(part)
    whole_tiles = F.pad(terms, (0, -spec.hidden_size % contract.TILE))
    t.sums.copy_(reduce(whole_tiles, "... (tiles columns) -> ... tiles", "sum", columns=contract.TILE))
    t.partial.zero_()[0].copy_(grad_taps)


def score_backward_kernel(spec: contract.ScoreBackwardSpec, t: Any, s: Any) -> None:
    go, strides = t.grad_out, (s.grad_out_outer, s.grad_out_inner, s.grad_out_stream)
    go = None if go is None else _streams(spec, go, t.scale, *strides)
    dot, rstd_x, rstd_k, r = t.statistics
    scalars = Statistics(dot, t.scale / r, rstd_x, rstd_k), r, t.scale
    go_dot_v, grad_c = t.sums[:, :, s.past :].sum(-1)
    from_mix = t.grad_value_part[:, s.past :], go_dot_v, grad_c
    grad_x, grad_k, grad_v, grad_w = score_gradients(
        go, _scored_rows(spec, t, s), t.fused, t.mask, scalars, from_mix, s.clamp, s.conv_eps
    )
    if t.grad_x is not None:
        t.grad_x.copy_(grad_x.reshape(t.grad_x.shape))
    t.grad_keys[..., : t.fused.numel()].copy_(grad_k.flatten(2))
    t.grad_value[..., s.grad_value_offset :].copy_(grad_v)
    t.partial.zero_()[0].copy_(grad_w)


def reduce_kernel(spec: contract.ReduceSpec, t: Any, s: Any) -> None:
    grads = (
        *weight_gradients(t.fused_partial.sum(0), t.weight_hidden, t.weight_embed, bool(s.shift)),
        *conv_weight_gradients(t.taps_partial.sum(0), t.norm_weight, t.conv_weight, bool(s.shift)),
    )
    for target, grad in zip((t.grad_hidden, t.grad_embed, t.grad_norm, t.grad_conv), grads, strict=True):
        target.copy_(grad)


def _streams(spec: contract.MixerSpec, tensor: Tensor, scalars: Tensor, *strides: int) -> Tensor:
    """A row for each of the `scalars`."""
    return tensor.as_strided((*scalars.shape, spec.hidden_size), (*strides, 1))


def _value(spec: contract.MixerSpec, t: Any, s: Any) -> Tensor:
    shape, start = (*t.scale.shape[:2], spec.hidden_size), t.value.storage_offset() + s.value_offset
    return t.value.as_strided(shape, (s.value_outer, s.value_inner, 1), start)


def _scored_rows(spec: contract.MixerSpec, t: Any, s: Any) -> tuple[Tensor, Tensor, Tensor]:
    x = _streams(spec, t.x, t.scale, s.x_outer, s.x_inner, s.x_stream)
    return x, _streams(spec, t.keys, t.scale, s.keys_outer, s.keys_inner, s.keys_stream), _value(spec, t, s)
