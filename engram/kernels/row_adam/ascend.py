"""Adam on rows, a batch of entries at a time. Each row of the state is a DMA of its own."""

from collections.abc import Iterator
from typing import Any

import tilelang.ascend.language as T
from tilelang.ascend.language import simd

from engram.kernels.backends import Expr
from engram.kernels.backends.ascend.rows import Span, each_span
from engram.kernels.backends.ascend.tiles import Layout, Tile
from engram.kernels.backends.ascend.tracing import Variable, fixed, serial, trace, when, wide
from engram.kernels.backends.ascend.vectors import LANES, Sum, Vector, each_vector, first_lanes, splat
from engram.kernels.row_adam.contract import RowAdamSpec
from engram.kernels.shared.ascend import BATCH, PITCH, each_batch
from engram.kernels.shared.ascend_rounding import round_randomly, row_key

_STEP_BITS = 40  # a trillion steps

Batch = tuple[Expr, Expr]  # the first entry, and the count


def row_adam(spec: RowAdamSpec) -> Any:
    return trace("row_adam", spec, _Step(spec).run)


def _bias(rate: Expr, step: Expr) -> Expr:
    """`1 - beta^step`, without cancellation. By squaring, for the scalar unit has no powers."""
    bias, doubled = Variable(0, "bias", "float32"), Variable(rate, "doubled", "float32")
    for bit in serial(_STEP_BITS, "bit"):
        a, b = bias.get(), doubled.get()  # the biases of two step counts. That of their sum is 1 - (1 - a)(1 - b).
        with when((step >> wide(bit)) & 1 != 0):
            bias.set(a + b * (1 - a))
        doubled.set(b + b * (1 - b))
    return bias.get()


def _root(value: Vector) -> Vector:
    return Vector(simd.vsqrt(value.register))


def _toward(moment: Vector, target: Vector, rate: Vector) -> Vector:
    return Sum(moment).add(rate, target - moment).get()


