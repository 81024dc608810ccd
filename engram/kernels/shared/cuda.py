"""Parts of several CUDA programs: a warp's rows, an assert, and the sum of partials."""

from collections.abc import Callable
from typing import Any

import tilelang.cuda.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cuda.language import Buffer, hold, macro
from engram.kernels.backends.cuda.limits import WARP
from engram.kernels.backends.cuda.vectors import Place, Vectors
from engram.kernels.shared.warps import COLUMNS, LANES, WARPS

REDUCE_SLICES = 16


class Warp:
    """One warp's view of tensors `[*, args.width]`."""

    def __init__(self, aligned: bool, block: Expr, args: Any) -> None:
        self.args, self.vectors = args, Vectors(LANES, aligned)
        self.lane = hold(T.get_thread_binding() % WARP)
        self._index = hold(T.cast(block, "int64") * WARPS + T.get_thread_binding() // WARP)

    @macro
    def for_each(self, count: Expr, visit: Callable[[Expr], None]) -> None:
        item = T.alloc_var("int64", init=self._index)
        while item < count:
            visit(item)
            item += self.args.blocks * WARPS

    def tiles(self) -> Expr:
        return T.cast(T.truncdiv(self.args.width + (COLUMNS - 1), COLUMNS), "int32")

    def column(self, tile: Expr) -> Expr:
        return tile * COLUMNS + self.lane * LANES

    def place(self, tensor: Buffer, row: Expr, tile: Expr) -> Place:
        column, width = self.column(tile), self.args.width
        return Place(tensor, hold(row * width + column), hold(T.cast(width, "int32") - column))

    def load(self, *places: Place) -> list[Buffer]:
        """In fp32."""
        return [self.vectors.cast(stored) for stored in self.vectors.load(*places)]


@macro
def require(holds: Expr, problem: str) -> None:
    if not holds:
        # TileLang's own assert vanishes when the kernel is built on a machine without a GPU.
        T.evaluate(T.call_extern("void", "__assert_fail", problem, "engram", 0, "pool"))


@macro
def sum_partials(partial: Buffer, count: Expr, stride: Expr, cell: Expr, exists: Expr) -> Expr:
    """A block takes a warp's width of cells. Each warp sums a slice of the partials; the first gets their total."""
    slices = T.alloc_shared((REDUCE_SLICES, WARP), "float32")
    warp, lane = T.get_thread_binding() // WARP, T.get_thread_binding() % WARP
    total = T.alloc_var("float32", init=0.0)
    if exists:
        for turn in T.unroll(T.ceildiv(count - warp, REDUCE_SLICES), unroll_factor=8):
            total += partial[(turn * REDUCE_SLICES + warp) * stride + cell]
    slices[warp, lane] = total
    T.sync_threads()
    if warp == 0:
        for other in T.unroll(1, REDUCE_SLICES):
            total += slices[other, lane]
    return total
