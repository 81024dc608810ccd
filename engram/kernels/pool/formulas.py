"""The bookkeeping as TileLang macros on scalars, for the CPU and CUDA. `a` holds the contract's tensors and scalars.

Where several threads share a request, each passes its `lane` of `lanes`.
"""

from typing import Any

import tilelang.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.scalars import integer, once
from engram.kernels.lookup.contract import NO_TOKEN
from engram.kernels.pool.contract import PADDING, Move

Span = tuple[Expr, Expr, Expr]


def turns(count: Expr, lane: Expr, lanes: Expr) -> Expr:
    """How many of `lane`, `lane + lanes`, … are below `count`."""
    return T.truncdiv(count - lane + lanes - 1, lanes)


def slot_of(a: Any, r: Expr) -> Expr:
    return integer(a.slots, a.slots_words, r * a.slots_step)


@T.macro
def _edge(a: Any, r: Expr) -> Expr:
    edge = T.alloc_var("int64")
    edge = r + 0
    if a.boundaries_words != 0:
        edge = integer(a.boundaries, a.boundaries_words, r * a.boundaries_step)
    return edge


@T.macro
def _read_span(a: Any, r: Expr) -> tuple[Span, Expr]:
    """And whether the request fits."""
    slot, start, end = slot_of(a, r), _edge(a, r), _edge(a, r + 1)
    is_ordered = start >= 0 and start <= end and end <= a.total
    fits = once(is_ordered and slot >= PADDING and slot < a.slot_count and (slot < 0 or end - start <= a.longest))
    kept = once(fits != 0 and slot >= 0 and end > start)
    return (
        once(T.if_then_else(kept != 0, slot, T.int64(PADDING))),
        once(start * kept),
        once(end * kept - start * kept),
    ), fits != 0


@T.macro
def locate_request(a: Any, r: Expr, lane: Expr, lanes: Expr) -> Expr:
    """Return whether it fits."""
    span, fits = _read_span(a, r)
    if lane == 0:
        a.spans[3 * r] = span[0]
        a.spans[3 * r + 1] = span[1]
        a.spans[3 * r + 2] = span[2]
    for turn in T.serial(turns(a.past_size, lane, lanes)):
        i = turn * lanes + lane
        a.past_scales[r * a.past_size + i] = T.if_then_else(span[0] >= 0, a.scales[span[0] * a.scales_slot + i], 0)
    return fits


def _is_unmasked(a: Any, t: Expr) -> Expr:
    return T.if_then_else(a.has_mask != 0, a.mask[t * a.mask_step] != 0, True)


@T.macro
def _request_of(a: Any, t: Expr) -> Expr:
    """The last one that starts at or before token `t`."""
    low = T.alloc_var("int64")
    high = T.alloc_var("int64")
    low = T.if_then_else(a.boundaries_words != 0, T.int64(0), t)
    high = T.if_then_else(a.boundaries_words != 0, a.requests, t)
    while high - low > 1:
        middle = once((low + high) >> 1)
        if _edge(a, middle) <= t:
            low = middle + 0
        else:
            high = middle + 0
    return low


@T.macro
def locate_token(a: Any, t: Expr) -> None:
    slot, start, length = _read_span(a, _request_of(a, t))[0]
    position = once(T.if_then_else(t >= start and t < start + length, t - start, T.int64(PADDING)))
    a.positions[t] = position
    a.live[t] = T.cast(T.if_then_else(position >= 0, _is_unmasked(a, t), False), "uint8")
    token = T.alloc_var("int64")
    for i in T.serial(a.context):
        lag = a.context - i
        token = T.int64(NO_TOKEN)
        if position >= lag:
            if _is_unmasked(a, t - lag):
                token = integer(a.ids, a.ids_words, (t - lag) * a.ids_step)
        elif position >= 0:
            token = a.tokens[slot * a.tokens_slot + position + i]
        a.history[t * a.context + i] = token


def stored_rows(a: Any, past: Expr, length: Expr) -> Span:
    """The first row that a step writes and how many, and how much later each is in the past followed by the step."""
    return once(past - past * a.commit), once(length + (past - length) * a.commit), once(length * a.commit)


