"""How the gate's kernels cut their work into steps, and what they keep in the unified buffer between steps."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import tilelang.ascend.language as T
import torch

from engram.kernels.backends import Expr
from engram.kernels.backends.ascend.rows import Span, pitch_for, pitches_for
from engram.kernels.backends.ascend.tiles import Layout, Ring, Tile
from engram.kernels.backends.ascend.tracing import Variable, divide_up, fixed, serial, share, small, when, wide
from engram.kernels.backends.ascend.vectors import LANES

STATISTICS = ("gate", "dot", "rstd_x", "rstd_k")  # the rows of their tile

# The `x` and `k` of one step. Less leaves too few bytes in flight; more only delays the first result.
_LEAST_STEP_BYTES, _MOST_STEP_BYTES = 8 * 1024, 32 * 1024


class Rows(Protocol):
    """What a tiling needs of a spec."""

    @property
    def hidden_size(self) -> int: ...
    @property
    def hc_mult(self) -> int: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def kv_dtype(self) -> torch.dtype: ...


@dataclass(frozen=True)
class Tiling:
    """A step covers `tokens` × `streams` rows, `pitch` columns at a time. Several tokens come only with whole rows."""

    tokens: int
    streams: int
    pitch: int
    keeps_rows: bool  # the row that both passes need stays on chip, so every activation is read once
    kept_weights: int  # how many arrays of the weight's shape stay on chip; the rest pass through the L2 cache

    @property
    def rows(self) -> int:
        return self.tokens * self.streams


def tilings(spec: Rows, weights: int) -> Iterator[Tiling]:
    """Best first: activations read once, then the kernel's `weights` arrays on chip, then the largest step."""
    column_bytes = spec.dtype.itemsize + spec.kv_dtype.itemsize
    pitches = pitches_for(spec.hidden_size)
    token_bytes = spec.hc_mult * pitches[0] * column_bytes
    for tokens in range(min(_MOST_STEP_BYTES // token_bytes, LANES // spec.hc_mult, 32), 1, -1):
        yield Tiling(tokens, spec.hc_mult, pitches[0], True, weights)

    divisors = [streams for streams in range(spec.hc_mult, 0, -1) if spec.hc_mult % streams == 0]
    for kept_weights in range(weights, -1, -1):
        for streams in divisors:
            for pitch in pitches:
                if min(_LEAST_STEP_BYTES, token_bytes) <= streams * pitch * column_bytes <= _MOST_STEP_BYTES:
                    yield Tiling(1, streams, pitch, True, kept_weights)
    for pitch in pitches:
        if spec.hc_mult * pitch * column_bytes <= _MOST_STEP_BYTES:
            yield Tiling(1, spec.hc_mult, pitch, False, 0)


class Token(NamedTuple):
    index: Expr  # in the batch
    place: Expr  # in the step
    row: Expr  # of its first stream in the step's tiles
    outer: Expr
    inner: Expr
    is_live: Expr
    is_masked: Expr

    def offset(self, outer_stride: Expr, inner_stride: Expr) -> Expr:
        return self.outer * outer_stride + self.inner * inner_stride


class Step:
    """Consecutive tokens, and the streams from `first_stream` on."""

    def __init__(self, tiling: Tiling, first: Expr, count: Expr, tensors: Expr, scalars: Expr) -> None:
        self._plan, self._inner_tokens = tiling, scalars.inner_tokens
        self._tensors, self._scalars = tensors, scalars
        self.first, self.count = first, count
        self.first_stream: Expr = 0
        self._outer = fixed(T.truncdiv(first, self._inner_tokens), "outer")
        self._inner = fixed(first - self._outer * self._inner_tokens, "inner")
        masked = Variable(0, "masked_bits")
        with when(scalars.masked != 0):
            for place in serial(count, "place"):
                masked.set(masked.get() | wide(tensors.mask[first + place] == 0) << wide(place))
        self._masked_bits = masked.get()

    def each_token(self) -> Iterator[Token]:
        if self._plan.tokens == 1:
            yield self._token(0, self._outer, self._inner)
            return
        # Counting on is cheaper than a 64-bit division for each token.
        outer, inner = Variable(self._outer, "outer"), Variable(self._inner, "inner")
        for place in serial(self.count, "place"):
            token = self._token(place, outer.get(), inner.get())
            yield token
            wraps = token.inner + 1 == self._inner_tokens
            outer.set(token.outer + wide(wraps))
            inner.set(T.Select(wraps, wide(0), token.inner + 1))

    def fetch_rows(self, tile: Tile, name: str, token: Token, span: Span, reread: bool = False) -> None:
        """This step's streams of one token, from the contract's tensor `name`."""
        outer, inner, stream = (getattr(self._scalars, f"{name}_{axis}") for axis in ("outer", "inner", "stream"))
        start = token.offset(outer, inner) + self.first_stream * stream + span.start
        tensor = getattr(self._tensors, name)
        tile[token.row, 0].fetch(tensor, start, span.width, self._plan.streams, stream, reread=reread)

    def fetch_value(self, tile: Tile, token: Token, span: Span) -> None:
        scalars = self._scalars
        start = scalars.value_offset + token.offset(scalars.value_outer, scalars.value_inner) + span.start
        tile[token.place, 0].fetch(self._tensors.value, start, span.width)

    def send_grad_value(self, tile: Tile, span: Span) -> None:
        for token in self.each_token():
            start = self._scalars.grad_value_offset + token.index * self._scalars.grad_value_token + span.start
            tile[token.place, 0].send(self._tensors.grad_value, start, span.width)

    def _token(self, place: Expr, outer: Expr, inner: Expr) -> Token:
        bit = fixed(self._masked_bits >> wide(place) & 1, "is_masked", "int32")
        return Token(self.first + place, place, place * self._plan.streams, outer, inner, bit == 0, bit != 0)


def each_step(spec: Rows, tiling: Tiling, tensors: Expr, scalars: Expr, worker: Expr, workers: Expr) -> Iterator[Step]:
    start, tokens = share(scalars.tokens, worker, workers)
    for index in serial(divide_up(tokens, tiling.tokens), "step"):
        done = index * tiling.tokens
        count = 1 if tiling.tokens == 1 else small(T.min(tokens - done, tiling.tokens), tiling.tokens, "count")
        step = Step(tiling, fixed(start + done, "first"), count, tensors, scalars)
        for group in serial(spec.hc_mult // tiling.streams, "group"):
            step.first_stream = group * tiling.streams
            yield step


class Value:
    """A token's value. It is fetched for the first group of streams, and kept if there are more."""

    def __init__(self, layout: Layout, spec: Rows, tiling: Tiling, inbox: Ring) -> None:
        self._arriving = layout.tile("v_in", tiling.tokens, tiling.pitch, spec.kv_dtype, inbox)
        self._kept = None
        if tiling.streams < spec.hc_mult:
            self._kept = layout.tile("v_kept", 1, pitch_for(spec.hidden_size), spec.kv_dtype)

    def fetch(self, step: Step, token: Token, span: Span) -> None:
        with when(step.first_stream == 0):
            step.fetch_value(self._arriving, token, span)

    def receive(self, step: Step, token: Token, span: Span) -> Tile:
        if not self._kept:
            return self._arriving[token.place, 0]
        with when(step.first_stream == 0):
            self._kept[0, span.start].copy_from(self._arriving, span.width)
        return self._kept[0, span.start]


class Weight:
    """An input of the weight's shape: on chip from the start, or fetched with each tile."""

    def __init__(
        self, layout: Layout, name: str, spec: Rows, tiling: Tiling, dtype: Expr, inbox: Ring, is_kept: bool
    ) -> None:
        self._spec, self._plan, self._is_kept = spec, tiling, is_kept
        if is_kept:
            self.tile = layout.tile(name, spec.hc_mult, pitch_for(spec.hidden_size), dtype)
        else:
            self.tile = layout.tile(name, tiling.streams, tiling.pitch, dtype, inbox)

    def fetch_whole(self, tensor: Expr) -> None:
        if self._is_kept:
            width = self._spec.hidden_size
            self.tile.fetch(tensor, 0, width, self._spec.hc_mult, width, reread=True)

    def fetch_span(self, tensor: Expr, step: Step, span: Span, base: Expr = 0) -> None:
        if not self._is_kept:
            width = self._spec.hidden_size
            start = base + step.first_stream * width + span.start
            self.tile.fetch(tensor, start, span.width, self._plan.streams, width, reread=True)

    def at(self, step: Step, span: Span) -> Tile:
        return self.tile[step.first_stream, span.start] if self._is_kept else self.tile
