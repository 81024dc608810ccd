"""Each token's scalars, for one worker's tokens, and that worker's share of the weights' products."""

from typing import Any

import tilelang.cpu.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cpu.simd import LANES, Rows, fma, scalar_type, share, sum_row, sweep, tokens_of
from engram.kernels.gate.cpu.steps import TOKENS_WORTH_A_COPY, add_products, write_statistics
from engram.kernels.mixer import formulas
from engram.kernels.mixer.contract import ScoreSpec
from engram.kernels.mixer.cpu.taps import load_by_tap
from engram.kernels.shared.cpu import Product, copy_rows


def score(spec: ScoreSpec, a: Any) -> None:
    H, K, real = spec.hc_mult, spec.kernel_size, spec.real
    scalar = scalar_type(real)

    @T.macro
    def write_taps(d: Expr, n: Expr, taps: Rows, convs: Rows, norms: Rows, shift: Expr) -> None:
        by_tap = T.alloc_local((K * LANES,), scalar)
        load_by_tap(by_tap, convs, d, n)
        norm = norms.load(d, n) + shift
        for j in T.serial(K):
            taps[j].store(d, n, Rows(real, real, by_tap, j * LANES).load(0, n) * norm)

    @T.macro
    def add_squares(d: Expr, n: Expr, sums: Any, vs: Rows, upcoming: Rows) -> None:
        upcoming.prefetch(d)
        v = vs.load(d, n)
        sums[0] = fma(v, v, sums[0])

    @T.macro
    def main() -> None:
        sums = T.alloc_local((3,), scalar)
        squares = T.alloc_local((1,), scalar)
        stats = T.alloc_local((5, H), scalar)  # dot, g, rstd_x, rstd_k, r
        width, addend = T.cast(a.D, scalar), T.cast(a.shift, scalar)
        hidden, embed = (
            Rows(real, spec.weight_dtype, a.weight_hidden, 0, a.D),
            Rows(real, spec.weight_dtype, a.weight_embed, 0, a.D),
        )
        norms, convs = (
            Rows(real, spec.weight_dtype, a.norm_weight, 0),
            Rows(real, spec.weight_dtype, a.conv_weight, 0, K),
        )
        product, ws = Product(hidden, embed, addend), Rows(real, real, a.scratch, 0, a.D)
        channels = share(H * a.D, a.worker, a.workers)
        sweep(channels, copy_rows, Rows(real, real, a.fused, 0), product)
        sweep(channels, write_taps, Rows(real, real, a.taps, 0, H * a.D), convs, norms, addend)

        first, last = share(a.tokens, a.worker, a.workers)
        on_the_fly = last - first < TOKENS_WORTH_A_COPY
        if not on_the_fly:  # the other workers' shares of `fused` may not be there yet
            sweep((0, H * a.D), copy_rows, ws, product)
        all_xs = tokens_of(spec, a, "x")
        all_ks = tokens_of(spec, a, "keys")
        all_vs = tokens_of(spec, a, "value")
        for t in T.serial(first, last):
            if a.masked == 0 or a.mask[t] != 0:
                after = T.min(t + 1, last - 1)
                xs, ks, next_xs, next_ks = all_xs[t], all_ks[t], all_xs[after], all_ks[after]
                sum_row(squares, a.D, add_squares, all_vs[t], all_vs[after])
                for h in T.serial(H):
                    if on_the_fly:
                        sum_row(sums, a.D, add_products, xs[h], ks[h], product[h], ())
                    else:
                        sum_row(sums, a.D, add_products, xs[h], ks[h], ws[h], (next_xs[h], next_ks[h]))
                    write_statistics(stats, h, sums, width, a.eps, a.clamp)
                    stats[4, h] = formulas.gated_inverse_rms(stats[1, h], squares[0], width, T.cast(a.conv_eps, scalar))
            else:
                for i, h in T.grid(5, H):
                    stats[i, h] = 0
            for h in T.serial(H):
                a.gate[t * H + h] = stats[1, h]
                a.scale[t * H + h] = stats[1, h] * stats[4, h]
                a.statistics[t * H + h] = stats[0, h]
                for plane in T.serial(1, 4):
                    a.statistics[(plane * a.tokens + t) * H + h] = stats[plane + 1, h]

    main()
