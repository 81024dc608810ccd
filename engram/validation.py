"""Argument checks. They read metadata only, so that real and fake calls share them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MAX_HIDDEN_SIZE = 65_536
MAX_HC_MULT = 16
MAX_KERNEL_SIZE = 8
MAX_DILATION = 8
MAX_CORES = 65_535  # Ascend's largest grid
_FLOATS = {torch.bfloat16, torch.float16, torch.float32, torch.float64}
FP32_LEAST, FP32_MOST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


def check_count(name: str, count: Any, most: int, least: int = 1) -> None:
    if isinstance(count, bool) or not isinstance(count, int | torch.SymInt):
        raise TypeError(f"{name} must be an int, but got {count!r}")
    if not least <= count <= most:
        raise ValueError(f"{name} must be from {least} to {most}, but got {count}")


def check_num_cores(name: str, count: Any) -> None:
    check_count(name, count, MAX_CORES)


def check_flags(**flags: Any) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be a bool, but got {flag!r}")


def check_eps(eps: Any) -> None:
    _check_number("eps", eps)
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and at least 0, but got {eps}")


def check_clamp(clamp_value: Any) -> None:
    _check_number("clamp_value", clamp_value)
    if not FP32_LEAST <= clamp_value < math.inf:
        raise ValueError(f"clamp_value must be finite and above 0 in fp32, but got {clamp_value}")


def check_fit_fp32(**numbers: float) -> None:
    """The kernels would take any other as 0 or infinity. The ops don't ask this: saved programs call them."""
    for name, number in numbers.items():
        if number != 0 and not FP32_LEAST <= number <= FP32_MOST:
            raise ValueError(f"{name} must fit in fp32, from {FP32_LEAST:.2e} to {FP32_MOST:.2e}, but got {number}")


def _check_number(name: str, number: Any) -> None:
    if type(number) is not float and (isinstance(number, bool) or not isinstance(number, int | float | torch.SymFloat)):
        raise TypeError(f"{name} must be a float, but got {number!r}")


def check_tensor(name: str, tensor: Any, device: torch.device | None = None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, but got {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, but got a nested or sparse one ({tensor.layout})")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device} like the other tensors, but is on {tensor.device}")


def check_float_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in _FLOATS:
        raise TypeError(f"{name} must be bfloat16, float16, float32 or float64, but got {dtype}")


def check_floats(name: str, tensor: Any, device: torch.device | None = None) -> None:
    check_tensor(name, tensor, device)
    check_float_dtype(name, tensor.dtype)
    if tensor.dtype is torch.float64 and not (tensor.is_cpu or tensor.is_meta):
        raise TypeError(f"{name} must be bfloat16, float16 or float32 on {tensor.device}, but got {tensor.dtype}")


def check_shape(name: str, tensor: Tensor, *accepted: Sequence[int]) -> None:
    for shape in accepted:
        # Ranks first: comparing sizes of unlike axes would leave needless guards in a compiled graph.
        if tensor.dim() == len(shape) and tensor.shape == shape:
            return
    expected = " or ".join([str(list(shape)) for shape in accepted])
    raise ValueError(f"{name} must have the shape {expected}, but got {list(tensor.shape)}")


def check_exactly(name: str, tensor: Any, device: torch.device, dtype: torch.dtype, *shapes: Sequence[int]) -> None:
    check_tensor(name, tensor, device)
    if tensor.dtype is not dtype:
        raise TypeError(f"{name} must be {dtype}, but got {tensor.dtype}")
    check_shape(name, tensor, *shapes)


def check_weights(weight: Any, weight_embed: Any, device: torch.device | None = None) -> None:
    """`weight` is the fused weight unless `weight_embed` is given."""
    name = "weight_fused" if weight_embed is None else "weight_hidden"
    check_floats(name, weight, device)
    shape = weight.shape
    if len(shape) != 2 or not (1 <= shape[0] <= MAX_HC_MULT and 1 <= shape[1] <= MAX_HIDDEN_SIZE):
        raise ValueError(
            f"{name} must be [hc_mult, hidden_size], with hc_mult from 1 to {MAX_HC_MULT} and hidden_size from 1 to "
            f"{MAX_HIDDEN_SIZE}, but got {list(shape)}"
        )
    if weight_embed is not None:
        check_floats("weight_embed", weight_embed, weight.device)
        check_shape("weight_embed", weight_embed, shape)


def check_conv_weights(norm_weight: Any, conv_weight: Any, streams: Sequence[int], device: torch.device) -> None:
    check_floats("norm_weight", norm_weight, device)
    check_shape("norm_weight", norm_weight, streams)
    check_floats("conv_weight", conv_weight, device)
    check_shape("conv_weight", conv_weight, (streams[0] * streams[1], 1, *conv_weight.shape[-1:]))
    check_count("the kernel size", conv_weight.shape[2], MAX_KERNEL_SIZE)


def check_segment(segment: Any, shape: Sequence[int], device: torch.device) -> None:
    if segment is not None:
        check_tensor("segment", segment, device)
        check_shape("segment", segment, shape)
        if segment.is_floating_point() or segment.is_complex():
            raise TypeError(f"segment must hold integers, but got {segment.dtype}")


def check_mask_values(mask: Tensor | None) -> None:
    """An additive mask (0 and -inf) would be read inside out. Looking costs a sync anywhere but on the CPU."""
    if mask is not None and mask.dtype is not torch.bool and mask.is_cpu:
        stray = mask[(mask != 0) & (mask != 1)]
        if stray.numel():
            raise ValueError(f"token_mask must be bool or hold only 0 and 1, but holds {stray[0].item()}")


def check_writable(name: str, tensor: Tensor) -> None:
    """Each axis must step past all that the finer ones cover."""
    if tensor.is_contiguous():
        return
    axes = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    for i, (_, step) in enumerate(axes):
        if step <= sum([(size - 1) * stride for j, (size, stride) in enumerate(axes) if j != i and stride <= step]):
            raise ValueError(
                f"{name} is written in place, so its elements must not overlap, but got the shape "
                f"{list(tensor.shape)} with strides {list(tensor.stride())}"
            )
