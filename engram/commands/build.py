"""`engram build`: fills the cache with every kernel that a configuration can ask for."""

import functools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from engram.commands.configuration import check_device
from engram.kernels import registry
from engram.kernels.backends import cache, devices
from engram.kernels.backends.cpu import allocator, compiler
from engram.kernels.contract import Spec
from engram.kernels.declaration import Sizes


def run(sizes: Sizes, target: str, source_dir: Path | None) -> None:
    check_device(sizes, devices.TARGETS[target])
    if not cache.is_writable(cache.directory()):
        raise ValueError(f"the cache {cache.directory()} is not writable. Set ENGRAM_CACHE_DIR to a folder that is.")
    if source_dir is not None:
        source_dir.mkdir(parents=True, exist_ok=True)
    wanted = specs(sizes)
    with ProcessPoolExecutor(min(len(wanted), count_processes()), multiprocessing.get_context("spawn")) as pool:
        for line in pool.map(functools.partial(_build, target, source_dir), wanted):
            print(line, flush=True)
    if target == "cpu" and sys.platform == "linux" and compiler.identify() is not None:
        allocator.fetch()
        print(f"allocator: compiled for torch {torch.__version__}")
    print(f"Cache: {cache.directory()}")


def count_processes() -> int:
    """TileLang builds one kernel at a time in a process. Each takes about 1 GB, hence the limit."""
    return min(os.cpu_count() or 1, 8)


def _build(target: str, source_dir: Path | None, spec: Spec) -> str:
    backend = devices.backend_for(devices.TARGETS[target])
    if backend.name not in registry.declaration_of(spec).programs:
        return f"{_name(spec)}: no kernel for {target}; the reference serves"
    source, suffix, outcome = backend.build(spec, target)
    if source_dir is not None:
        (source_dir / f"{_name(spec)}-{target}{suffix}").write_text(source)
    return f"{_name(spec)}: {outcome}"


def specs(sizes: Sizes) -> list[Spec]:
    return [spec for declaration in registry.DECLARATIONS.values() for spec in declaration.specs_for(sizes)]


def _name(spec: Spec) -> str:
    words = [registry.declaration_of(spec).name]
    for field, value in vars(spec).items():
        if isinstance(value, bool) or value is None:
            words.append(field if value else f"no_{field}")
        else:
            words.append(str(value).removeprefix("torch."))
    return "-".join(words)
