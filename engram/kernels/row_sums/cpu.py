"""The sums by row. Rows are scattered, so each is asked for a few entries before it is needed."""

from typing import Any

import tilelang.cpu.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cpu.simd import STREAMING_BYTES, Rows, before_rounding, share, sweep, vector_type, zeros
from engram.kernels.backends.scalars import once
from engram.kernels.row_sums.contract import CHUNK, AddRowsSpec, RowSumsSpec

_AHEAD = 8  # entries


@T.macro
def _run_length(rows: Any, row: Expr, start: Expr, stop: Expr, step: int) -> Expr:
    """How many of `rows[start:stop:step]` equal `row`, before the first that doesn't."""
    length = T.alloc_var("int64", init=0)
    while start + length * step < stop and rows[start + length * step] == row:
        length += 1
    return length


@T.macro
def _add_up(
    d: Expr, count: Expr, target: Rows, values: Rows, order: Any, run: Any, carries: Rows, carried: Expr
) -> None:
    first, length, last_entry = run
    total = T.alloc_local((1,), vector_type(values.real))
    total[0] = zeros(vector_type(values.real))
    for i in T.serial(length):
        values[order[T.min(first + i + T.max(length, _AHEAD), last_entry)]].prefetch_to_l1(d)
        total[0] = total[0] + values[order[first + i]].load(d, count)
    for chunk in T.serial(carried):
        total[0] = total[0] + carries[chunk].load(d, count)
    target.store(d, count, total[0])


@T.macro
def _copy(d: Expr, count: Expr, target: Rows, value: Rows, upcoming: Rows) -> None:
    upcoming.prefetch_to_l1(d)
    target.store(d, count, value.load(d, count))


@T.macro
def row_sums(spec: RowSumsSpec, a: Any) -> None:
    real = spec.real
    source = Rows(real, spec.dtype, a.values, 0, a.width)
    carry = Rows(real, real, a.carries, 0, a.width)
    streaming = a.entries * a.width * spec.sum_dtype.itemsize > STREAMING_BYTES
    target = Rows(real, spec.sum_dtype, a.sums, 0, a.width, streaming)
    chunks = share(T.ceildiv(a.entries, CHUNK), a.worker, a.workers)
    entry = T.alloc_var("int64")
    for chunk in T.serial(chunks[0], chunks[1]):
        entry = chunk * CHUNK
        stop = once(T.min(entry + CHUNK, a.entries))
        if chunk > 0:
            rest = _run_length(a.rows, a.rows[entry - 1], entry, stop, 1)
            if a.carrying != 0 and rest > 0:
                sweep((0, a.width), _add_up, carry[chunk], source, a.order, (entry, rest, a.entries - 1), carry, 0)
            if a.carrying == 0 and a.has_slots == 0:
                target[entry].clear(rest * a.width)
            entry += rest
        while a.carrying == 0 and entry < stop:
            length = _run_length(a.rows, a.rows[entry], entry, stop, 1)
            carried = _run_length(a.rows, a.rows[entry], stop, a.entries, CHUNK)
            slot = once(T.if_then_else(a.has_slots != 0, a.slots[entry], entry))
            if slot >= 0 and slot < a.size:
                if length + carried == 1:  # most runs, whose empty loops would cost more than their bytes
                    ahead = once(a.order[T.min(entry + _AHEAD, a.entries - 1)])
                    sweep((0, a.width), _copy, target[slot], source[once(a.order[entry])], source[ahead])
                else:
                    run = entry, length, a.entries - 1
                    sweep((0, a.width), _add_up, target[slot], source, a.order, run, carry[chunk + 1], carried)
            if a.has_slots == 0 and length > 1:
                target[entry + 1].clear((length - 1) * a.width)
            entry += length


def add_rows(spec: AddRowsSpec, a: Any) -> None:
    real = spec.real

    @T.macro
    def add(d: Expr, count: Expr, value: Rows, targets: Any, upcoming: Any, is_filled: Expr) -> None:
        total, unrounded = targets
        after = T.alloc_local((1,), vector_type(real))
        after[0] = value.load(d, count)
        upcoming[0].prefetch_to_l1(d)
        if spec.rounds:
            upcoming[1].prefetch_to_l1(d)
            if is_filled:
                after[0] = after[0] + before_rounding(total.load(d, count), unrounded.load(d, count), total.dtype)
            unrounded.store(d, count, after[0])
        elif is_filled:
            after[0] = after[0] + total.load(d, count)
        total.store(d, count, after[0])

    @T.macro
    def main() -> None:
        source = Rows(real, spec.dtype, a.values, 0, a.width)
        total, exact = Rows(real, spec.total_dtype, a.totals, 0, a.width), Rows(real, real, a.unrounded, 0, a.width)
        mine = share(a.entries, a.worker, a.workers)
        for entry in T.serial(mine[0], mine[1]):
            slot = once(a.slots[entry])
            ahead = once(T.max(a.slots[T.min(entry + _AHEAD, a.entries - 1)], 0))
            if slot >= 0:
                targets, upcoming = (total[slot], exact[slot]), (total[ahead], exact[ahead])
                sweep((0, a.width), add, source[entry], targets, upcoming, slot < a.filled)

    main()
