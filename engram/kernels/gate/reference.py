"""The gate's formulas in plain, differentiable PyTorch, and the same behind the kernels' contracts.

Shapes: `x`, `k` and `go` are `[*, H, D]`, `v` is `[*, D]`, `w` is `[H, D]` and `mask` is `[*]`. Results come in the
dtype of `w`, which is the compute dtype.
"""

from typing import Any

import torch
from einops import reduce
from torch import Tensor

from engram.kernels.contract import compute_dtype
from engram.kernels.gate import contract as c
from engram.kernels.gate.plan import BackwardInputs, BackwardOptions, Inputs, Options, Statistics, token_rank
from engram.kernels.shared.reference import fused_weight, inverse_rms, select


def statistics(x: Tensor, k: Tensor, w: Tensor, mask: Tensor | None, eps: float, clamp: float) -> Statistics:
    # Masked rows become ones, not zeros, so that their derivatives are finite before they are dropped.
    x, k = select(mask, x.to(w.dtype), 1), select(mask, k.to(w.dtype), 1)
    dot = (x * w * k).sum(-1)
    rstd_x, rstd_k = inverse_rms(x, eps, w.dtype), inverse_rms(k, eps, w.dtype)
    z = dot * rstd_x * rstd_k * x.shape[-1] ** -0.5
    g = torch.sigmoid(z.sign() * z.abs().clamp_min(clamp).sqrt())
    return Statistics(*(select(mask, each, 0) for each in (dot, g, rstd_x, rstd_k)))


def output(x: Tensor, v: Tensor, g: Tensor, mask: Tensor | None, residual: bool) -> Tensor:
    """In the dtype of `x`."""
    gated = g.unsqueeze(-1) * select(mask, v.to(g.dtype), 0).unsqueeze(-2)
    return select(mask, (x.to(g.dtype) + gated).to(x.dtype), x) if residual else gated.to(x.dtype)


