"""Adam on rows. They are scattered, so each is asked for a few entries before it is needed."""

from typing import Any, NamedTuple

import tilelang.cpu.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cpu.simd import (
    Rows,
    fma,
    round_randomly,
    scalar_type,
    scramble,
    share,
    splat,
    square_root,
    sum_row,
    sweep,
    vector_type,
)
from engram.kernels.backends.scalars import once
from engram.kernels.row_adam.contract import RowAdamSpec

_AHEAD = 4  # entries


class _State(NamedTuple):
    weight: Rows
    mean: Rows
    square: Rows

    def at(self, row: Expr) -> "_State":
        return _State(self.weight[row], self.mean[row], self.square[row])


class _Numbers(NamedTuple):
    sign: Expr
    rate1: Expr
    rate2: Expr
    eps: Expr
    stochastic: Expr


def _bias(rate: Expr, step: Expr) -> Expr:
    """`1 - beta^step`."""
    return 1 - T.call_pure_extern("float64", "__builtin_pow", 1 - rate, T.cast(step, "float64"))


@T.macro
def _add_squares(d: Expr, count: Expr, terms: Any, grad: Rows) -> None:
    g = grad.load(d, count)
    terms[0] = fma(g, g, terms[0])


def row_adam(spec: RowAdamSpec, a: Any) -> None:
    real, number = spec.real, scalar_type(spec.real)

    @T.macro
    def update(d: Expr, count: Expr, grad: Any, row: _State, ahead: _State, n: _Numbers, size: Expr, key: Expr) -> None:
        """`size` is the step size, which a row-wise step has already divided by its denominator."""
        grad[_AHEAD].prefetch_to_l1(d)
        ahead.weight.prefetch_to_l1(d)
        g, m, v, w = (T.alloc_local((1,), vector_type(real)) for _ in range(4))
        g[0] = grad.load(d, count) * splat(n.sign)
        if spec.keeps_mean:
            ahead.mean.prefetch_to_l1(d)
            m[0] = row.mean.load(d, count)
            m[0] = fma(n.rate1, g[0] - m[0], m[0])
            row.mean.store(d, count, m[0])
        else:
            m[0] = g[0]
        if not spec.row_wise:
            ahead.square.prefetch_to_l1(d)
            v[0] = row.square.load(d, count)
            v[0] = fma(n.rate2, g[0] * g[0] - v[0], v[0])
            row.square.store(d, count, v[0])
            m[0] = m[0] / (square_root(v[0]) + splat(n.eps))
        w[0] = row.weight.load(d, count) - m[0] * splat(size)
        if spec.rounds:  # noqa: SIM102 (this condition is decided at build time)
            if n.stochastic != 0:
                w[0] = round_randomly(w[0], key, d, spec.dtype)
        row.weight.store(d, count, w[0])

    @T.macro
    def main() -> None:
        grads = Rows(real, spec.grad_dtype, a.grad, 0, a.width)
        squares = Rows(real, real, a.square, 0, 1 if spec.row_wise else a.width)
        state = _State(Rows(real, spec.dtype, a.weight, 0, a.width), Rows(real, real, a.mean, 0, a.width), squares)
        n = _Numbers._make([*[T.cast(each, number) for each in (a.sign, a.rate1, a.rate2, a.eps)], a.stochastic])
        step_size, row_size, key = T.alloc_var(number), T.alloc_var(number), T.alloc_var("int64")
        total = T.alloc_local((1,), number)
        step_size = T.cast(a.lr * T.sqrt(_bias(a.rate2, a.step[0])) / _bias(a.rate1, a.step[0]), number)
        if a.has_lr_factor != 0:
            step_size *= a.lr_factor[0]
        mine = share(a.entries, a.worker, a.workers)
        for entry in T.serial(mine[0], mine[1]):
            row = once(a.rows[entry] - a.first)
            ahead = once(a.rows[T.min(entry + _AHEAD, a.entries - 1)] - a.first)
            if row >= 0 and row < a.size and (entry == 0 or a.rows[T.max(entry - 1, 0)] != a.rows[entry]):
                row_size = step_size
                if spec.row_wise:
                    squares[ahead].prefetch_to_l1(0)
                    sum_row(total, a.width, _add_squares, grads[entry])
                    a.square[row] += n.rate2 * (total[0] / T.cast(a.width, number) - a.square[row])
                    row_size /= T.sqrt(a.square[row]) + n.eps
                key = scramble(scramble(scramble(a.step[0]) + (a.rows[entry] >> 32)) + a.rows[entry])
                sweep((0, a.width), update, grads[entry], state.at(row), state.at(ahead), n, row_size, key)

    main()
