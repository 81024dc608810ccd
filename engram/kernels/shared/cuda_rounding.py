"""The stochastic rounding of `rounding`, for CUDA programs."""

import tilelang.cuda.language as T
import torch

from engram.kernels.backends import Expr
from engram.kernels.backends.cuda.language import hold
from engram.kernels.shared import rounding


def row_key(step: Expr, row: Expr) -> Expr:
    return hold(_scramble(_scramble(_scramble(_word(step)) + _word(row >> 32)) + _word(row)))


def round_randomly(value: Expr, key: Expr, column: Expr, dtype: torch.dtype) -> Expr:
    """An fp32 number that `dtype` holds."""
    lost, smallest = rounding.LOST_BITS[dtype], rounding.SUBNORMAL_BELOW[dtype]
    noise = _scramble(key + _word(column) * _word(rounding.STRIDE)) >> _word(32 - lost)
    size = hold(T.call_pure_extern("float32", "fabsf", value))
    lift = hold(T.if_then_else(size < smallest, smallest, 0.0)) if smallest > 0 else 0.0
    bits = T.call_pure_extern("uint32", "__float_as_uint", size + lift) + noise >> _word(lost) << _word(lost)
    rounded = T.call_pure_extern("float32", "__uint_as_float", bits) - lift
    # A NaN's bits could wrap round to a number's.
    return T.Select(size >= 0, T.call_pure_extern("float32", "copysignf", rounded, value), value)


def _word(value: Expr) -> Expr:
    return T.cast(value, "uint32")


def _scramble(word: Expr) -> Expr:
    for multiplier in rounding.MULTIPLIERS:
        word = hold(word)
        word = (word ^ word >> _word(15)) * _word(multiplier)
    return word
