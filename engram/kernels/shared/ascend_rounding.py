"""The stochastic rounding of `rounding`, for Ascend programs: a row's key on the scalar unit, the rest in lanes."""

import tilelang.ascend.language as T
import torch
from tilelang.ascend.language import simd

from engram.kernels.backends import Expr
from engram.kernels.backends.ascend.tracing import bind, fixed
from engram.kernels.backends.ascend.vectors import LANES, Vector, splat
from engram.kernels.shared import rounding

_WORDS = f"uint32x{LANES}"


def row_key(step: Expr, row: Expr) -> Expr:
    return _scramble(_scramble(_scramble(_word(step)) + _word(row >> 32)) + _word(row))


def round_randomly(values: Vector, key: Expr, first_column: Expr, dtype: torch.dtype) -> Vector:
    """To numbers that `dtype` holds. Adding to a float's bits moves it away from zero, whatever its sign."""
    lost, smallest = rounding.LOST_BITS[dtype], rounding.SUBNORMAL_BELOW[dtype]
    noise = bind(simd.vshrs(_noise(key, first_column), 32 - lost))
    lift = _lift(values, smallest) if smallest > 0 else None
    bits = bind(simd.vadd(bind(T.reinterpret((values + lift if lift else values).register, _WORDS)), noise))
    rounded = Vector(T.reinterpret(bind(simd.vshls(bind(simd.vshrs(bits, lost)), lost)), f"float32x{LANES}"))
    rounded = rounded - lift if lift else rounded
    # A NaN's bits could wrap round to a number's.
    return Vector(simd.vsel(rounded.register, values.register, values.equals(values)))


def _lift(values: Vector, smallest: float) -> Vector:
    """`smallest`, with each value's sign, for the values that are smaller in size. Zero for the others."""
    is_negative = bind(simd.vcmp(values.register, splat(0).register, op="lt"))
    size = bind(simd.vsel((-values).register, values.register, is_negative))
    lift = Vector(simd.vsel(splat(-smallest).register, splat(smallest).register, is_negative))
    return lift.where(bind(simd.vcmp(size, splat(smallest).register, op="lt")))


def _noise(key: Expr, first_column: Expr) -> Expr:
    columns = bind(T.reinterpret(bind(simd.vci(T.cast(first_column, "int32"), "int32")), _WORDS))
    words = bind(simd.vadd(bind(simd.vmuls(columns, _word(rounding.STRIDE))), splat(key, "uint32").register))
    for multiplier in rounding.MULTIPLIERS:
        words = bind(simd.vmuls(bind(simd.vxor(words, bind(simd.vshrs(words, 15)))), _word(multiplier)))
    return words


def _word(value: Expr) -> Expr:
    return T.cast(value, "uint32")


def _scramble(word: Expr) -> Expr:
    for multiplier in rounding.MULTIPLIERS:
        word = fixed(word, "word", "uint32")
        word = (word ^ word >> _word(15)) * _word(multiplier)
    return fixed(word, "word", "uint32")
