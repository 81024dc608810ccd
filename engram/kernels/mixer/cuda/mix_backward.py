"""The backward pass through the convolution. A block takes one tile of one partial's tokens, and a warp one stream.

It walks back in time, so a token's `grad_n` is whole at the step that loads its `go`, and no row is read twice.
"""

import functools
from collections.abc import Callable
from typing import Any

import tilelang.cuda.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cuda.language import (
    PRELUDE,
    Buffer,
    Cursor,
    divide,
    each,
    fast_reciprocal,
    fast_sigmoid,
    fma,
    fold,
    hold,
    limit_registers,
    macro,
    zeros,
)
from engram.kernels.backends.cuda.limits import WARP
from engram.kernels.backends.cuda.vectors import zero_after
from engram.kernels.mixer import blocks
from engram.kernels.mixer.contract import TILE, MixBackwardSpec
from engram.kernels.mixer.cuda.window import Columns, Window

LANES = blocks.BACKWARD_LANES
_LONGEST_STRETCH = 1 << 30  # steps are counted in 32 bits
_LEAST_NORMAL = 2.0**-126  # a gate whose `c` is smaller has no slope left either


@macro
def mixer_mix_backward(spec: MixBackwardSpec, aligned: bool, args: Any) -> None:
    warps = blocks.backward_warps(spec)
    with T.Kernel(args.blocks, threads=warps * WARP, prelude=PRELUDE) as block:
        if aligned:
            limit_registers(warps * WARP, blocks.registers(spec))
        (partial, tile), (warp, lane) = divide(block, spec.tiles), divide(T.get_thread_binding(), WARP)
        total = hold(args.past + args.length)
        first, last = [hold(T.truncdiv(args.batch * total * (partial + end), args.partials)) for end in (0, 1)]
        exchange = _Exchange(warps, blocks.unrolled_steps(spec), warp, lane)
        for turn in T.serial(spec.hc_mult // warps):
            columns = Columns(spec, aligned, LANES, args, hold(turn * warps + warp), tile * TILE + lane * LANES, TILE)
            grad_taps = [zeros(LANES) for _ in each(spec.kernel_size)]
            token = T.alloc_var("int64", init=first)
            while token < last:
                sequence, begin = divide(token, total)
                count = hold(T.cast(T.min(T.min(total - begin, last - token), _LONGEST_STRETCH), "int32"))
                for phase in T.serial(T.min(count, spec.dilation)):
                    own = hold(T.truncdiv(count - 1 - phase, spec.dilation) + 1)
                    _Run(columns, grad_taps, sequence, begin + phase, own).walk(exchange, turn)
                token += count
            for j in each(spec.kernel_size):
                tap = T.cast(partial, "int64") * spec.kernel_size + j
                columns.store(columns.of_tap(args.partial, tap), grad_taps[j])
            if spec.hc_mult > warps:
                T.sync_threads()  # the next turn adds to what other lanes wrote


class _Exchange:
    """Sums the warps' vectors for a group of steps, with one barrier. Two sets of cells take turns."""

    def __init__(self, warps: int, steps: int, warp: Expr, lane: Expr) -> None:
        self.warps, self.warp, self.lane, self._steps = warps, warp, lane, steps
        self._cells = T.alloc_shared((2, steps, warps, WARP, LANES), "float32")
        self._turn = zeros(1, "int32")

    @macro
    def give(self, step: int, vector: Buffer) -> None:
        for i in T.vectorized(LANES):
            self._cells[self._turn[0], step, self.warp, self.lane, i] = vector[i]

    @macro
    def deal(self, take: Callable[[Expr, Buffer], None]) -> None:
        """Call `take(step, sum)` for each step, in one of the warps."""
        if self.warps > 1:
            T.sync_threads()
        for mine in T.serial(-(-self._steps // self.warps)):
            step = mine * self.warps + self.warp
            if step < self._steps:
                total, other = T.alloc_local(LANES, "float32"), T.alloc_local(LANES, "float32")
                for i in T.vectorized(LANES):
                    total[i] = self._cells[self._turn[0], step, 0, self.lane, i]
                for warp in each(self.warps)[1:]:
                    for i in T.vectorized(LANES):
                        other[i] = self._cells[self._turn[0], step, warp, self.lane, i]
                    for i in T.unroll(LANES):
                        total[i] += other[i]
                take(step, total)
        self._turn[0] = 1 - self._turn[0]


class _Run:
    """`own` tokens from `position` on. The walk starts up to K-1 tokens after them, for those tokens' `grad_y`."""

    def __init__(self, columns: Columns, grad_taps: list[Buffer], sequence: Expr, position: Expr, own: Expr) -> None:
        spec, args = self.spec, self.args = columns.spec, columns.args
        total, reach, stride = args.past + args.length, spec.kernel_size - 1, -spec.dilation
        self.columns, self.grad_taps = columns, grad_taps
        self.has_inner = isinstance(args.packed, int)  # only the usual variant has the registers for two loops
        self.steps = self._count_steps(total - 1 - position, own + reach)
        self.first_own, start = hold(self.steps - own), hold(position + (self.steps - 1) * spec.dilation)
        self.steps_with_go = self._count_steps(start - args.past, self.steps)
        self.steps_with_v = self._count_steps(start, self.steps + reach)
        self.window = Window(columns, sequence, start, -1)
        self.window.fill(0, [step < self.steps_with_v for step in range(reach)])
        self.grad_y, self.later_segment = [zeros(LANES) for _ in range(spec.kernel_size)], zeros(1, "int32")

        self.first_token, inner = hold(sequence * total + start), start - args.past
        row = sequence * args.grad_out_outer + inner * args.grad_out_inner + columns.h * args.grad_out_stream
        self.gos = Cursor(row + columns.first, stride * args.grad_out_inner, args.blocks)
        self.gates = Cursor((sequence * args.length + inner) * spec.hc_mult + columns.h, stride * spec.hc_mult)
        # Of a group's sums, a lane writes at most one: the first kind in the lower half of the warp.
        self.unrolled, self.lane = blocks.unrolled_steps(spec), T.get_thread_binding() % WARP
        self.padded = 1 << (self.unrolled - 1).bit_length()
        self.summed_step = hold(self.lane % (WARP // 2) // (WARP // 2 // self.padded))
        plane = T.Select(self.lane < WARP // 2, T.int64(0), args.batch * total)
        cell = (plane + self.first_token + self.summed_step * stride) * spec.hc_mult + columns.h
        self.sums = Cursor(
            cell * spec.tiles + T.truncdiv(columns.first, TILE), self.unrolled * stride * spec.hc_mult * spec.tiles
        )

    def _count_steps(self, distance: Expr, most: Expr) -> Expr:
        """Those that stay within `distance` tokens of their start."""
        return hold(T.cast(T.min(T.truncdiv(distance + self.spec.dilation, self.spec.dilation), most), "int32"))

    def is_own(self, step: Expr, is_inner: bool) -> Expr:
        return T.bool(True) if is_inner else hold(T.And(step >= self.first_own, step < self.steps))

    @macro
    def walk(self, exchange: _Exchange, turn: Expr) -> None:
        done = T.alloc_var("int32", init=0)
        inner_steps = hold(T.min(self.steps_with_go, self.steps_with_v - (self.spec.kernel_size - 1)))
        while done < self.steps:
            # Away from the run's ends, every token exists and is its own. That saves a sixth of the instructions.
            if self.has_inner and done >= self.first_own:
                while done + self.unrolled <= inner_steps:
                    self.advance(done, exchange, is_inner=True)
                    exchange.deal(functools.partial(self.write_part, turn, done, True))
                    done += self.unrolled
            if done < self.steps:
                self.advance(done, exchange, is_inner=False)
                exchange.deal(functools.partial(self.write_part, turn, done, False))
                done += self.unrolled

    def advance(self, done: Expr, exchange: _Exchange, is_inner: bool) -> None:
        args, columns, window, reach = self.args, self.columns, self.window, self.spec.kernel_size - 1
        group, yes = [done + step for step in range(self.unrolled)], T.bool(True)
        arrivals = [window.approach(yes if is_inner else step + reach < self.steps_with_v) for step in group]
        has_go = [yes if is_inner else hold(step < self.steps_with_go) for step in group]
        gates = [hold(T.if_then_else(there, args.gate[self.gates.take()], 0.0)) for there in has_go]
        gos = [columns.place(args.grad_out, self.gos.take(), there) for there in has_go]
        loaded = columns.load(*(arrival.value for arrival in arrivals), *gos)
        # Beside an inner loop, the few other steps may wait twice. That spares registers.
        scalars = [] if self.has_inner and not is_inner else [*gates, *(arrival.c for arrival in arrivals)]
        zero = hold(zero_after(args.blocks, loaded, scalars))
        sums, cs = [], []
        for step, arrival in enumerate(arrivals):
            window.enter(step + reach, arrival, columns.cast(loaded[step]))
            go, own = columns.cast(loaded[len(group) + step]), self.is_own(group[step], is_inner)
            self.leave_segment(window.segment(step))
            self.add_grad_y(step, go, has_go[step], own, 0.0 if step else zero)
            part, both = self.gradients(step, go, gates[step])
            exchange.give(step, part)
            sums.append(both)
            cs.append(hold(window.c(step)))
        self.write_sums(done, is_inner, sums, cs)

    @macro
    def leave_segment(self, segment: Expr) -> None:
        if self.args.packed != 0:
            if segment != self.later_segment[0]:
                for later in self.grad_y:
                    for i in T.unroll(LANES):
                        later[i] = 0.0
            self.later_segment[0] = segment

    @macro
    def add_grad_y(self, step: int, go: Buffer, has_go: Expr, own: Expr, zero: Expr) -> None:
        terms, grad_y = self.window.terms(step), self.grad_y[step % self.spec.kernel_size]
        y = self.window.convolve(terms, zero)
        for i in T.unroll(LANES):
            s = hold(fast_sigmoid(y[i]))
            grad_y[i] = T.Select(has_go, go[i] * fma(s, fma(-y[i], s, y[i]), s), 0.0)
        for (counts, n), grad_tap in zip(terms, self.grad_taps, strict=True):
            if counts and own and has_go:
                for i in T.unroll(LANES):
                    grad_tap[i] = fma(grad_y[i], n[i], grad_tap[i])

    @macro
    def gradients(self, step: int, go: Buffer, g: Expr) -> tuple[Buffer, Buffer]:
        """This stream's term of `grad_value_part`, and this thread's share of the two sums, times `c`."""
        K, c, n = self.spec.kernel_size, self.window.c(step), self.window.n(step)
        grad_n, part, sums = zeros(LANES), zeros(LANES), zeros(2)
        for j in each(K):
            for i in T.unroll(LANES):
                grad_n[i] = fma(self.columns.taps[j][i], self.grad_y[(step - (K - 1 - j)) % K][i], grad_n[i])
        for i in T.unroll(LANES):
            sums[0] = fma(go[i], n[i], sums[0])
            sums[1] = fma(grad_n[i], n[i], sums[1])
            part[i] = T.Select(c != 0, fma(c, grad_n[i], g * go[i]), 0.0)
        return part, sums

    @macro
    def write_sums(self, done: Expr, is_inner: bool, sums: list[Buffer], cs: list[Expr]) -> None:
        """Dividing by `c` spares the window a copy of `v`."""
        step, padding = self.summed_step, [T.float32(0)] * (self.padded - self.unrolled)
        terms = [term for kind in (0, 1) for term in [both[kind] for both in sums] + padding]
        total = functools.reduce(lambda terms, distance: fold(terms, self.lane, distance), (16, 8, 4, 2, 1), terms)[0]
        c, offset = T.alloc_var("float32", init=cs[0]), self.sums.take()
        for other in each(self.unrolled)[1:]:
            c = T.Select(step == other, cs[other], c)
        own = self.is_own(done + step, is_inner)
        if self.lane % (WARP // 2 // self.padded) == 0 and step < self.unrolled and own:
            self.args.sums[offset] = T.Select(c < _LEAST_NORMAL, 0.0, total * fast_reciprocal(c))

    @macro
    def write_part(self, turn: Expr, done: Expr, is_inner: bool, within: Expr, total: Buffer) -> None:
        step = done + within
        spec, columns, tensor, own = self.spec, self.columns, self.args.grad_value_part, self.is_own(step, is_inner)
        offset = hold((self.first_token - T.cast(step, "int64") * spec.dilation) * spec.hidden_size + columns.first)
        if spec.hc_mult > blocks.backward_warps(spec):
            (so_far,) = columns.load(columns.place(tensor, offset, T.And(own, turn > 0)))
            for i in T.unroll(LANES):
                total[i] += so_far[i]
        columns.store(columns.place(tensor, offset, own), total)
