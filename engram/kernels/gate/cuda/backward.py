"""The gate's backward kernel."""

from functools import partial
from typing import Any

import tilelang.cuda.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cuda.language import PRELUDE, BlockSums, Buffer, each, fma, hold, macro, zeros
from engram.kernels.backends.cuda.vectors import Place, zero_after
from engram.kernels.gate import formulas
from engram.kernels.gate.blocks import shape_of
from engram.kernels.gate.contract import GateBackwardSpec
from engram.kernels.gate.cuda.stream import Part, Row, Stream, Token


@macro
def gate_backward(spec: GateBackwardSpec, aligned: bool, args: Any) -> None:
    shape = shape_of(spec)
    with T.Kernel(args.blocks, threads=shape.threads, prelude=PRELUDE) as block:
        stream = Stream(spec, aligned, block, args, shape.backward_registers)
        backward = _Backward(spec, stream, args)
        stream.for_each_token(backward.visit)
        backward.gradients.finish()


class ScoreGradients:
    """Writes the gradients of `x` and `k`, and sums the weight's: in registers if a row fits, else in `partial`."""

    def __init__(
        self, stream: Stream, weight: Buffer, residual: bool, want_keys: Expr, want_weight: Expr, in_shared: bool
    ) -> None:
        self._stream, self._args, self._residual = stream, stream.args, residual
        self._want_keys, self._want_weight = want_keys, want_weight
        self._weight = stream.weight_row(weight)
        self._partial = (
            stream.args.partial,
            hold((T.cast(stream.worker, "int64") * stream.count + stream.h) * stream.width),
        )
        if stream.fits:
            (self._w,) = stream.load_rows(0, self._weight)
            self._grad_w = [zeros(stream.lanes) for _ in range(stream.shape.vectors)]
            self._shared = self._share_weight() if in_shared else None
        else:
            self._clear_partial()

    @macro
    def _share_weight(self) -> Buffer:
        """A thread reads only what it wrote, so no barrier is due."""
        stream, shape = self._stream, self._stream.shape
        shared = T.alloc_shared((shape.vectors, stream.lanes // 4, shape.threads, 4), "float32")
        for vector in each(shape.vectors):
            for four in T.unroll(stream.lanes // 4):
                for i in T.vectorized(4):
                    shared[vector, four, stream.thread, i] = self._w[vector][4 * four + i]
        return shared

    @macro
    def _clear_partial(self) -> None:
        if self._want_weight != 0:
            self._stream.copy_or_clear(self._partial, None)

    def coefficients(self, grad_g: Expr, dot: Expr, rstd_x: Expr, rstd_k: Expr) -> tuple[Expr, ...]:
        width = T.float32(self._stream.width)
        z = hold(formulas.score(dot, rstd_x, rstd_k, width))
        grad_z = hold(formulas.score_gradient(grad_g, z, self._args.clamp))
        return tuple(map(hold, formulas.coefficients(grad_z, z, rstd_x, rstd_k, width)))

    @macro
    def write(self, token: Token, chunk: Expr, coefficients: Any, xs: Part, ks: Part, gos: Part | None = None) -> None:
        stream, (beta, x_decay, k_decay) = self._stream, coefficients
        x_row, k_row = self._rows(token)
        for vector in each(stream.shape.vectors):
            w, grad_w = self._weight_vectors(chunk, vector)
            x, k = stream.cast(xs[vector]), stream.cast(ks[vector])
            go = stream.cast(gos[vector]) if gos is not None and self._residual else None
            grad_x, grad_k = T.alloc_local(stream.lanes, "float32"), T.alloc_local(stream.lanes, "float32")
            for i in T.unroll(stream.lanes):
                grad_x[i] = fma(beta * w[i], k[i], -x_decay * x[i] if go is None else fma(-x_decay, x[i], go[i]))
                grad_k[i] = fma(beta * w[i], x[i], -k_decay * k[i])
                grad_w[i] = fma(beta * x[i], k[i], grad_w[i])
            if self._args.want_x != 0:
                stream.store(stream.place(x_row, chunk, vector), grad_x)
            if self._want_keys != 0:
                stream.store(stream.place(k_row, chunk, vector), grad_k)
            if not stream.fits and self._want_weight != 0:
                stream.store(stream.place(self._partial, chunk, vector), grad_w)

    @macro
    def write_masked(self, token: Token) -> None:
        x_row, k_row = self._rows(token)
        if self._args.want_x != 0:
            self._stream.copy_or_clear(x_row, self._stream.row("grad_out", token) if self._residual else None)
        if self._want_keys != 0:
            self._stream.copy_or_clear(k_row, None)

    def value_place(self, token: Token, column: Expr, count: Expr) -> Place:
        args = self._args
        return Place(args.grad_value, args.grad_value_offset + token.index * args.grad_value_token + column, count)

    @macro
    def finish(self) -> None:
        if self._stream.fits and self._want_weight != 0:
            self._stream.store_row(self._partial, 0, self._grad_w)

    def _rows(self, token: Token) -> tuple[Row, Row]:
        stream, args = self._stream, self._args
        keys_start = token.index * args.grad_keys_token + stream.h * stream.width
        return (args.grad_x, hold(stream.cell(token) * stream.width)), (args.grad_keys, hold(keys_start))

    @macro
    def _weight_vectors(self, chunk: Expr, vector: int) -> tuple[Buffer, Buffer]:
        """The weight, and its gradient so far."""
        stream = self._stream
        if not stream.fits:
            tensor, start, count = stream.place(self._partial, chunk, vector)
            so_far = Place(tensor, start, T.if_then_else(self._want_weight != 0, count, 0))
            return tuple(stream.load(stream.place(self._weight, chunk, vector), so_far))
        if self._shared is None:
            return self._w[vector], self._grad_w[vector]
        w = T.alloc_local(stream.lanes, "float32")
        for four in T.unroll(stream.lanes // 4):
            for i in T.vectorized(4):
                w[4 * four + i] = self._shared[vector, four, stream.thread, i]
        return w, self._grad_w[vector]


class _Backward:
    def __init__(self, spec: GateBackwardSpec, stream: Stream, args: Any) -> None:
        self.stream, self.args = stream, args
        self.block_sums = BlockSums(stream.shape.threads, 1)
        wanted = args.want_keys, args.want_weight
        self.gradients = ScoreGradients(stream, args.weight, spec.residual, *wanted, stream.shape.weight_in_shared)

    @macro
    def visit(self, token: Token) -> None:
        stream, args = self.stream, self.args
        go, x, k = (stream.row(name, token) for name in ("grad_out", "x", "keys"))
        v, cell, kept = stream.value_row(token), stream.cell(token), stream.is_kept(token)
        if kept:
            grad_g, statistics = zeros(1), [hold(saved[cell]) for saved in (args.dot, args.rstd_x, args.rstd_k)]
            if stream.fits:
                gos, vs, xs, ks = stream.load_rows(0, go, v, x, k)
                # An unaligned row has no registers left to load the statistics this early.
                grad_g[0] = zero_after(args.blocks, xs + ks, statistics if stream.aligned else ())
                self.add(grad_g, gos, vs)
                self.gradients.write(token, 0, self.coefficients(grad_g, statistics), xs, ks, gos)
            else:
                for chunk in T.serial(stream.shape.chunks):
                    self.add(grad_g, *stream.load_rows(chunk, go, v))
                coefficients = self.coefficients(grad_g, statistics)
                for chunk in T.serial(stream.shape.chunks):
                    self.gradients.write(token, chunk, coefficients, *stream.load_rows(chunk, x, k, go))
        else:
            self.gradients.write_masked(token)
        if args.want_value != 0:
            stream.for_own_slice(partial(self.write_grad_value, token, kept))

    @macro
    def add(self, grad_g: Buffer, gos: Part, vs: Part) -> None:
        for go_bits, v_bits in zip(gos, vs, strict=True):
            go, v = self.stream.cast(go_bits), self.stream.cast(v_bits)
            for i in T.unroll(self.stream.lanes):
                grad_g[0] = fma(go[i], v[i], grad_g[0])

    def coefficients(self, grad_g: Buffer, statistics: list[Expr]) -> tuple[Expr, ...]:
        self.block_sums.total(grad_g)
        return self.gradients.coefficients(grad_g[0], *statistics)

    @macro
    def write_grad_value(self, token: Token, kept: Expr, column: Expr, count: Expr) -> None:
        """This needs no exchange between blocks: L2 still holds the other streams' `go`."""
        stream, grad_v = self.stream, zeros(self.stream.lanes)
        if kept:
            for h in T.unroll(stream.count, unroll_factor=4):
                tensor, start = stream.row("grad_out", token, h)
                go, g = (
                    stream.cast(*stream.load(Place(tensor, start + column, count))),
                    hold(self.args.gate[token.index * stream.count + h]),
                )
                for i in T.unroll(stream.lanes):
                    grad_v[i] = fma(g, go[i], grad_v[i])
        stream.store(self.gradients.value_place(token, column, count), grad_v)
