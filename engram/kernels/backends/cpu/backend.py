"""Builds, loads and launches the CPU kernels."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch

from engram.kernels.backends import cache
from engram.kernels.backends.cpu import compiler, threads, tiers
from engram.kernels.backends.interface import Build, Kernel, KernelUnavailableError, Launch, NativeKernel
from engram.kernels.contract import FLOAT, Spec
from engram.kernels.declaration import CpuProgram
from engram.kernels.registry import declaration_of


class CpuBackend:
    name = "cpu"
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
        return _as_kernel(spec, launch)

    def build(self, spec: Spec, target: str) -> Build:
        cache.require_tilelang()
        if compiler.identify() is None:
            return Build(_generate(spec), ".cpp", "lowered; not compiled: no C++ compiler was found")
        entries = [_fetch(spec, tier) for tier in tiers.of_this_architecture()]
        source = (entries[0] / "kernel.cpp").read_text()
        return Build(source, ".cpp", f"compiled for {', '.join(tiers.of_this_architecture())}")


def _program(spec: Spec) -> CpuProgram:
    return cast(CpuProgram, declaration_of(spec).programs[CpuBackend.name])


def _fields(spec: Spec) -> dict[str, str]:
    """The name and `struct` code of each value that a launch packs after `team.h`'s own."""
    scalars = {name: "d" if kind is FLOAT else "q" for name, kind in spec.scalar_kinds.items()}
    return dict.fromkeys(spec.operands(), "P") | scalars | dict.fromkeys(_program(spec).late, "q")


def _as_kernel(spec: Spec, run: Any) -> Kernel:
    codes, count, program = "".join(_fields(spec).values()), len(spec.operands()), _program(spec)
    pack_start, pack_end = struct.Struct("Pqqq" + codes[:count]).pack, struct.Struct(codes[count:]).pack
    late, scratch_bytes = [getattr(spec, field) for field in program.late.values()], program.scratch_bytes(spec)

    def bind(scalars: Any) -> Launch:
        items, item_size, workers, _ = spec.grid(scalars)
        most, end = threads.worth_waking(items * item_size, min(items, workers or items)), pack_end(*scalars, *late)

        def launch(addresses: Sequence[int]) -> None:
            team = 1 if most == 1 else threads.count(most)
            if not run(pack_start(threads.OPENMP_ADDRESS, scratch_bytes, team, workers or team, *addresses) + end):
                raise MemoryError(f"can't allocate {scratch_bytes} bytes of scratch space for each of {team} threads")

        return launch

    return NativeKernel(bind)


@functools.lru_cache(maxsize=1)  # an ahead-of-time build asks once for each tier
def _generate(spec: Spec) -> str:
    try:
        from engram.kernels.backends.cpu import source  # imports tilelang, which a warm start never needs
    except (ImportError, OSError) as error:
        raise KernelUnavailableError(f"can't import tilelang ({error}). Reinstall it.") from error
    return source.generate(spec, _program(spec).resolve(), _fields(spec))


def _fetch(spec: Spec, tier: str) -> Path:
    def build(folder: Path) -> None:
        compiler.require()
        (folder / "kernel.cpp").write_text(_generate(spec))
        compiler.compile_library(folder / "kernel.cpp", folder / "kernel.so", compiler.flags(tier))

    fixed = {name: value for name, value in vars(spec).items() if name not in _program(spec).late.values()}
    inputs = repr((fixed, compiler.flags(tier), compiler.PLATFORM))
    return cache.fetch(CpuBackend.name, f"{declaration_of(spec).name}-{tier}", inputs, compiler.identify(), build)


BACKEND = CpuBackend(tiers.best())
