"""Advances the momentum, and takes the norms of U's rows."""

from typing import Any

import tilelang.cpu.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cpu.simd import Rows, fma, scalar_type, share, sum_row, sweep
from engram.kernels.backends.scalars import once
from engram.kernels.sinkhorn import formulas
from engram.kernels.sinkhorn.contract import MomentumSpec
from engram.kernels.sinkhorn.cpu.matrix import rows_ahead


@T.macro
def _add_squares(d: Expr, n: Expr, sums: Any, source: Rows, upcoming: Rows) -> None:
    upcoming.prefetch_to_l1(d)
    x = source.load(d, n)
    sums[0] = fma(x, x, sums[0])


@T.macro
def _scale(d: Expr, n: Expr, target: Rows, factor: Expr, upcoming: Rows) -> None:
    upcoming.prefetch_to_l1(d)
    target.store(d, n, factor * target.load(d, n))


def momentum_pass(spec: MomentumSpec, a: Any) -> None:
    real, scalar = spec.real, scalar_type(spec.real)

    @T.macro
    def advance(d: Expr, n: Expr, sums: Any, ms: Rows, gs: Rows, beta: Expr, rest: Expr, upcoming: Rows) -> None:
        upcoming.prefetch_to_l1(d)
        g = rest * gs.load(d, n)
        m = fma(beta, ms.load(d, n), g)
        ms.store(d, n, m)
        u = fma(beta, m, g)
        sums[0] = fma(u, u, sums[0])

    @T.macro
    def main() -> None:
        sums = T.alloc_local((1,), scalar)
        norm_sum = T.alloc_local((1,), "float64")
        moments, grads = Rows(real, real, a.momentum, 0, a.D), Rows(real, spec.grad_dtype, a.grad, 0, a.D)
        b = T.cast(a.beta, scalar)
        begin, end = share(a.rows, a.worker, a.workers)
        ahead = rows_ahead(a.D)
        norm_sum[0] = 0
        for row in T.serial(begin, end):
            ms, next_ms = moments[row], moments[row + ahead]
            gs = grads[once(a.slots[row] + a.dense * row)]
            a.new_slots[row] = a.slots[row]
            if a.slots[row] >= 0:
                sum_row(sums, a.D, _add_squares, gs, gs[ahead])
                if sums[0] == 0:
                    a.new_slots[row] = -1
            if a.new_slots[row] >= 0:
                sum_row(sums, a.D, advance, ms, gs, b, T.cast(a.rest, scalar), next_ms)
                a.row_scale[row] = T.sqrt(sums[0])
            else:
                sum_row(sums, a.D, _add_squares, ms, next_ms)
                if formulas.has_faded(sums[0] * b * b, real):
                    a.row_scale[row] = 0
                    if sums[0] != 0:  # a row of zeros is not written
                        ms.clear(a.D)
                else:
                    a.row_scale[row] = T.sqrt(sums[0]) * b * b
                    sweep((0, a.D), _scale, ms, b, next_ms)
            norm_sum[0] = norm_sum[0] + T.cast(a.row_scale[row], "float64")
        a.partial[a.worker] = T.cast(norm_sum[0], scalar)

    main()
