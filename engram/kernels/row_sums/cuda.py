"""The sums by row."""

from typing import Any

import tilelang.cuda.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cuda.language import PRELUDE, Buffer, divide, each, hold, macro, zeros
from engram.kernels.backends.cuda.vectors import Place, Vectors, zero_after
from engram.kernels.row_sums.contract import CHUNK, AddRowsSpec, RowSumsSpec
from engram.kernels.shared.cuda import Warp
from engram.kernels.shared.warps import GROUP, LANES, THREADS


class _RowSums:
    """A thread's vector at `column`, of the runs that begin in the group of entries from `first` on."""

    def __init__(self, vectors: Vectors, args: Any, first: Expr, column: Expr) -> None:
        self.vectors, self.args, self.first, self.column = vectors, args, first, column
        self.chunk = hold(T.truncdiv(first, CHUNK))
        self.chunk_end = hold(T.min((self.chunk + 1) * CHUNK, args.entries))
        self.total = zeros(vectors.lanes)

    def count(self, start: Expr, stop: Expr, step: int = 1) -> Expr:
        """Of the entries from `start` to `stop`, or one more than a group has."""
        return hold(T.cast(T.min(T.truncdiv(stop - start + (step - 1), step), GROUP + 1), "int32"))

    def read(self, indices: Buffer, start: Expr, count: Expr, step: int = 1) -> list[Expr]:
        """A group's, and -1 from `count` on."""
        return [hold(T.if_then_else(i < count, indices[start + i * step], T.int64(-1))) for i in range(GROUP)]

    def load(self, tensor: Buffer, sources: list[Expr], wanted: list[Expr]) -> list[Buffer]:
        """A source is tested even if it isn't wanted. Otherwise NVRTC would load it only after the rows have come."""
        kept = [hold(source | -T.cast(T.Not(each), "int64")) for source, each in zip(sources, wanted, strict=True)]
        return self.vectors.load(*(self.place(tensor, source, source >= 0) for source in kept))

    def place(self, tensor: Buffer, row: Expr, exists: Expr) -> Place:
        return Place(tensor, row * self.args.width + self.column, T.cast(exists, "int32"))

    @macro
    def carry(self) -> None:
        args, row = self.args, hold(self.args.rows[self.first])
        if self.first > 0 and args.rows[T.max(self.first - 1, 0)] == row:
            self.add_run(row, self.first, self.chunk_end, 1)
            self.vectors.store(self.place(args.carries, self.chunk, True), self.total)

    @macro
    def finish(self) -> None:
        args, first, count = self.args, self.first, self.count(self.first, self.args.entries)
        rows, sources = self.read(args.rows, first, count), self.read(args.order, first, count)
        slots = self.read(args.slots, first, hold(T.Select(args.has_slots != 0, count, 0)))
        before, after, after_chunk = [
            hold(args.rows[T.max(T.min(entry, args.entries - 1), 0)])
            for entry in (first - 1, first + GROUP, self.chunk_end)
        ]
        zero = zero_after(args.blocks, [], [*rows, *sources, after, after_chunk], "int64")
        previous = [hold(T.Select(first > 0, before, rows[0] - 1) + zero), *rows]
        terms = self.load(args.values, sources, [row != previous[0] for row in rows])
        slot = T.alloc_var("int64", init=-1)  # of the run so far
        for i in each(GROUP):
            if i < count:
                if rows[i] != previous[i]:
                    self.write(slot)
                    slot = T.Select(args.has_slots != 0, slots[i], first + i)
                    for n in T.unroll(self.vectors.lanes):
                        self.total[n] = 0.0
                elif args.has_slots == 0:
                    self.vectors.store(self.place(args.sums, first + i, True), zeros(self.vectors.lanes))
            self.add(terms[i])
        if slot >= 0 and count > GROUP and after == rows[-1]:
            self.add_run(after, first + GROUP, self.chunk_end, 1)
            if after_chunk == after:
                self.add_run(after, self.chunk_end, args.entries, CHUNK)
        self.write(slot)

    def write(self, slot: Expr) -> None:
        self.vectors.store(self.place(self.args.sums, slot, T.And(slot >= 0, slot < self.args.size)), self.total)

    @macro
    def add_run(self, row: Expr, start: Expr, stop: Expr, step: int) -> None:
        """The values of `row` among these entries, or with a step of `CHUNK`, its chunks' carries."""
        args, entry = self.args, T.alloc_var("int64", init=start)
        while entry < stop:
            count = self.count(entry, stop, step)
            same = [other == row for other in self.read(args.rows, entry, count, step)]
            if step == 1:
                tensor, sources = args.values, self.read(args.order, entry, count)
            else:
                tensor, sources = (
                    args.carries,
                    [T.Select(i < count, T.truncdiv(entry, CHUNK) + i, T.int64(-1)) for i in range(GROUP)],
                )
            for term in self.load(tensor, sources, same):
                self.add(term)
            entry = T.Select(same[-1], entry + GROUP * step, stop)

    @macro
    def add(self, stored: Buffer) -> None:
        term = self.vectors.cast(stored)
        for n in T.unroll(self.vectors.lanes):
            self.total[n] += term[n]


@macro
def row_sums(spec: RowSumsSpec, aligned: bool, args: Any) -> None:
    """The groups' vectors are dealt to the threads as one long row, so no lane idles at any width."""
    with T.Kernel(args.blocks, threads=THREADS, prelude=PRELUDE) as block:
        vectors = Vectors(LANES if aligned else 1, True)
        in_a_row = hold(T.truncdiv(args.width, vectors.lanes))
        item = T.alloc_var("int64", init=T.cast(block, "int64") * THREADS + T.get_thread_binding())
        entries = T.Select(args.carrying != 0, T.int64(CHUNK), T.int64(GROUP))
        count = hold(T.truncdiv(args.entries + entries - 1, entries) * in_a_row)
        while item < count:
            group, vector = divide(item, in_a_row)
            sums = _RowSums(vectors, args, hold(group * entries), hold(vector * vectors.lanes))
            if args.carrying != 0:
                sums.carry()
            else:
                sums.finish()
            item += args.blocks * THREADS


@macro
def _add_row(spec: AddRowsSpec, warp: Warp, entry: Expr) -> None:
    args = warp.args
    slot = hold(args.slots[entry])
    if slot >= 0:
        for tile in T.serial(warp.tiles()):
            places = [warp.place(tensor, slot, tile) for tensor in (args.totals, args.unrounded)[: 1 + spec.rounds]]
            (after,) = warp.load(warp.place(args.values, entry, tile))
            if slot < args.filled:
                before = warp.load(*places)
                for i in T.unroll(LANES):
                    if spec.rounds:
                        again = T.cast(T.cast(before[1][i], args.totals.dtype), "float32")
                        after[i] += T.if_then_else(again == before[0][i], before[1][i], before[0][i])
                    else:
                        after[i] += before[0][i]
            for place in places:
                warp.vectors.store(place, after)


@macro
def add_rows(spec: AddRowsSpec, aligned: bool, args: Any) -> None:
    with T.Kernel(args.blocks, threads=THREADS, prelude=PRELUDE) as block:
        warp = Warp(aligned, block, args)
        warp.for_each(args.entries, lambda entry: _add_row(spec, warp, entry))
