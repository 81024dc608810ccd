"""Builds the Ascend kernels with CANN's `bisheng`, and launches them on torch_npu's current stream."""

import contextlib
import ctypes
import functools
import importlib
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from engram.kernels import cache
from engram.kernels.ascend.limits import MOST_BLOCKS
from engram.kernels.backend import Build, Kernel, KernelUnavailableError
from engram.kernels.contracts import Spec

_SOURCE, _LIBRARY = "kernel.asc", "kernel.so"
_ASCEND_950 = 260  # in torch_npu's numbering of chips
_NO_COMPILER = "CANN's bisheng compiler was not found. Source CANN's set_env.sh, or set BISHENG_HOME."


class AscendBackend:
    checks_first_use = True

    def count_cores(self, device: torch.device) -> int:
        return _count_vector_cores(device)

    def is_capturing(self, device: torch.device) -> bool:
        npu = _import_torch_npu().npu
        with npu.device(device):
            return npu.is_current_stream_capturing()

    def load(self, spec: Spec, device: torch.device) -> Kernel:
        launch = self.open_library(spec, device).engram_launch
        cores = self.count_cores(device)

        def kernel(tensors: Any, scalars: Any) -> None:
            if launch.argtypes is None:
                launch.argtypes = _argument_types(tensors, scalars)
            pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
            with self.current_stream(device) as stream:
                error = launch(*pointers, *scalars, _count_blocks(tensors, scalars, cores), stream)
            if error:
                raise RuntimeError(f"the launch of {spec} on {device} failed with ACL error {error}.")

        return kernel

    def build(self, spec: Spec, target: str) -> Build:
        source = self.source(spec)
        if _find_compiler() is None:
            return Build(source, ".asc", f"lowered, and within the unified buffer; not compiled: {_NO_COMPILER}")
        _compile(spec, source)
        return Build(source, ".asc", f"compiled for {_architecture()}")

    def source(self, spec: Spec) -> str:
        if torch.float64 in vars(spec).values():
            raise KernelUnavailableError("Ascend's vector cores have no float64. Use float32.")

        def lower(entry: Path) -> None:
            from engram.kernels.ascend import lowering  # imports TileLang, which a warm cache doesn't need

            (entry / _SOURCE).write_text(lowering.lower(spec))

        return (cache.fetch("ascend", f"ascend-{type(spec).__name__}", repr(spec), "", lower) / _SOURCE).read_text()

    def open_library(self, spec: Spec, device: torch.device) -> ctypes.CDLL:
        if _import_torch_npu()._C._npu_get_soc_version() < _ASCEND_950:
            raise KernelUnavailableError(f"the kernels need an Ascend 950, and {device} is an earlier model.")
        library = _compile(spec, self.source(spec))
        try:
            with self.current_stream(device):
                return ctypes.CDLL(str(library))
        except OSError as error:
            raise KernelUnavailableError(f"can't load {library}: {error}. Source CANN's set_env.sh.") from error

    @contextlib.contextmanager
    def current_stream(self, device: torch.device) -> Iterator[int]:
        """Make `device` current, and give the handle of its current stream."""
        torch_npu = _import_torch_npu()
        is_current = torch_npu.npu.current_device() == device.index
        with contextlib.nullcontext() if is_current else torch_npu.npu.device(device):
            # torch_npu queues its launches for another thread. This accessor waits until they have reached the stream
            # (not for the device), so the kernel comes after the ops that make its inputs. The "NoWait" one doesn't.
            yield torch_npu._C._npu_getCurrentRawStream(torch_npu.npu.current_device())


def _argument_types(tensors: Any, scalars: Any) -> list[Any]:
    kinds = [ctypes.c_int64 if kind is int else ctypes.c_float for kind in type(scalars).__annotations__.values()]
    return [*[ctypes.c_void_p] * len(tensors), *kinds, ctypes.c_int32, ctypes.c_void_p]


def _count_blocks(tensors: Any, scalars: Any, cores: int) -> int:
    blocks = min(getattr(scalars, "workers", cores), MOST_BLOCKS)
    # A worker without tokens has nothing to do, unless it has a partial to clear.
    return blocks if hasattr(tensors, "partial") else min(blocks, getattr(scalars, "tokens", blocks))


@functools.cache
def _import_torch_npu() -> Any:
    try:
        return importlib.import_module("torch_npu")
    except ImportError as error:
        raise KernelUnavailableError(f"can't import torch_npu ({error}). Install `engram-gate[npu]`.") from error


@functools.cache
def _count_vector_cores(device: torch.device) -> int:
    return _import_torch_npu().npu.get_device_properties(device).vector_core_num


def _architecture() -> str:
    return os.environ.get("ASCEND_NPU_ARCH") or "dav-3510"


def _find_compiler() -> str | None:
    home = os.environ.get("BISHENG_HOME")
    return (home and shutil.which("bisheng", path=os.path.join(home, "bin"))) or shutil.which("bisheng")


@functools.cache
def _compiler_version(compiler: str) -> str:
    return _run([compiler, "--version"]).strip().partition("\n")[0]


def _run(command: list[str], folder: Path | None = None) -> str:
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise KernelUnavailableError(f"can't run {command[0]}: {error}. Check the CANN installation.") from error
    if result.returncode:
        raise KernelUnavailableError(
            f"bisheng failed. It must come from a CANN release for the Ascend 950.\n{result.stderr[-4000:]}"
        )
    return result.stdout + result.stderr


def _compile(spec: Spec, source: str) -> Path:
    compiler = _find_compiler()

    def compile_into(entry: Path) -> None:
        if compiler is None:
            raise KernelUnavailableError(_NO_COMPILER)
        from tilelang.contrib.bisheng import get_bisheng_compile_options
        from tilelang.env import TILELANG_TEMPLATE_PATH

        (entry / _SOURCE).write_text(source)
        options = [*get_bisheng_compile_options(_architecture()), f"-I{TILELANG_TEMPLATE_PATH}"]
        _run([compiler, *options, "-Wl,--no-mmap-output-file", "--shared", _SOURCE, "-o", _LIBRARY], entry)

    version = compiler and _compiler_version(compiler)
    inputs = source + _architecture() + platform.machine()
    return cache.fetch("ascend", f"ascend-{type(spec).__name__}-library", inputs, version, compile_into) / _LIBRARY


BACKEND = AscendBackend()
