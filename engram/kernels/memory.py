"""Allocation of kernel outputs."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


def advise_huge_pages(tensor: Tensor) -> Tensor:
    """Ask Linux to back a fresh CPU tensor with huge pages: 4 KB page faults cost more than the kernel."""
    if tensor.nbytes >= 2 * _HUGE_PAGE and _madvise is not None and tensor.is_cpu:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        _madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor


def empty_like(tensor: Tensor) -> Tensor:
    """Contiguous, whatever the strides of `tensor`."""
    return advise_huge_pages(torch.empty_like(tensor, memory_format=torch.contiguous_format))


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return advise_huge_pages(like.new_empty(shape, dtype=dtype))
