"""The first training step of a new process, on an empty kernel cache and on a filled one.

The CUDA builds need NVRTC, and no device.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from benchmarks import harness
from benchmarks.harness import Goal, Options, Table
from benchmarks.workload import HEADLINE, TINY, Shape, Workload
from engram import Engram, EngramConfig, EngramGate
from engram.kernels.backends import devices
from engram.kernels.backends.cuda.backend import BACKEND
from engram.kernels.contract import Spec
from engram.kernels.registry import declaration_of
from engram.optim import RowAdam

CPU = torch.device("cpu")


def first_step(shape: Shape, options: Options) -> float:
    workload = Workload(shape, options.device)
    x, kv = workload.x.requires_grad_(), workload.kv.requires_grad_()
    # The first backward pass with an explicit gradient makes PyTorch import SymPy, whatever is being differentiated.
    x[0].backward(workload.grad_out[0])
    x.grad = None
    start = time.perf_counter()
    gate = EngramGate(shape.width, shape.hc_mult, device=options.device)
    gate(x, kv).backward(workload.grad_out)
    gate.weight_hidden.grad.cpu()  # waits for the device
    return time.perf_counter() - start


class BuildsForCuda:
    """A back end that builds each kernel that is asked for as an H100 would, and then runs the reference."""

    name, checks_first_use = BACKEND.name, False

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def count_cores(self, device: torch.device) -> int:
        return 1

    def is_capturing(self, device: torch.device) -> bool:
        return False

    def load(self, spec: Spec, device: torch.device) -> Any:
        start = time.perf_counter()
        BACKEND.build(spec, "sm_90a")
        self.seconds.append(time.perf_counter() - start)
        return declaration_of(spec).reference_kernel(spec)


def gate_step(shape: Shape) -> None:
    workload = Workload(shape, CPU)
    workload.step(EngramGate(shape.width, shape.hc_mult))()


def layer_step(shape: Shape) -> None:
    layer = Engram(EngramConfig(shape.width, 256, shape.hc_mult, rows_per_head=64, sparse=True), 1, dtype=shape.dtype)
    hidden, ids = Workload(shape, CPU).x[None].requires_grad_(), torch.randint(256, (1, shape.tokens))
    layer(hidden, ids).sum().backward()
    RowAdam([layer.table.weight]).step()


def cuda_builds(step: Callable[[Shape], None], shape: Shape) -> list[float]:
    with mock.patch.dict(devices.backends, cpu=(backend := BuildsForCuda())):
        step(shape)
    return backend.seconds


def cuda_starts(options: Options) -> Table:
    shape, row = TINY if options.quick else Shape(16, 4, 2560), {}
    for name, step in [("gate", gate_step), ("layer with RowAdam", layer_step)][: 1 if options.quick else None]:
        runs = []
        for _ in range(1 if options.quick else 3):
            with tempfile.TemporaryDirectory() as cache:
                runs.append(harness.in_new_process({"ENGRAM_CACHE_DIR": cache}, cuda_builds, step, shape))
        row |= {f"{name}, s": statistics.median(map(sum, runs)), f"{name}, kernels": len(runs[0])}
    title = f"Building a first step's CUDA kernels at width {shape.width:,}, with NVRTC {BACKEND.compiler.version}"
    goals = [Goal("gate, s", most=6), Goal("layer with RowAdam, s", most=18)]
    return Table(title, [row], [goal for goal in goals if goal.column in row])


def run(options: Options) -> list[Table]:
    shape = TINY if options.quick else HEADLINE
    # One token shows what loading costs, without the first touch of a large batch's memory.
    starts = {"cold s": shape, "warm s": shape, "warm s, one token": shape._replace(tokens=1)}
    times: dict[str, list[float]] = {name: [] for name in starts}
    for _ in range(1 if options.quick else 3):
        with tempfile.TemporaryDirectory() as cache:
            for name, size in starts.items():
                times[name].append(harness.in_new_process({"ENGRAM_CACHE_DIR": cache}, first_step, size, options))
    row = {name: statistics.median(seconds) for name, seconds in times.items()}
    table = Table("The first step of a process", [row], [Goal("cold s", most=6), Goal("warm s", most=0.2)])
    return [table] if BACKEND.compiler.version is None else [table, cuda_starts(options)]
