"""`engram check`: runs every trial in other processes, and prints one table."""

import contextlib
import datetime
import importlib.metadata
import multiprocessing
import os
import platform
import queue
import sys
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from engram import __version__
from engram.commands import build, speed, trials
from engram.commands.configuration import check_device
from engram.dispatch import settings
from engram.kernels.backends import cache, devices
from engram.kernels.backends.interface import KernelUnavailableError
from engram.kernels.declaration import Sizes
from engram.kernels.registry import DECLARATIONS, declaration_of

Job = tuple[str, Callable[[], Any]]  # with the name of its row in the table
Outcome = tuple[str, Any]  # that name, and what the job returned or else the message of its failure


def run(sizes: Sizes, device_name: str | None, with_speed: bool) -> bool:
    device = _device(device_name)
    check_device(sizes, device.type)
    specs = dict.fromkeys([*build.specs(sizes), *build.specs(sizes._replace(kernel_size=0))])
    kernels = [(declaration_of(spec).name, partial(trials.kernel, spec, device)) for spec in specs]
    jobs: list[Job] = [*kernels, *trials.whole_steps(sizes, device)]
    # The ranks of `torchrun` share the jobs and the cores.
    in_torchrun = dist.is_available() and dist.is_torchelastic_launched()
    rank, ranks = (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if in_torchrun else (0, 1)
    processes = max(build.count_processes() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
    outcomes = _run_all(jobs[rank::ranks], processes, device, rank == 0)
    if in_torchrun:
        outcomes = _with_other_ranks(outcomes, sizes, device)
    if with_speed and rank == 0:
        outcomes += _run_all([("speed", partial(speed.measure, sizes, device))], 1, device, True)
    passed = not any(isinstance(result, str) for _, result in outcomes)
    if rank == 0:
        names = dict.fromkeys(name for name, _ in (*jobs, *outcomes))
        print(*_describe(sizes, device), "", *_table(list(names), outcomes, device), "", sep="\n")
        print("All results agree with the reference in fp64." if passed else "SOME CHECKS FAILED.")
    return passed


def _device(name: str | None) -> torch.device:
    try:
        chosen = torch.device(name or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        if chosen.type != "cpu" and chosen.index is None:
            chosen = torch.device(chosen.type, int(os.environ.get("LOCAL_RANK", 0)))
        device = torch.empty(0, device=chosen).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device must be a device of this machine, but got {name!r}: {error}") from error
    return device if name or device.type in devices.TARGETS.values() else torch.device("cpu")


def _new_process() -> Executor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _run_all(jobs: list[Job], processes: int, device: torch.device, shows_progress: bool) -> list[Outcome]:
    idle: queue.SimpleQueue[Executor] = queue.SimpleQueue()

    def run_one(job: Job) -> Outcome:
        process = _new_process() if idle.empty() else idle.get()
        try:
            result = process.submit(_attempt, job[1], device).result()
        except Exception as error:  # a crash or a device's fault, which would fail all later jobs of that process
            process.shutdown()
            result, process = f"{type(error).__name__}: {error}", _new_process()
        idle.put(process)
        if isinstance(result, str):
            tqdm.write(f"FAILED: {job[0]}: {result}", sys.stderr)
        return job[0], result

    with ThreadPoolExecutor(processes) as threads:
        hidden = None if shows_progress else True
        outcomes = list(tqdm(threads.map(run_one, jobs), "Building and checking", len(jobs), False, disable=hidden))
    while not idle.empty():
        idle.get().shutdown()
    return outcomes


def _attempt(job: Callable[[], Any], device: torch.device) -> Any:
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
    # A fallback would pass, and hide that the kernels can't run.
    with trials.on_backend("reference" if settings.backend() == "reference" else "tilelang"):
        try:
            return job()
        except (KernelUnavailableError, trials.MismatchError) as error:
            return str(error)


def _with_other_ranks(outcomes: list[Outcome], sizes: Sizes, device: torch.device) -> list[Outcome]:
    """The outcomes travel by gloo, so they arrive even if the device's own collectives fail."""
    dist.init_process_group("gloo")
    try:
        group = dist.new_group(backend=dist.get_default_backend_for_device(device), timeout=datetime.timedelta(0, 120))
        result = _attempt(partial(trials.sharded, sizes, device, group), device)
    except Exception as error:
        result = f"{type(error).__name__}: {error}"
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, [*outcomes, (f"a table sharded over {len(gathered)} ranks", result)])
    dist.destroy_process_group()
    return [outcome for each in gathered for outcome in each]


def _describe(sizes: Sizes, device: torch.device) -> list[str]:
    versions = [f"engram-gate {__version__}", f"Python {platform.python_version()}"]
    for package in ("torch", "tilelang", "torch_npu"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    name = platform.machine() if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)
    tier = getattr(devices.backend_for("cpu"), "tier", None) if device.type == "cpu" else None
    return [
        f"- {', '.join(versions)}",
        f"- Device: {device} ({name}{f', {tier}' if tier else ''}), ENGRAM_BACKEND={settings.backend()}",
        f"- Cache: {cache.directory()}{'' if cache.is_writable(cache.directory()) else ' (read-only)'}",
        f"- Sizes: {', '.join(f'{field} {value}' for field, value in sizes._asdict().items())}",
    ]


def _table(names: list[str], outcomes: list[Outcome], device: torch.device) -> list[str]:
    backend = None if settings.backend() == "reference" else devices.traits(device).backend
    in_pytorch = {each.name for each in DECLARATIONS.values() if backend not in each.programs}
    speeds = next((result for _, result in outcomes if isinstance(result, dict)), {})
    rows = [["check", "cases", "error / bound", "result", *speed.COLUMNS * bool(speeds)]]
    for name in names:
        if results := [result for each, result in outcomes if each == name and not isinstance(result, dict)]:
            failures = [" ".join(each.split())[:240] for each in results if isinstance(each, str)]
            verdict = f"FAILED {len(failures)}: {failures[0]}" if failures else "ok"
            label, error = name + " (no kernel)" * (name in in_pytorch), "" if failures else f"{max(results):.2f}"
            rows.append([label, str(len(results)), error, verdict.replace("|", "/"), *speeds.get(name, ())])
    widths = [max(len(row[i]) for row in rows if i < len(row) and len(row[i]) < 60) for i in range(len(rows[0]))]
    rows.insert(1, ["-" * width for width in widths])
    return ["| " + " | ".join(map(str.ljust, row + [""] * 3, widths)) + " |" for row in rows]
