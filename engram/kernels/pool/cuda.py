"""A thread owns its columns through all of a slot's rows, so it can shift them in place without a barrier."""

from typing import Any

import tilelang.cuda.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cuda.language import PRELUDE, Buffer, divide, each, fast_sigmoid, fma, hold, macro, zeros
from engram.kernels.backends.cuda.limits import WARP
from engram.kernels.backends.scalars import once
from engram.kernels.pool import blocks, formulas
from engram.kernels.pool.blocks import MOVE_LANES, RUN
from engram.kernels.pool.contract import BAD_MOVE, BAD_REQUEST, AppendSpec, LocateSpec, Move, MoveSpec, PoolMixSpec
from engram.kernels.pool.formulas import Span
from engram.kernels.shared.cuda import Columns, require
from engram.kernels.shared.warps import THREADS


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
    """A block's tokens: the head of request `item`, or else those of a run that are in no head."""

    def __init__(self, spec: PoolMixSpec, columns: Columns, args: Any, item: Expr) -> None:
        self.spec, self.columns, self.args, self.item = spec, columns, args, item
        self.is_head = item < args.requests
        self.span = self._find_span()
        self.tokens = once(T.if_then_else(self.is_head, T.min(self.span[2], spec.reach), self.span[2]))

    @macro
    def _find_span(self) -> Span:
        """A run's has no slot, and ends with its last token that is in no head."""
        args, span = self.args, zeros(3, "int64")
        if self.is_head:
            found = formulas.mixed_span(args, self.item)
            for i in each(3):
                span[i] = found[i]
        else:
            span[0] = T.int64(-1)
            span[1] = (self.item - args.requests) * RUN
            for i in T.unroll(RUN):
                if self._is_in_no_head(formulas.mixed_position(args, T.min(span[1] + i, args.total - 1))):
                    span[2] = T.min(T.cast(i + 1, "int64"), args.total - span[1])
        return span[0], span[1], span[2]

    def _is_in_no_head(self, position: Expr) -> Expr:
        return T.Or(position < 0, position >= self.spec.reach)

    @macro
    def work(self, column: Expr) -> None:
        spec, args = self.spec, self.args
        slot, start, length = self.span
        if self.tokens > 0:
            for h in T.serial(spec.hc_mult):
                offsets = [(j * spec.hc_mult + h) * spec.hidden_size + column for j in range(spec.kernel_size)]
                taps = [self.columns.load(args.taps, offset) for offset in offsets]
                for i in T.serial(self.tokens):
                    position = T.alloc_var("int64", init=i)
                    if not self.is_head:
                        position = formulas.mixed_position(args, start + i)
                    if self.is_head or self._is_in_no_head(position):
                        self._write_output(once(start + i), position, h, column, taps)
        if spec.reach > 0 and slot >= 0:
            first, rows, shift = formulas.stored_rows(args, spec.reach, length)
            oldest = once(first + shift - spec.reach)
            self.columns.fill(
                args.values,
                once(slot * args.values_slot + first * spec.hidden_size + column),
                spec.hidden_size,
                rows,
                lambda vector, i: self._read_value(vector, start + oldest + i, oldest + i, column),
            )

    @macro
    def _read_value(self, vector: Buffer, t: Expr, position: Expr, column: Expr) -> None:
        spec, args, width = self.spec, self.args, self.spec.hidden_size
        if position < 0:
            row = self.span[0] * args.values_slot + (spec.reach + position) * width
            self.columns.read(vector, args.past_values, row + column)
        else:
            self.columns.read(vector, args.kv, ((spec.hc_mult + 1) * t + spec.hc_mult) * width + column)

    @macro
    def _write_output(self, t: Expr, position: Expr, h: Expr, column: Expr, taps: list[Buffer]) -> None:
        spec, args, columns = self.spec, self.args, self.columns
        target = once((t * spec.hc_mult + h) * spec.hidden_size + column)
        if spec.residual:
            x = columns.load(args.x, t * args.x_token + h * args.x_stream + column)
        else:
            x = zeros(columns.lanes, args.out.dtype)
        if position < 0:
            columns.store(args.out, target, x)
        else:
            vs = [T.alloc_local(columns.lanes, args.kv.dtype) for _ in spec.lags]
            for vector, lag in zip(vs, spec.lags, strict=True):
                self._read_value(vector, t - lag, position - lag, column)
            cs = [hold(formulas.scale_at(spec, args, self.item, t - lag, position - lag, h)) for lag in spec.lags]
            g, out = hold(args.gate[t * spec.hc_mult + h]), T.alloc_local(columns.lanes, "float32")
            for i in T.unroll(columns.lanes):
                y, v = zeros(1), zeros(1)
                for j in each(spec.kernel_size):
                    v[0] = T.if_then_else(cs[j] != 0, T.cast(vs[j][i], "float32"), 0.0)
                    y[0] = fma(taps[j][i], cs[j] * v[0], y[0])
                out[i] = fma(y[0], fast_sigmoid(y[0]), fma(g, v[0], T.cast(x[i], "float32")))
            columns.store(args.out, target, out)


@macro
def mix(spec: PoolMixSpec, aligned: bool, args: Any) -> None:
    with T.Kernel(args.blocks, threads=THREADS, prelude=PRELUDE) as block:
        # The first two may be one tensor. nvcc merges a load from the pool with one from the step's own tokens, and
        # would send both through the read-only cache, which doesn't see this launch's writes.
        T.annotate_restrict_buffers(args.past_values, args.values, args.kv, args.tokens, args.joined)
        item, tile = divide(T.cast(block, "int64"), blocks.mix_tiles(spec))
        tokens = _Mix(spec, Columns(blocks.mix_lanes(spec), aligned), args, item)
        tokens.columns.visit(tile, spec.hidden_size, tokens.work)
        if tile == 0 and tokens.span[0] >= 0:
            formulas.store_scalars(spec, args, item, tokens.span, T.get_thread_binding(), THREADS)


@macro
def _move_rows(args: Any, name: str, columns: Columns, tile: Expr, plan: Span) -> None:
    to, origin, shift = plan
    width, rows = getattr(args, f"{name}_width"), formulas.moved_rows(args, args.reach)
    source, first = getattr(args, f"from_{name}"), once(origin * getattr(args, f"from_{name}_slot") + shift * width)
    target, start = getattr(args, name), once(to * getattr(args, f"{name}_slot"))
    columns.visit(
        tile,
        width,
        lambda column: _move_column(args, columns, (target, start + column), (source, first + column), width, rows),
    )


@macro
def _move_column(args: Any, columns: Columns, to: Any, origin: Any, width: Expr, rows: Expr) -> None:
    (tensor, start), (source, first) = to, origin
    if args.move == int(Move.RESET):
        for i in T.serial(rows):
            columns.store(tensor, start + i * width, zeros(columns.lanes, tensor.dtype))
    else:
        columns.fill(tensor, start, width, rows, lambda vector, i: columns.read(vector, source, first + i * width))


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
                _move_rows(args, "scales", Columns(1, False), 0, plan)
                if thread == THREADS - 1:
                    if args.asserts != 0 and args.move == int(Move.COMMIT):
                        require(plan[2] <= args.from_drafted[plan[1] * args.from_drafted_slot], BAD_MOVE)
                    formulas.move_tokens(args, plan)
        elif plan[0] >= 0:
            _move_rows(args, "values", Columns(MOVE_LANES, aligned), part - 1, plan)
