"""The last row step, and the table's update."""

from typing import Any

import tilelang.cpu.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cpu.simd import Rows, fma, round_randomly, scalar_type, scramble, share, sweep
from engram.kernels.backends.scalars import once
from engram.kernels.sinkhorn import formulas
from engram.kernels.sinkhorn.contract import DescendSpec
from engram.kernels.sinkhorn.cpu.matrix import BATCH, Finish, Matrix, form_row, list_live, rows_ahead


def descend_pass(spec: DescendSpec, a: Any) -> None:
    real, scalar = spec.real, scalar_type(spec.real)

    @T.macro
    def descend(d: Expr, n: Expr, ws: Rows, xs: Rows, factor: Expr, key: Expr, upcoming: Rows) -> None:
        upcoming.prefetch_to_l1(d)
        moved = fma(factor, xs.load(d, n), ws.load(d, n))
        ws.store(d, n, round_randomly(moved, key, d, spec.table_dtype) if spec.rounds else moved)

    @T.macro
    def main() -> None:
        sums = T.alloc_local((1,), scalar)
        live, scales = T.alloc_local((BATCH,), "int64"), T.alloc_local((BATCH,), scalar)
        matrix = Matrix.of(spec, a)
        xs = matrix.xs
        weights = Rows(real, spec.table_dtype, a.table, 0, a.D)
        limit = T.cast(a.cutoff, scalar) * a.norm_sum[0]
        begin, end = share(a.rows, a.worker, a.workers)
        ahead = rows_ahead(a.D)
        size, factor, key, formed = (T.alloc_var(dtype) for dtype in (scalar, scalar, "int64", "int64"))
        size = T.cast(a.step_size, scalar)
        if a.has_lr_factor != 0:
            size *= a.lr_factor[0]
        for batch in T.serial(T.ceildiv(end - begin, BATCH)):
            span = once(begin + batch * BATCH), once(T.min(begin + (batch + 1) * BATCH, end))
            count = list_live(live, scales, span, a.row_scale, a.first, limit)
            if count > 0:
                xs.clear(a.D)
                factor = 0
                key = 0
                formed = live[0]
                for i in T.serial(count):
                    row, later = once(live[i]), once(live[T.min(i + ahead, count - 1)])
                    finish = Finish(descend, (weights[formed], xs, factor, key, weights[later]))
                    form_row(sums, a.D, matrix, row, scales[i] * a.column_scale[a.D], later, finish)
                    factor = formulas.step_factor(size, a.row_step, sums[0], T.cast(a.eps, scalar))
                    formed = row
                    if spec.rounds:
                        key = scramble(scramble(scramble(a.step[0]) + (a.first_row + row >> 32)) + a.first_row + row)
                sweep((0, a.D), descend, weights[formed], xs, factor, key, weights[formed])

    main()
