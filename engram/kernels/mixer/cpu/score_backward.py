"""The gate's gradients, and the rest of the value's, for one worker's tokens. Each row is read once."""

from typing import Any

import tilelang.cpu.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cpu.simd import (
    STREAMING_BYTES,
    Rows,
    fma,
    prefetch_each,
    scalar_type,
    share,
    sweep,
    tokens_of,
)
from engram.kernels.backends.scalars import once
from engram.kernels.gate.cpu.steps import stream_gradients, write_coefficients
from engram.kernels.mixer import formulas
from engram.kernels.mixer.contract import TILE, ScoreBackwardSpec
from engram.kernels.shared.cpu import pass_through


@T.macro
def _value_gradient(d: Expr, n: Expr, grad_vs: Rows, parts: Rows, factor: Expr, vs: Rows, upcoming: Any) -> None:
    prefetch_each(d, upcoming)
    grad_vs.store(d, n, fma(factor, vs.load(d, n), parts.load(d, n)))


@T.macro
def score_backward(spec: ScoreBackwardSpec, a: Any) -> None:
    H, real = spec.hc_mult, spec.real
    scalar = scalar_type(real)
    totals = T.alloc_local((2,), scalar)  # sum_d go·v, grad_c
    decay = T.alloc_local((1,), scalar)
    cs = T.alloc_local((H, 3), scalar)
    width, tiles = T.cast(a.D, scalar), once(T.ceildiv(a.D, TILE))
    with_history = once(a.tokens + T.truncdiv(a.tokens, a.inner_tokens) * a.past)
    streaming = a.tokens * a.D * (H * spec.dtype.itemsize) > STREAMING_BYTES
    ws, grad_ws = Rows(real, real, a.fused, 0, a.D), Rows(real, real, a.partial, a.worker * H * a.D, a.D)
    grad_ws.clear(H * a.D)
    parts = Rows(real, real, a.grad_value_part, 0, a.D)
    all_gos = tokens_of(spec, a, "grad_out")
    all_xs = tokens_of(spec, a, "x")
    all_ks = tokens_of(spec, a, "keys")
    all_vs = tokens_of(spec, a, "value")
    first, last = share(a.tokens, a.worker, a.workers)
    for t in T.serial(first, last):
        gos = all_gos[t]
        grad_xs = Rows(real, spec.dtype, a.grad_x, t * H * a.D, a.D, streaming)
        grad_ks = Rows(real, spec.kv_dtype, a.grad_keys, t * a.grad_keys_token, a.D, streaming)
        grad_vs = Rows(real, spec.kv_dtype, a.grad_value, a.grad_value_offset + t * a.grad_value_token, 0, streaming)
        if a.masked == 0 or a.mask[t] != 0:
            joined = once(t + (T.truncdiv(t, a.inner_tokens) + 1) * a.past)
            decay[0] = 0
            for h in T.serial(H):
                totals[0] = 0
                totals[1] = 0
                for tile in T.serial(tiles):
                    for which in T.unroll(2, explicit=True):
                        totals[which] += a.sums[((which * with_history + joined) * H + h) * tiles + tile]
                dot, rstd_x, rstd_k, r = [a.statistics[(plane * a.tokens + t) * H + h] for plane in range(4)]
                grad_g = formulas.gate_gradient(totals[0], totals[1], r, T.cast(a.conv_eps, scalar))
                write_coefficients(cs, h, grad_g, (dot, rstd_x, rstd_k), width, a.clamp)
                decay[0] += formulas.value_decay(totals[1], a.scale[t * H + h])
            after = once(T.min(t + 1, last - 1))
            xs, ks, next_gos, next_xs, next_ks = (
                all_xs[t],
                all_ks[t],
                all_gos[after],
                all_xs[after],
                all_ks[after],
            )
            for h in T.serial(H):
                c0, c1, c2 = cs[h, 0], cs[h, 1], cs[h, 2]
                inputs = gos[h] if spec.residual else None, xs[h], ks[h], ws[h]
                upcoming = (next_xs[h], next_ks[h], next_gos[h])[: 2 + spec.residual]
                outputs = grad_xs[h], grad_ks[h], grad_ws[h]
                sweep((0, a.D), stream_gradients, inputs, (c0, c1, c2), outputs, (a.want_x, 1, 1), upcoming)
            factor = -decay[0] / width
            next_rows = all_vs[after], parts[joined + after - t]
            sweep((0, a.D), _value_gradient, grad_vs, parts[joined], factor, all_vs[t], next_rows)
        else:
            if a.want_x != 0:
                pass_through(grad_xs, gos if spec.residual else None, H, a.D)
            grad_ks.clear(H * a.D)
            grad_vs.clear(a.D)
