"""Parts of several Ascend programs: the spans of a weight, the sum of partials, and batches of table rows."""

from collections.abc import Iterator

import tilelang.ascend.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.ascend.rows import Span, span_at
from engram.kernels.backends.ascend.tiles import Layout, Tile
from engram.kernels.backends.ascend.tracing import divide_up, each_in_share, fixed, serial, small
from engram.kernels.backends.ascend.vectors import Sum, Vector, each_vector, splat

BATCH = 16  # entries that are on their way at once
# Narrow enough that 4 × 4,096 weights give each of 64 cores a tile.
PITCH = 256
_PARTIALS_PER_STEP = 32


def fuse(weight_hidden: Vector, weight_embed: Vector, shift: Vector) -> Vector:
    return (weight_hidden + shift) * (weight_embed + shift)


def each_weight_span(size: Expr, block: Expr, blocks: Expr) -> Iterator[Span]:
    for tile in each_in_share(divide_up(size, PITCH), block, blocks, "tile"):
        yield span_at(tile, size, PITCH)


class Partials:
    """Adds up partial sums, in the order in which they lie."""

    def __init__(self, layout: Layout) -> None:
        self._inbox = layout.inbox()
        self._arriving = layout.tile("partial_in", _PARTIALS_PER_STEP, PITCH, ring=self._inbox)

    def sum_into(self, result: Tile, tensor: Expr, span: Span, count: Expr, stride: Expr) -> None:
        result.clear(span.width)
        for step in serial(divide_up(count, _PARTIALS_PER_STEP), "step"):
            done = step * _PARTIALS_PER_STEP
            rows = small(T.min(count - done, _PARTIALS_PER_STEP), _PARTIALS_PER_STEP, "rows")
            with self._inbox.filling():
                self._arriving.fetch(tensor, done * stride + span.start, span.width, rows, stride)
            with self._inbox.draining(), T.SimdVF():
                one = splat(1)
                for column in each_vector(span.width):
                    total = Sum(result[0, column].load())
                    for row in serial(rows, "row"):
                        total.add(self._arriving[row, column].load(), one)
                    result[0, column].store(total.get())


def each_batch(entries: Expr, block: Expr, blocks: Expr) -> Iterator[tuple[Expr, Expr]]:
    """The first entry and the count of each of this block's batches."""
    for batch in each_in_share(divide_up(entries, BATCH), block, blocks, "batch"):
        first = fixed(batch * BATCH, "first_entry")
        yield first, small(T.min(entries - first, BATCH), BATCH, "count")
