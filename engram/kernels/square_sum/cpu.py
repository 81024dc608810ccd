"""The sum of squares."""

from typing import Any

import tilelang.cpu.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cpu.simd import Rows, fma, scalar_type, share, sum_row
from engram.kernels.backends.scalars import once
from engram.kernels.square_sum.contract import PART, SquareSumSpec

_AHEAD_BYTES = 4096  # the hardware's own prefetch stops at the end of a page


@T.macro
def _add_squares(d: Expr, count: Expr, terms: Any, values: Rows) -> None:
    values.prefetch(d + _AHEAD_BYTES // values.dtype.itemsize)
    lanes = values.load(d, count)
    terms[0] = fma(lanes, lanes, terms[0])


@T.macro
def square_sum(spec: SquareSumSpec, a: Any) -> None:
    parts = Rows(spec.real, spec.dtype, a.values, 0, PART)
    total = T.alloc_local((1,), scalar_type(spec.real))
    mine = share(T.ceildiv(a.size, PART), a.worker, a.workers)
    for part in T.serial(mine[0], mine[1]):
        sum_row(total, once(T.min(a.size - part * PART, PART)), _add_squares, parts[part])
        a.partial[part] = total[0]
