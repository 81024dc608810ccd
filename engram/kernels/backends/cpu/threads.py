"""How many threads a launch uses, and the OpenMP runtime that it borrows from PyTorch."""

import ctypes
import os

import torch

from engram import torch_private
from engram.kernels import IMPORTING_PROCESS

# Below this many elements a thread costs more to wake than it saves.
_ELEMENTS_PER_THREAD = 1 << 15


def _find_openmp() -> ctypes.Array[ctypes.c_void_p] | None:
    """The entry points in `team.h`. A library's handle also finds the symbols of its dependencies."""
    try:
        library = ctypes.CDLL(torch_private.LIBRARY)
        entries = [library.GOMP_parallel, library.omp_get_thread_num, library.omp_get_num_threads]
    except (OSError, AttributeError):
        return None
    return (ctypes.c_void_p * 3)(*(ctypes.cast(entry, ctypes.c_void_p) for entry in entries))


_openmp = _find_openmp()
OPENMP_ADDRESS = 0 if _openmp is None else ctypes.addressof(_openmp)


def worth_waking(elements: int, workers: int) -> int:
    return max(min(elements // _ELEMENTS_PER_THREAD, workers), 1)


def count(most: int) -> int:
    # A forked child inherits OpenMP's pool without its threads, and would wait for them for ever.
    return 1 if _openmp is None or os.getpid() != IMPORTING_PROCESS else min(most, torch.get_num_threads())