def score_gradients(
    grad_g: Tensor, x: Tensor, k: Tensor, w: Tensor, stats: Statistics, clamp: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x`, `k` and `w`, given the gate's, `[*, H]`. Masked rows of `x` and `k` must be zero."""
    width = x.shape[-1]
    grad_g, dot, _, rstd_x, rstd_k = (each.unsqueeze(-1) for each in (grad_g, *stats))
    z = dot * rstd_x * rstd_k * width**-0.5
    root = z.abs().clamp_min(clamp).sqrt()
    grad_z = torch.where(z.abs() < clamp, 0, grad_g * torch.sigmoid(root) * torch.sigmoid(-root) / (2 * root))
    beta = grad_z * rstd_x * rstd_k * width**-0.5
    grad_x = beta * w * k - grad_z * z / width * rstd_x * rstd_x * x
    grad_k = beta * w * x - grad_z * z / width * rstd_k * rstd_k * k
    return grad_x, grad_k, reduce(beta * x * k, "... h d -> h d", "sum")


def gradients(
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
    passed = go.to(w.dtype)
    go, x, k, v = (select(mask, each.to(w.dtype), 0) for each in (go, x, k, v))
    grad_g = reduce(go * v.unsqueeze(-2), "... h d -> ... h", "sum")
    grad_v = reduce(go * stats.gate.unsqueeze(-1), "... h d -> ... d", "sum")
    grad_x, grad_k, grad_w = score_gradients(grad_g, x, k, w, stats, clamp)
    return select(mask, passed + grad_x, passed) if residual else grad_x, grad_k, grad_v, grad_w


def as_streams(x: Tensor, kv: Tensor, value: Tensor | None, w: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """Bring any accepted form of the gate's inputs, with `rank` token axes, to `x`, `k` and `v`."""
    hc_mult, width = w.shape
    tokens = x.shape[:rank]
    if value is None:
        kv = kv.reshape(*tokens, hc_mult + 1, width)
        kv, value = kv[..., :hc_mult, :], kv[..., hc_mult, :]
    return x.reshape(*tokens, hc_mult, width), kv.reshape(*tokens, hc_mult, width), value


def forward(t: Inputs, o: Options) -> tuple[Tensor, ...]:
    """This and the next give what their plans do."""
    real = compute_dtype(t.x.dtype, t.kv.dtype)
    w = t.weight.to(real) if t.weight_embed is None else fused_weight(t.weight, t.weight_embed, o.zero_centered, real)
    x, k, v = as_streams(t.x, t.kv, t.value, w, token_rank(t))
    stats = statistics(x, k, w, t.mask, o.eps, o.clamp)
    out = output(x, v, stats.gate, t.mask, o.residual)
    return out.reshape(t.x.shape).contiguous(), *[each.detach() for each in stats]


def backward(t: BackwardInputs, stats: Statistics, o: BackwardOptions) -> tuple[Tensor | None, ...]:
    w = t.weight.to(stats.dot.dtype)
    x, k, v = as_streams(t.x, t.kv, t.value, w, stats.dot.dim() - 1)
    grad_x, grad_kv, grad_v, grad_w = gradients(t.grad_out.reshape(x.shape), x, k, v, w, t.mask, stats, *o[:2])
    if t.value is None:
        grad_kv = torch.cat([grad_kv, grad_v.unsqueeze(-2)], -2)
    grad_x, grad_kv = grad_x.reshape(t.x.shape), grad_kv.reshape(t.kv.shape)
    grads = grad_x.to(x.dtype), grad_kv.to(k.dtype), grad_v.to(k.dtype), grad_w.unsqueeze(0)
    return tuple([grad if want else None for grad, want in zip(grads, o.wanted, strict=True)])


def forward_kernel(spec: c.GateForwardSpec, t: Any, s: Any) -> None:
    x, k, v, mask = _inputs(spec, t, s)
    w = t.weight if t.weight_embed is None else fused_weight(t.weight, t.weight_embed, bool(s.shift), spec.real)
    stats = statistics(x, k, w, mask, s.eps, s.clamp)
    _rows(spec, s, t.out, s.out_outer, s.out_inner, s.out_stream).copy_(output(x, v, stats.gate, mask, spec.residual))
    for target, values in zip((t.dot, t.gate, t.rstd_x, t.rstd_k), stats, strict=True):
        _fill(target, values)


def backward_kernel(spec: c.GateBackwardSpec, t: Any, s: Any) -> None:
    x, k, v, mask = _inputs(spec, t, s)
    go = _rows(spec, s, t.grad_out, s.grad_out_outer, s.grad_out_inner, s.grad_out_stream)
    stats = Statistics(*(each.view(x.shape[:3]) for each in (t.dot, t.gate, t.rstd_x, t.rstd_k)))
    grad_x, grad_k, grad_v, grad_w = gradients(go, x, k, v, t.weight, mask, stats, s.clamp, spec.residual)
    _fill(t.grad_x, grad_x)
    if t.grad_keys is not None:
        step = s.grad_keys_token
        _rows(spec, s, t.grad_keys, s.inner_tokens * step, step, spec.hidden_size).copy_(grad_k)
    if t.grad_value is not None:
        step = s.grad_value_token
        _rows(spec, s, t.grad_value, s.inner_tokens * step, step, None, s.grad_value_offset).copy_(grad_v)
    if t.partial is not None:
        t.partial.zero_()[0].copy_(grad_w)


def _rows(
    spec: c.GateSpec, s: Any, tensor: Tensor, outer: int, inner: int, stream: int | None, offset: int = 0
) -> Tensor:
    """`[outer, inner, H, D]`, or `[outer, inner, D]` without a stream stride."""
    tokens = s.tokens // s.inner_tokens, s.inner_tokens
    start = tensor.storage_offset() + offset
    if stream is None:
        return tensor.as_strided((*tokens, spec.hidden_size), (outer, inner, 1), start)
    return tensor.as_strided((*tokens, spec.hc_mult, spec.hidden_size), (outer, inner, stream, 1), start)


def _inputs(spec: c.GateSpec, t: Any, s: Any) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    x = _rows(spec, s, t.x, s.x_outer, s.x_inner, s.x_stream)
    k = _rows(spec, s, t.keys, s.keys_outer, s.keys_inner, s.keys_stream)
    v = _rows(spec, s, t.value, s.value_outer, s.value_inner, None, s.value_offset)
    return x, k, v, None if t.mask is None else t.mask.view(x.shape[:2])


def _fill(target: Tensor | None, values: Tensor) -> None:
    if target is not None:
        target.copy_(values.reshape(target.shape))
