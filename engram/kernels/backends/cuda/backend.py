"""The CUDA back end: cached cubins, launched through the driver. A warm start builds nothing."""

import ctypes
from collections.abc import Callable
from pathlib import Path

import torch

from engram import torch_private
from engram.kernels.backends.cuda import binaries, nvrtc
from engram.kernels.backends.cuda.driver import DriverError, Gpu, Module, open_driver
from engram.kernels.backends.cuda.launcher import as_kernel
from engram.kernels.backends.interface import Backend, Build, Kernel, KernelUnavailableError
from engram.kernels.contract import Spec


class CudaBackend:
    name = "cuda"
    checks_first_use = True

    def __init__(self, compiler: binaries.Compiler, open_driver: Callable[[], ctypes.CDLL]) -> None:
        self.compiler = compiler
        self._open_driver = open_driver
        self._gpus: dict[int, Gpu] = {}

    def device_index(self, device: torch.device) -> int:
        return torch.cuda.current_device() if device.index is None else device.index

    def current_stream(self, index: int) -> int:
        return torch_private.current_cuda_stream(index)

    def read_cubin(self, entry: Path, variant: binaries.Variant) -> bytes:
        return variant.binary(entry).read_bytes()

    def count_cores(self, device: torch.device) -> int:
        return self._gpu(self.device_index(device)).cores

    def is_capturing(self, device: torch.device) -> bool:
        index = self.device_index(device)
        return self._gpu(index).is_capturing(self.current_stream(index))

    def load(self, spec: Spec, device: torch.device) -> Kernel:
        index = self.device_index(device)
        gpu = self._gpu(index)
        entry = binaries.fetch(spec, binaries.target_for(gpu.major, gpu.minor), self.compiler)
        try:
            variants = binaries.variants(entry)
            modules = [Module(gpu, self.read_cubin(entry, variant)) for variant in variants]
            return as_kernel(spec, variants, modules, lambda: self.current_stream(index))
        except DriverError as error:
            raise KernelUnavailableError(
                f"the driver refused the kernel in {entry} ({error}). "
                "Update the driver, or install a torch whose CUDA is no newer than it."
            ) from error

    def build(self, spec: Spec, target: str) -> Build:
        if self.compiler.version is None:
            return Build(binaries.generate(spec)[0], ".cu", f"lowered; not compiled: {nvrtc.MISSING}")
        entry = binaries.fetch(spec, target, self.compiler)
        variants = binaries.variants(entry)
        used = [nvrtc.resources(variant.binary(entry)) for variant in variants]
        registers = ", ".join(str(each.registers) for each in used)
        return Build(
            (entry / binaries.SOURCE).read_text(),
            ".cu",
            f"compiled for {target}: {variants[0].threads} threads, "
            f"{registers} registers{' by variant' if len(variants) > 1 else ''}, "
            f"{sum(each.spill_bytes for each in used)} bytes spilled, "
            f"{variants[0].shared_bytes} bytes of shared memory",
        )

    def _gpu(self, index: int) -> Gpu:
        if index not in self._gpus:
            try:
                self._gpus[index] = Gpu(self._open_driver(), index)
            except DriverError as error:
                raise KernelUnavailableError(f"can't open GPU {index} ({error}). Check `nvidia-smi`.") from error
        return self._gpus[index]


BACKEND: Backend = CudaBackend(nvrtc.Nvrtc(), open_driver)
