"""The gate's two kernels.

Token `t` starts at `(t // inner_tokens) * outer + (t % inner_tokens) * inner`. With these two axes, a sliced or
transposed batch needs no copy.
"""

from dataclasses import dataclass
from typing import Any

import torch

from engram.kernels.contract import FLOAT, INT, WRITE, Grid, Operand, Spec, compute_dtype

ROWS = "outer", "inner", "stream"
STREAMS = Operand("dtype", vectors=True, strides=ROWS)
VALUE = Operand("kv_dtype", vectors=True, strides=("offset", "outer", "inner"))


@dataclass(frozen=True)
class StreamsSpec(Spec):
    hidden_size: int
    hc_mult: int
    dtype: torch.dtype
    kv_dtype: torch.dtype

    @property
    def real(self) -> torch.dtype:
        return compute_dtype(self.dtype, self.kv_dtype)

    @property
    def token_size(self) -> int:
        return self.hc_mult * self.hidden_size


class Scored:
    """What a kernel takes that compares the streams with their keys."""

    x = STREAMS
    keys = Operand("kv_dtype", vectors=True, strides=ROWS)
    value = VALUE  # may be the same tensor as `keys`
    mask = Operand(torch.bool, flag="masked")  # [T]
    tokens = inner_tokens = INT
    clamp = FLOAT


@dataclass(frozen=True)
class GateSpec(StreamsSpec, Scored):
    residual: bool


@dataclass(frozen=True)
class GateForwardSpec(GateSpec):
    """The gate. A masked token copies the bits of `x` (zeros without the residual) and has zero statistics."""

    # None: `weight` is the fused weight. Otherwise the kernel forms it from the two weights, to the same bits,
    # which saves a launch.
    weight_dtype: torch.dtype | None = None

    weight = weight_embed = Operand("stored_weight_dtype", vectors=True)  # [H, D]
    out = Operand("dtype", WRITE, vectors=True, strides=ROWS)  # may be `x` itself
    dot = gate = rstd_x = rstd_k = Operand("real", WRITE, flag="save")  # [T, H]; all or none
    workers = INT  # at most this many; the result doesn't depend on it
    eps = shift = FLOAT

    @property
    def stored_weight_dtype(self) -> torch.dtype:
        return self.weight_dtype or self.real

    def grid(self, s: Any) -> Grid:
        return Grid(s.tokens, self.token_size, s.workers)


@dataclass(frozen=True)
class GateBackwardSpec(GateSpec):
    """The gate's gradients. A masked token copies the bits of `grad_out`, and its `x` and `kv` touch nothing."""

    grad_out = STREAMS
    weight = Operand("real", vectors=True)  # the fused weight
    dot = gate = rstd_x = rstd_k = Operand("real")
    grad_x = Operand("dtype", WRITE, vectors=True, flag="want_x")
    # A token's H rows are contiguous. The value's gradient may be in the same tensor.
    grad_keys = Operand("kv_dtype", WRITE, vectors=True, strides=("token",), flag="want_keys")
    grad_value = Operand("kv_dtype", WRITE, vectors=True, strides=("offset", "token"), flag="want_value")
    partial = Operand("real", WRITE, vectors=True, flag="want_weight")  # [workers, H, D], with zeros for an idle worker
    workers = INT  # any count from 1, also above the device's core count or the token count

    def grid(self, s: Any) -> Grid:
        return Grid(s.tokens, self.token_size, s.workers, idle_workers_write=True)
