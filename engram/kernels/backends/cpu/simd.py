"""The vocabulary of the CPU programs: rows of memory, and 16-lane vectors. The headers here implement it."""

from dataclasses import dataclass, replace
from typing import Any

import tilelang.cpu.language as T
import torch

from engram.kernels.backends import Expr
from engram.kernels.backends.scalars import once

LANES = 16
# Long sums restart after this many elements, which keeps their rounding error from growing with the width.
BLOCK = 1024
# Outputs larger than this are written past the caches: they would be evicted before anyone read them.
STREAMING_BYTES = 16 << 20

# TileLang's own 16-bit floats fail or crawl on the CPU, so memory holds them as integers.
_STORED = {torch.bfloat16: "uint16", torch.float16: "uint16", torch.float32: "float32", torch.float64: "float64"}
_STORED |= {torch.bool: "uint8", torch.uint8: "uint8", torch.int32: "int32", torch.int64: "int64"}
_FORMAT = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "float", torch.float64: "double"}
_STORED |= {torch.int16: "int16"}


def scalar_type(dtype: torch.dtype) -> str:
    return _STORED[dtype]


def vector_type(dtype: torch.dtype) -> str:
    return f"{_STORED[dtype]}x{LANES}"


@dataclass(frozen=True)
class Rows:
    """Rows of `dtype` in a flat buffer, `stride` apart, read and written as vectors of `real`."""

    real: torch.dtype
    dtype: torch.dtype
    buffer: Any
    start: Expr
    stride: Expr = 0
    streaming: Expr = False

    def __getitem__(self, index: Expr) -> "Rows":
        return replace(self, start=self.start + index * self.stride)

    def address(self, d: Expr) -> Expr:
        # As an index, the offset would double the time to lower: TileLang would try to prove its range.
        return T.call_pure_extern("handle", "at", T.address_of(self.buffer[0]), self.start + d)

    def load(self, d: Expr, count: Expr) -> Expr:
        name = f"load<{_FORMAT[self.real]}, {_FORMAT[self.dtype]}>"
        return T.call_extern(vector_type(self.real), name, self.address(d), count)

    def store(self, d: Expr, count: Expr, lanes: Expr) -> Expr:
        return T.call_extern("void", f"store<{_FORMAT[self.dtype]}>", self.address(d), lanes, count, self.streaming)

    def prefetch(self, d: Expr) -> Expr:
        return T.call_extern("void", "prefetch", self.address(d))

    def prefetch_to_l1(self, d: Expr) -> Expr:
        """For short, scattered rows. On a Zen 5, asking only for L2 leaves them up to twice as slow."""
        return T.call_extern("void", "__builtin_prefetch", self.address(d))

    def clear(self, count: Expr) -> Expr:
        return T.call_extern("void", "memset", self.address(0), 0, count * self.dtype.itemsize)

    def copy_bits(self, source: "Rows", count: Expr) -> Expr:
        return T.call_extern("void", "memmove", self.address(0), source.address(0), count * self.dtype.itemsize)


@dataclass(frozen=True)
class Tokens:
    """The rows of each token, on the contracts' two token axes."""

    first: Rows
    inner_tokens: Expr
    outer: Expr
    inner: Expr

    def __getitem__(self, t: Expr) -> Rows:
        offset = T.truncdiv(t, self.inner_tokens) * self.outer + T.truncmod(t, self.inner_tokens) * self.inner
        offset = T.if_then_else(t < self.inner_tokens, t * self.inner, offset)  # spares a dense batch the division
        return replace(self.first, start=once(self.first.start + offset))


def tokens_of(spec: Any, a: Any, name: str, streaming: Expr = False) -> Tokens:
    """The operand `name`, which has the strides `outer`, `inner`, and `stream` or `offset`."""
    offset, stream, outer, inner = (getattr(a, f"{name}_{axis}", 0) for axis in ("offset", "stream", "outer", "inner"))
    first = Rows(spec.real, spec.operands()[name].dtype, getattr(a, name), offset, stream, streaming)
    return Tokens(first, a.inner_tokens, outer, inner)


