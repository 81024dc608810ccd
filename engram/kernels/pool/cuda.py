"""A block owns its columns through all of a slot's rows, so it can shift them in place."""

from collections.abc import Callable
from typing import Any

import tilelang.cuda.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cuda.language import (
    PRELUDE,
    Buffer,
    divide,
    each,
    fast_sigmoid,
    fma,
    hold,
    limit_registers,
    macro,
    zeros,
)
from engram.kernels.backends.cuda.limits import WARP
from engram.kernels.backends.cuda.vectors import Place, Vectors
from engram.kernels.backends.scalars import once
from engram.kernels.pool import blocks, formulas
from engram.kernels.pool.blocks import MOVE_LANES, RUN
from engram.kernels.pool.contract import BAD_MOVE, BAD_REQUEST, AppendSpec, LocateSpec, Move, MoveSpec, PoolMixSpec
from engram.kernels.pool.formulas import Span
from engram.kernels.shared.cuda import require
from engram.kernels.shared.warps import THREADS, WARPS


@macro
def _copy_rows(
    vectors: Vectors, dtype: Any, rows: Expr, in_flight: int, read: Callable[..., None], write: Callable[..., None]
) -> None:
    """Calls `read(vector, i)` for `in_flight` rows, and only then `write(vector, i)`."""
    for turn in T.serial(T.truncdiv(rows + (in_flight - 1), in_flight)):
        loaded = [T.alloc_local(vectors.lanes, dtype) for _ in range(in_flight)]
        for step in read, write:
            for i in each(in_flight):
                if turn * in_flight + i < rows:
                    step(loaded[i], turn * in_flight + i)


@macro
def _check(args: Any, r: Expr, fits: Expr, lane: Expr, lanes: int, problem: str) -> None:
    """Each lane compares the request's slot with some of the earlier ones."""
    if args.asserts != 0:
        slot, repeats = formulas.slot_of(args, r), zeros(1, "int32")
        for turn in T.serial(formulas.turns(r, lane, lanes)):
            repeats[0] += T.cast(formulas.slot_of(args, turn * lanes + lane) == slot, "int32")
        require(fits and (slot < 0 or repeats[0] == 0), problem)


def _thread_of(block: Expr) -> Expr:
    return once(T.cast(block, "int64") * THREADS + T.get_thread_binding())


@macro
def locate(spec: LocateSpec, aligned: bool, args: Any) -> None:
    with T.Kernel(args.blocks, threads=THREADS, prelude=PRELUDE) as block:
        thread = _thread_of(block)
        r, lane = divide(thread, WARP)
        if r < args.requests:
            _check(args, r, formulas.locate_request(args, r, lane, WARP), lane, WARP, BAD_REQUEST)
        elif thread - args.requests * WARP < args.total:
            formulas.locate_token(args, once(thread - args.requests * WARP))


@macro
def append(spec: AppendSpec, aligned: bool, args: Any) -> None:
    with T.Kernel(args.blocks, threads=THREADS, prelude=PRELUDE) as block:
        T.annotate_restrict_buffers(args.tokens, args.joined)  # as in `mix`
        r = _thread_of(block)
        if r < args.requests:
            span = formulas.located_span(args, r)
            if span[0] >= 0:
                formulas.append(args, span)


