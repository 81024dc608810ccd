"""The convolution's taps: which tokens they join, their sum, and the two orders in which they are stored."""

from dataclasses import dataclass
from typing import Any

import tilelang.cpu.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cpu.simd import LANES, Rows, fma, scalar_type, sweep
from engram.kernels.shared.cpu import copy_rows


@dataclass(frozen=True)
class Sequences:
    """Tokens numbered across the batch, with each sequence's history in front of it."""

    length: Expr  # with the history
    segment: Any
    packed: Expr

    def joins(self, t: Expr, position: Expr, distance: Expr) -> Expr:
        """Whether a tap may join token `t`, at `position` in its sequence, to the one `distance` after it."""
        inside = T.And(position + distance >= 0, position + distance < self.length)
        same = T.if_then_else(self.packed == 0, True, self.segment[t + distance] == self.segment[t])
        return T.if_then_else(inside, same, False)


def convolve(d: Expr, count: Expr, taps: Rows, terms: list[Expr]) -> Expr:
    total = taps[0].load(d, count) * terms[0]
    for j, term in enumerate(terms[1:], 1):
        total = fma(taps[j].load(d, count), term, total)
    return total


@T.macro
def load_by_tap(by_tap: Any, weights: Rows, d: Expr, count: Expr) -> None:
    """From `nn.Conv1d`'s order, where a channel's taps lie together, to a vector for each tap."""
    K = int(by_tap.shape[0]) // LANES
    by_channel = T.alloc_local((LANES * K,), scalar_type(weights.real))
    sweep((0, count * K), copy_rows, Rows(weights.real, weights.real, by_channel, 0), weights[d])
    for lane in T.serial(count):
        for j in T.unroll(K, explicit=True):
            by_tap[j * LANES + lane] = by_channel[lane * K + j]


@T.macro
def store_by_channel(weights: Rows, by_tap: Any, d: Expr, count: Expr) -> None:
    """The reverse of `load_by_tap`."""
    K = int(by_tap.shape[0]) // LANES
    by_channel = T.alloc_local((LANES * K,), scalar_type(weights.real))
    for lane in T.serial(count):
        for j in T.unroll(K, explicit=True):
            by_channel[lane * K + j] = by_tap[j * LANES + lane]
    sweep((0, count * K), copy_rows, weights[d], Rows(weights.real, weights.real, by_channel, 0))
