"""Allocation of kernel outputs. Large CPU tensors get huge pages: 4 KB page faults would cost more than the kernel."""

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_LEAST_ADVISED_BYTES = 4 << 20  # holds a whole huge page wherever it starts
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


def is_large(size_in_bytes: int) -> bool:
    """Whether a CPU tensor of this size would get huge pages."""
    return size_in_bytes >= _LEAST_ADVISED_BYTES


def advise_huge_pages(tensor: Tensor) -> Tensor:
    """For a tensor whose memory has not been touched yet."""
    if tensor.nbytes >= _LEAST_ADVISED_BYTES and _madvise is not None and tensor.is_cpu:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        _madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return advise_huge_pages(like.new_empty(shape, dtype=dtype))


def allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """`empty`, with all that can be decided ahead."""
    allocate = functools.partial(torch.empty, size=tuple(shape), dtype=dtype, device=device)
    if math.prod(shape) * dtype.itemsize < _LEAST_ADVISED_BYTES:
        return allocate
    return lambda: advise_huge_pages(allocate())
