"""How the suites measure. A suite is a module with `run(options) -> list[Table]`."""

import concurrent.futures
import gc
import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch

Result = TypeVar("Result")
Case = Callable[[], object]


@dataclass(frozen=True)
class Options:
    device: torch.device
    quick: bool  # tiny sizes: shows that the suite runs, and measures nothing
    seconds: float  # spent on each comparison


class Goal(NamedTuple):
    column: str
    least: float = float("-inf")
    most: float = float("inf")


@dataclass
class Table:
    """Each row maps column names, which carry the unit, to numbers or text."""

    title: str
    rows: list[dict[str, Any]]
    goals: list[Goal] = field(default_factory=list)


class Timing(NamedTuple):
    """Seconds per call."""

    median: float
    low: float  # the first quartile
    high: float  # the third
    worst: float


_SHORTEST_SAMPLE = 0.01
_FEWEST_ROUNDS = 5

# Every comparison of this process, for the JSON report.
timings: list[dict[str, Timing]] = []


def compare(cases: dict[str, Case], options: Options) -> dict[str, Timing]:
    """Warm each case up, then time them in turns, so that a drifting machine affects all alike."""
    repeats = {}
    for name, case in cases.items():
        case()
        repeats[name] = 1 if options.quick else 1 + int(_SHORTEST_SAMPLE / _sample(case, 1, options.device))
    samples: dict[str, list[float]] = {name: [] for name in cases}
    gc.collect()
    end, rounds = time.perf_counter() + options.seconds, 0
    while rounds < (2 if options.quick else _FEWEST_ROUNDS) or time.perf_counter() < end:
        # A case inherits caches and free memory from the one before it, so the order changes.
        for name in list(cases)[:: -1 if rounds % 2 else 1]:
            samples[name].append(_sample(cases[name], repeats[name], options.device))
        rounds += 1
    return summarize(samples)


def summarize(samples: dict[str, list[float]]) -> dict[str, Timing]:
    quartiles = {name: statistics.quantiles(times, n=4, method="inclusive") for name, times in samples.items()}
    timings.append({name: Timing(mid, low, high, max(samples[name])) for name, (low, mid, high) in quartiles.items()})
    return timings[-1]


def _sample(case: Case, repeats: int, device: torch.device) -> float:
    _wait(device)
    start = time.perf_counter()
    for _ in range(repeats):
        case()
    _wait(device)
    return (time.perf_counter() - start) / repeats


def _wait(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


def page_faults(case: Case) -> int:
    """The median of a few calls."""
    counts = []
    for _ in range(5):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        case()
        counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return statistics.median_low(counts)


def peak_memory(case: Case, device: torch.device) -> int:
    """The most bytes of tensors that `case` holds at once, above what existed before."""
    gc.collect()
    if device.type != "cpu":
        module = torch.get_device_module(device)
        before = module.memory_allocated(device)
        module.reset_peak_memory_stats(device)
        case()
        return module.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        case()
    held = peak = 0
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            held += event.nbytes()
            peak = max(peak, held)
    return peak


def in_new_process(environment: dict[str, str], function: Callable[..., Result], *arguments: Any) -> Result:
    """For settings that are read at import, and for start-up times. `function` is defined at a module's top level."""
    with mock.patch.dict(os.environ, environment), new_process() as pool:
        result, measured = pool.submit(_with_timings, function, *arguments).result()
    timings.extend(measured)
    return result


def new_process() -> concurrent.futures.Executor:
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _with_timings(function: Callable[..., Result], *arguments: Any) -> tuple[Result, list[dict[str, Timing]]]:
    return function(*arguments), timings