class _Mix:
    """A tile of a block's tokens: the head of request `item`, or else those of a run that are in no head.

    The *window* in shared memory has their values and scalars, after those of the `reach` tokens before them. The warps
    fill it together, and each then takes one stream of up to `RUN` tokens, whose `x` it has asked for beforehand.
    """

    def __init__(self, spec: PoolMixSpec, vectors: Vectors, args: Any, item: Expr) -> None:
        self.spec, self.vectors, self.args, self.item, self.is_head = spec, vectors, args, item, item < args.requests
        self.warp, self.lane = divide(T.get_thread_binding(), WARP)
        self.rows = spec.reach + max(spec.reach, RUN)
        self.values = T.alloc_shared((self.rows, WARP, vectors.lanes), args.kv.dtype)
        self.scales, self.gates = (T.alloc_shared(self.rows * spec.hc_mult, "float32") for _ in range(2))
        self.share = -(-RUN // max(WARPS // spec.hc_mult, 1))  # of the tokens, for a warp
        self.span, self.tokens, self.own, self.padding = self._find_tokens()

    @macro
    def _find_tokens(self) -> tuple[Span, Expr, Expr, Expr]:
        """Also how far they reach, a bit for each, and a bit for each that is padding. A run's span has no slot."""
        args, span, own = self.args, zeros(3, "int64"), zeros(1, "int64")
        tokens, padding = zeros(1, "int32"), zeros(1, "int32")
        if self.is_head:
            found = formulas.mixed_span(args, self.item)
            for i in each(3):
                span[i] = found[i]
            tokens[0] = T.cast(T.min(span[2], self.spec.reach), "int32")
            own[0] = (T.int64(1) << tokens[0]) - 1
        else:
            span[0] = T.int64(-1)
            span[1] = (self.item - args.requests) * RUN
            positions = self._find_positions(span[1])
            for i in T.unroll(RUN):
                if span[1] + i < args.total and (positions[i] < 0 or positions[i] >= self.spec.reach):
                    tokens[0] = i + 1
                    own[0] += T.int64(1) << i
                    padding[0] += T.Select(positions[i] < 0, 1 << i, 0)
        return (span[0], span[1], span[2]), tokens[0], own[0], padding[0]

    @macro
    def _find_positions(self, first: Expr) -> Buffer:
        """`mixed_position` would divide for each token, and wait for each load."""
        args, positions = self.args, zeros(RUN, "int64")
        if args.length != 0:
            positions[0] = T.truncmod(first, args.length)
            for i in T.unroll(1, RUN):
                positions[i] = T.Select(positions[i - 1] + 1 < args.length, positions[i - 1] + 1, T.int64(0))
        else:
            for i in T.unroll(RUN):
                positions[i] = T.if_then_else(first + i < args.total, args.positions[first + i], T.int64(0))
        return positions

    def visit(self, column: Expr) -> None:
        self.column, self.count = column, T.cast(column < self.spec.hidden_size, "int32")
        self._work(column)

    @macro
    def _work(self, column: Expr) -> None:
        spec, args, streams, width = self.spec, self.args, self.spec.hc_mult, self.spec.hidden_size
        jobs = T.truncdiv(self.tokens + (self.share - 1), self.share) * streams
        for turn in T.serial(-(-streams * -(-(self.rows - spec.reach) // self.share) // WARPS)):
            if turn * WARPS < jobs:
                part, h = divide(turn * WARPS + self.warp, streams)
                first = hold(T.min(part * self.share, 63))
                own, t = hold(T.cast(self.own >> first, "int32") * self.count), hold(self.span[1] + first)
                x = hold(t * args.x_token + h * args.x_stream + column)
                places = [
                    Place(args.taps, (j * streams + h) * width + column, self.count) for j in range(spec.kernel_size)
                ]
                taps = self.vectors.load(*places)
                xs = self._load_streams(x, own)
                if turn == 0:
                    self._fill_window()
                    T.sync_threads()
                out = hold((t * streams + h) * width + column)
                for i in T.unroll(self.share):
                    if own >> i & 1 != 0:
                        self._write_output(Place(args.out, out + i * streams * width, 1), first + i, h, taps, xs, i)
        if spec.reach > 0 and self.span[0] >= 0:
            self._store_values()

    @macro
    def _load_streams(self, start: Expr, own: Expr) -> Buffer:
        lanes, xs = self.vectors.lanes, zeros(self.share * self.vectors.lanes, self.args.out.dtype)
        for i in T.unroll(self.share if self.spec.residual else 0):
            if own >> i & 1 != 0:
                self.vectors.read(xs, self.args.x, start + i * self.args.x_token, i * lanes)
        return xs

    @macro
    def _fill_window(self) -> None:
        spec, rows = self.spec, self.spec.reach + self.tokens
        cells = [T.get_thread_binding() + first for first in range(0, self.rows * spec.hc_mult, THREADS)]
        scalars = [self._read_scalars(T.min(cell, rows * spec.hc_mult - 1)) for cell in cells]
        self._share_rows(rows, self._read_value, self._keep_value)
        for cell, (c, g) in zip(cells, scalars, strict=True):
            if cell < rows * spec.hc_mult:
                self.scales[cell] = c
                self.gates[cell] = g

    def _share_rows(self, rows: Expr, *steps: Callable[[Buffer, Expr], None]) -> None:
        """The warps take the rows in turn."""
        mine = hold(T.truncdiv(rows - self.warp + (WARPS - 1), WARPS) * self.count)
        read, write = (lambda vector, i, step=step: step(vector, i * WARPS + self.warp) for step in steps)
        _copy_rows(self.vectors, self.args.kv.dtype, mine, -(-2 * RUN // WARPS), read, write)

    def _token_of(self, row: Expr) -> tuple[Expr, Expr]:
        """And a position that is negative if it lies in the slot."""
        position = row - self.spec.reach
        return T.max(self.span[1] + position, 0), T.Select(self.is_head, position, T.cast(0, position.dtype))

    def _read_scalars(self, cell: Expr) -> tuple[Expr, Expr]:
        row, h = divide(cell, self.spec.hc_mult)
        t, position = self._token_of(row)
        c = formulas.scale_at(self.spec, self.args, self.item, t, position, h)
        return hold(c), hold(self.args.gate[t * self.spec.hc_mult + h])

    @macro
    def _read_value(self, vector: Buffer, row: Expr) -> None:
        spec, args, width = self.spec, self.args, self.spec.hidden_size
        t, position = self._token_of(row)
        if position < 0:
            self.vectors.read(vector, args.past_values, self.span[0] * args.values_slot + row * width + self.column)
        else:
            self.vectors.read(vector, args.kv, ((spec.hc_mult + 1) * t + spec.hc_mult) * width + self.column)

    @macro
    def _keep_value(self, vector: Buffer, row: Expr) -> None:
        for i in T.vectorized(self.vectors.lanes):
            self.values[row, self.lane, i] = vector[i]

    @macro
    def _kept_value(self, vector: Buffer, row: Expr) -> Buffer:
        for i in T.vectorized(self.vectors.lanes):
            vector[i] = self.values[row, self.lane, i]
        return vector

    @macro
    def _write_output(self, place: Place, token: Expr, h: Expr, taps: list[Buffer], xs: Buffer, n: Expr) -> None:
        spec, vectors, x = self.spec, self.vectors, T.alloc_local(self.vectors.lanes, xs.dtype)
        for i in T.vectorized(vectors.lanes):
            x[i] = xs[n * vectors.lanes + i]
        if self.padding >> T.min(token, 31) & 1 != 0:
            vectors.store(place, x)
        else:
            y, out = zeros(vectors.lanes), vectors.cast(x)
            for tap, lag in zip(taps, spec.lags, strict=True):
                row = spec.reach + token - lag
                c = hold(self.scales[row * spec.hc_mult + h])
                v = vectors.cast(self._kept_value(T.alloc_local(vectors.lanes, self.values.dtype), row))
                if c != 0:
                    for i in T.unroll(vectors.lanes):
                        y[i] = fma(tap[i], c * v[i], y[i])
                        if lag == 0:
                            out[i] = fma(self.gates[row * spec.hc_mult + h], v[i], out[i])
            for i in T.unroll(vectors.lanes):
                out[i] = fma(y[i], fast_sigmoid(y[i]), out[i])
            vectors.store(place, out)

    def _store_values(self) -> None:
        args, width = self.args, self.spec.hidden_size
        first, rows, shift = formulas.stored_rows(args, self.spec.reach, self.span[2])
        start = hold(self.span[0] * args.values_slot + first * width + self.column)
        self._share_rows(
            rows,
            lambda vector, i: self._find_value(vector, first + shift + i),
            lambda vector, i: self.vectors.store(Place(args.values, start + i * width, 1), vector),
        )

    @macro
    def _find_value(self, vector: Buffer, row: Expr) -> None:
        if row < 2 * self.spec.reach:
            self._kept_value(vector, row)
        else:
            self._read_value(vector, row)


@macro
def mix(spec: PoolMixSpec, aligned: bool, args: Any) -> None:
    with T.Kernel(args.blocks, threads=THREADS, prelude=PRELUDE) as block:
        # The first two may be one tensor. NVRTC merges a load from the pool with one from the step's own tokens, and
        # would send both through the read-only cache, which doesn't see this launch's writes.
        T.annotate_restrict_buffers(args.past_values, args.values, args.kv, args.tokens, args.joined)
        limit_registers(THREADS, 128 if spec.kernel_size <= 4 else 256)
        r, lanes = T.cast(block, "int64"), blocks.mix_lanes(spec)
        if r < args.requests:
            span = formulas.mixed_span(args, r)
            if span[0] >= 0:
                formulas.store_scalars(spec, args, r, span, T.get_thread_binding(), THREADS)
        else:
            item, tile = divide(r - args.requests, blocks.mix_tiles(spec))
            tokens = _Mix(spec, Vectors(lanes if aligned else 1, True), args, item)
            for turn in T.serial(1 if aligned else lanes):
                tokens.visit(hold((T.cast(tile, "int32") * lanes + turn) * WARP + tokens.lane * tokens.vectors.lanes))
                if not aligned:
                    T.sync_threads()


@macro
def _move_rows(args: Any, name: str, lanes: int, aligned: bool, tile: Expr, plan: Span) -> None:
    """Without alignment, a thread takes `lanes` single elements in turn."""
    (to, origin, shift), vectors = plan, Vectors(lanes if aligned else 1, True)
    width, rows = getattr(args, f"{name}_width"), formulas.moved_rows(args, args.reach)
    source, first = getattr(args, f"from_{name}"), once(origin * getattr(args, f"from_{name}_slot") + shift * width)
    target, start = getattr(args, name), once(to * getattr(args, f"{name}_slot"))
    for turn in T.serial(lanes // vectors.lanes):
        column = once((tile * lanes + turn) * THREADS + T.get_thread_binding() * vectors.lanes)
        if column < width:
            _move_column(args, vectors, (target, start + column), (source, first + column), width, rows)


@macro
def _move_column(args: Any, vectors: Vectors, to: Any, origin: Any, width: Expr, rows: Expr) -> None:
    (tensor, start), (source, first) = to, origin
    if args.move == int(Move.RESET):
        for i in T.serial(rows):
            vectors.store(Place(tensor, start + i * width, 1), zeros(vectors.lanes, tensor.dtype))
    else:
        _copy_rows(
            vectors,
            tensor.dtype,
            rows,
            RUN,
            lambda vector, i: vectors.read(vector, source, first + i * width),
            lambda vector, i: vectors.store(Place(tensor, start + i * width, 1), vector),
        )


@macro
def move(spec: MoveSpec, aligned: bool, args: Any) -> None:
    with T.Kernel(args.blocks, threads=THREADS, prelude=PRELUDE) as block:
        pools = [
            getattr(args, prefix + name)
            for prefix in ("from_", "")
            for name in ("tokens", "drafted", "values", "scales")
        ]
        T.annotate_restrict_buffers(*pools)  # the two may be one
        part, r = divide(T.cast(block, "int64"), args.requests)
        thread = T.get_thread_binding()
        plan, fits = formulas.plan_move(args, r)
        if part == 0:
            _check(args, r, fits, thread, THREADS, BAD_MOVE)
            if plan[0] >= 0:
                _move_rows(args, "scales", 1, True, 0, plan)
                if thread == THREADS - 1:
                    if args.asserts != 0 and args.move == int(Move.COMMIT):
                        require(plan[2] <= args.from_drafted[plan[1] * args.from_drafted_slot], BAD_MOVE)
                    formulas.move_tokens(args, plan)
        elif plan[0] >= 0:
            _move_rows(args, "values", MOVE_LANES, aligned, part - 1, plan)
