"""Stochastic rounding to 16 bits: up or down at random, so that the expected result is the exact value.

The noise is a hash of the step, the row's number in the whole table, and the column. So it needs no state, and is the
same on every device, replica and sharding. With all arithmetic modulo 2³²:

    key = scramble(scramble(scramble(step) + row // 2³²) + row)
    noise = scramble(key + column · STRIDE)

The noise's top bits are added to those of the fp32 value that 16 bits can't hold, which are then cut off.
"""

import torch
from torch import Tensor

STRIDE = 0x61C88647  # 2³² over the golden ratio squared. These are odd, and below 2³¹, so products fit int64.
MULTIPLIERS = 0x21F0AAAD, 0x735A2D97
LOST_BITS = {torch.bfloat16: 16, torch.float16: 13}
# Below its smallest normal number, fp16 is spaced as in the binade above. bf16's subnormals are fp32's own.
SUBNORMAL_BELOW = {torch.bfloat16: 0.0, torch.float16: 2.0**-14}

_WORD = 2**32 - 1


def _scramble(word: Tensor) -> Tensor:
    word = word & _WORD
    for multiplier in MULTIPLIERS:
        word = (word ^ word >> 15) * multiplier & _WORD
    return word


def noise(step: Tensor, rows: Tensor, width: int) -> Tensor:
    """`[rows, width]` of 32 bits, in int64."""
    key = _scramble(_scramble(_scramble(step) + (rows >> 32)) + rows)
    return _scramble(key[:, None] + torch.arange(width, device=rows.device) * STRIDE)


def round_randomly(values: Tensor, noise: Tensor, dtype: torch.dtype) -> Tensor:
    lost, smallest = LOST_BITS[dtype], SUBNORMAL_BELOW[dtype]
    size = values.abs()
    lift = (size < smallest).float() * smallest
    bits = (size + lift).view(torch.int32) + (noise >> 32 - lost).int() >> lost << lost
    return torch.where(values.isnan(), values, (bits.view(torch.float32) - lift).copysign(values)).to(dtype)
