"""Macros on scalars, for the CPU and CUDA programs alike."""

from typing import Any

import tilelang.language as T

from engram.kernels.backends import Expr


@T.macro
def once(index: Expr) -> Expr:
    """Evaluate an index here, once. TileLang would paste it, divisions and all, into the inner loops."""
    variable = T.alloc_var("int64")
    variable = T.cast(index, "int64") + 0
    return variable


@T.macro
def integer(words: Any, count: Expr, at: Expr) -> Expr:
    """An int32, or a little-endian int64."""
    value = T.alloc_var("int64")
    value = T.cast(words[at], "int64")
    if count == 2:
        value = (value & T.int64(0xFFFFFFFF)) | (T.cast(words[at + 1], "int64") * T.int64(1 << 32))
    return value
