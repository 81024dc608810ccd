"""The one place where a device or a build target is mapped to its back end."""

import functools
import importlib
from typing import NamedTuple

import torch

from engram.kernels.backends.interface import Backend, KernelUnavailableError

TARGETS = {"cpu": "cpu", "ascend": "npu", "sm_80": "cuda", "sm_90a": "cuda", "sm_100a": "cuda"}


class Traits(NamedTuple):
    """What the rest of the package may ask of a type of device, without loading its back end."""

    backend: str | None = None
    has_queue: bool = True  # reading a value waits for all the work that the device has been given
    has_assert: bool = True  # torch_npu has no `_assert_async`: it would run the CPU's, after a blocking copy
    captures_first_run: bool = False  # `npugraph_ex` captures a compiled graph with no warm-up
    reads_pinned_memory: bool = False


TRAITS = {
    "cpu": Traits("cpu", has_queue=False),
    "cuda": Traits("cuda", reads_pinned_memory=True),
    "npu": Traits("ascend", has_assert=False, captures_first_run=True),
}
_OTHERS = Traits()

# By device type, filled on first use so that importing `engram` touches no device.
backends: dict[str, Backend] = {}


@functools.cache
def type_of(device: torch.device) -> str:
    """`device.type` formats a new string each time, which shows in a decoding step."""
    return device.type


def traits(device: torch.device) -> Traits:
    return TRAITS.get(device.type, _OTHERS)


def backend_for(device_type: str) -> Backend:
    if device_type not in backends:
        if device_type not in TRAITS or (device_type == "cuda" and torch.version.hip):
            raise KernelUnavailableError(
                f"there are no kernels for this {device_type!r} device. Use a CPU, an NVIDIA GPU or an Ascend NPU."
            )
        module = importlib.import_module(f"engram.kernels.backends.{TRAITS[device_type].backend}.backend")
        backends[device_type] = module.BACKEND
    return backends[device_type]


def count_sms(device: torch.device) -> int:
    """Zero unless the CUDA back end serves this device."""
    try:
        backend = backend_for(type_of(device))
        return backend.count_cores(device) if backend.name == "cuda" else 0
    except KernelUnavailableError:
        return 0


def is_capturing(device: torch.device) -> bool:
    """Whether the device is recording a graph."""
    ask = getattr(getattr(torch, type_of(device), None), "is_current_stream_capturing", None)
    return ask is not None and ask()
