"""The sums by row. The scalar unit reads the row numbers and finds the runs, and each entry is a DMA of its own."""

from collections.abc import Iterator
from typing import Any

import tilelang.ascend.language as T
from tilelang.ascend.language import simd
from tvm.tirx.script.builder import ir

from engram.kernels.backends import Expr
from engram.kernels.backends.ascend.rows import Span, each_span
from engram.kernels.backends.ascend.tiles import Layout, Tile, first_that_fits
from engram.kernels.backends.ascend.tracing import (
    Variable,
    bind,
    divide_up,
    dtype_name,
    each_in_share,
    fixed,
    serial,
    small,
    trace,
    when,
    wide,
)
from engram.kernels.backends.ascend.vectors import Sum, Vector, each_vector, splat
from engram.kernels.row_sums.contract import CHUNK, AddRowsSpec, RowSumsSpec
from engram.kernels.shared.ascend import BATCH, PITCH, Partials, each_batch


def row_sums(spec: RowSumsSpec) -> Any:
    return trace("row_sums", spec, first_that_fits(_RowSums(spec, pitch) for pitch in (PITCH, PITCH // 2)).run)


class _RowSums(Layout):
    def __init__(self, spec: RowSumsSpec, pitch: int) -> None:
        super().__init__()
        self.pitch, self.partials = pitch, Partials(self)
        self.arrivals, self.departures = self.inbox(), self.outbox()
        self.values = self.tile("values_in", CHUNK, pitch, spec.dtype, self.arrivals)
        self.sums = self.tile("sums_out", CHUNK, pitch, spec.sum_dtype, self.departures)
        self.carry = self.tile("carry_out", 1, pitch, ring=self.departures)
        self.starts = self.tile("starts", 2, pitch)  # of a sum: zeros, or the carries for a chunk's last run

    def run(self, tensors: Any, scalars: Any, block: Expr, blocks: Expr) -> None:
        self.tensors, self.scalars = tensors, scalars
        with self.allocated():
            self.starts.clear(self.pitch)
            for chunk in each_in_share(divide_up(scalars.entries, CHUNK), block, blocks, "chunk_number"):
                first = fixed(chunk * CHUNK, "first")
                stop = fixed(T.min(first + CHUNK, scalars.entries), "stop")
                rest = self._count(tensors.rows[T.max(first - 1, 0)], first, T.Select(first > 0, stop, first), 1)
                with when(T.And(scalars.carrying != 0, rest > 0)):
                    self._carry(chunk, first, small(rest, CHUNK, "rest"))
                with when(scalars.carrying == 0):
                    self._sum_runs(chunk, first, small(rest, CHUNK, "rest"), small(stop - first, CHUNK, "count"))

    def _count(self, row: Expr, start: Expr, stop: Expr, step: int) -> Expr:
        """How many of `rows[start:stop:step]` equal `row`, before the first that doesn't."""
        row, found, stop = fixed(row, "row"), Variable(0, "found"), fixed(stop, "limit")
        entry = start + found.current * step
        with ir.While(T.And(entry < stop, self.tensors.rows[T.min(entry, self.scalars.entries - 1)] == row)):
            found.set(found.current + 1)
        return found.get()

    def _fetch(self, first: Expr, skipped: Expr, count: Expr, span: Span) -> None:
        with self.arrivals.filling():
            for place in serial(count, "place"):
                with when(place >= skipped):
                    start = fixed(self.tensors.order[first + wide(place)], "source") * self.scalars.width
                    self.values[place, 0].fetch(self.tensors.values, start + span.start, span.width)

    def _add_up(self, result: Tile, start: Tile, first: Expr, length: Expr, span: Span) -> None:
        with T.SimdVF():
            one = splat(1)
            for column in each_vector(span.width):
                total = Sum(start[0, column].load())
                for term in serial(length, "term"):
                    total.add(self.values[first + term, column].load(), one)
                result[0, column].store(total.get())

    def _carry(self, chunk: Expr, first: Expr, rest: Expr) -> None:
        for span in each_span(self.scalars.width, self.pitch):
            self._fetch(first, 0, rest, span)
            with self.arrivals.draining(), self.departures.filling():
                self._add_up(self.carry, self.starts, 0, rest, span)
            with self.departures.draining():
                self.carry.send(self.tensors.carries, chunk * self.scalars.width + span.start, span.width, reread=True)

    def _sum_runs(self, chunk: Expr, first: Expr, rest: Expr, count: Expr) -> None:
        t, s = self.tensors, self.scalars
        stop = first + wide(count)
        carried = self._count(t.rows[stop - 1], stop, T.Select(rest < count, s.entries, stop), CHUNK)
        for span in each_span(s.width, self.pitch):
            self._fetch(first, rest, count, span)
            carries = Span((chunk + 1) * s.width + span.start, span.width)
            self.partials.sum_into(self.starts[1, 0], t.carries, carries, carried, s.width)
            with self.arrivals.draining(), self.departures.filling():
                with when(s.has_slots == 0):
                    self.sums.clear(span.width, count)
                for place, length in self._each_run(first, rest, count):
                    is_last = small(place + length == count, 1, "is_last")
                    self._add_up(self.sums[place, 0], self.starts[is_last, 0], place, length, span)
            with self.departures.draining():
                with when(s.has_slots == 0):
                    self.sums.send(t.sums, first * s.width + span.start, span.width, count, s.width)
                with when(s.has_slots != 0):
                    for place, _ in self._each_run(first, rest, count):
                        slot = fixed(t.slots[first + wide(place)], "target")
                        with when(T.And(slot >= 0, slot < s.size)):
                            self.sums[place, 0].send(t.sums, slot * s.width + span.start, span.width)

    def _each_run(self, first: Expr, rest: Expr, count: Expr) -> Iterator[tuple[Expr, Expr]]:
        """The place and the length, within the chunk, of each run that begins in it."""
        done = Variable(rest, "done")
        with ir.While(done.current < wide(count)):
            entry = fixed(first + done.get(), "entry")
            length = self._count(self.tensors.rows[entry], entry, first + wide(count), 1)
            yield small(entry - first, CHUNK, "run_start"), small(length, CHUNK, "run_length")
            done.set(entry - first + length)


def add_rows(spec: AddRowsSpec) -> Any:
    layout = Layout()
    inbox, outbox = layout.inbox(), layout.outbox()
    values = layout.tile("values_in", BATCH, PITCH, spec.dtype, inbox)
    dtypes = {"totals": spec.total_dtype} | ({"unrounded": spec.real} if spec.rounds else {})
    old = {name: layout.tile(f"{name}_in", BATCH, PITCH, dtype, inbox) for name, dtype in dtypes.items()}
    new = {name: layout.tile(f"{name}_out", BATCH, PITCH, dtype, outbox) for name, dtype in dtypes.items()}

    def before(place: Expr, column: Expr) -> Vector:
        total = old["totals"][place, column].load()
        if not spec.rounds:
            return total
        unrounded = old["unrounded"][place, column].load()
        rounded = bind(simd.vcvt(unrounded.register, dtype_name(spec.total_dtype), sat=False))
        again = Vector(simd.vcvt(rounded, "float32"))
        return Vector(simd.vsel(unrounded.register, total.register, again.equals(total)))

    def add(place: Expr, span: Span, is_filled: bool) -> None:
        with T.SimdVF():
            for column in each_vector(span.width):
                value = values[place, column].load()
                after = value + before(place, column) if is_filled else value
                for tile in new.values():
                    tile[place, column].store(after)

    def body(t: Any, s: Any, block: Expr, blocks: Expr) -> None:
        def each_slot(first: Expr, count: Expr) -> Iterator[tuple[Expr, Expr]]:
            for place in serial(count, "place"):
                slot = fixed(t.slots[first + wide(place)], "target")
                with when(slot >= 0):
                    yield place, slot

        with layout.allocated():
            for first, count in each_batch(s.entries, block, blocks):
                for span in each_span(s.width, PITCH):
                    with inbox.filling():
                        values.fetch(t.values, first * s.width + span.start, span.width, count, s.width)
                        for place, slot in each_slot(first, count):
                            with when(slot < s.filled):
                                for name, tile in old.items():
                                    tile[place, 0].fetch(getattr(t, name), slot * s.width + span.start, span.width)
                    with inbox.draining(), outbox.filling():
                        for place, slot in each_slot(first, count):
                            with when(slot < s.filled):
                                add(place, span, is_filled=True)
                            with when(slot >= s.filled):
                                add(place, span, is_filled=False)
                    with outbox.draining():
                        for place, slot in each_slot(first, count):
                            for name, tile in new.items():
                                tile[place, 0].send(getattr(t, name), slot * s.width + span.start, span.width)

    return trace("add_rows", spec, body)