def splat(value: Expr) -> Expr:
    return T.Broadcast(value, LANES)


def zeros(dtype: Any) -> Expr:
    return T.Broadcast(T.cast(0, str(dtype).split("x")[0]), LANES)


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    """`a·b + c`, where `a` may be a scalar."""
    return T.call_pure_extern(c.dtype, "multiply_add", a if a.dtype == c.dtype else splat(a), b, c)


def total(lanes: Expr) -> Expr:
    return T.call_pure_extern(str(lanes.dtype).split("x")[0], "sum_lanes", lanes)


def share(count: Expr, worker: Expr, workers: Expr) -> tuple[Expr, Expr]:
    """The range of `count` items that belongs to a worker."""
    return once(T.truncdiv(count * worker, workers)), once(T.truncdiv(count * (worker + 1), workers))


@T.macro
def sweep(span: tuple[Expr, Expr], step: Any, *arguments: Any) -> None:
    """Run the macro `step(d, count, *arguments)` over the span's whole vectors, then over the rest."""
    begin = once(span[0])
    length = once(span[1] - span[0])
    for i in T.serial(length // LANES):
        step(begin + i * LANES, LANES, *arguments)
    if length % LANES != 0:
        step(begin + length // LANES * LANES, length % LANES, *arguments)


@T.macro
def sum_row(sums: Any, D: Expr, step: Any, *arguments: Any) -> None:
    """Sweep `step(d, count, terms, *arguments)`, which adds to each vector of `terms`, and total them in `sums`."""
    terms = T.alloc_local(sums.shape, f"{sums.dtype}x{LANES}")
    blocks = T.alloc_local(sums.shape, f"{sums.dtype}x{LANES}")
    for i in T.unroll(sums.shape[0], explicit=True):
        blocks[i] = zeros(sums.dtype)
    for block in T.serial(T.ceildiv(D, BLOCK)):
        for i in T.unroll(sums.shape[0], explicit=True):
            terms[i] = zeros(sums.dtype)
        sweep((block * BLOCK, T.min(block * BLOCK + BLOCK, D)), step, terms, *arguments)
        for i in T.unroll(sums.shape[0], explicit=True):
            blocks[i] = blocks[i] + terms[i]
    for i in T.unroll(sums.shape[0], explicit=True):
        sums[i] = total(blocks[i])


def square_root(lanes: Expr) -> Expr:
    return T.call_pure_extern(lanes.dtype, "square_root", lanes)


def scramble(word: Expr) -> Expr:
    """A hash of the low 32 bits."""
    return T.call_pure_extern("int64", "scramble", word)


def round_randomly(lanes: Expr, key: Expr, d: Expr, dtype: torch.dtype) -> Expr:
    """To neighbours that the 16-bit `dtype` holds, by noise that depends on `key` and each lane's column."""
    return T.call_pure_extern(lanes.dtype, f"round_randomly<{_FORMAT[dtype]}>", lanes, key, d)


def before_rounding(rounded: Expr, unrounded: Expr, dtype: torch.dtype) -> Expr:
    """`unrounded` where `dtype` rounds it to `rounded`, and `rounded` elsewhere."""
    return T.call_pure_extern(rounded.dtype, f"before_rounding<{_FORMAT[dtype]}>", rounded, unrounded)


def one_plus_decay(lanes: Expr) -> Expr:
    """`1 + exp(-lanes)`, the sigmoid's denominator."""
    return T.call_pure_extern(lanes.dtype, "one_plus_decay", lanes)


@T.macro
def prefetch_each(d: Expr, upcoming: tuple[Rows, ...]) -> None:
    if len(upcoming) > 0:  # a macro can't loop over a tuple
        upcoming[0].prefetch(d)
        prefetch_each(d, upcoming[1:])
