"""Finds the live rows, and forms each one's row of X."""

from typing import Any, NamedTuple

import tilelang.cpu.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cpu.simd import Rows, fma, scalar_type, splat, sum_row
from engram.kernels.backends.scalars import once
from engram.kernels.sinkhorn import formulas

# Rows whose live ones are listed together. Column sums restart with each batch, which bounds their rounding error.
BATCH = 1024
_PREFETCHED_ELEMENTS = 1024


class Matrix(NamedTuple):
    """All that X is made of."""

    moments: Rows
    grads: Rows
    slots: Any
    dense: Expr
    beta: Expr
    rest: Expr
    columns: Rows
    xs: Rows  # the row of X that was formed last

    @classmethod
    def of(cls, spec: Any, a: Any) -> "Matrix":
        """From a kernel's arguments. `xs` is the start of its scratch."""
        real, scalar = spec.real, scalar_type(spec.real)
        moments, grads = Rows(real, real, a.momentum, 0, a.D), Rows(real, spec.grad_dtype, a.grad, 0, a.D)
        columns, xs = Rows(real, real, a.column_scale, 0), Rows(real, real, a.scratch, 0)
        return cls(moments, grads, a.slots, a.dense, T.cast(a.beta, scalar), T.cast(a.rest, scalar), columns, xs)

    def grad(self, row: Expr) -> Rows:
        """Any row, for one that has no gradient."""
        return self.grads[once(T.Select(self.slots[row] < 0, T.int64(0), self.slots[row] + self.dense * row))]


class Finish(NamedTuple):
    """The work on a row that needs its norm. It shares a sweep with the next row, so that memory is never left idle.

    Before a batch's first row it is given zeros, and changes nothing.
    """

    step: Any
    arguments: tuple[Any, ...]


def rows_ahead(D: Expr) -> Expr:
    return once(T.truncdiv(_PREFETCHED_ELEMENTS - 1, D) + 1)


@T.macro
def list_live(live: Any, scales: Any, span: tuple[Expr, Expr], stored: Any, first: Expr, limit: Expr) -> Expr:
    """Fills `live` with the rows that aren't masked and `scales` with their scales, and returns their count."""
    count = T.alloc_var("int64")
    count = 0
    for row in T.serial(span[0], span[1]):
        scale = formulas.row_scale(stored[row], first, limit)
        live[count] = row
        scales[count] = scale
        count += T.cast(scale != 0, "int64")
    return count


@T.macro
def _form(
    d: Expr, n: Expr, sums: Any, matrix: Matrix, ms: Rows, gs: Rows | None, scale: Expr, upcoming: Any, finish: Finish
) -> None:
    upcoming[0].prefetch_to_l1(d)
    upcoming[1].prefetch_to_l1(d)
    finish.step(d, n, *finish.arguments)
    u = ms.load(d, n) if gs is None else fma(matrix.beta, ms.load(d, n), matrix.rest * gs.load(d, n))
    x = u * matrix.columns.load(d, n) * splat(scale)
    matrix.xs.store(d, n, x)
    sums[0] = fma(x, x, sums[0])


@T.macro
def form_row(sums: Any, D: Expr, matrix: Matrix, row: Expr, scale: Expr, later: Expr, finish: Finish) -> None:
    """Puts a row of X in `matrix.xs`, and the sum of its squares in `sums`."""
    ms, upcoming = matrix.moments[row], (matrix.moments[later], matrix.grad(later))
    factor = T.alloc_var(scale.dtype)
    factor = scale
    if matrix.slots[row] < 0:
        factor *= matrix.beta
        sum_row(sums, D, _form, matrix, ms, None, factor, upcoming, finish)
    else:
        sum_row(sums, D, _form, matrix, ms, matrix.grad(row), factor, upcoming, finish)
