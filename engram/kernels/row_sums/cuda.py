"""The sums by row."""

from typing import Any

import tilelang.cuda.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cuda.language import PRELUDE, Buffer, each, hold, macro, zeros
from engram.kernels.backends.cuda.limits import WARP
from engram.kernels.row_sums.contract import CHUNK, AddRowsSpec, RowSumsSpec
from engram.kernels.shared.cuda import Warp
from engram.kernels.shared.warps import LANES, WARPS

# Of a row, that a thread sums side by side. With one, too few bytes would be in flight.
_VECTORS = 2


class _RowSums:
    def __init__(self, warp: Warp) -> None:
        self.warp, self.args = warp, warp.args

    @macro
    def visit(self, item: Expr) -> None:
        """An item is a chunk in the first launch, and an entry in the second."""
        args = self.args
        carrying = args.carrying != 0
        entry = hold(T.if_then_else(carrying, item * CHUNK, item))
        row, chunk = hold(args.rows[entry]), hold(T.truncdiv(entry, CHUNK))
        is_continued = hold(entry > 0 and args.rows[T.max(entry - 1, 0)] == row)
        stop = hold(T.min(chunk * CHUNK + CHUNK, args.entries))
        if carrying:
            if is_continued:
                self.add_up(args.carries, chunk, entry, self.count(row, entry, stop, 1), chunk, None)
        elif not is_continued:
            slot, carried = T.alloc_var("int64", init=entry), T.alloc_var("int32", init=0)
            if args.has_slots != 0:
                slot = args.slots[entry]
            length = self.count(row, entry, stop, 1)
            if entry + length == stop:
                carried = self.count(row, stop, args.entries, CHUNK)
            if slot >= 0 and slot < args.size:
                self.add_up(args.sums, slot, entry, length, chunk, carried)
        elif args.has_slots == 0:
            for tile in T.serial(self.warp.tiles()):
                self.warp.vectors.store(self.warp.place(args.sums, entry, tile), zeros(LANES))

    @macro
    def count(self, row: Expr, start: Expr, stop: Expr, step: int) -> Expr:
        """How many of `rows[start:stop:step]` are `row`. Each lane looks at one, until one of them finds another."""
        found, looked = T.alloc_var("int32", init=0), T.alloc_var("int32", init=0)
        while found == looked:
            entry = hold(start + T.cast(looked + self.warp.lane, "int64") * step)
            same = T.alloc_var("float32", init=0.0)
            if entry < stop:
                same = T.if_then_else(self.args.rows[entry] == row, 1.0, 0.0)
            found += T.cast(T.warp_reduce_sum(same), "int32")
            looked += WARP
        return found

    @macro
    def add_up(self, target: Buffer, slot: Expr, first: Expr, length: Expr, chunk: Expr, carried: Expr | None) -> None:
        warp, args = self.warp, self.args
        for turn in T.serial(warp.tiles(_VECTORS)):
            tiles = [turn * _VECTORS + vector for vector in each(_VECTORS)]
            totals = [zeros(LANES) for _ in tiles]
            for i in T.unroll(length, unroll_factor=4):
                self.add(totals, args.values, hold(args.order[first + i]), tiles)
            if carried is not None:
                for i in T.unroll(carried, unroll_factor=4):
                    self.add(totals, args.carries, chunk + 1 + i, tiles)
            for tile, total in zip(tiles, totals, strict=True):
                warp.vectors.store(warp.place(target, slot, tile), total)

    @macro
    def add(self, totals: list[Buffer], source: Buffer, row: Expr, tiles: list[Expr]) -> None:
        terms = self.warp.load(*[self.warp.place(source, row, tile) for tile in tiles])
        for total, term in zip(totals, terms, strict=True):
            for i in T.unroll(LANES):
                total[i] += term[i]


@macro
def row_sums(spec: RowSumsSpec, aligned: bool, args: Any) -> None:
    with T.Kernel(args.blocks, threads=WARPS * WARP, prelude=PRELUDE) as block:
        warp = Warp(aligned, block, args)
        items = T.if_then_else(args.carrying != 0, T.truncdiv(args.entries + (CHUNK - 1), CHUNK), args.entries)
        warp.for_each(hold(items), _RowSums(warp).visit)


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
    with T.Kernel(args.blocks, threads=WARPS * WARP, prelude=PRELUDE) as block:
        warp = Warp(aligned, block, args)
        warp.for_each(args.entries, lambda entry: _add_row(spec, warp, entry))
