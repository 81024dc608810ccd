"""Builds, loads and launches the CPU kernels."""

import ctypes
import dataclasses
import functools
import platform
import struct
from pathlib import Path
from typing import Any

import torch

from engram.kernels import cache, contracts
from engram.kernels.backend import Build, Kernel, KernelUnavailableError
from engram.kernels.contracts import Spec
from engram.kernels.cpu import compiler, threads, tiers


class CpuBackend:
    checks_first_use = False

    def __init__(self, tier: str) -> None:
        self.tier = tier

    def count_cores(self, device: torch.device) -> int:
        return torch.get_num_threads()

    def is_capturing(self, device: torch.device) -> bool:
        return False

    def load(self, spec: Spec, device: torch.device) -> Kernel:
        path = _fetch(spec, self.tier) / "kernel.so"
        try:
            launch = ctypes.CDLL(str(path)).launch
        except OSError as error:
            raise KernelUnavailableError(
                f"{error}. Set ENGRAM_CACHE_DIR to a folder from which libraries may be loaded."
            ) from error
        launch.restype = ctypes.c_bool
        return _bind(spec, launch)

    def build(self, spec: Spec, target: str) -> Build:
        if compiler.identify() is None:
            return Build(_generate(spec), ".cpp", "lowered; not compiled: no C++ compiler was found")
        entries = [_fetch(spec, tier) for tier in tiers.of_this_architecture()]
        source = (entries[0] / "kernel.cpp").read_text()
        return Build(source, ".cpp", f"compiled for {', '.join(tiers.of_this_architecture())}")


def _fields(spec: Spec) -> dict[str, str]:
    """The name and `struct` code of each value that a launch packs."""
    tensors, scalars = contracts.ARGUMENTS[type(spec)]
    fields = dict.fromkeys(tensors._fields, "P")
    fields |= {name: "d" if kind is float else "q" for name, kind in scalars.__annotations__.items()}
    # The elementwise kernels have no `workers` of their own, and take one per thread.
    return fields | dict.fromkeys(("D", "scratch_bytes", "threads", "spare" if "workers" in fields else "workers"), "q")


def _scratch_bytes(spec: Spec) -> int:
    """For each thread."""
    if isinstance(spec, contracts.GateForwardSpec) and spec.weight_dtype:
        return spec.hc_mult * spec.hidden_size * contracts.compute_dtype(spec.dtype, spec.kv_dtype).itemsize
    if isinstance(spec, contracts.ConvBackwardSpec):
        rows = (spec.kernel_size - 1) * spec.dilation + 2
        return rows * spec.hidden_size * contracts.compute_dtype(spec.dtype).itemsize
    return 0


def _refuse_freed(tensor: torch.Tensor) -> int:
    raise ValueError(f"every tensor must have memory, but the storage of one of shape {list(tensor.shape)} was freed")


def _bind(spec: Spec, launch: Any) -> Kernel:
    pack = struct.Struct("P" + "".join(_fields(spec).values())).pack
    width, scratch_bytes = getattr(spec, "hidden_size", 1), _scratch_bytes(spec)
    row = width * getattr(spec, "hc_mult", 1)
    convolution = isinstance(spec, contracts.ConvForwardSpec | contracts.ConvBackwardSpec)

    def kernel(tensors: Any, scalars: Any) -> None:
        items = scalars[0] * scalars.length if convolution else scalars[0]
        team = 1 if items == 1 else threads.count(items * row, min(items, getattr(scalars, "workers", items)))
        pointers = [0 if tensor is None else tensor.data_ptr() or _refuse_freed(tensor) for tensor in tensors]
        if not launch(pack(threads.OPENMP_ADDRESS, *pointers, *scalars, width, scratch_bytes, team, team)):
            raise MemoryError(f"can't allocate {scratch_bytes} bytes of scratch space for each of {team} threads")

    return kernel


@functools.lru_cache(maxsize=1)  # an ahead-of-time build asks once for each tier
def _generate(spec: Spec) -> str:
    try:
        from engram.kernels.cpu import source  # imports tilelang, which a warm start never needs
    except (ImportError, OSError) as error:
        raise KernelUnavailableError(f"can't import tilelang ({error}). Install it again.") from error
    return source.generate(spec, _fields(spec))


def _fetch(spec: Spec, tier: str) -> Path:
    def build(folder: Path) -> None:
        compiler.require()
        (folder / "kernel.cpp").write_text(_generate(spec))
        compiler.compile_library(folder / "kernel.cpp", folder / "kernel.so", tier)

    # The width is a run-time argument, so one build serves them all.
    fixed = {name: value for name, value in dataclasses.asdict(spec).items() if name != "hidden_size"}
    inputs = repr((fixed, compiler.flags(tier), platform.system(), platform.machine(), platform.libc_ver()))
    return cache.fetch("cpu", f"{type(spec).__name__}-{tier}", inputs, compiler.identify(), build)


BACKEND = CpuBackend(tiers.best())
