"""Compiles with NVRTC, which torch's CUDA wheels bring, and reads what it reports."""

import functools
import importlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from engram.kernels.backends.interface import KernelUnavailableError

MISSING = "NVRTC or cuda-bindings was not found. In a clone of engram-gate, run: pip install '.[cuda]'"
# The programs place their own fused multiply-adds: see `language.fma`.
_FLAGS: tuple[str, ...] = ("-std=c++17", "--fmad=false", "--ptxas-options=-v", "-w")
# Division and roots to two units in the last place. Rounding them exactly would double the scalar work of each row.
_FLAGS += ("--prec-div=false", "--prec-sqrt=false")
_HEADERS = "prelude.h", "portable.h"
_USED = re.compile(r"(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers", re.DOTALL)


class Resources(NamedTuple):
    stack_bytes: int  # arrays that didn't stay in registers, and spills
    spill_bytes: int
    registers: int


class Nvrtc:
    name = "nvrtc"

    @functools.cached_property
    def version(self) -> str | None:
        try:
            return "{1}.{2}".format(*_bindings().nvrtcVersion())
        except (ImportError, RuntimeError):  # the second is for a library that the bindings can't find
            return None

    def compile(self, source: str, binary: Path, target: str) -> None:
        if self.version is None:
            raise KernelUnavailableError(MISSING)
        api, flags = _bindings(), [each.encode() for each in (*_FLAGS, f"-arch={target}")]
        if tuple(api.nvrtcVersion()[1:]) >= (12, 9):
            flags.append(b"--no-cache")  # a hit in the driver's own cache would report no resources
        headers = [Path(__file__).with_name(name).read_bytes() for name in _HEADERS]
        _, program = api.nvrtcCreateProgram(
            source.encode(), b"kernel.cu", len(headers), headers, [name.encode() for name in _HEADERS]
        )
        try:
            (status,) = api.nvrtcCompileProgram(program, len(flags), flags)
            log = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status != api.nvrtcResult.NVRTC_SUCCESS:
                raise KernelUnavailableError(
                    f"NVRTC {self.version} failed for {target}. Install a torch whose CUDA is 12.6 or later, and knows "
                    f"this GPU. It said {status.name}:\n{log[-2000:]}"
                )
            binary.write_bytes(_read(program, "CUBIN"))
            binary.with_suffix(".log").write_text(log, encoding="utf-8")
        finally:
            api.nvrtcDestroyProgram(program)


def resources(binary: Path) -> Resources:
    """What ptxas reported for the kernel in `binary`."""
    (numbers,) = _USED.findall(binary.with_suffix(".log").read_text(encoding="utf-8"))
    return Resources(*map(int, numbers))


def _bindings() -> Any:
    return importlib.import_module("cuda.bindings.nvrtc")


def _read(program: Any, result: str) -> bytes:
    _, size = getattr(_bindings(), f"nvrtcGet{result}Size")(program)
    getattr(_bindings(), f"nvrtcGet{result}")(program, buffer := bytearray(size))
    return bytes(buffer)
