"""The convolution's backward pass for one worker's pairs of a partial and a tile.

A run of tokens goes through one tile of one stream at a time, so that the taps, their gradients and the rows that they
join all stay in the first cache. `n` and `grad_y` lead, and `grad_n` follows as far behind as the taps reach. A term
that is left out reads a row of zeros.

`grad_y` takes three short sweeps: in a single one, the processor would wait on its long chain of dependent steps.
"""

from typing import Any, NamedTuple

import tilelang.cpu.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cpu.simd import (
    STREAMING_BYTES,
    Rows,
    fma,
    one_plus_decay,
    scalar_type,
    share,
    sum_row,
    sweep,
)
from engram.kernels.backends.scalars import once
from engram.kernels.mixer.contract import TILE, MixBackwardSpec
from engram.kernels.mixer.cpu.scratch import RUN, TileRows, tile_rows
from engram.kernels.mixer.cpu.taps import Sequences, convolve
from engram.kernels.shared.cpu import copy_rows

# A tile's rows lie too far apart for the hardware's prefetcher, so we fetch them this many tokens early.
_AHEAD = 6


class _Run(NamedTuple):
    """The tokens from `begin` to `end`, and their neighbours from 0 to `known`, all counted from `origin`."""

    origin: Expr
    begin: Expr
    end: Expr
    known: Expr


class _Table(NamedTuple):
    """What all tiles and streams need to know of each token in a run."""

    value: Any  # this and the next: offsets
    grad_out: Any
    own: Any  # its number among the tokens that have an output, or -1 in the history
    slot: Any  # its row in each ring
    earlier: Any  # for each tap, where the `n` that it reads lies in the scratch space
    later: Any  # likewise, the `grad_y` that it feeds


def _load_each(d: Expr, count: Expr, rows: list[Rows]) -> list[Expr]:
    return [each.load(d, count) for each in rows]


@T.macro
def _add_rows(d: Expr, count: Expr, target: Rows, source: Rows) -> None:
    target.store(d, count, target.load(d, count) + source.load(d, count))


@T.macro
def _normalise(d: Expr, count: Expr, ns: Rows, c: Expr, vs: Rows) -> None:
    ns.store(d, count, c * vs.load(d, count))


@T.macro
def _write_y(d: Expr, count: Expr, buffers: TileRows, ns: list[Rows], upcoming: Rows) -> None:
    upcoming.prefetch(d)
    buffers.y.store(d, count, convolve(d, count, buffers.taps, _load_each(d, count, ns)))


@T.macro
def _write_denominator(d: Expr, count: Expr, buffers: TileRows, upcoming: Rows) -> None:
    upcoming.prefetch(d)
    buffers.denominator.store(d, count, one_plus_decay(buffers.y.load(d, count)))


@T.macro
def _through_silu(d: Expr, count: Expr, buffers: TileRows, slot: Expr, gos: Rows) -> None:
    go = gos.load(d, count)
    sigmoid = 1 / buffers.denominator.load(d, count)
    slope = fma(buffers.y.load(d, count) * sigmoid, 1 - sigmoid, sigmoid)
    buffers.go[slot].store(d, count, go)
    buffers.grad_y[slot].store(d, count, go * slope)


@T.macro
def _add_to_taps(d: Expr, count: Expr, grad_taps: Rows, n: Expr, grad_ys: list[Rows]) -> None:
    if len(grad_ys) > 0:  # a macro can't loop over a list
        grad_taps.store(d, count, fma(n, grad_ys[0].load(d, count), grad_taps.load(d, count)))
        _add_to_taps(d, count, grad_taps[1], n, grad_ys[1:])


