"""What the mixer takes, and its launches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from engram import validation
from engram.kernels.backends import devices
from engram.kernels.contract import compute_dtype, kernel_dtype
from engram.kernels.gate import plan as gate
from engram.kernels.gate.contract import StreamsSpec
from engram.kernels.mixer import blocks, contract
from engram.kernels.plan import Like, Plan

# A part of the tokens reads its neighbours' rows again, and writes a partial of K·H rows. This many make both small.
_TOKENS_PER_PARTIAL = 64
WEIGHTS = "weight_hidden", "weight_embed", "norm_weight", "conv_weight"
_WEIGHT_GRADIENTS = "grad_hidden", "grad_embed", "grad_norm", "grad_conv"


class Inputs(NamedTuple):
    x: Tensor  # [B, S, H, D] or [B, S, H·D]
    kv: Tensor  # [B, S, (H+1)·D]; or [B, S, H·D], the keys alone, when `value` is given
    value: Tensor | None  # [B, S, D]
    weight_hidden: Tensor  # this and the next two: [H, D]
    weight_embed: Tensor
    norm_weight: Tensor
    conv_weight: Tensor  # [H·D, 1, K], as in a depthwise `nn.Conv1d`
    past_value: Tensor | None = None  # [B, past, D]
    past_scale: Tensor | None = None  # [B, past, H]
    mask: Tensor | None = None  # [B, S]
    segment: Tensor | None = None  # [B, past + S]

    # Methods, because torch 2.10 can't compile a named tuple's properties.
    def weights(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.weight_hidden, self.weight_embed, self.norm_weight, self.conv_weight

    def past(self) -> int:
        return 0 if self.past_value is None else self.past_value.shape[1]


class Options(NamedTuple):
    eps: float
    clamp: float
    conv_eps: float
    dilation: int
    residual: bool
    zero_centered: bool
    workers: int


class Saved(NamedTuple):
    """What the forward pass gives beside its output. See `contract.ScoreSpec`."""

    gate: Tensor
    scale: Tensor
    statistics: Tensor
    fused: Tensor
    taps: Tensor


class Result(NamedTuple):
    """The output, and then the `Saved`. The formula leaves out those that only the backward kernels read."""

    out: Tensor
    gate: Tensor
    scale: Tensor
    statistics: Any = None
    fused: Any = None
    taps: Any = None


class Gradients(NamedTuple):
    """Of the `Inputs` that have one. `None` for one that is absent or not wanted."""

    x: Any
    kv: Tensor
    value: Any
    weight_hidden: Tensor
    weight_embed: Tensor
    norm_weight: Tensor
    conv_weight: Tensor
    past_value: Any
    past_scale: Any


def check_forward(t: Inputs, o: Options) -> None:
    validation.check_tensor("weight_embed", t.weight_embed)
    tokens = gate.check_tensors(t.x, t.kv, t.value, t.weight_hidden, t.weight_embed, t.mask)
    if len(tokens) != 2 or t.kv.ndim != 3:
        raise ValueError(f"kv must be [batch, tokens, width], but got {list(t.kv.shape)}")
    (batch, length), (hc_mult, width) = tokens, t.weight_hidden.shape
    device, real = t.x.device, compute_dtype(t.x.dtype, t.kv.dtype)
    validation.check_conv_weights(t.norm_weight, t.conv_weight, (hc_mult, width), device)
    if t.past_value is not None or t.past_scale is not None:
        validation.check_tensor("past_value", t.past_value)
        validation.check_exactly("past_value", t.past_value, device, t.kv.dtype, (batch, t.past(), width))
        validation.check_exactly("past_scale", t.past_scale, device, real, (batch, t.past(), hc_mult))
    validation.check_segment(t.segment, (batch, t.past() + length), device)
    validation.check_eps(o.eps)
    validation.check_eps(o.conv_eps)
    validation.check_clamp(o.clamp)
    validation.check_count("dilation", o.dilation, validation.MAX_DILATION)
    validation.check_num_cores("num_cores", o.workers)


def check_backward(grad_out: Tensor, grad_scale: Any, saved: Saved, t: Inputs, want_x: bool, o: Options) -> None:
    """A hook on saved tensors may have changed any of them."""
    check_forward(t, o)
    device, real = t.x.device, compute_dtype(t.x.dtype, t.kv.dtype)
    validation.check_exactly("grad_out", grad_out, device, t.x.dtype, t.x.shape)
    for name, tensor, shape in zip(Saved._fields, saved, _saved_shapes(t), strict=True):
        validation.check_exactly(name, tensor, device, real, shape)
    if grad_scale is not None:
        validation.check_exactly("grad_scale", grad_scale, device, real, saved.scale.shape)


def score_spec(t: Inputs) -> contract.ScoreSpec:
    (hc_mult, width), dtypes = t.weight_hidden.shape, (t.x.dtype, t.kv.dtype)
    weight_dtype = kernel_dtype(compute_dtype(*dtypes), *t.weights())
    return contract.ScoreSpec(width, hc_mult, *dtypes, t.conv_weight.shape[2], weight_dtype)


def sizes_of(spec: StreamsSpec) -> tuple[int, int, torch.dtype, torch.dtype]:
    return spec.hidden_size, spec.hc_mult, spec.dtype, spec.kv_dtype


def new_saved(p: Plan, spec: contract.ScoreSpec, t: Inputs) -> Saved:
    real = spec.real
    return Saved._make([p.empty(shape, real) for shape in _saved_shapes(t)])


def score(p: Plan, spec: contract.ScoreSpec, t: Inputs, o: Options, rows: dict[str, Any], saved: Saved) -> None:
    """`rows` is from `scored_rows`."""
    numbers = {"eps": o.eps, "clamp": o.clamp, "conv_eps": o.conv_eps, "shift": o.zero_centered, "workers": o.workers}
    p.launch(spec, **rows, **_weights(p, spec, t), **saved._asdict(), **numbers)


def scored_rows(p: Plan, spec: StreamsSpec, t: Inputs, x: tuple[Any, ...]) -> dict[str, Any]:
    """The arguments of `gate.contract.Scored`, but for `clamp`. `x` has its strides."""
    keys, (batch, length, _) = _streams(p, spec, t.kv), t.kv.shape
    kv, batch_stride, token_stride, _ = keys
    value = (kv, spec.token_size, batch_stride, token_stride) if t.value is None else _value(p.rows(t.value))
    mask = p.dense(p.flags(t.mask))
    return {"x": x, "keys": keys, "value": value, "mask": mask, "tokens": batch * length, "inner_tokens": length}


def forward(p: Plan, t: Inputs, o: Options) -> Result:
    first = score_spec(t)
    second = contract.MixSpec(*sizes_of(first), first.kernel_size, o.dilation, o.residual)
    out, saved = p.like(t.x), new_saved(p, first, t)
    if p.needs(t.x, first, second):
        rows = scored_rows(p, first, t, _streams(p, first, t.x))
        score(p, first, t, o, rows, saved)
        p.launch(second, x=rows["x"] if o.residual else None, out=out, **_convolved(p, t, o, rows["value"], saved))
    else:
        p.call(_zero, saved.fused, saved.taps)
    return Result(out, *saved)


def backward(
    p: Plan,
    grad_out: Tensor,
    grad_scale: Any,
    saved: Saved,
    t: Inputs,
    want_x: bool,
    o: Options,
    unrounded: bool = False,
) -> Gradients:
    """`grad_scale` comes from later calls, which took `saved.scale` as their history.

    With `unrounded`, the weights' gradients are in the compute dtype.
    """
    spec = score_spec(t)
    real, kernel_size = spec.real, spec.kernel_size
    first = contract.MixBackwardSpec(*sizes_of(spec), kernel_size, o.dilation)
    second = contract.ScoreBackwardSpec(*sizes_of(spec), o.residual)
    third = contract.ReduceSpec(kernel_size, spec.weight_dtype, real if unrounded else spec.weight_dtype)
    grads = p.like(t.x if want_x else None), p.like(t.kv), p.like(t.value)
    weight_grads = [p.like(each, third.grad_dtype) for each in t.weights()]
    past_grads = [p.like(t.past_value), p.like(t.past_scale)]
    if not p.needs(t.x, first, second, third):
        p.call(_zero, *weight_grads, *past_grads)
        return Gradients(*grads, *weight_grads, *past_grads)

    (batch, length, _), past, (hc_mult, width) = t.kv.shape, t.past(), t.weight_hidden.shape
    taps_partials = _count_taps_partials(first, p.device, o.workers, batch * length)
    fused_partials = min(o.workers, batch * length)
    part = p.empty((batch, past + length, width), real)
    sums = p.empty((2, batch, past + length, hc_mult, first.tiles), real)
    taps_partial = p.empty((taps_partials, kernel_size, hc_mult, width), real)
    fused_partial = p.empty((fused_partials, hc_mult, width), real)
    saved, go = Saved._make(map(p.dense, saved)), _streams(p, spec, grad_out)
    rows, between = scored_rows(p, spec, t, _streams(p, spec, t.x)), {"grad_value_part": part, "sums": sums}

    convolved = _convolved(p, t, o, rows["value"], saved)
    p.launch(first, grad_out=go, partial=taps_partial, partials=taps_partials, **convolved, **between)
    if grad_scale is not None:
        p.call(_add_scale_gradient, sums, grad_scale, past)

    given = rows | between | gate.gradients(spec, t.value, *grads)
    given |= {"fused": saved.fused, "scale": saved.scale, "statistics": saved.statistics, "partial": fused_partial}
    given |= {"past": past, "workers": fused_partials, "clamp": o.clamp, "conv_eps": o.conv_eps}
    p.launch(second, grad_out=go if o.residual else None, **given)

    given = _weights(p, spec, t) | dict(zip(_WEIGHT_GRADIENTS, weight_grads, strict=True))
    given |= {"fused_partial": fused_partial, "fused_partials": fused_partials, "size": spec.token_size}
    p.launch(third, taps_partial=taps_partial, taps_partials=taps_partials, shift=o.zero_centered, **given)
    if t.past_value is not None:
        p.call(_write_past_gradients, *past_grads, part, sums, past)
    return Gradients(*grads, *weight_grads, *past_grads)


def _saved_shapes(t: Inputs) -> list[tuple[int, ...]]:
    hc_mult, width = t.weight_hidden.shape
    scalars, taps = (*t.kv.shape[:2], hc_mult), (t.conv_weight.shape[2], hc_mult, width)
    return [scalars, scalars, (len(contract.STATISTICS), *scalars), (hc_mult, width), taps]


def _streams(p: Plan, spec: StreamsSpec, tensor: Tensor) -> tuple[Any, ...]:
    tensor = p.rows(tensor)
    return tensor, *tensor.stride()[:2], tensor.stride(2) if tensor.ndim == 4 else spec.hidden_size


def _value(tensor: Tensor) -> tuple[Any, ...]:
    return tensor, 0, *tensor.stride()[:2]


def _weights(p: Plan, spec: contract.ScoreSpec, t: Inputs) -> dict[str, Any]:
    return {name: p.dense(each, spec.weight_dtype) for name, each in zip(WEIGHTS, t.weights(), strict=True)}


def _convolved(p: Plan, t: Inputs, o: Options, value: tuple[Any, ...], saved: Saved) -> dict[str, Any]:
    """The arguments of `contract.ConvolvingSpec`, whose value and scale have the history in front."""
    (batch, length, _), past, scale = t.kv.shape, t.past(), saved.scale
    if t.past_value is not None and t.past_scale is not None:
        joined: list[Like] = [((batch, past + length, each.shape[2]), each.dtype) for each in (t.past_value, scale)]
        own, *_ = value
        values, scale = p.call(_after_history, t.past_value, own, t.past_scale, scale, gives=joined)
        value = _value(values)
    given = {"value": value, "gate": saved.gate, "scale": scale, "taps": saved.taps, "workers": o.workers}
    return given | {"segment": p.dense(t.segment, torch.int32), "batch": batch, "length": length, "past": past}


def _after_history(past_value: Tensor, kv: Tensor, past_scale: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    value = kv[..., -past_value.shape[2] :]
    return torch.cat([past_value, value], 1).contiguous(), torch.cat([past_scale, scale], 1).contiguous()


def _add_scale_gradient(sums: Tensor, grad_scale: Tensor, past: int) -> None:
    sums[1, :, past:, :, 0] += grad_scale


def _write_past_gradients(grad_value: Tensor, grad_scale: Tensor, part: Tensor, sums: Tensor, past: int) -> None:
    grad_value.copy_(part[:, :past])
    torch.sum(sums[1, :, :past], -1, out=grad_scale)


def _zero(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None:
            tensor.zero_()


def _count_taps_partials(spec: contract.MixBackwardSpec, device: torch.device, workers: int, tokens: int) -> int:
    if sms := devices.count_sms(device):
        most = min(workers, blocks.resident_partials(spec, sms))
    else:  # up to four workers share the columns of one partial, as long as each keeps four tiles
        most = -(-workers // min(max(spec.tiles // 4, 1), 4))
    return min(most, -(-tokens // _TOKENS_PER_PARTIAL))
