"""The CUDA back end: cached cubins, launched through the driver. A warm start needs neither TileLang nor nvcc."""

import ctypes
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from engram.kernels.backend import Backend, Build, Kernel, KernelUnavailableError
from engram.kernels.contracts import Spec
from engram.kernels.cuda import binaries, nvcc
from engram.kernels.cuda.driver import DriverError, Function, Gpu, Module, open_driver
from engram.kernels.cuda.plan import VECTOR_BYTES
from engram.kernels.cuda.signatures import Signature, Variant, signature_of

READ_ONE_AT_A_TIME = {"mask", "dot", "gate", "rstd_x", "rstd_k", "rstd", "segment"}
_STRIDE_SUFFIXES = ("_outer", "_inner", "_stream", "_offset", "_token")


class CudaBackend:
    checks_first_use = True

    def __init__(self, compiler: binaries.Compiler, open_driver: Callable[[], ctypes.CDLL]) -> None:
        self.compiler = compiler
        self._open_driver = open_driver
        self._gpus: dict[int, Gpu] = {}

    def device_index(self, device: torch.device) -> int:
        return torch.cuda.current_device() if device.index is None else device.index

    def current_stream(self, index: int) -> int:
        # As Inductor does: `torch.cuda.current_stream` builds an object, which takes longer than the launch.
        return torch._C._cuda_getCurrentRawStream(index)

    def read_cubin(self, entry: Path) -> bytes:
        return (entry / binaries.BINARY).read_bytes()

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
            module = Module(gpu, self.read_cubin(entry))
            return _Launcher(signature_of(spec), module, binaries.variants(entry), lambda: self.current_stream(index))
        except DriverError as error:
            raise KernelUnavailableError(
                f"the driver refused the kernel in {entry} ({error}). "
                "Update the driver, or set CUDA_HOME to a toolkit that is no newer than it."
            ) from error

    def build(self, spec: Spec, target: str) -> Build:
        if self.compiler.version is None:
            return Build(binaries.generate(spec, target)[0], ".cu", f"lowered; not compiled: {nvcc.MISSING}")
        entry = binaries.fetch(spec, target, self.compiler)
        used = nvcc.resources(entry)
        variants = binaries.variants(entry)[::-1]
        registers = " and ".join(str(used[variant.name].registers) for variant in variants)
        return Build(
            (entry / binaries.SOURCE).read_text(),
            ".cu",
            f"compiled for {target}: {variants[0].threads} threads, "
            f"{registers} registers{' (aligned and unaligned)' if len(variants) > 1 else ''}, "
            f"{sum(each.spill_bytes for each in used.values())} bytes spilled, "
            f"{variants[0].shared_bytes} bytes of shared memory",
        )

    def _gpu(self, index: int) -> Gpu:
        if index not in self._gpus:
            try:
                self._gpus[index] = Gpu(self._open_driver(), index)
            except DriverError as error:
                raise KernelUnavailableError(f"can't open GPU {index} ({error}). Check `nvidia-smi`.") from error
        return self._gpus[index]


class _Launcher:
    """Picks the variant that a call's alignment allows, and passes it the arguments in its own order."""

    def __init__(
        self, signature: Signature, module: Module, variants: list[Variant], current_stream: Callable[[], int]
    ) -> None:
        names = [*signature.tensors, *signature.scalars]
        formats = dict.fromkeys(signature.tensors, "Q")
        formats |= {name: "f" if kind is float else "q" for name, kind in signature.scalars.items()}

        def prepare(variant: Variant) -> tuple[Function, Callable[[list[Any]], Any]]:
            layout = "".join(formats[name] for name in variant.parameters)
            function = Function(module, variant.name, layout, variant.threads, variant.shared_bytes)
            return function, operator.itemgetter(*map(names.index, variant.parameters))

        self._general, self._fastest = prepare(variants[0]), prepare(variants[-1])
        self._stride_multiple = variants[-1].stride_multiple
        self._addresses = [names.index(name) for name in signature.tensors if name not in READ_ONE_AT_A_TIME]
        self._strides = [names.index(name) for name in signature.scalars if name.endswith(_STRIDE_SUFFIXES)]
        self._block_columns = signature.block_columns
        self._current_stream = current_stream

    def __call__(self, tensors: Any, scalars: Any) -> None:
        values = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        values += scalars
        address_bits = stride_bits = 0
        for position in self._addresses:
            address_bits |= values[position]
        for position in self._strides:
            stride_bits |= values[position]
        misaligned = address_bits % VECTOR_BYTES or stride_bits % self._stride_multiple
        function, in_order = self._general if misaligned else self._fastest
        blocks = -(-scalars.size // self._block_columns) if self._block_columns else scalars.workers
        function.launch(blocks, self._current_stream(), in_order(values))


BACKEND: Backend = CudaBackend(nvcc.Nvcc(), open_driver)
