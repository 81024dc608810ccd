"""What the gate takes, and its launches.

`kv` holds the keys and the value, or only the keys when `value` is given. `weight` is the fused weight unless
`weight_embed` is given. Statistics and the mask have the tokens' shape.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engram import validation
from engram.kernels.backends.interface import Kernel
from engram.kernels.contract import compute_dtype, kernel_dtype
from engram.kernels.gate.contract import GateBackwardSpec, GateForwardSpec, StreamsSpec
from engram.kernels.plan import Plan


class Inputs(NamedTuple):
    x: Tensor
    kv: Tensor
    value: Tensor | None
    weight: Tensor
    weight_embed: Tensor | None
    mask: Tensor | None


class Options(NamedTuple):
    eps: float
    clamp: float
    residual: bool
    zero_centered: bool
    workers: int


class Statistics(NamedTuple):
    """Each `[*, H]`, and zero for a masked token."""

    dot: Tensor
    gate: Tensor
    rstd_x: Tensor
    rstd_k: Tensor


class Result(NamedTuple):
    """The output, and then the `Statistics`, which are `None` in a call that saves none."""

    out: Tensor
    dot: Any = None
    gate: Any = None
    rstd_x: Any = None
    rstd_k: Any = None


class BackwardInputs(NamedTuple):
    grad_out: Tensor
    x: Tensor
    kv: Tensor
    value: Tensor | None
    weight: Tensor  # the fused weight
    mask: Tensor | None


class BackwardOptions(NamedTuple):
    clamp: float
    residual: bool
    wanted: Sequence[bool]  # the gradients of x, kv, value and the weight
    workers: int


def check_tensors(x: Any, kv: Any, value: Any, weight: Any, weight_embed: Any, mask: Any) -> tuple[int, ...]:
    """Return the tokens' shape."""
    validation.check_floats("hidden_states", x)
    device = x.device
    validation.check_weights(weight, weight_embed, device)
    hc_mult, width = weight.shape
    if value is None:
        validation.check_floats("kv", kv, device)
        shape = tuple(kv.shape)
        if shape[-1:] == ((hc_mult + 1) * width,):
            tokens = shape[:-1]
        elif shape[-2:] == (hc_mult + 1, width):
            tokens = shape[:-2]
        else:
            raise ValueError(
                f"kv must be [*, {(hc_mult + 1) * width}] or [*, {hc_mult + 1}, {width}], {hc_mult} keys and then the "
                f"value, but got {list(shape)}"
            )
    else:
        validation.check_floats("value", value, device)
        tokens = tuple(value.shape[:-1])
        validation.check_shape("value", value, (*tokens, width))
        validation.check_exactly("keys", kv, device, value.dtype, (*tokens, hc_mult, width), (*tokens, hc_mult * width))
    validation.check_shape("hidden_states", x, (*tokens, hc_mult, width), (*tokens, hc_mult * width))
    if mask is not None:
        validation.check_tensor("token_mask", mask, device)
        validation.check_shape("token_mask", mask, tokens)
        if mask.is_complex():
            raise TypeError(f"token_mask must be bool or hold 0 and 1, but got {mask.dtype}")
    return tokens


def check_forward(t: Inputs, o: Options) -> None:
    check_tensors(*t)
    validation.check_eps(o.eps)
    validation.check_clamp(o.clamp)
    validation.check_num_cores("num_cores", o.workers)


def check_backward(t: BackwardInputs, stats: Statistics, o: BackwardOptions) -> None:
    shape = *check_tensors(t.x, t.kv, t.value, t.weight, None, t.mask), len(t.weight)
    validation.check_exactly("grad_out", t.grad_out, t.x.device, t.x.dtype, t.x.shape)
    for name, tensor in zip(("dot", "gate_score", "rstd_x", "rstd_k"), stats, strict=True):
        validation.check_exactly(name, tensor, t.x.device, compute_dtype(t.x.dtype, t.kv.dtype), shape)
    validation.check_clamp(o.clamp)
    validation.check_num_cores("num_cores", o.workers)
    if len(o.wanted) != 4:
        raise ValueError(f"wanted must hold four flags, but got {o.wanted}")


def token_rank(t: Inputs) -> int:
    """How many leading axes count tokens. `hidden_states` can't tell: `[B, 1, D]` fits both of its forms."""
    if t.value is not None:
        return t.value.ndim - 1
    return t.kv.ndim - (2 if t.kv.shape[-1] == t.weight.shape[1] else 1)


def forward_spec(t: Inputs, o: Options) -> GateForwardSpec:
    (hc_mult, width), real = t.weight.shape, compute_dtype(t.x.dtype, t.kv.dtype)
    weight_dtype = None if t.weight_embed is None else kernel_dtype(real, t.weight, t.weight_embed)
    return GateForwardSpec(width, hc_mult, t.x.dtype, t.kv.dtype, o.residual, weight_dtype)


