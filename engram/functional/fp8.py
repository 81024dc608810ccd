"""DeepSeek-V4.1's FP8: E4M3 values, with one power-of-two multiplier (E8M0) per block of 32."""

import functools

import torch
from torch import Tensor

BLOCK = 32


def scale_key(weight_key: str) -> str:
    """Where a checkpoint keeps a weight's multipliers."""
    return weight_key.removesuffix("weight") + "scale"


def count_blocks(size: int) -> int:
    return -(-size // BLOCK)


def decode_rows(values: Tensor, scales: Tensor) -> Tensor:
    """`values` `[rows, width]` times `scales` `[rows, width / 32]`, in bf16, which holds such products exactly."""
    multipliers = _to_bfloat16(scales).repeat_interleave(BLOCK, dim=1)[:, : values.shape[1]]
    return _to_bfloat16(values).mul_(multipliers)


def _to_bfloat16(codes: Tensor) -> Tensor:
    # Looking up all 256 codes is five times as fast as the CPU's own conversion.
    index = codes.view(torch.uint8).flatten().int()
    return _every_code(codes.dtype, codes.device).index_select(0, index).view(codes.shape)


@functools.cache
def _every_code(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).bfloat16().to(device)
