"""What each kernel is built for and called with. Every back end implements these six kernels.

A *spec* holds what is fixed at build time. A call passes two named tuples, *tensors* and *scalars*.

- The *compute dtype* is fp32, or fp64 when an activation is fp64 (CPU only).
- Strides and offsets count elements from `tensor.data_ptr()`, need 64 bits, and may be zero. The last axis always has
  stride 1. A tensor that has no stride scalars is contiguous. Nothing is aligned beyond its element size.
- Token `t` starts at `(t // inner_tokens) * outer + (t % inner_tokens) * inner`: two token axes let a sliced or
  transposed batch run without a copy.
- An optional tensor is `None` exactly when its flag is 0.
- Outputs arrive uninitialised. There is always at least one token.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


def compute_dtype(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


@dataclass(frozen=True)
class FusedWeightSpec:
    """`fused = (weight_hidden + shift) * (weight_embed + shift)`."""

    weight_dtype: torch.dtype


class FusedWeightTensors(NamedTuple):
    weight_hidden: Tensor
    weight_embed: Tensor
    fused: Tensor  # compute dtype


class FusedWeightScalars(NamedTuple):
    size: int  # H·D
    shift: float  # 1 for zero-centred weights, else 0


@dataclass(frozen=True)
class GateForwardSpec:
    """The gate. A masked token copies the bits of `x` (zeros without the residual) and has zero statistics."""

    hidden_size: int
    hc_mult: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    residual: bool
    # None: `weight` is the fused weight. Otherwise the kernel forms it from the two weights, to the same bits,
    # which saves a launch.
    weight_dtype: torch.dtype | None = None


class GateForwardTensors(NamedTuple):
    x: Tensor
    keys: Tensor
    value: Tensor  # may be the same tensor as `keys`
    weight: Tensor  # [H, D]
    weight_embed: Tensor | None  # given when the spec has a `weight_dtype`
    mask: Tensor | None  # [T] bool; flag `masked`
    out: Tensor  # may be `x` itself
    dot: Tensor | None  # this and the next three: [T, H] in the compute dtype; flag `save`
    gate: Tensor | None
    rstd_x: Tensor | None
    rstd_k: Tensor | None


class GateForwardScalars(NamedTuple):
    tokens: int
    inner_tokens: int
    x_outer: int
    x_inner: int
    x_stream: int
    keys_outer: int
    keys_inner: int
    keys_stream: int
    value_offset: int
    value_outer: int
    value_inner: int
    out_outer: int
    out_inner: int
    out_stream: int
    masked: int
    save: int
    workers: int  # at most this many; the result doesn't depend on it
    eps: float
    clamp: float
    shift: float


@dataclass(frozen=True)
class GateBackwardSpec:
    """The gate's gradients. A masked token copies the bits of `grad_out`, and its `x` and `kv` touch nothing."""

    hidden_size: int
    hc_mult: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    residual: bool


class GateBackwardTensors(NamedTuple):
    grad_out: Tensor
    x: Tensor
    keys: Tensor
    value: Tensor
    weight: Tensor  # the fused weight
    mask: Tensor | None
    dot: Tensor
    gate: Tensor
    rstd_x: Tensor
    rstd_k: Tensor
    grad_x: Tensor | None  # flag `want_x`
    grad_keys: Tensor | None  # flag `want_keys`; a token's H rows are contiguous
    grad_value: Tensor | None  # flag `want_value`; may be the same tensor as `grad_keys`
    partial: Tensor | None  # flag `want_weight`; [workers, H, D] in the compute dtype, zeros for an idle worker


class GateBackwardScalars(NamedTuple):
    tokens: int
    inner_tokens: int
    grad_out_outer: int
    grad_out_inner: int
    grad_out_stream: int
    x_outer: int
    x_inner: int
    x_stream: int
    keys_outer: int
    keys_inner: int
    keys_stream: int
    value_offset: int
    value_outer: int
    value_inner: int
    grad_keys_token: int  # the stride between tokens
    grad_value_offset: int
    grad_value_token: int
    masked: int
    want_x: int
    want_keys: int
    want_value: int
    want_weight: int
    workers: int  # any count from 1, also above the device's core count or the token count
    clamp: float


@dataclass(frozen=True)
class GradWeightReduceSpec:
    """Sums the partials in a fixed order, and multiplies the sum by each weight's (shifted) partner."""

    weight_dtype: torch.dtype


class GradWeightReduceTensors(NamedTuple):
    partial: Tensor  # [partials, H, D]
    weight_hidden: Tensor
    weight_embed: Tensor
    grad_hidden: Tensor  # this and the next: compute dtype
    grad_embed: Tensor