def forward(p: Plan, t: Inputs, o: Options, save: bool = True, in_place: bool = False) -> Result:
    """`in_place` needs an `x` with dense rows."""
    spec, tokens = forward_spec(t, o), t.x.shape[: token_rank(t)]
    out = t.x if in_place else p.like(t.x)
    stats = {name: p.empty((*tokens, spec.hc_mult), spec.real) if save else None for name in Statistics._fields}
    if p.needs(t.x, spec):
        dtype = spec.stored_weight_dtype
        given = {"weight": p.dense(t.weight, dtype), "weight_embed": p.dense(t.weight_embed, dtype), **stats}
        given |= {"eps": o.eps, "clamp": o.clamp, "shift": o.zero_centered, "workers": o.workers}
        _launch(p, spec, t, tokens, {"out": out}, given)
    return Result(out, **stats)


def backward(p: Plan, t: BackwardInputs, stats: Statistics, o: BackwardOptions) -> tuple[Any, ...]:
    """The gradients of `x`, `kv` and `value`, and the partials of the weight's; `None` where not wanted."""
    hc_mult, width = t.weight.shape
    spec = GateBackwardSpec(width, hc_mult, t.x.dtype, t.kv.dtype, o.residual)
    *want_inputs, want_weight = o.wanted
    grads = [p.like(each) if want else None for each, want in zip((t.x, t.kv, t.value), want_inputs, strict=True)]
    partial = p.empty((o.workers, hc_mult, width), spec.real) if want_weight else None
    if p.needs(t.x, spec):
        given = dict(zip(Statistics._fields, map(p.dense, stats), strict=True)) | gradients(spec, t.value, *grads)
        given |= {"weight": p.dense(t.weight, spec.real), "partial": partial, "clamp": o.clamp, "workers": o.workers}
        _launch(p, spec, t, stats.dot.shape[:-1], {"grad_out": p.rows(t.grad_out)}, given)
    elif partial is not None:
        p.call(Tensor.zero_, partial)
    return *grads, partial


def gradients(spec: StreamsSpec, value: Tensor | None, grad_x: Any, grad_kv: Any, grad_value: Any) -> dict[str, Any]:
    """As a backward kernel's operands."""
    keys_size, kv_size = spec.token_size, spec.token_size + spec.hidden_size
    if value is None:
        return {"grad_x": grad_x, "grad_keys": (grad_kv, kv_size), "grad_value": (grad_kv, keys_size, kv_size)}
    return {"grad_x": grad_x, "grad_keys": (grad_kv, keys_size), "grad_value": (grad_value, 0, spec.hidden_size)}


def _launch(p: Plan, spec: StreamsSpec, t: Any, tokens: Sequence[int], rows: dict[str, Any], given: Any) -> None:
    """`rows` has the operand that lies on the token axes beside those of `t`."""
    kv = p.rows(t.kv)
    rows |= {"x": p.rows(t.x), "keys": kv, "value": kv if t.value is None else p.rows(t.value)}
    first, inner_tokens, steps = _merge_token_axes(tokens, [each.stride() for each in rows.values()])
    for (name, each), step in zip(rows.items(), steps, strict=True):
        given[name] = each, *step, each.stride(-2) if each.ndim == len(tokens) + 2 else spec.hidden_size
    (*_, key_stream), (value, *value_steps, _) = given["keys"], given["value"]
    given["value"] = value, spec.hc_mult * key_stream if t.value is None else 0, *value_steps
    through = functools.partial(_launch_each, tokens[:first]) if first else None
    mask = p.dense(p.flags(t.mask))
    p.launch(spec, through, tokens=math.prod(tokens[first:]), inner_tokens=inner_tokens, mask=mask, **given)


def _merge_token_axes(shape: Sequence[int], strides: list[Any], first: int = 0) -> tuple[int, int, list[Any]]:
    """Merge the axes that every tensor steps through evenly, from the `first` on which two are enough.

    Return that axis, the size of the inner one, and each tensor's outer and inner stride.
    """
    axes: list[tuple[int, list[int]]] = []
    for axis in range(first, len(shape)):
        size, steps = shape[axis], [each[axis] for each in strides]
        if size == 1:
            continue
        if axes and axes[-1][1] == [size * step for step in steps]:
            size *= axes.pop()[0]
        axes.append((size, steps))
    if len(axes) > 2:
        return _merge_token_axes(shape, strides, first + 1)
    (_, outer), (inner_tokens, inner) = [(1, [0] * len(strides))] * (2 - len(axes)) + axes
    return first, inner_tokens, list(zip(outer, inner, strict=True))


def _launch_each(leading: Sequence[int], kernel: Kernel, tensors: Any, scalars: Any) -> None:
    """One launch for each index of the token axes that could not be merged."""
    whole = "weight", "weight_embed", "partial"
    by_token = {name: each for name, each in tensors._asdict().items() if each is not None and name not in whole}
    partial = getattr(tensors, "partial", None)
    total = None if partial is None else torch.zeros_like(partial)
    for index in itertools.product(*map(range, leading)):
        kernel(tensors._replace(**{name: each[index] for name, each in by_token.items()}), scalars)
        if total is not None:
            total += tensors.partial
    if total is not None:
        tensors.partial.copy_(total)
