"""The gate's forward pass for one worker's tokens.

A token is read from memory once: the first sweep sums over `x` and `k`, and the second finds `x` in the cache. Both
prefetch the next token, so memory never waits for the arithmetic.
"""

from typing import Any

import tilelang.cpu.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cpu.simd import STREAMING_BYTES, Rows, fma, scalar_type, share, sum_row, sweep, tokens_of
from engram.kernels.gate.contract import GateForwardSpec
from engram.kernels.gate.cpu.steps import TOKENS_WORTH_A_COPY, add_products, write_statistics
from engram.kernels.shared.cpu import Product, copy_rows


def gate_forward(spec: GateForwardSpec, a: Any) -> None:
    H, real = spec.hc_mult, spec.real
    scalar = scalar_type(real)
    weight_dtype, fusing = spec.weight_dtype or real, spec.weight_dtype is not None

    @T.macro
    def write_output(d: Expr, n: Expr, outs: Rows, xs: Rows, g: Expr, vs: Rows, upcoming: Rows) -> None:
        upcoming.prefetch(d)
        v = vs.load(d, n)
        if spec.residual:
            x = xs.load(d, n)
            outs.store(d, n, fma(g, v, x))
        else:
            outs.store(d, n, g * v)

    @T.macro
    def main() -> None:
        sums = T.alloc_local((3,), scalar)
        stats = T.alloc_local((4, H), scalar)  # dot, g, rstd_x, rstd_k
        width = T.cast(a.D, scalar)
        streaming = a.tokens * a.D * (H * spec.dtype.itemsize) > STREAMING_BYTES
        first, last = share(a.tokens, a.worker, a.workers)
        all_xs = tokens_of(spec, a, "x")
        all_ks = tokens_of(spec, a, "keys")
        all_vs = tokens_of(spec, a, "value")
        all_outs = tokens_of(spec, a, "out", streaming)
        hidden, embed = Rows(real, weight_dtype, a.weight, 0, a.D), Rows(real, weight_dtype, a.weight_embed, 0, a.D)
        product = Product(hidden, embed, T.cast(a.shift, scalar))
        ws = Rows(real, real, a.scratch, 0, a.D) if fusing else hidden
        on_the_fly = last - first < TOKENS_WORTH_A_COPY if fusing else False
        if fusing and not on_the_fly:
            sweep((0, H * a.D), copy_rows, ws, product)
        for t in T.serial(first, last):
            xs, ks, vs, outs = all_xs[t], all_ks[t], all_vs[t], all_outs[t]
            after = T.min(t + 1, last - 1)
            next_xs, next_ks = all_xs[after], all_ks[after]
            if a.masked == 0 or a.mask[t] != 0:
                for h in T.serial(H):
                    if on_the_fly:
                        sum_row(sums, a.D, add_products, xs[h], ks[h], product[h], (next_ks[h],))
                    else:
                        sum_row(sums, a.D, add_products, xs[h], ks[h], ws[h], (next_ks[h],))
                    write_statistics(stats, h, sums, width, a.eps, a.clamp)
                for h in T.serial(H):
                    g = stats[1, h]
                    sweep((0, a.D), write_output, outs[h], xs[h], g, vs, next_xs[h])
            else:
                for h in T.serial(H):
                    for i in T.serial(4):
                        stats[i, h] = 0
                    if spec.residual:
                        outs[h].copy_bits(xs[h], a.D)
                    else:
                        outs[h].clear(a.D)
            if a.save != 0:
                for h in T.serial(H):
                    a.dot[t * H + h] = stats[0, h]
                    a.gate[t * H + h] = stats[1, h]
                    a.rstd_x[t * H + h] = stats[2, h]
                    a.rstd_k[t * H + h] = stats[3, h]

    main()
