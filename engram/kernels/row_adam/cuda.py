"""Adam on rows."""

from typing import Any

import tilelang.cuda.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cuda.language import PRELUDE, fma, hold, macro
from engram.kernels.backends.cuda.limits import WARP
from engram.kernels.row_adam.contract import RowAdamSpec
from engram.kernels.shared.cuda import Warp
from engram.kernels.shared.cuda_rounding import round_randomly, row_key
from engram.kernels.shared.warps import LANES, WARPS


@macro
def row_adam(spec: RowAdamSpec, aligned: bool, args: Any) -> None:
    with T.Kernel(args.blocks, threads=WARPS * WARP, prelude=PRELUDE) as block:
        warp = Warp(aligned, block, args)
        step = hold(args.step[0])
        step_size = T.alloc_var("float32", init=args.lr * T.sqrt(_bias(args.rate2, step)) / _bias(args.rate1, step))
        if args.has_lr_factor != 0:
            step_size *= args.lr_factor[0]
        warp.for_each(args.entries, _Step(spec, warp, step, step_size).visit)


def _bias(rate: Expr, step: Expr) -> Expr:
    """`1 - beta^step`, without cancellation."""
    log_beta = T.call_pure_extern("float32", "log1pf", -rate)
    return -T.call_pure_extern("float32", "expm1f", T.cast(step, "float32") * log_beta)


class _Step:
    def __init__(self, spec: RowAdamSpec, warp: Warp, step: Expr, step_size: Expr) -> None:
        self.spec, self.warp, self.args, self.step, self.step_size = spec, warp, warp.args, step, step_size

    @macro
    def visit(self, entry: Expr) -> None:
        args = self.args
        number = hold(args.rows[entry])
        row = hold(number - args.first)
        is_padding = hold(entry > 0 and args.rows[T.max(entry - 1, 0)] == number)
        if row >= 0 and row < args.size and not is_padding:
            size = hold(self.step_size / self.row_spread(entry, row)) if self.spec.row_wise else self.step_size
            key = row_key(self.step, number)
            for tile in T.serial(self.warp.tiles()):
                self.update(entry, row, tile, size, key)

    @macro
    def row_spread(self, entry: Expr, row: Expr) -> Expr:
        """Update a row-wise second moment, and return the denominator. The gradient's second read hits the cache."""
        warp, args = self.warp, self.args
        total, square = T.alloc_var("float32", init=0.0), T.alloc_var("float32", init=0.0)
        if warp.lane == 0:
            square = args.square[row]
        for tile in T.unroll(warp.tiles(), unroll_factor=2):
            (g,) = warp.load(warp.place(args.grad, entry, tile))
            for i in T.unroll(LANES):
                total = fma(g[i], g[i], total)
        total = T.warp_reduce_sum(total)
        if warp.lane == 0:
            square = fma(args.rate2, total / T.cast(args.width, "float32") - square, square)
            args.square[row] = square
        return hold(T.sqrt(T.warp_reduce_sum(square)) + args.eps)  # the other lanes add zeros

    @macro
    def update(self, entry: Expr, row: Expr, tile: Expr, size: Expr, key: Expr) -> None:
        warp, args, spec = self.warp, self.args, self.spec
        places = [warp.place(getattr(args, name), row, tile) for name in spec.whole_rows]
        loaded = warp.load(warp.place(args.grad, entry, tile), *places)
        g, w = loaded[:2]
        m = loaded[2] if spec.keeps_mean else g
        for i in T.unroll(LANES):
            m[i] = fma(args.rate1, g[i] * args.sign - m[i], m[i]) if spec.keeps_mean else g[i] * args.sign
            if spec.row_wise:
                w[i] -= m[i] * size
            else:
                v = loaded[3]
                v[i] = fma(args.rate2, g[i] * g[i] - v[i], v[i])
                w[i] -= m[i] / (T.sqrt(v[i]) + args.eps) * size
        if spec.rounds:  # noqa: SIM102 (this condition is decided at build time)
            if args.stochastic != 0:
                for i in T.unroll(LANES):
                    w[i] = round_randomly(w[i], key, warp.column(tile) + i, spec.dtype)
        for place, vector in zip(places, loaded[1:], strict=True):
            warp.vectors.store(place, vector)
