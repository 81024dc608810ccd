"""The reference behind the kernels' contracts: the fallback, and the yardstick for a kernel's first use."""

import functools
from typing import Any

import torch
from torch import Tensor

from engram.functional import reference
from engram.kernels import contracts
from engram.kernels.backend import Kernel


def find(spec: contracts.Spec, device: torch.device) -> Kernel:
    return functools.partial(_run, spec)


def _run(spec: contracts.Spec, tensors: Any, scalars: Any) -> None:
    with torch.no_grad():
        _KERNELS[type(spec)](spec, tensors, scalars)


def _fused_weight(spec: Any, t: contracts.FusedWeightTensors, s: contracts.FusedWeightScalars) -> None:
    t.fused.copy_(reference.fused_weight(t.weight_hidden, t.weight_embed, bool(s.shift), t.fused.dtype))


def _grad_weight_reduce(spec: Any, t: contracts.GradWeightReduceTensors, s: contracts.GradWeightReduceScalars) -> None:
    grads = reference.weight_gradients(t.partial.sum(0), t.weight_hidden, t.weight_embed, bool(s.shift))
    for target, grad in zip((t.grad_hidden, t.grad_embed), grads, strict=True):
        target.add_(grad) if s.accumulate else target.copy_(grad)


def _rows(spec: Any, s: Any, tensor: Tensor, outer: int, inner: int, stream: int | None, offset: int = 0) -> Tensor:
    """`[outer, inner, H, D]`, or `[outer, inner, D]` without a stream stride."""
    tokens = s.tokens // s.inner_tokens, s.inner_tokens
    start = tensor.storage_offset() + offset
    if stream is None:
        return tensor.as_strided((*tokens, spec.hidden_size), (outer, inner, 1), start)
    return tensor.as_strided((*tokens, spec.hc_mult, spec.hidden_size), (outer, inner, stream, 1), start)


def _gate_inputs(spec: Any, t: Any, s: Any) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    x = _rows(spec, s, t.x, s.x_outer, s.x_inner, s.x_stream)
    k = _rows(spec, s, t.keys, s.keys_outer, s.keys_inner, s.keys_stream)
    v = _rows(spec, s, t.value, s.value_outer, s.value_inner, None, s.value_offset)
    return x, k, v, None if t.mask is None else t.mask.view(x.shape[:2])


def _gate_forward(spec: Any, t: contracts.GateForwardTensors, s: contracts.GateForwardScalars) -> None:
    x, k, v, mask = _gate_inputs(spec, t, s)
    w = t.weight
    if t.weight_embed is not None:
        w = reference.fused_weight(w, t.weight_embed, bool(s.shift), contracts.compute_dtype(x.dtype, k.dtype))
    stats = reference.statistics(x, k, w, mask, s.eps, s.clamp)
    out = _rows(spec, s, t.out, s.out_outer, s.out_inner, s.out_stream)
    out.copy_(reference.gate_output(x, v, stats.gate, mask, spec.residual))
    for target, values in zip((t.dot, t.gate, t.rstd_x, t.rstd_k), stats, strict=True):
        _fill(target, values)


def _gate_backward(spec: Any, t: contracts.GateBackwardTensors, s: contracts.GateBackwardScalars) -> None:
    x, k, v, mask = _gate_inputs(spec, t, s)
    go = _rows(spec, s, t.grad_out, s.grad_out_outer, s.grad_out_inner, s.grad_out_stream)
    stats = reference.Statistics(*(each.view(x.shape[:3]) for each in (t.dot, t.gate, t.rstd_x, t.rstd_k)))
    grad_x, grad_k, grad_v, grad_w = reference.gate_gradients(
        go, x, k, v, t.weight, mask, stats, s.clamp, spec.residual
    )
    _fill(t.grad_x, grad_x)
    if t.grad_keys is not None:
        step = s.grad_keys_token
        _rows(spec, s, t.grad_keys, s.inner_tokens * step, step, spec.hidden_size).copy_(grad_k)
    if t.grad_value is not None:
        step = s.grad_value_token
        _rows(spec, s, t.grad_value, s.inner_tokens * step, step, None, s.grad_value_offset).copy_(grad_v)
    if t.partial is not None:
        t.partial.zero_()[0].copy_(grad_w)


def _conv_forward(spec: Any, t: contracts.ConvForwardTensors, s: contracts.ConvForwardScalars) -> None:
    t.rstd.copy_(reference.inverse_rms(t.u, s.eps, t.taps.dtype))
    t.out.copy_(reference.conv_output(t.u, t.x, t.taps, t.segment, t.rstd, s.past, spec.dilation))


def _conv_backward(spec: Any, t: contracts.ConvBackwardTensors, s: contracts.ConvBackwardScalars) -> None:
    grad_u, grad_taps = reference.conv_gradients(t.grad_out, t.u, t.taps, t.segment, t.rstd, spec.dilation)
    t.grad_u.copy_(grad_u)
    t.partial.zero_()[0].copy_(grad_taps)


def _fill(target: Tensor | None, values: Tensor) -> None:
    if target is not None:
        target.copy_(values.reshape(target.shape))


_KERNELS: dict[type, Any] = {
    contracts.FusedWeightSpec: _fused_weight,
    contracts.GateForwardSpec: _gate_forward,
    contracts.GateBackwardSpec: _gate_backward,
    contracts.GradWeightReduceSpec: _grad_weight_reduce,
    contracts.ConvForwardSpec: _conv_forward,
    contracts.ConvBackwardSpec: _conv_backward,
}
