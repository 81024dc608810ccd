"""Moves a thread's few adjacent elements, its *vector*, between global memory and registers."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import tilelang.cuda.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cuda.language import Buffer, macro
from engram.kernels.backends.cuda.limits import VECTOR_BYTES


class Place(NamedTuple):
    tensor: Buffer
    start: Expr
    count: Expr  # how many elements the row has from here on. It may be none, or more than a vector.


class Vectors:
    """Vectors of `lanes` elements, at least 8 bytes. Only these accesses differ between a kernel's variants.

    With `aligned`, each starts at a multiple of its size or of 16 bytes, and lies wholly inside or outside its row.
    A single element always does. Lanes then need not act together.
    """

    def __init__(self, lanes: int, aligned: bool) -> None:
        self.lanes = lanes
        self.aligned = aligned
        # The count to give where all of a warp's vectors are whole. An unaligned store looks at the next lane's too.
        self.whole = 2 * lanes

    def load(self, *places: Place) -> list[Buffer]:
        """The elements as they are stored, with zeros past a row's end. All loads start before the first is used."""
        fetched = [self._fetch(place) for place in places]
        return [self._unpack(each, place) for each, place in zip(fetched, places, strict=True)]

    def read(self, vector: Buffer, tensor: Buffer, start: Expr, to: Expr = 0) -> None:
        """An aligned load into the caller's own registers, for one that stands in a branch."""
        self._copy("load", vector, to, tensor, start)

    @macro
    def cast(self, vector: Buffer, dtype: Any = "float32") -> Buffer:
        """A vector of that dtype already is returned itself."""
        if vector.dtype == dtype:
            return vector
        converted = T.alloc_local(self.lanes, dtype)
        for i in T.vectorized(self.lanes):
            converted[i] = T.cast(vector[i], dtype)
        return converted

    @macro
    def store(self, place: Place, vector: Buffer) -> None:
        """Round to the tensor's dtype. All lanes of a warp must call it, with consecutive vectors of one row."""
        tensor, start, count = place
        rounded, size = self.cast(vector, tensor.dtype), self._bytes(tensor)
        if self.aligned:
            if count > 0:
                self._copy("store", tensor, start, rounded, 0)
        elif size <= VECTOR_BYTES:
            _call(f"store_unaligned<{size}>", T.address_of(tensor[start]), T.address_of(rounded[0]), count)
        else:
            for i in T.unroll(self.lanes):
                if i < count:
                    tensor[start + i] = rounded[i]

    @macro
    def _fetch(self, place: Place) -> Buffer:
        tensor, start, count = place
        size = self._bytes(tensor)
        if not self.aligned and size <= VECTOR_BYTES:
            pair = T.alloc_local(size // 2, "uint32")
            _call(f"fetch_unaligned<{size}>", T.address_of(pair[0]), T.address_of(tensor[start]), count)
            return pair
        vector = T.alloc_local(self.lanes, tensor.dtype)
        if self.aligned:
            if count > 0:
                self._copy("load", vector, 0, tensor, start)
            elif self.lanes == 1:
                vector[0] = T.cast(0, tensor.dtype)
            else:
                _call(f"clear_vector<{size}>", T.address_of(vector[0]))
        else:  # fp32 beside 16-bit rows, such as a weight
            for i in T.unroll(self.lanes):
                vector[i] = T.if_then_else(i < count, tensor[start + i], 0.0)
        return vector

    @macro
    def _unpack(self, fetched: Buffer, place: Place) -> Buffer:
        tensor, start, count = place
        size = self._bytes(tensor)
        if self.aligned or size > VECTOR_BYTES:
            return fetched
        vector = T.alloc_local(self.lanes, tensor.dtype)
        _call(
            f"unpack_unaligned<{size}>",
            T.address_of(vector[0]),
            T.address_of(fetched[0]),
            T.address_of(tensor[start]),
            count,
        )
        return vector

    def _copy(self, verb: str, target: Buffer, to: Expr, source: Buffer, start: Expr) -> None:
        if self.lanes == 1:
            T.buffer_store(target, source[start], [to])
            return
        size = self._bytes(source)
        chunk = min(size, VECTOR_BYTES)
        for first in range(0, self.lanes, self.lanes * chunk // size):
            _call(f"{verb}_chunk<{chunk}>", T.address_of(target[to + first]), T.address_of(source[start + first]))

    def _bytes(self, tensor: Buffer) -> int:
        return self.lanes * tensor.dtype.bits // 8


def zero_after(positive: Expr, vectors: list[Buffer], scalars: Iterable[Expr] = (), dtype: str = "float32") -> Expr:
    """A zero that seems to depend on these loads and on a run-time number that is above zero.

    ptxas puts a load off until shortly before its use, and a row would then wait for memory twice. A sum that starts
    from this zero makes it issue these loads together with the sum's own.
    """
    bits = T.cast(positive, "int32") >> 31
    for vector in vectors:
        bits &= T.call_extern("int32", "first_word", T.address_of(vector[0]))
    for scalar in scalars:
        bits &= T.reinterpret(scalar, "int32") if scalar.dtype == "float32" else T.cast(scalar, "int32")
    return T.reinterpret(bits, dtype) if dtype == "float32" else T.cast(bits, dtype)


def _call(name: str, *arguments: Expr) -> None:
    """A function of `vectors.h`."""
    T.evaluate(T.call_extern("void", name, *arguments))
