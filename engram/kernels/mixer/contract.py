"""The mixer's five kernels: the gate and the short convolution in one, without the gated value `u = g·v`.

With `m = mean_d v²`, `RMSNorm(u)` is `c·v` for the scalar `c = g·r`, where `r = (g²·m + conv_eps)^-½`. So

    y[t]   = sum_j taps[j] · c[t - lag_j] · v[t - lag_j]          lag_j = (K-1-j) · dilation
    out[t] = x[t] + g[t]·v[t] + SiLU(y[t])                        (no `x` without the residual)

Forward is `score` and `mix`. Backward is `mix_backward`, `score_backward` and `reduce`.

A batch is `[B, S]`, with the strides `outer` and `inner`. The convolution may see `past` more tokens in front of each
sequence, which are history and get no output. Two kinds of term are left out, by selecting and not by multiplying with
zero, so that a NaN stays where it is:

- all that holds the `v` of a token and stream whose `c` is zero, as a masked token's is;
- a tap's term whose token lies before the start, or has another `segment`. Segments never decrease along a sequence.
"""

from dataclasses import dataclass
from typing import Any

import torch

from engram.kernels.contract import FLOAT, INT, WRITE, Grid, Operand, Spec, compute_dtype
from engram.kernels.gate.contract import STREAMS, VALUE, Scored, StreamsSpec

# `mix_backward` sums over this many columns at a time, so that workers can take columns apart.
TILE = 128
# The planes of `statistics`, `[4, B, S, H]`. They, `gate` and `scale` are zero for a masked token.
STATISTICS = ("dot", "rstd_x", "rstd_k", "r")


@dataclass(frozen=True)
class MixerSpec(StreamsSpec):
    @property
    def tiles(self) -> int:
        return -(-self.hidden_size // TILE)


@dataclass(frozen=True)
class ScoreSpec(MixerSpec, Scored):
    """Each token's scalars. On the way it multiplies the weights for the other kernels, which saves a launch."""

    kernel_size: int  # K, 1 to 8
    weight_dtype: torch.dtype

    weight_hidden = weight_embed = Operand("weight_dtype", vectors=True)  # [H, D]
    norm_weight = conv_weight = Operand("weight_dtype")  # [H, D] and [H, D, K]
    gate = scale = statistics = Operand("real", WRITE)  # g and c are [B, S, H]
    fused = Operand("real", WRITE, vectors=True)  # [H, D]: (weight_hidden + shift) · (weight_embed + shift)
    taps = Operand("real", WRITE)  # [K, H, D]: conv_weight · (norm_weight + shift)
    workers = INT  # at most this many; the results don't depend on it
    eps = conv_eps = shift = FLOAT

    def grid(self, s: Any) -> Grid:
        return Grid(s.tokens, self.token_size, s.workers)


@dataclass(frozen=True)
class ConvolvingSpec(MixerSpec):
    kernel_size: int
    dilation: int  # 1 to 8

    value = VALUE  # [B, past + S, D]
    gate = Operand("real")  # [B, S, H]
    scale = Operand("real")  # [B, past + S, H]
    taps = Operand("real", vectors=True)
    segment = Operand(torch.int32, flag="packed")  # [B, past + S]
    batch = length = past = INT
    workers = INT  # at most this many; no result depends on it


@dataclass(frozen=True)
class MixSpec(ConvolvingSpec):
    """The output."""

    residual: bool

    x = STREAMS  # given with the residual
    out = Operand("dtype", WRITE, vectors=True)  # [B, S, H, D]

    def grid(self, s: Any) -> Grid:
        return Grid(s.batch * s.length * self.hc_mult, self.hidden_size, s.workers)


class MixBackwardSpec(ConvolvingSpec):
    """All of the backward pass that needs no sum over a whole row. It computes `y` again.

    grad_y[t]       = go[t] · SiLU'(y[t])
    grad_n[t]       = sum_j taps[j] · grad_y[t + lag_j]
    grad_taps[j]    = sum_t grad_y[t] · c[t - lag_j] · v[t - lag_j]
    grad_c          = sum_d grad_n · v
    grad_value_part = sum_h (g·go + c·grad_n)

    A token and stream whose `c` is zero has zero sums, and no term in `grad_value_part`.
    """

    grad_out = STREAMS  # [B, S, H, D]; it counts as zero for the history
    grad_value_part = Operand("real", WRITE, vectors=True)  # [B, past + S, D]
    sums = Operand("real", WRITE)  # [2, B, past + S, H, tiles]: each tile's share of `sum_d go·v`, then of `grad_c`
    partial = Operand("real", WRITE, vectors=True)  # [partials, K, H, D]; `grad_taps` is their sum
    partials = INT  # each sums a part of the tokens; no other result depends on their count

    def grid(self, s: Any) -> Grid:
        rows = s.batch * (s.past + s.length) * self.hc_mult
        return Grid(s.partials * self.tiles, rows // s.partials * TILE, s.workers)


@dataclass(frozen=True)
class ScoreBackwardSpec(MixerSpec, Scored):
    """The gate's gradients from `grad_g`, as in `GateBackwardSpec`, and the rest of the value's.

        grad_g = sum_d go·v + grad_c · conv_eps · r³
        grad_v = grad_value_part - v · sum_h grad_c · c³ / D

    A masked token's `grad_x` has the bits of `grad_out` (zeros without the residual), and its other gradients are zero.
    """

    residual: bool

    grad_out = STREAMS  # given with the residual
    fused = grad_value_part = Operand("real", vectors=True)
    scale = statistics = sums = Operand("real")  # only `sums` and `grad_value_part` have the `past` tokens in front
    grad_x = Operand("dtype", WRITE, vectors=True, flag="want_x")
    grad_keys = Operand("kv_dtype", WRITE, vectors=True, strides=("token",))
    grad_value = Operand("kv_dtype", WRITE, vectors=True, strides=("offset", "token"))
    partial = Operand("real", WRITE, vectors=True)  # [workers, H, D], of the fused weight's gradient
    past = INT
    workers = INT  # from 1 to `tokens`; only `partial` depends on it
    conv_eps = FLOAT

    def grid(self, s: Any) -> Grid:
        return Grid(s.tokens, self.token_size, s.workers, idle_workers_write=True)


@dataclass(frozen=True)
class ReduceSpec(Spec):
    """Sums both kinds of partial in a fixed order, and gives each of the four weights its gradient."""

    kernel_size: int
    weight_dtype: torch.dtype
    grad_dtype: torch.dtype  # the weights' own, or the compute dtype

    fused_partial = Operand("real")  # [fused_partials, H, D]
    taps_partial = Operand("real")  # [taps_partials, K, H, D]
    weight_hidden = weight_embed = norm_weight = conv_weight = Operand("weight_dtype")
    grad_hidden = grad_embed = grad_norm = grad_conv = Operand("grad_dtype", WRITE)
    size = INT  # H·D
    fused_partials = taps_partials = INT
    shift = FLOAT

    @property
    def real(self) -> torch.dtype:
        return compute_dtype(self.weight_dtype)

    def grid(self, s: Any) -> Grid:
        return Grid(s.size, self.kernel_size + 1)