@T.macro
def append(a: Any, span: Span) -> None:
    slot, start, length = span
    first, rows, shift = stored_rows(a, a.context, length)
    for i in T.serial(rows):
        source = once(first + i + shift)
        if source < a.context:
            a.tokens[slot * a.tokens_slot + first + i] = a.tokens[slot * a.tokens_slot + source]
        else:
            t = start + source - a.context
            a.tokens[slot * a.tokens_slot + first + i] = a.joined[t * (a.context + 1) + a.context]
    a.drafted[slot * a.drafted_slot] = length - shift


def located_span(a: Any, r: Expr) -> Span:
    return once(a.spans[3 * r]), once(a.spans[3 * r + 1]), once(a.spans[3 * r + 2])


def mixed_span(a: Any, r: Expr) -> Span:
    """`mix` also takes a batch that was never located."""
    even = r, r * a.length, a.length
    slot, start, length = (once(T.if_then_else(a.length != 0, even[i], a.spans[3 * r + i])) for i in range(3))
    return slot, start, length


def mixed_position(a: Any, t: Expr) -> Expr:
    return once(T.if_then_else(a.length != 0, T.truncmod(t, a.length), a.positions[t]))


def scale_at(spec: Any, a: Any, r: Expr, t: Expr, position: Expr, h: Expr) -> Expr:
    """The `c` of token `t`, which is in request `r`'s past if its `position` is negative."""
    past = a.past_scales[((r + 1) * spec.reach + position) * spec.hc_mult + h]
    own = a.scale[t * spec.hc_mult + h]
    return T.if_then_else(position < 0, past, own) if spec.reach else own


@T.macro
def store_scalars(spec: Any, a: Any, r: Expr, span: Span, lane: Expr, lanes: Expr) -> None:
    """All that `mix` stores of a request but its values."""
    slot, start, length = span
    if spec.reach > 0:
        first, rows, shift = stored_rows(a, spec.reach, length)
        for turn in T.serial(turns(rows * spec.hc_mult, lane, lanes)):
            cell = once(first * spec.hc_mult + turn * lanes + lane)
            position = once(T.truncdiv(cell, spec.hc_mult) + shift - spec.reach)
            h = T.truncmod(cell, spec.hc_mult)
            a.scales[slot * a.scales_slot + cell] = scale_at(spec, a, r, start + position, position, h)
    if lane == 0 and a.length == 0:
        append(a, span)


@T.macro
def plan_move(a: Any, r: Expr) -> tuple[Span, Expr]:
    """The slot to write or `PADDING`, the slot to read and the rows to shift by; and whether the request fits."""
    slot = slot_of(a, r)
    other = T.alloc_var("int64")
    other = T.int64(0)
    if a.others_words != 0:
        other = integer(a.others, a.others_words, r * a.others_step)
    is_copy = a.move >= int(Move.GATHER)
    other_fits = T.if_then_else(
        is_copy, other >= PADDING and other < a.slot_count, slot < 0 or (other >= 0 and other <= a.max_draft)
    )
    fits = once(slot >= PADDING and slot < a.slot_count and other_fits)
    to = T.if_then_else(a.move == int(Move.GATHER), r, slot)
    origin = T.if_then_else(a.move == int(Move.GATHER), other, T.if_then_else(is_copy, r, slot))
    kept = fits != 0 and slot >= 0 and other >= 0
    shift = T.if_then_else(is_copy, T.int64(0), other)
    return (once(T.if_then_else(kept, to, T.int64(PADDING))), once(origin), once(shift)), fits != 0


def moved_rows(a: Any, past: Expr) -> Expr:
    return once(T.if_then_else(a.move >= int(Move.GATHER), past + a.max_draft, past))


@T.macro
def move_tokens(a: Any, plan: Span) -> None:
    to, origin, shift = plan
    for i in T.serial(moved_rows(a, a.context)):
        token = a.from_tokens[origin * a.from_tokens_slot + shift + i]
        a.tokens[to * a.tokens_slot + i] = T.if_then_else(a.move == int(Move.RESET), T.int64(NO_TOKEN), token)
    drafted = a.from_drafted[origin * a.from_drafted_slot]
    a.drafted[to * a.drafted_slot] = T.if_then_else(a.move >= int(Move.GATHER), drafted, T.int64(0))
