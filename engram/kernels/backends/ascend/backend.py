"""Builds the Ascend kernels, and launches them on torch_npu's current stream."""

import contextlib
import ctypes
import functools
import importlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from engram.kernels.backends import cache
from engram.kernels.backends.ascend import bisheng
from engram.kernels.backends.ascend.limits import UNIFIED_BUFFER_BYTES
from engram.kernels.backends.interface import Build, Kernel, KernelUnavailableError, NativeKernel
from engram.kernels.contract import FLOAT, Grid, Spec
from engram.kernels.registry import declaration_of

_ASCEND_950 = 260  # in torch_npu's numbering of chips


class Lowered(NamedTuple):
    source: str
    buffer_bytes: int


class AscendBackend:
    name = "ascend"
    checks_first_use = True

    def count_cores(self, device: torch.device) -> int:
        return _count_vector_cores(device)

    def is_capturing(self, device: torch.device) -> bool:
        npu = _import_torch_npu().npu
        with npu.device(device):
            return npu.is_current_stream_capturing()

    def load(self, spec: Spec, device: torch.device) -> Kernel:
        run = self.open_library(spec, device).engram_launch
        run.argtypes = _argument_types(spec)
        cores = self.count_cores(device)

        def launch(scalars: Any, blocks: int, addresses: Sequence[int]) -> None:
            with self.current_stream(device) as stream:
                error = run(*addresses, *scalars, blocks, stream)
            if error:
                raise KernelUnavailableError(
                    f"the launch of {spec} on {device} failed with ACL error {error}. CANN's log has the details."
                )

        return NativeKernel(
            lambda scalars: functools.partial(launch, scalars, _count_blocks(spec.grid(scalars), cores))
        )

    def build(self, spec: Spec, target: str) -> Build:
        source, buffer_bytes = lower(spec)
        usage = f"{buffer_bytes / 1024:.0f} of {UNIFIED_BUFFER_BYTES // 1024} KiB of unified buffer"
        if bisheng.find() is None:
            return Build(source, ".asc", f"lowered, with {usage}; not compiled: {bisheng.NOT_FOUND}")
        bisheng.compile_library(_name(spec), source)
        return Build(source, ".asc", f"compiled for {bisheng.architecture()}, with {usage}")

    def open_library(self, spec: Spec, device: torch.device) -> ctypes.CDLL:
        if _import_torch_npu()._C._npu_get_soc_version() < _ASCEND_950:
            raise KernelUnavailableError(f"the kernels need an Ascend 950, and {device} is an earlier model.")
        library = bisheng.compile_library(_name(spec), lower(spec).source)
        try:
            with self.current_stream(device):
                return ctypes.CDLL(str(library))
        except OSError as error:
            raise KernelUnavailableError(f"can't load {library}: {error}. Source CANN's set_env.sh.") from error

    @contextlib.contextmanager
    def current_stream(self, device: torch.device) -> Iterator[int]:
        """Make `device` current, and give the handle of its current stream."""
        torch_npu = _import_torch_npu()
        # Even where it seems current: a new thread reports device 0 before it has a context.
        with torch_npu.npu.device(device):
            # torch_npu queues its launches for another thread. This accessor waits until they have reached the stream
            # (not for the device), so the kernel comes after the ops that make its inputs. The "NoWait" one doesn't.
            yield torch_npu._C._npu_getCurrentRawStream(device.index)


def lower(spec: Spec) -> Lowered:
    """The kernel's AscendC, through the disk cache."""
    if torch.float64 in vars(spec).values():
        raise KernelUnavailableError("Ascend's vector cores have no float64. Use float32.")

    def lower_into(entry: Path) -> None:
        try:
            from engram.kernels.backends.ascend import lowering  # imports TileLang, which a warm cache doesn't need

            lowered = lowering.lower(declaration_of(spec).programs[AscendBackend.name].resolve()(spec))
        except Exception as error:
            raise KernelUnavailableError(f"can't lower {spec} for Ascend: {error}. Please report this.") from error
        (entry / "lowered.json").write_text(json.dumps(lowered))

    entry = cache.fetch("ascend", _name(spec), repr(spec), "", lower_into)
    return Lowered(*json.loads((entry / "lowered.json").read_text()))


def _name(spec: Spec) -> str:
    return f"{declaration_of(spec).name}-ascend"


def _argument_types(spec: Spec) -> list[Any]:
    kinds = [ctypes.c_float if kind is FLOAT else ctypes.c_int64 for kind in spec.scalar_kinds.values()]
    return [*[ctypes.c_void_p] * len(spec.operands()), *kinds, ctypes.c_int32, ctypes.c_void_p]


def _count_blocks(grid: Grid, cores: int) -> int:
    """At most one block for each core. With more workers than that, a block does the work of several."""
    blocks = min(grid.workers or cores, cores)
    return blocks if grid.idle_workers_write else min(blocks, grid.items)


@functools.cache
def _import_torch_npu() -> Any:
    try:
        return importlib.import_module("torch_npu")
    except ImportError as error:
        raise KernelUnavailableError(f"can't import torch_npu ({error}). Install `engram-gate[npu]`.") from error


@functools.cache
def _count_vector_cores(device: torch.device) -> int:
    return _import_torch_npu().npu.get_device_properties(device).vector_core_num


BACKEND = AscendBackend()
