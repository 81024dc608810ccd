"""The user's settings: which back end runs, and on how many workers."""

import os
from collections.abc import Callable

import torch

from engram import torch_private, validation
from engram.kernels.backends import devices
from engram.kernels.backends.interface import KernelUnavailableError

_BACKENDS = ("auto", "tilelang", "reference")

# A module global, because torch.compile guards those and would miss an environment variable.
_num_cores: int | None = None


def backend() -> str:
    chosen = os.environ.get("ENGRAM_BACKEND") or "auto"
    if chosen not in _BACKENDS:
        raise ValueError(f"ENGRAM_BACKEND must be one of {', '.join(_BACKENDS)}, but got {chosen!r}")
    return chosen


def set_num_cores(n: int | None) -> None:
    """Set the number of workers, each of which sums one partial of the weight gradients.

    `None` restores the device's default: `torch.get_num_threads()` on the CPU. Weight gradients have the same bits
    from run to run at a given count; nothing else depends on it.
    """
    global _num_cores
    if n is not None:
        validation.check_num_cores("n", n)
    _num_cores = n


def num_cores(device: torch.device, fill_gpu: Callable[..., int] | None = None, *tensors: torch.Tensor) -> int:
    """The user's count, or else one for each core. On CUDA that is `fill_gpu(sms, *tensors)`, if it is given."""
    if _num_cores is not None:
        return _num_cores
    cores, are_sms = _count_cores(device)
    return fill_gpu(cores, *tensors) if are_sms and fill_gpu is not None else cores


@torch_private.constant_when_compiling
def _count_cores(device: torch.device) -> tuple[int, bool]:
    try:
        backend = devices.backend_for(devices.type_of(device))
        return backend.count_cores(device), backend.name == "cuda"
    except KernelUnavailableError:
        return 1, False


def _read_environment() -> None:
    if text := os.environ.get("ENGRAM_NUM_CORES", "").strip():
        if not text.isdecimal():
            most = validation.MAX_CORES
            raise ValueError(f"ENGRAM_NUM_CORES must be a whole number from 1 to {most}, but got {text!r}")
        validation.check_num_cores("ENGRAM_NUM_CORES", int(text))
        set_num_cores(int(text))


_read_environment()
