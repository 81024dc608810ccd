"""A row step, and the column step after it."""

from typing import Any

import tilelang.cpu.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cpu.simd import Rows, fma, scalar_type, share, sweep
from engram.kernels.backends.scalars import once
from engram.kernels.sinkhorn import formulas
from engram.kernels.sinkhorn.contract import BalanceSpec, ColumnsSpec
from engram.kernels.sinkhorn.cpu.matrix import BATCH, Finish, Matrix, form_row, list_live, rows_ahead


@T.macro
def _add(d: Expr, n: Expr, target: Rows, source: Rows) -> None:
    target.store(d, n, target.load(d, n) + source.load(d, n))


def balance_pass(spec: BalanceSpec, a: Any) -> None:
    real, scalar = spec.real, scalar_type(spec.real)

    @T.macro
    def add_to_columns(d: Expr, n: Expr, squares: Rows, xs: Rows, inverse: Expr) -> None:
        x = inverse * xs.load(d, n)
        squares.store(d, n, fma(x, x, squares.load(d, n)))

    @T.macro
    def main() -> None:
        sums = T.alloc_local((1,), scalar)
        live, scales = T.alloc_local((BATCH,), "int64"), T.alloc_local((BATCH,), scalar)
        matrix = Matrix.of(spec, a)
        xs = matrix.xs
        squares, totals = Rows(real, real, a.scratch, a.D), Rows(real, real, a.partial, a.worker * a.D)
        limit = T.cast(a.cutoff, scalar) * a.norm_sum[0]
        begin, end = share(a.rows, a.worker, a.workers)
        ahead = rows_ahead(a.D)
        totals.clear(a.D)
        for batch in T.serial(T.ceildiv(end - begin, BATCH)):
            span = once(begin + batch * BATCH), once(T.min(begin + (batch + 1) * BATCH, end))
            count = list_live(live, scales, span, a.row_scale, a.first, limit)
            Rows(real, real, a.new_row_scale, span[0]).clear(span[1] - span[0])
            squares.clear(a.D)
            xs.clear(a.D)
            inverse = T.alloc_var(scalar)
            inverse = 0
            for i in T.serial(count):
                row, later = once(live[i]), once(live[T.min(i + ahead, count - 1)])
                scale = scales[i] * a.column_scale[a.D]
                form_row(sums, a.D, matrix, row, scale, later, Finish(add_to_columns, (squares, xs, inverse)))
                inverse = 1 / (T.sqrt(sums[0]) + T.cast(a.eps, scalar))
                a.new_row_scale[row] = scale * inverse
            sweep((0, a.D), add_to_columns, squares, xs, inverse)
            sweep((0, a.D), _add, totals, squares)

    main()


@T.macro
def column_step(spec: ColumnsSpec, a: Any) -> None:
    real, scalar = spec.real, scalar_type(spec.real)
    total = T.alloc_local((1,), scalar)
    squares = Rows(real, real, a.partial, 0, a.width)
    for part in T.serial(1, a.parts):
        sweep((0, a.width), _add, squares, squares[part])
    total[0] = 0
    for d in T.serial(a.width):
        total[0] = total[0] + a.partial[d]
    common = formulas.common_factor(total[0], a.width)
    for d in T.serial(a.width):
        a.column_scale[d] = formulas.column_scale(a.column_scale[d], a.partial[d], common, T.cast(a.eps, scalar), real)
    a.column_scale[a.width] = 1 / common