class _Step(Layout):
    def __init__(self, spec: RowAdamSpec) -> None:
        super().__init__()
        self.spec, self.arrivals, self.departures = spec, self.inbox(), self.outbox()
        self.grad = self.tile("grad_in", BATCH, PITCH, spec.grad_dtype, self.arrivals)
        self.old: dict[str, Tile] = {}
        self.new: dict[str, Tile] = {}
        for name in dict.fromkeys((*spec.whole_rows, "square")):
            dtype, pitch = spec.dtype if name == "weight" else spec.real, PITCH if name in spec.whole_rows else LANES
            self.old[name] = self.tile(f"{name}_in", BATCH, pitch, dtype, self.arrivals)
            self.new[name] = self.tile(f"{name}_out", BATCH, pitch, dtype, self.departures)
        self.step_size = self.tile("step_size", 1, LANES)
        if spec.row_wise:
            self.squares, self.row_sizes = self.tile("squares", BATCH, LANES), self.tile("row_sizes", BATCH, LANES)
            self.totals = self.tile("totals", BATCH, LANES)

    def run(self, tensors: Any, scalars: Any, block: Expr, blocks: Expr) -> None:
        self.tensors, self.scalars, self.step = tensors, scalars, fixed(tensors.step[0], "step_number")
        lr = Variable(scalars.lr, "rate", "float32")
        with when(scalars.has_lr_factor != 0):
            lr.set(scalars.lr * tensors.lr_factor[0])
        numbers = lr.get(), _bias(scalars.rate1, self.step), _bias(scalars.rate2, self.step)
        with self.allocated():
            with T.SimdVF():
                rate, bias1, bias2 = map(splat, numbers)
                self.step_size.store(rate * _root(bias2) / bias1)
            for batch in each_batch(scalars.entries, block, blocks):
                if self.spec.row_wise:
                    self._advance_row_squares(batch)
                for span in each_span(scalars.width, PITCH):
                    self._update(batch, span)

    def _each_row(self, batch: Batch) -> Iterator[tuple[Expr, Expr]]:
        """The place in the batch and the row in `weight` of each entry that isn't skipped."""
        rows, scalars = self.tensors.rows, self.scalars
        for place in serial(batch[1], "place"):
            entry = batch[0] + wide(place)
            row = fixed(rows[entry] - scalars.first, "row")
            is_new = T.Or(entry == 0, rows[T.max(entry - 1, 0)] - scalars.first != row)
            with when(T.And(is_new, T.And(row >= 0, row < scalars.size))):
                yield place, row

    def _fetch_grad(self, batch: Batch, span: Span, reread: bool = False) -> None:
        (first, count), width = batch, self.scalars.width
        self.grad.fetch(self.tensors.grad, first * width + span.start, span.width, count, width, reread=reread)

    def _advance_row_squares(self, batch: Batch) -> None:
        """Update the row-wise second moments, and divide the step size by each row's denominator."""
        t, s, count = self.tensors, self.scalars, batch[1]
        self.squares.clear(LANES, count)
        for span in each_span(s.width, PITCH):
            with self.arrivals.filling():
                self._fetch_grad(batch, span, reread=True)
            with self.arrivals.draining(), T.SimdVF():
                for place in serial(count, "place"):
                    squares = Sum(self.squares[place, 0].load())
                    for column in each_vector(span.width):
                        g = self.grad[place, column].load().where(first_lanes(span.width - column))
                        squares.add(g, g)
                    self.squares[place, 0].store(squares.get())
                    self.totals[place, 0].store_first(squares.get().total())
        with self.arrivals.filling():
            for place, row in self._each_row(batch):
                self.old["square"][place, 0].fetch(t.square, row, 1)
        width = fixed(T.cast(s.width, "int32"), "columns", "float32")
        with self.arrivals.draining(), self.departures.filling(), T.SimdVF():
            for place in serial(count, "place"):
                mean_square = self.totals[place, 0].broadcast() / splat(width)
                v = _toward(self.old["square"][place, 0].broadcast(), mean_square, splat(s.rate2))
                self.new["square"][place, 0].store_first(v)
                self.row_sizes[place, 0].store(self.step_size.load() / (_root(v) + splat(s.eps)))
        with self.departures.draining():
            for place, row in self._each_row(batch):
                self.new["square"][place, 0].send(t.square, row, 1)

    def _update(self, batch: Batch, span: Span) -> None:
        t, s, names = self.tensors, self.scalars, self.spec.whole_rows
        with self.arrivals.filling():
            self._fetch_grad(batch, span)
            for place, row in self._each_row(batch):
                for name in names:
                    self.old[name][place, 0].fetch(getattr(t, name), row * s.width + span.start, span.width)
        with self.arrivals.draining(), self.departures.filling():
            for place, row in self._each_row(batch):
                with when(s.stochastic == 0 if self.spec.rounds else True):
                    self._update_row(place, span, None)
                if self.spec.rounds:
                    with when(s.stochastic != 0):
                        self._update_row(place, span, row_key(self.step, s.first + row))
        with self.departures.draining():
            for place, row in self._each_row(batch):
                for name in names:
                    self.new[name][place, 0].send(getattr(t, name), row * s.width + span.start, span.width)

    def _update_row(self, place: Expr, span: Span, key: Expr | None) -> None:
        old, new, s = self.old, self.new, self.scalars
        first_column = fixed(span.start, "first_column", "int32")
        with T.SimdVF():
            sign, rate1, rate2, eps = map(splat, (s.sign, s.rate1, s.rate2, s.eps))
            size = (self.row_sizes[place, 0] if self.spec.row_wise else self.step_size).load()
            for column in each_vector(span.width):
                m = g = self.grad[place, column].load() * sign
                if self.spec.keeps_mean:
                    m = _toward(old["mean"][place, column].load(), g, rate1)
                    new["mean"][place, column].store(m)
                if not self.spec.row_wise:
                    v = _toward(old["square"][place, column].load(), g * g, rate2)
                    new["square"][place, column].store(v)
                    m = m / (_root(v) + eps)
                w = old["weight"][place, column].load() - m * size
                if key is not None:
                    w = round_randomly(w, key, first_column + column, self.spec.dtype)
                new["weight"][place, column].store(w)