@T.macro
def _through_taps(d: Expr, count: Expr, sums: Any, buffers: TileRows, rows: Any, g: Expr, c: Expr) -> None:
    gos, vs, grad_ys, grad_vs = rows
    grad_n = convolve(d, count, buffers.taps, _load_each(d, count, grad_ys))
    go = gos.load(d, count)
    v = vs.load(d, count)
    sums[0] = fma(go, v, sums[0])
    sums[1] = fma(grad_n, v, sums[1])
    grad_v = fma(c, grad_n, fma(g, go, grad_vs.load(d, count)))
    _add_to_taps(d, count, buffers.grad_taps, c * v, grad_ys)
    grad_vs.store(d, count, grad_v)


def mix_backward(spec: MixBackwardSpec, a: Any) -> None:
    H, K, real = spec.hc_mult, spec.kernel_size, spec.real
    scalar = scalar_type(real)
    span = (K - 1) * spec.dilation
    starts = tile_rows(spec)

    def linked_rows(buffers: TileRows, links: Any, i: Expr) -> list[Rows]:
        return [Rows(real, real, buffers.zero.buffer, once(links[i, j])) for j in range(K)]

    def sum_index(which: Expr, i: Expr, h: Expr, tile: Expr) -> Expr:
        return starts.sums * TILE + ((tile * H + h) * RUN + i) * 2 + which

    @T.macro
    def link(links: Any, i: Expr, sequences: Sequences, t: Expr, position: Expr, step: int, ring: int) -> None:
        for j in T.serial(K):
            distance = (K - 1 - j) * step
            row = T.if_then_else(
                sequences.joins(t, position, distance), ring + T.truncmod(t + distance, span + 1), starts.zero
            )
            links[i, j] = T.cast(row * TILE, "int32")

    @T.macro
    def lead(buffers: TileRows, table: _Table, run: _Run, i: Expr, width: Expr, gos: Rows, vs: Rows, c: Expr) -> None:
        """Puts a token's `n`, `go` and `grad_y` in the rings."""
        slot, ahead = once(table.slot[i]), once(T.min(i + _AHEAD, run.known - 1))
        if c != 0:
            sweep((0, width), _normalise, buffers.n[slot], c, vs[once(table.value[i])])
        else:
            buffers.n[slot].clear(TILE)
        if table.own[i] < 0:
            buffers.go[slot].clear(TILE)
            buffers.grad_y[slot].clear(TILE)
        elif i >= run.begin:
            sweep((0, width), _write_y, buffers, linked_rows(buffers, table.earlier, i), vs[once(table.value[ahead])])
            sweep((0, width), _write_denominator, buffers, gos[once(table.grad_out[ahead])])
            sweep((0, width), _through_silu, buffers, slot, gos[once(table.grad_out[i])])

    @T.macro
    def follow(
        totals: Any, buffers: TileRows, table: _Table, run: _Run, i: Expr, width: Expr, vs: Rows, g: Expr, c: Expr
    ) -> None:
        """Adds a token's terms to the gradients of the taps and the value, and gives its two sums."""
        if c != 0:
            grad_ys = linked_rows(buffers, table.later, i)
            rows = buffers.go[once(table.slot[i])], vs[once(table.value[i])], grad_ys, buffers.grad_v[i - run.begin]
            sum_row(totals, width, _through_taps, buffers, rows, g, c)
        else:
            totals[0] = 0
            totals[1] = 0

    @T.macro
    def main() -> None:
        numbers = [T.alloc_local((RUN + 2 * span,), "int64") for _ in range(4)]
        links = [T.alloc_local((RUN + 2 * span, K), "int32") for _ in range(2)]
        table = _Table(*numbers, *links)
        buffers = TileRows(*[Rows(real, real, a.scratch, start * TILE, TILE) for start in starts])
        totals = T.alloc_local((2,), scalar)
        g = T.alloc_var(scalar)
        sequences = Sequences(a.past + a.length, a.segment, a.packed)
        tokens, tiles = once(a.batch * (a.past + a.length)), once(T.ceildiv(a.D, TILE))
        streaming = tokens * a.D * real.itemsize > STREAMING_BYTES
        buffers.zero.clear(TILE)
        first_pair, last_pair = share(a.partials * tiles, a.worker, a.workers)
        for p in T.serial(T.truncdiv(first_pair, tiles), T.truncdiv(last_pair + tiles - 1, tiles)):
            first_tile = once(T.max(first_pair - p * tiles, 0))
            last_tile = once(T.min(last_pair - p * tiles, tiles))
            for row in T.serial(K * H):
                grad_taps = Rows(real, real, a.partial, (p * K * H + row) * a.D + first_tile * TILE)
                grad_taps.clear(T.min(last_tile * TILE, a.D) - first_tile * TILE)
            first, last = share(tokens, p, a.partials)
            for number in T.serial(T.ceildiv(last - first, RUN)):
                origin = once(T.max(first + number * RUN - span, 0))
                begin = once(first + number * RUN - origin)
                end = once(T.min(begin + RUN, last - origin))
                run = _Run(origin, begin, end, once(T.min(end + span, tokens - origin)))
                for i in T.serial(run.known):
                    b = once(T.truncdiv(origin + i, a.past + a.length))
                    position = once(origin + i - b * (a.past + a.length))
                    table.value[i] = a.value_offset + b * a.value_outer + position * a.value_inner
                    table.grad_out[i] = b * a.grad_out_outer + T.max(position - a.past, 0) * a.grad_out_inner
                    table.own[i] = T.if_then_else(position < a.past, -1, b * a.length + position - a.past)
                    table.slot[i] = T.truncmod(origin + i, span + 1)
                    link(table.earlier, i, sequences, origin + i, position, -spec.dilation, starts.n)
                    link(table.later, i, sequences, origin + i, position, spec.dilation, starts.grad_y)

                for tile in T.serial(first_tile, last_tile):
                    column = once(tile * TILE)
                    width = once(T.min(a.D - column, TILE))
                    vs = Rows(real, spec.kv_dtype, a.value, column, 1)
                    buffers.grad_v.clear((end - begin) * TILE)
                    for h in T.serial(H):
                        gos = Rows(real, spec.dtype, a.grad_out, once(h * a.grad_out_stream + column), 1)
                        all_taps = Rows(real, real, a.taps, h * a.D + column, H * a.D)
                        grad_taps = Rows(real, real, a.partial, (p * K * H + h) * a.D + column, H * a.D)
                        for j in T.serial(K):
                            sweep((0, width), copy_rows, buffers.taps[j], all_taps[j])
                        buffers.grad_taps.clear(K * TILE)
                        for front in T.serial(end + span):
                            if front < run.known:
                                c = a.scale[(origin + front) * H + h]
                                lead(buffers, table, run, front, width, gos, vs, c)
                            if front - span >= begin:
                                i = once(front - span)
                                c = a.scale[(origin + i) * H + h]
                                g = T.if_then_else(table.own[i] < 0, T.cast(0, scalar), a.gate[table.own[i] * H + h])
                                follow(totals, buffers, table, run, i, width, vs, g, c)
                                for which in T.unroll(2, explicit=True):
                                    a.scratch[sum_index(which, i - begin, h, tile)] = totals[which]
                        for j in T.serial(K):
                            sweep((0, width), _add_rows, grad_taps[j], buffers.grad_taps[j])
                    grad_vs = Rows(real, real, a.grad_value_part, (origin + begin) * a.D + column, a.D, streaming)
                    for i in T.serial(end - begin):
                        sweep((0, width), copy_rows, grad_vs[i], buffers.grad_v[i])

                # Workers share the cache lines of `sums`, so each writes all its tiles of a line at once.
                for which, i, h in T.grid(2, end - begin, H):
                    row = once((which * tokens + origin + begin + i) * H + h)
                    for tile in T.serial(first_tile, last_tile):
                        a.sums[row * tiles + tile] = a.scratch[sum_index(which, i, h, tile)]

    main()
