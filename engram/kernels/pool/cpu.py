"""Each worker takes a share of the requests, and a share of the tokens. The host has checked the requests."""

from collections.abc import Callable
from typing import Any

import tilelang.cpu.language as T
import torch

from engram.kernels.backends import Expr
from engram.kernels.backends.cpu.simd import Rows, fma, one_plus_decay, scalar_type, share, sweep, vector_type, zeros
from engram.kernels.backends.scalars import once
from engram.kernels.pool import formulas
from engram.kernels.pool.contract import AppendSpec, LocateSpec, Move, MoveSpec, PoolMixSpec
from engram.kernels.shared.cpu import pass_through

# This many tokens go through one stream before the next, so that its taps and their values stay in the cache.
_RUN = 16


@T.macro
def _for_own(a: Any, count: Expr, visit: Callable[[Expr], Any]) -> None:
    first, end = share(count, a.worker, a.workers)
    for i in T.serial(end - first):
        visit(once(first + i))


@T.macro
def locate(spec: LocateSpec, a: Any) -> None:
    _for_own(a, a.requests, lambda r: formulas.locate_request(a, r, 0, 1))
    _for_own(a, a.total, lambda t: formulas.locate_token(a, t))


@T.macro
def _append_request(a: Any, r: Expr) -> None:
    span = formulas.located_span(a, r)
    if span[0] >= 0:
        formulas.append(a, span)


@T.macro
def append(spec: AppendSpec, a: Any) -> None:
    _for_own(a, a.requests, lambda r: _append_request(a, r))


def _values(spec: PoolMixSpec, a: Any, slot: Expr) -> tuple[Rows, Rows]:
    """The step's by token, and the slot's by their negative position."""
    own = Rows(spec.real, spec.kv_dtype, a.kv, spec.hc_mult * a.D, (spec.hc_mult + 1) * a.D)
    return own, Rows(spec.real, spec.kv_dtype, a.past_values, slot * a.values_slot + spec.reach * a.D, a.D)


@T.macro
def _write_output(d: Expr, n: Expr, spec: PoolMixSpec, rows: Any, starts: Any, position: Expr, g: Expr, c: Any) -> None:
    outs, xs, taps, own, past = rows
    y, v = T.alloc_local((1,), vector_type(spec.real)), T.alloc_local((1,), vector_type(spec.real))
    y[0] = zeros(c.dtype)
    for j in T.unroll(spec.kernel_size, explicit=True):
        if c[j] == 0:
            v[0] = zeros(c.dtype)
        elif position < spec.reach - j * spec.dilation:
            v[0] = past.load(starts[j] + d, n)
        else:
            v[0] = own.load(starts[j] + d, n)
        y[0] = fma(taps[j].load(d, n), c[j] * v[0], y[0])
    if spec.residual:
        outs.store(d, n, fma(g, v[0], xs.load(d, n)) + y[0] / one_plus_decay(y[0]))
    else:
        outs.store(d, n, fma(g, v[0], y[0] / one_plus_decay(y[0])))


@T.macro
def _mix_row(spec: PoolMixSpec, a: Any, r: Expr, slot: Expr, token: tuple[Expr, Expr, Expr]) -> None:
    t, position, h = token
    real, streams = spec.real, spec.hc_mult
    outs = Rows(real, spec.dtype, a.out, once((t * streams + h) * a.D))
    xs = Rows(real, spec.dtype, a.x, once(t * a.x_token + h * a.x_stream))
    if position < 0:
        pass_through(outs, xs if spec.residual else None, 1, a.D)
    else:
        own, past = _values(spec, a, slot)
        c, starts = T.alloc_local((spec.kernel_size,), scalar_type(real)), T.alloc_local((spec.kernel_size,), "int64")
        for j in T.unroll(spec.kernel_size, explicit=True):
            lag = spec.reach - j * spec.dilation
            c[j] = formulas.scale_at(spec, a, r, t - lag, position - lag, h)
            starts[j] = T.if_then_else(position < lag, past[position - lag].start, own[t - lag].start)
        g = T.alloc_var(scalar_type(real))
        g = a.gate[t * streams + h]
        taps = Rows(real, real, a.taps, once(h * a.D), streams * a.D)
        rows = outs, xs, taps, Rows(real, spec.kv_dtype, a.kv, 0), Rows(real, spec.kv_dtype, a.past_values, 0)
        sweep((0, a.D), _write_output, spec, rows, starts, position, g, c)


@T.macro
def _store_values(spec: PoolMixSpec, a: Any, span: formulas.Span) -> None:
    slot, start, length = span
    first, rows, shift = formulas.stored_rows(a, spec.reach, length)
    own, past = _values(spec, a, slot)
    kept = Rows(spec.real, spec.kv_dtype, a.values, slot * a.values_slot, a.D)
    for i in T.serial(rows):
        position = once(first + i + shift - spec.reach)
        if position < 0:
            kept[first + i].copy_bits(past[position], a.D)
        else:
            kept[first + i].copy_bits(own[start + position], a.D)


@T.macro
def _mix_head(spec: PoolMixSpec, a: Any, r: Expr) -> None:
    span = formulas.mixed_span(a, r)
    if span[0] >= 0:
        if spec.reach > 0:
            for h in T.serial(spec.hc_mult):
                for position in T.serial(T.min(span[2], spec.reach)):
                    _mix_row(spec, a, r, span[0], (span[1] + position, position, h))
            _store_values(spec, a, span)
        formulas.store_scalars(spec, a, r, span, 0, 1)


@T.macro
def mix(spec: PoolMixSpec, a: Any) -> None:
    _for_own(a, a.requests, lambda r: _mix_head(spec, a, r))
    first, end = share(a.total, a.worker, a.workers)
    for run in T.serial(T.ceildiv(end - first, _RUN)):
        begin = once(first + run * _RUN)
        for h in T.serial(spec.hc_mult):
            for i in T.serial(T.min(_RUN, end - begin)):
                position = formulas.mixed_position(a, begin + i)
                if position < 0 or position >= spec.reach:
                    _mix_row(spec, a, 0, 0, (begin + i, position, h))


@T.macro
def _move_rows(a: Any, name: str, dtype: torch.dtype, plan: formulas.Span) -> None:
    to, origin, shift = plan
    width = getattr(a, f"{name}_width")
    target = Rows(dtype, dtype, getattr(a, name), to * getattr(a, f"{name}_slot"))
    source = Rows(dtype, dtype, getattr(a, f"from_{name}"), origin * getattr(a, f"from_{name}_slot"), width)
    if a.move == int(Move.RESET):
        target.clear(a.reach * width)
    else:
        target.copy_bits(source[shift], formulas.moved_rows(a, a.reach) * width)


@T.macro
def _move_request(a: Any, r: Expr) -> None:
    plan = formulas.plan_move(a, r)[0]
    if plan[0] >= 0:
        formulas.move_tokens(a, plan)
        if a.reach != 0:
            _move_rows(a, "values", torch.int16, plan)
            _move_rows(a, "scales", torch.int32, plan)


@T.macro
def move(spec: MoveSpec, a: Any) -> None:
    _for_own(a, a.requests, lambda r: _move_request(a, r))
