"""Small additions to TileLang's language."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import tilelang.cuda.language as T
from tilelang import tvm
from tilelang.language.eager.builder import Builder

from engram.kernels.backends import Expr
from engram.kernels.backends.cuda.limits import WARP, resident_blocks

Buffer = Any
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Give it to each `T.Kernel` that uses `vectors`.
PRELUDE = Path(__file__).with_name("vectors.h").read_text()

_LOG2_E = math.log2(math.e)


def macro(function: _Function) -> _Function:
    """`T.macro`, as a plain function so that it can be a method."""
    traced = T.macro(function)
    return cast(_Function, functools.wraps(function)(lambda *args, **kwargs: traced(*args, **kwargs)))


def hold(value: Expr) -> Expr:
    """Compute `value` once. TileLang pastes a plain name's expression into each use, and then lowers slowly."""
    return T.alloc_var(value.dtype, init=value)[0] if isinstance(value, tvm.ir.PrimExpr) else value


def each(count: int) -> list[int]:
    """For a loop that Python runs while tracing. TileLang would take a bare `range` for a loop of the kernel's."""
    return list(range(count))


@macro
def zeros(count: int, dtype: Any = "float32") -> Buffer:
    cells = T.alloc_local(count, dtype)
    for i in T.unroll(count):
        cells[i] = T.cast(0, dtype)
    return cells


def limit_registers(threads: int, registers: int) -> None:
    """Call inside `T.Kernel`. The compiler then leaves room for as many blocks on an SM as that count allows."""
    blocks = min(resident_blocks(threads, registers), 16)  # some GPUs hold no more
    Builder.current().enter_frame(T.annotate_min_blocks_per_sm(blocks))


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    """The compiler is told to fuse nothing by itself, so that all of a kernel's variants round alike."""
    return T.call_pure_extern("float32", "fmaf", a, b, c)


def fast_reciprocal(x: Expr) -> Expr:
    """One instruction, where a division takes eight. Subnormal numbers count as zeros."""
    return T.call_pure_extern("float32", "tl::fast_rcp", x)


def fast_sigmoid(y: Expr) -> Expr:
    """Two special-function instructions, good to about 1e-6. The exact one would make a kernel compute-bound."""
    return fast_reciprocal(1 + T.call_pure_extern("float32", "fast_exp2", y * -_LOG2_E))


def divide(index: Expr, size: Expr) -> tuple[Expr, Expr]:
    """Quotient and remainder of numbers that aren't negative, without the corrections that `//` adds for the rest."""
    quotient = hold(T.truncdiv(index, size))
    return quotient, hold(index - quotient * size)


def fold(terms: list[Expr], lane: Expr, distance: int) -> list[Expr]:
    """A step of several sums over a warp. Of two lanes `distance` apart, each goes on with half of the sums."""
    if len(terms) == 1:
        return [hold(terms[0] + T.shfl_xor(terms[0], distance))]
    is_lower, pairs = hold(lane & distance == 0), zip(terms, terms[len(terms) // 2 :], strict=False)
    return [hold(T.Select(is_lower, a, b) + T.shfl_xor(T.Select(is_lower, b, a), distance)) for a, b in pairs]


class Cursor:
    """An offset that moves in equal strides. Adding takes a third of the instructions of a 64-bit product."""

    def __init__(self, start: Expr, stride: Expr, positive: Expr | None = None) -> None:
        """Any run-time number above zero hides the stride's factors, so that the compiler doesn't multiply again."""
        if positive is not None:
            stride ^= T.cast(positive >> 31, "int64")
        self._offset, self._stride = T.alloc_var("int64", init=start), hold(stride)

    @macro
    def take(self) -> Expr:
        """The offset so far. The next call gives one stride more."""
        offset = hold(self._offset[0])
        self._offset[0] = offset + self._stride
        return offset


class BlockSums:
    """Adds up `count` numbers over a block's threads, in a fixed order, with one barrier."""

    def __init__(self, threads: int, count: int) -> None:
        self._warps, self._count = threads // WARP, count
        if self._warps > 1:
            # A warp may start the next sum while another still reads this one, so two sets of cells take turns.
            self._cells = T.alloc_shared((2, count, -(-self._warps // 4) * 4), "float32")
            self._turn = zeros(1, "int32")

    @macro
    def total(self, terms: Buffer) -> None:
        """Replace each thread's `terms` by the block's sums."""
        for n in T.unroll(self._count):
            terms[n] = T.warp_reduce_sum(terms[n])
        if self._warps > 1:
            warp, lane = T.get_thread_binding() // WARP, T.get_thread_binding() % WARP
            if lane == 0:
                for n in T.unroll(self._count):
                    self._cells[self._turn[0], n, warp] = terms[n]
            T.sync_threads()
            for n in T.unroll(self._count):
                if self._warps <= 8:
                    terms[n] = self._cells[self._turn[0], n, 0]
                    for other in T.unroll(1, self._warps):
                        terms[n] += self._cells[self._turn[0], n, other]
                else:
                    terms[n] = T.if_then_else(lane < self._warps, self._cells[self._turn[0], n, lane], 0.0)
                    terms[n] = T.warp_reduce_sum(terms[n])
            self._turn[0] = 1 - self._turn[0]
