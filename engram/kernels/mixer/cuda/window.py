"""The K tokens that the taps join, in the registers of a warp that walks along a sequence, one dilation a step."""

from typing import Any, NamedTuple

import tilelang.cuda.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cuda.language import Buffer, Cursor, each, fma, hold, macro, zeros
from engram.kernels.backends.cuda.vectors import Place, Vectors

Term = tuple[Expr, Buffer]  # of a tap: whether it counts, and `c·v`


class Columns(Vectors):
    """A thread's few columns of stream `h`, from `first` on, and the taps for them. A warp has `span` columns."""

    def __init__(self, spec: Any, aligned: bool, lanes: int, args: Any, h: Expr, first: Expr, span: int) -> None:
        super().__init__(lanes, aligned)
        self.spec, self.args, self.h, self.first = spec, args, h, hold(first)
        self._count = self.whole if spec.hidden_size % span == 0 else hold(spec.hidden_size - self.first)
        self.taps = self.load(*(self.of_tap(args.taps, j) for j in range(spec.kernel_size)))

    def place(self, tensor: Buffer, offset: Expr, exists: Expr) -> Place:
        return Place(tensor, offset, T.if_then_else(exists, self._count, 0))

    def of_tap(self, tensor: Buffer, j: Expr) -> Place:
        return Place(tensor, (j * self.spec.hc_mult + self.h) * self.spec.hidden_size + self.first, self._count)


class Arrival(NamedTuple):
    """A token on its way into the window. One that doesn't exist has a `c` of zero."""

    value: Place
    c: Expr
    segment: Expr


class Window:
    """The walk's first token is at `position`, counted with the history. `direction` is 1 to walk on in time, and -1
    to walk back. Step `i` lies in slot `i % K`, so a loop that is unrolled K times moves nothing."""

    def __init__(self, columns: Columns, sequence: Expr, position: Expr, direction: int) -> None:
        spec, args, stride = columns.spec, columns.args, direction * columns.spec.dilation
        self._columns, self._direction, self._size = columns, direction, spec.kernel_size
        self._n = [zeros(columns.lanes) for _ in range(self._size)]
        self._c, self._segment = zeros(self._size), zeros(self._size, "int32")
        row = args.value_offset + sequence * args.value_outer + position * args.value_inner
        self._values = Cursor(row + columns.first, stride * args.value_inner, args.blocks)
        token = hold(sequence * (args.past + args.length) + position)
        self._tokens, self._cells = (
            Cursor(token, stride),
            Cursor(token * spec.hc_mult + columns.h, stride * spec.hc_mult),
        )

    def fill(self, first_step: int, exist: list[Expr]) -> None:
        arrivals = list(map(self.approach, exist))
        for step, v in enumerate(self._columns.load(*(arrival.value for arrival in arrivals))):
            self.enter(first_step + step, arrivals[step], self._columns.cast(v))

    def approach(self, exists: Expr) -> Arrival:
        """The walk's next token."""
        columns, args, token, exists = self._columns, self._columns.args, self._tokens.take(), hold(exists)
        c = hold(T.if_then_else(exists, args.scale[self._cells.take()], 0.0))
        segment = hold(T.if_then_else(T.And(args.packed != 0, exists), args.segment[token], 0))
        return Arrival(columns.place(args.value, self._values.take(), exists), c, segment)

    @macro
    def enter(self, step: int, arrival: Arrival, v: Buffer) -> None:
        slot = step % self._size
        self._c[slot] = arrival.c
        self._segment[slot] = arrival.segment
        for i in T.unroll(self._columns.lanes):
            self._n[slot][i] = arrival.c * v[i]

    def c(self, step: int) -> Expr:
        return self._c[step % self._size]

    def n(self, step: int) -> Buffer:
        """`c·v`."""
        return self._n[step % self._size]

    def segment(self, step: int) -> Expr:
        return self._segment[step % self._size]

    def terms(self, step: int) -> list[Term]:
        def term(other: int) -> Term:
            joins = T.Or(self._columns.args.packed == 0, self.segment(other) == self.segment(step))
            return hold(T.And(self.c(other) != 0, joins)), self.n(other)

        return [term(step - self._direction * (self._size - 1 - j)) for j in range(self._size)]

    @macro
    def convolve(self, terms: list[Term], zero: Expr) -> Buffer:
        """`y`. For `zero`, see `zero_after`."""
        y = T.alloc_local(self._columns.lanes, "float32")
        for i in T.unroll(self._columns.lanes):
            y[i] = zero
        for j in each(self._size):
            counts, n = terms[j]
            if counts:
                for i in T.unroll(self._columns.lanes):
                    y[i] = fma(self._columns.taps[j][i], n[i], y[i])
        return y
