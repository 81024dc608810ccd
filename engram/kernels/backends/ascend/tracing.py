"""Scalar control flow for TileLang programs that are traced by running plain Python.

A `for` over `serial` and a `with when(...)` run their body once, and become a loop and a branch on the device. A Python
`if` is decided at build time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tilelang.ascend.language as T
import torch
from tilelang.language.eager.builder import Builder
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script.builder import ir

from engram.kernels.backends import Expr
from engram.kernels.contract import FLOAT, Spec

# The kernels address tensors by offset alone, so each is declared flat and longer than any memory.
_ENDLESS = 2**46


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def trace(name: str, spec: Spec, body: Callable[..., None]) -> Any:
    """Trace `body(tensors, scalars, block, blocks)` into a kernel whose parameters are the contract's fields."""
    builder = Builder()
    with builder.prim_func(name):
        shape = (T.int64(_ENDLESS),)
        tensors = [
            ir.arg(field, ir.buffer(shape, "int8" if each.dtype is torch.bool else dtype_name(each.dtype)))
            for field, each in spec.operands().items()
        ]
        scalars = [
            ir.arg(field, tirx.Var(field, "float32" if kind is FLOAT else "int64"))
            for field, kind in spec.scalar_kinds.items()
        ]
        blocks = ir.arg("blocks", tirx.Var("blocks", "int32"))
        with T.Kernel(blocks) as block:
            body(spec.Tensors(*tensors), spec.Scalars(*scalars), wide(block), wide(blocks))
    return builder.get()


def wide(value: Expr) -> Expr:
    return T.cast(value, "int64")


def bind(value: Expr, name: str = "v") -> Expr:
    return IRBuilder.name(name, ir.bind(value))


class Variable:
    """A scalar that can change."""

    def __init__(self, value: Expr, name: str, dtype: str = "int64") -> None:
        self._name = name
        self._cell = IRBuilder.name(f"{name}_cell", T.alloc_var(dtype))
        self.set(value)

    def set(self, value: Expr) -> None:
        ir.buffer_store(self._cell, T.cast(value, self._cell.dtype), [0])

    def get(self) -> Expr:
        return bind(self.current, self._name)

    @property
    def current(self) -> Expr:
        """Read anew wherever it is used, as a loop's condition needs."""
        return self._cell[0]


def fixed(value: Expr, name: str, dtype: str = "int64") -> Expr:
    """Compute `value` here, once. TileLang would paste a plain binding into each use, and try proofs about it."""
    return Variable(value, name, dtype).get()


def small(value: Expr, most: int, name: str) -> Expr:
    """`fixed`, for a value from 0 to `most`. Unless TileLang sees a bound, it indexes the unified buffer in 64 bits."""
    # The bound must be loose. TileLang simplifies a loop's count as if the loop were entered, so a count that it knows
    # to be 0 or 1 becomes 1.
    return fixed(value, name, "int32") % (4 << most.bit_length())


def serial(count: Expr, name: str) -> Iterator[Expr]:
    """A loop from zero. Inside `SimdVF` its counter is unsigned, so `count` must not be negative."""
    if isinstance(count, int) and count <= 1:
        yield from range(count)
        return
    with ir.serial(0 if isinstance(count, int) else tirx.const(0, count.dtype), count) as index:
        yield IRBuilder.name(name, index)


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    if condition is True:
        yield
        return
    with ir.If(condition), ir.Then():
        yield


def emit(call: Expr) -> None:
    ir.evaluate(call)


def divide_up(count: Expr, size: Expr) -> Expr:
    """For counts that aren't negative."""
    return -(-count // size) if isinstance(count, int) else T.truncdiv(count + (size - 1), size)


def share(count: Expr, worker: Expr, workers: Expr) -> tuple[Expr, Expr]:
    """The start and the length of a worker's part of `range(count)`. Parts differ by at most one."""
    start = fixed(T.truncdiv(count * worker, workers), "start")
    return start, fixed(T.truncdiv(count * (worker + 1), workers) - start, "share")


def each_in_share(count: Expr, worker: Expr, workers: Expr, name: str) -> Iterator[Expr]:
    start, length = share(count, worker, workers)
    for index in serial(length, name):
        yield start + index


def each_worker(workers: Expr, block: Expr, blocks: Expr) -> Iterator[Expr]:
    """This block's workers: one, unless there are more workers than cores."""
    for turn in serial(divide_up(workers - block, blocks), "turn"):
        yield block + turn * blocks
