"""A block's view of the one stream that it owns: its tokens, and each thread's columns of their rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilelang.cuda.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cuda.language import Buffer, divide, hold, limit_registers, macro, zeros
from engram.kernels.backends.cuda.limits import WARP
from engram.kernels.backends.cuda.vectors import Place, Vectors
from engram.kernels.gate.blocks import shape_of

Row = tuple[Buffer, Expr]  # a tensor, and where a row starts in it
Part = list[Buffer]  # a thread's vectors of one chunk of a row


@dataclass(frozen=True)
class Token:
    """It lies `ahead` tokens after the one at `first`, which is at `outer` and `inner` on the two axes."""

    first: Expr
    outer: Expr
    inner: Expr
    ahead: Expr

    @property
    def index(self) -> Expr:
        return self.first + self.ahead

    def offset(self, start: Expr, outer_stride: Expr, inner_stride: Expr) -> Expr:
        return hold(hold(start + self.outer * outer_stride + self.inner * inner_stride) + self.ahead * inner_stride)


class Stream(Vectors):
    """Rows go straight from global memory to registers. A row that fits is a single chunk, numbered 0."""

    def __init__(self, spec: Any, aligned: bool, block: Expr, args: Any, registers: int) -> None:
        self.shape = shape_of(spec)
        super().__init__(self.shape.lanes, aligned)
        self.args, self.count, self.width = args, spec.hc_mult, spec.hidden_size
        self.fits = self.shape.chunks == 1
        self._share = -(-self.width // (self.lanes * self.count))  # in vectors: see `own_slice`
        self.slice_turns = -(-self._share // self.shape.threads)
        self.thread = T.get_thread_binding()
        self.worker, self.h = divide(block, self.count)
        if aligned:  # an unaligned vector takes twice the registers on its way
            limit_registers(self.shape.threads, registers)

    @macro
    def for_each_token(self, visit: Callable[[Token], None]) -> None:
        """The workers take the tokens in turn. Division and 64-bit counting stay out of the inner loop."""
        args, workers = self.args, hold(T.cast(T.truncdiv(self.args.blocks, self.count), "uint32"))
        index = T.alloc_var("int64", init=T.cast(self.worker, "int64"))
        while index < args.tokens:
            outer, inner = divide(index, args.inner_tokens)
            ahead, left = (
                T.alloc_var("uint32", init=0),
                hold(T.cast(T.min(args.inner_tokens - inner, 1 << 30), "uint32")),
            )
            while ahead < left:
                visit(Token(index, outer, inner, T.cast(ahead, "int64")))
                ahead += workers
            index += T.cast(ahead, "int64")

    def is_kept(self, token: Token) -> Expr:
        if isinstance(self.args.masked, int):
            return not self.args.masked or self.args.mask[token.index] != 0
        # `or` would let TileLang read the mask when there is none.
        return hold(T.if_then_else(self.args.masked != 0, self.args.mask[token.index], T.uint8(1))) != 0

    def row(self, name: str, token: Token, h: Expr = None) -> Row:
        """Of the tensor that the contract calls `name`, in this stream unless `h` is given."""
        outer, inner, stream = (getattr(self.args, f"{name}_{axis}") for axis in ("outer", "inner", "stream"))
        return getattr(self.args, name), token.offset((self.h if h is None else h) * stream, outer, inner)

    def value_row(self, token: Token) -> Row:
        args = self.args
        return args.value, token.offset(args.value_offset, args.value_outer, args.value_inner)

    def weight_row(self, tensor: Buffer) -> Row:
        return tensor, self.h * self.width

    def cell(self, token: Token) -> Expr:
        """Of this row's scalars."""
        return hold(token.index * self.count + self.h)

    def column(self, chunk: Expr, vector: int) -> Expr:
        return ((chunk * self.shape.vectors + vector) * self.shape.threads + self.thread) * self.lanes

    def place(self, row: Row, chunk: Expr, vector: int) -> Place:
        span, column = self.shape.threads * self.lanes, self.column(chunk, vector)
        is_inside = ((self.shape.chunks - 1) * self.shape.vectors + vector + 1) * span <= self.width
        return Place(row[0], row[1] + column, self.whole if is_inside else self.width - column)

    def load_rows(self, chunk: Expr, *rows: Row) -> list[Part]:
        vectors = self.shape.vectors
        loaded = self.load(*(self.place(row, chunk, vector) for row in rows for vector in range(vectors)))
        return [loaded[first : first + vectors] for first in range(0, len(loaded), vectors)]

    def store_row(self, row: Row, chunk: Expr, part: Part) -> None:
        for vector, values in enumerate(part):
            self.store(self.place(row, chunk, vector), values)

    @macro
    def copy_or_clear(self, row: Row, source: Row | None) -> None:
        for chunk in T.serial(self.shape.chunks):
            if source is None:
                self.store_row(row, chunk, [zeros(self.lanes)] * self.shape.vectors)
            else:
                self.store_row(row, chunk, *self.load_rows(chunk, source))

    def own_slice(self, turn: Expr) -> tuple[Expr, Expr]:
        """A column and a count, in this block's share of a row that all streams have in common."""
        column = hold((self.h * self._share + turn * self.shape.threads + self.thread) * self.lanes)
        return column, hold(T.min((self.h + 1) * (self._share * self.lanes), self.width) - column)

    @macro
    def for_own_slice(self, visit: Callable[[Expr, Expr], None]) -> None:
        for turn in T.serial(self.slice_turns):
            column, count = self.own_slice(turn)
            if not self.aligned:
                if (turn * self.shape.threads + self.thread) // WARP * WARP < self._share:
                    visit(column, count)
            elif count > 0:
                visit(column, self.lanes)
