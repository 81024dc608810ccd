"""Allocation. A large CPU tensor reuses earlier ones' memory, since page faults would cost more than its kernel."""

import ctypes
import functools
import math
import mmap
import os
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from engram import torch_private
from engram.kernels.backends.cpu import allocator as reusing

_LEAST_LARGE_BYTES = 2 << 20  # a huge page
_PLAIN = Tensor, torch.nn.Parameter
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


def is_large(size_in_bytes: int) -> bool:
    return size_in_bytes >= _LEAST_LARGE_BYTES


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, for a tensor that lasts about a step."""
    if not _is_reused(shape, dtype, device) or (library := reusing.load()) is None:
        return torch.empty(shape, dtype=dtype, device=device)
    storage = torch_private.storage_of_allocator(library.allocator())
    return torch.empty(0, dtype=dtype, device=device).set_(storage).resize_(tuple(shape))


def allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """`empty`, with all that can be decided ahead."""
    if _is_reused(shape, dtype, device):
        return functools.partial(empty, shape, dtype, device)
    return functools.partial(torch.empty, size=tuple(shape), dtype=dtype, device=device)


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype).contiguous()`. A copy that no tracer and no autograd follows goes into reused memory."""
    is_followed = torch.compiler.is_compiling() or torch_private.is_watched() or type(tensor) not in _PLAIN
    if is_followed or (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor.to(dtype).contiguous()
    if tensor.dtype is dtype and tensor.is_contiguous():
        return tensor
    return empty(tensor.shape, dtype, tensor.device).copy_(tensor)


when_emptied: list[Callable[[], None]] = []


def empty_cache() -> None:
    """Give back the CPU memory that is kept for the next step's large tensors, and that of deleted pinned tables."""
    for release in when_emptied:
        release()
    if (library := reusing.loaded()) is not None:
        library.empty_cache()


def advise_huge_pages(tensor: Tensor) -> Tensor:
    """For a lasting tensor whose memory has not been touched yet."""
    if is_large(tensor.nbytes) and _madvise is not None and tensor.is_cpu:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        _madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor


def _is_reused(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> bool:
    if device.type != "cpu" or math.prod(shape) * dtype.itemsize < _LEAST_LARGE_BYTES:
        return False
    return sys.platform == "linux" and os.environ.get("ENGRAM_BACKEND") != "reference"  # which needs no compiler
