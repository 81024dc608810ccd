"""How a table's rows are stored. A format is a line of `FORMATS`, from which the kernels and the readers follow.

A value is `code · scale · factor`, multiplied in that order in fp32. A quantised table is `Encoded`: its floats of
eight bits or fewer are held as plain bytes, which no cast of a model touches and every tool can copy.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engram import torch_private

# Floats of any dtype. A kernel moves their bits, two bytes at a time, so that one build serves them all.
PLAIN = "plain"
# E2M1 comes in pairs, the first in a byte's low half.
E4M3, E8M0, E2M1 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
ROW = -1  # a block as wide as the row


def _small_floats(exponent_bits: int, fraction_bits: int) -> list[float]:
    """The value of each code, for a type without infinities."""
    bias, one = 2 ** (exponent_bits - 1) - 1, 2**fraction_bits
    sizes = [
        (fraction + one * (exponent > 0)) / one * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for fraction in range(one)
    ]
    return sizes + [-size for size in sizes]


_E2M1 = _small_floats(2, 1)
_MOST = {E2M1: 6, E4M3: 448, torch.int8: 127}
_VALUES_OF_BYTES = {
    E4M3: [[value if abs(value) <= _MOST[E4M3] else math.nan] for value in _small_floats(4, 3)],
    E8M0: [[2.0 ** (code - 127) if code < 255 else math.nan] for code in range(256)],
    E2M1: [[low, high] for high in _E2M1 for low in _E2M1],
}
_TINY = torch.finfo(torch.float32).tiny


class Encoded(NamedTuple):
    codes: Tensor  # [rows, width / values_per_byte]
    scales: Tensor | None  # [rows, ⌈width / block⌉]
    factor: Tensor | None  # fp32 [1], for the whole table


@dataclass(frozen=True)
class Format:
    name: str
    code: torch.dtype
    block: int = 0  # how many values of a row share a scale; 0 without scales
    scale: Any = None  # the scales' dtype
    has_factor: bool = False

    @property
    def values_per_byte(self) -> int:
        return 2 if self.code is E2M1 else 1

    @property
    def dtypes(self) -> tuple[Any, ...]:
        """Of the parts of `Encoded`. No two formats have the same, so an op needs no more than the tensors."""
        scales = torch.uint8 if self.scale in _VALUES_OF_BYTES else self.scale
        if self.code is E2M1 and self.scale is E8M0:
            scales = torch.int8  # or rows of 32 would pass for rows of 16 in fp8
        return self.code if self.code is torch.int8 else torch.uint8, scales, torch.float32 if self.has_factor else None

    def parts(self, rows: int, width: int) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        """The dtype and shape of each part of `Encoded` that this format has."""
        shapes = (rows, width // self.values_per_byte), (rows, -(-width // self.block) if self.block > 0 else 1), (1,)
        return {name: (self.dtypes[i], shapes[i]) for i, name in enumerate(Encoded._fields) if self.dtypes[i]}

    def holds(self, width: int) -> bool:
        return self.code is not E2M1 or width % self.block == 0

    def check_width(self, width: int) -> None:
        if not self.holds(width):
            raise ValueError(f"head_dim must be a multiple of {self.block} for a table in {self.name}, but got {width}")

    def decoded_dtype(self, wanted: torch.dtype) -> torch.dtype:
        if self.scale is E8M0:
            return torch.bfloat16  # which holds a code times a power of two exactly
        return torch.float32 if wanted is torch.float64 else wanted

    def decode(self, stored: Encoded) -> Tensor:
        """`[rows, width]`, in fp32."""
        values = _read(self.code, stored.codes)
        if stored.scales is not None:
            values = values * self._spread(stored.scales, values.shape[1])
        return values if stored.factor is None else values * stored.factor

    def factor_for(self, largest: Tensor) -> Tensor | None:
        """From the largest magnitude in the table, `[1]`."""
        if not self.has_factor:
            return None
        if self.block:
            return (largest / (_MOST[self.code] * _MOST[self.scale])).clamp(min=_TINY)
        # A power of two, because serving engines round it to bf16.
        return _read(E8M0, _round(E8M0, largest[None] / _MOST[self.code]))[0]

    def encode(self, values: Tensor, factor: Tensor | None) -> Encoded:
        """Rounds finite fp32 `[rows, width]` to the nearest."""
        width, scales = values.shape[1], None
        values = values if factor is None else values / factor
        if self.block:
            block = width if self.block == ROW else self.block
            largest = F.pad(values.abs(), (0, -width % block)).unflatten(1, (-1, block)).amax(2)
            scales = _round(self.scale, largest / _MOST[self.code]).view(self.dtypes[1])
            values = (values / self._spread(scales, width)).nan_to_num(0)  # an E4M3 scale may be zero
        return Encoded(_round(self.code, values), scales, factor)

    def _spread(self, scales: Tensor, width: int) -> Tensor:
        values = _read(self.scale, scales)
        return values if self.block == ROW else values.unsqueeze(2).expand(-1, -1, self.block).flatten(1)[:, :width]


FORMATS = {
    each.name: each
    for each in (
        Format("fp8", E4M3, 32, E8M0),
        Format("scalar_fp8", E4M3, has_factor=True),
        Format("nvfp4", E2M1, 16, E4M3, has_factor=True),
        Format("mxfp4", E2M1, 32, E8M0),
        Format("int8", torch.int8, ROW, torch.float32),
        Format("int8_bf16", torch.int8, ROW, torch.bfloat16),
        Format("row_fp8", E4M3, ROW, torch.float32),
        Format("row_fp8_bf16", E4M3, ROW, torch.bfloat16),
        Format("block_int8", torch.int8, 32, E8M0),
    )
}


def format_of(codes: Any, scales: Any, factor: Any) -> Format | None:
    """Of the parts of an `Encoded`. `None` for plain floats."""
    if scales is None and factor is None:
        return None
    dtypes = tuple(getattr(each, "dtype", None) for each in (codes, scales, factor))
    for kind in FORMATS.values():
        if kind.dtypes == dtypes:
            return kind
    raise TypeError(
        f"table.codes, table.scales and table.factor must have the dtypes of a format, but got {dtypes}. A quantised "
        "table can't be cast or averaged: do that before quantize_table."
    )


def _read(dtype: torch.dtype, held: Tensor) -> Tensor:
    """Looking bytes up is five times as fast as the CPU's own conversion, and needs no FP8 support of a device."""
    if dtype not in _VALUES_OF_BYTES:
        return held.float()
    traced = torch.compiler.is_compiling() or torch_private.is_transformed() or torch_private.is_intercepted()
    return F.embedding(held.byte().int(), (_values_of_bytes if traced else _kept_values)(dtype, held.device)).flatten(1)


def _values_of_bytes(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(_VALUES_OF_BYTES[dtype], dtype=torch.float32, device=device)


_kept_values = functools.cache(_values_of_bytes)


def _round(dtype: torch.dtype, values: Tensor) -> Tensor:
    """What `_read` reads. A code is the nearest; a scale of E8M0 is the least normal one that is no smaller."""
    if dtype is E8M0:
        return ((values.view(torch.int32) + (2**23 - 1)) >> 23).clamp(min=1).byte()
    if dtype is E2M1:
        steps = values.new_tensor(_E2M1[:8])
        codes = (torch.bucketize(values.abs(), (steps[1:] + steps[:-1]) / 2, out_int32=True) + 8 * (values < 0)).byte()
        return codes[:, 0::2] + 16 * codes[:, 1::2]
    if dtype not in _MOST:
        return values.clamp(min=_TINY).to(dtype)
    values = values.clamp(-_MOST[dtype], _MOST[dtype])
    return values.to(E4M3).view(torch.uint8) if dtype is E4M3 else values.round().to(dtype)
