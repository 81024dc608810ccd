"""The gate's gradients, and the rest of the value's. The sums over rows are known, so no warp waits for another."""

from functools import partial
from typing import Any

import tilelang.cuda.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cuda.language import PRELUDE, Buffer, each, fma, hold, macro, zeros
from engram.kernels.backends.cuda.limits import WARP
from engram.kernels.backends.cuda.vectors import Place, zero_after
from engram.kernels.gate.blocks import shape_of
from engram.kernels.gate.cuda.backward import ScoreGradients
from engram.kernels.gate.cuda.stream import Stream, Token
from engram.kernels.mixer import formulas
from engram.kernels.mixer.contract import STATISTICS, ScoreBackwardSpec


@macro
def mixer_score_backward(spec: ScoreBackwardSpec, aligned: bool, args: Any) -> None:
    shape = shape_of(spec)
    with T.Kernel(args.blocks, threads=shape.threads, prelude=PRELUDE) as block:
        stream = Stream(spec, aligned, block, args, shape.backward_registers)
        backward = _Backward(spec, stream, args)
        stream.for_each_token(backward.visit)
        backward.gradients.finish()


class _Backward:
    def __init__(self, spec: ScoreBackwardSpec, stream: Stream, args: Any) -> None:
        self.spec, self.stream, self.args = spec, stream, args
        self.gradients = ScoreGradients(stream, args.fused, spec.residual, 1, 1, in_shared=True)
        with_history = args.tokens + T.truncdiv(args.tokens, args.inner_tokens) * args.past
        self.plane_of_sums = hold(with_history * (spec.hc_mult * spec.tiles))

    @macro
    def visit(self, token: Token) -> None:
        stream, args = self.stream, self.args
        rows = [stream.row(name, token) for name in ("x", "keys", "grad_out")[: 2 + self.spec.residual]]
        joined = hold(token.index + (token.outer + 1) * args.past)  # its number with the histories counted
        if stream.is_kept(token):
            loaded = stream.load_rows(0, *rows) if stream.fits else None
            cell, cells = stream.cell(token), stream.count * args.tokens
            saved = [hold(args.statistics[plane * cells + cell]) for plane in each(len(STATISTICS))]
            # Any other row has no registers left to load the value this early.
            if loaded is not None and stream.aligned and not stream.shape.weight_in_shared:
                slices = [stream.own_slice(turn) for turn in range(stream.slice_turns)]
                early = [self.load_value(token, joined, *each) for each in slices]
                totals = self.totals(token, joined, [vector for part in loaded + early for vector in part], saved)
                for place, vectors in zip(slices, early, strict=True):
                    self.write_grad_value(token, totals[2], *place, *vectors)
            else:
                totals = self.totals(token, joined, [], [])
                stream.for_own_slice(
                    lambda *place: self.write_grad_value(
                        token, totals[2], *place, *self.load_value(token, joined, *place)
                    )
                )
            grad_g = hold(formulas.gate_gradient(totals[0], totals[1], saved[3], args.conv_eps))
            coefficients = self.gradients.coefficients(grad_g, *saved[:3])
            if loaded is not None:
                self.gradients.write(token, 0, coefficients, *loaded)
            else:
                for chunk in T.serial(stream.shape.chunks):
                    self.gradients.write(token, chunk, coefficients, *stream.load_rows(chunk, *rows))
        else:
            self.gradients.write_masked(token)
            stream.for_own_slice(partial(self.clear_grad_value, token))

    @macro
    def totals(self, token: Token, joined: Expr, vectors: list[Buffer], scalars: list[Expr]) -> Buffer:
        """This stream's `sum_d go·v` and `grad_c`, and all streams' `value_decay`. Each warp adds the tiles itself."""
        stream, args, tiles, totals = self.stream, self.args, self.spec.tiles, zeros(3)
        for turn in T.serial(-(-tiles // WARP)):
            tile = turn * WARP + stream.thread % WARP
            if tile < tiles:
                first = hold(joined * (stream.count * tiles) + tile)
                totals[0] += args.sums[first + stream.h * tiles]
                totals[1] += args.sums[self.plane_of_sums + first + stream.h * tiles]
                for h in T.unroll(stream.count, unroll_factor=4):
                    share = args.sums[self.plane_of_sums + first + h * tiles]
                    totals[2] += formulas.value_decay(share, hold(args.scale[token.index * stream.count + h]))
        totals[2] += zero_after(args.blocks, vectors, scalars)
        for n in T.unroll(3):
            totals[n] = T.warp_reduce_sum(totals[n])
        return totals

    def load_value(self, token: Token, joined: Expr, column: Expr, count: Expr) -> list[Buffer]:
        """With its gradient so far."""
        stream, (value, start) = self.stream, self.stream.value_row(token)
        part = Place(self.args.grad_value_part, joined * stream.width + column, count)
        return stream.load(Place(value, start + column, count), part)

    @macro
    def write_grad_value(self, token: Token, decay: Expr, column: Expr, count: Expr, *loaded: Buffer) -> None:
        stream, factor = self.stream, hold(-decay / self.stream.width)
        v, grad_v = map(stream.cast, loaded)
        for i in T.unroll(stream.lanes):
            grad_v[i] = fma(factor, v[i], grad_v[i])
        stream.store(self.gradients.value_place(token, column, count), grad_v)

    def clear_grad_value(self, token: Token, column: Expr, count: Expr) -> None:
        self.stream.store(self.gradients.value_place(token, column, count), zeros(self.stream.lanes))
