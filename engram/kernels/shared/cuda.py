"""Parts of several CUDA programs: a warp's rows, a thread's columns, and the sum of partials."""

from collections.abc import Callable
from typing import Any

import tilelang.cuda.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cuda.language import Buffer, each, hold, macro
from engram.kernels.backends.cuda.limits import WARP
from engram.kernels.backends.cuda.vectors import Place, Vectors
from engram.kernels.backends.scalars import once
from engram.kernels.shared.warps import COLUMNS, LANES, THREADS, WARPS

REDUCE_SLICES = 16
# A shift asks for this many rows before it stores the first. The published layers look back nine.
_IN_FLIGHT = 9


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

    def tiles(self, vectors: int = 1) -> Expr:
        return T.cast(T.truncdiv(self.args.width + (vectors * COLUMNS - 1), vectors * COLUMNS), "int32")

    def column(self, tile: Expr) -> Expr:
        return tile * COLUMNS + self.lane * LANES

    def place(self, tensor: Buffer, row: Expr, tile: Expr) -> Place:
        column, width = self.column(tile), self.args.width
        return Place(tensor, hold(row * width + column), hold(T.cast(width, "int32") - column))

    def load(self, *places: Place) -> list[Buffer]:
        """In fp32."""
        return [self.vectors.cast(stored) for stored in self.vectors.load(*places)]


class Columns:
    """A thread's columns of a tile: one vector of `span`, or without alignment, that many single elements in turn."""

    def __init__(self, span: int, aligned: bool) -> None:
        self._span, self.lanes = span, span if aligned else 1
        self._vectors = Vectors(span, True) if aligned and span > 1 else None

    @macro
    def visit(self, tile: Expr, width: Expr, work: Callable[[Expr], None]) -> None:
        for turn in T.serial(self._span // self.lanes):
            column = once(tile * (THREADS * self._span) + (turn * THREADS + T.get_thread_binding()) * self.lanes)
            if column < width:
                work(column)

    @macro
    def read(self, vector: Buffer, tensor: Buffer, start: Expr) -> None:
        if self._vectors is None:
            vector[0] = tensor[start]
        else:
            self._vectors.read(vector, tensor, start)

    @macro
    def load(self, tensor: Buffer, start: Expr) -> Buffer:
        vector = T.alloc_local(self.lanes, tensor.dtype)
        self.read(vector, tensor, start)
        return vector

    @macro
    def store(self, tensor: Buffer, start: Expr, vector: Buffer) -> None:
        if self._vectors is None:
            tensor[start] = T.cast(vector[0], tensor.dtype)
        else:
            self._vectors.store(Place(tensor, start, self.lanes), vector)

    @macro
    def fill(self, tensor: Buffer, start: Expr, width: Expr, rows: Expr, read: Callable[[Buffer, Expr], None]) -> None:
        """`read(vector, i)` gives row `i`, perhaps from a later row of the same tensor."""
        for turn in T.serial(T.ceildiv(rows, _IN_FLIGHT)):
            vectors = [T.alloc_local(self.lanes, tensor.dtype) for _ in range(_IN_FLIGHT)]
            for i in each(_IN_FLIGHT):
                if turn * _IN_FLIGHT + i < rows:
                    read(vectors[i], turn * _IN_FLIGHT + i)
            for i in each(_IN_FLIGHT):
                if turn * _IN_FLIGHT + i < rows:
                    self.store(tensor, start + (turn * _IN_FLIGHT + i) * width, vectors[i])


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