class GradWeightReduceScalars(NamedTuple):
    size: int
    partials: int
    accumulate: int  # 1 adds to the gradients, 0 overwrites them
    shift: float


@dataclass(frozen=True)
class ConvForwardSpec:
    """The short convolution over `u`, `[B, past + S, H, D]`, whose first `past` tokens are history and get no output.

        n[t]   = u[t] · rstd[t]                    rstd = (mean_d u² + eps)^-½, per stream
        y[t]   = sum_k taps[k] · n[t - (K-1-k) · dilation]
        out[t] = x[t] + u[t] + SiLU(y[t])          (no `x` without the residual)

    `taps` is the convolution's weight times the norm's. A term is left out (selected, not multiplied by zero) when its
    token lies before the start or has another `segment` than token `t`.
    """

    hidden_size: int
    hc_mult: int
    kernel_size: int  # K, 1 to 8
    dilation: int  # 1 to 8
    dtype: torch.dtype  # of `u`, `x` and `out`
    residual: bool


class ConvForwardTensors(NamedTuple):
    u: Tensor
    x: Tensor | None  # [B, S, H, D]; given when the spec has the residual
    taps: Tensor  # [K, H, D], compute dtype
    segment: Tensor | None  # [B, past + S] int32; flag `packed`
    out: Tensor  # [B, S, H, D]
    rstd: Tensor  # [B, past + S, H], compute dtype; written for every token


class ConvForwardScalars(NamedTuple):
    batch: int
    length: int  # S
    past: int
    x_outer: int  # the stride of B
    x_inner: int  # the stride of S
    x_stream: int
    packed: int
    workers: int  # at most this many; the result doesn't depend on it
    eps: float


@dataclass(frozen=True)
class ConvBackwardSpec:
    """The convolution's gradients, with `y` recomputed. There is no history here: callers pad `grad_out` instead.

    grad_y[t]    = grad_out[t] · SiLU'(y[t])
    grad_n[t]    = sum_k taps[k] · grad_y[t + (K-1-k) · dilation]
    grad_u[t]    = grad_out[t] + rstd · grad_n - u · rstd³ · mean_d(grad_n · u)
    grad_taps[k] = sum_t grad_y[t] · n[t - (K-1-k) · dilation]
    """

    hidden_size: int
    hc_mult: int
    kernel_size: int
    dilation: int
    dtype: torch.dtype


class ConvBackwardTensors(NamedTuple):
    grad_out: Tensor  # [B, S, H, D]
    u: Tensor  # [B, S, H, D]
    taps: Tensor
    segment: Tensor | None
    rstd: Tensor
    grad_u: Tensor
    partial: Tensor  # [workers, K, H, D], compute dtype; `grad_taps` is their sum


class ConvBackwardScalars(NamedTuple):
    batch: int
    length: int
    packed: int
    workers: int  # any count from 1; `grad_u` doesn't depend on it


Spec = FusedWeightSpec | GateForwardSpec | GateBackwardSpec | GradWeightReduceSpec | ConvForwardSpec | ConvBackwardSpec

# The tensors and the scalars that go with each spec.
ARGUMENTS: dict[type, tuple[Any, Any]] = {
    FusedWeightSpec: (FusedWeightTensors, FusedWeightScalars),
    GateForwardSpec: (GateForwardTensors, GateForwardScalars),
    GateBackwardSpec: (GateBackwardTensors, GateBackwardScalars),
    GradWeightReduceSpec: (GradWeightReduceTensors, GradWeightReduceScalars),
    ConvForwardSpec: (ConvForwardTensors, ConvForwardScalars),
    ConvBackwardSpec: (ConvBackwardTensors, ConvBackwardScalars),
}


def tensor_dtypes(spec: Spec) -> dict[str, torch.dtype]:
    """The dtype of each of a spec's tensors, in order, where the compute dtype is fp32."""
    groups = {
        "dtype": ("x", "u", "out", "grad_out", "grad_x", "grad_u"),
        "kv_dtype": ("keys", "value", "grad_keys", "grad_value"),
        "weight_dtype": ("weight", "weight_hidden", "weight_embed"),
    }
    dtypes = {name: getattr(spec, field, None) for field, names in groups.items() for name in names}
    dtypes |= {"mask": torch.bool, "segment": torch.int32}
    return {name: dtypes.get(name) or torch.float32 for name in ARGUMENTS[type(spec)][0]._fields}
