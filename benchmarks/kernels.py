"""The forward and backward kernels alone, beside memory bandwidth. Like the yardstick, they reuse their outputs."""

import functools
from typing import Any

import torch

from benchmarks import replay
from benchmarks.harness import Case, Goal, Options, Table
from benchmarks.workload import LARGE, TINY, Shape, Workload
from engram.dispatch import selection
from engram.functional.gate import count_workers
from engram.kernels.backends.interface import Kernel
from engram.kernels.contract import Spec
from engram.kernels.gate import plan
from engram.kernels.plan import Plan


def launches(workload: Workload) -> list[Case]:
    """The two launches of a training step, ready to be repeated."""
    recorded: list[Case] = []

    def find(spec: Spec, device: torch.device) -> Kernel:
        def record(tensors: Any, scalars: Any) -> None:
            recorded.append(functools.partial(selection.find(spec, device), tensors, scalars))
            recorded[-1]()

        return record

    x, kv, workers = workload.x, workload.kv, count_workers(workload.x, workload.kv, workload.x[0])
    hidden, embed = torch.ones(2, *x.shape[1:], device=x.device)
    inputs = plan.Inputs(x, kv, None, hidden, embed, None)
    _, *stats = plan.forward(p := Plan(x.device, find), inputs, plan.Options(1e-20, 1e-6, True, False, workers))
    saved = plan.BackwardInputs(workload.grad_out, x, kv, None, hidden, None)
    plan.backward(p, saved, plan.Statistics(*stats), plan.BackwardOptions(1e-6, True, [True] * 4, workers))
    return recorded


def measure(shape: Shape, options: Options) -> dict[str, Any]:
    workload = Workload(shape, options.device)
    forward, backward = launches(workload)
    times = replay.compare({"add": workload.add(), "forward": forward, "backward": backward}, options)
    bandwidth = 3 * workload.x.nbytes / times["add"].median
    row = {"shape": str(shape), "torch.add GB/s": bandwidth / 1e9}
    for name in ("forward", "backward"):
        speed = shape.bytes_moved(name == "backward") / times[name].median
        row |= {
            f"{name} ms": times[name].median * 1e3,
            f"{name} GB/s": speed / 1e9,
            f"{name} %": speed / bandwidth * 100,
        }
    return row


def beside_bandwidth(shapes: list[Shape], options: Options) -> Table:
    rows = [measure(shape, options) for shape in shapes]
    return Table("Kernels beside memory bandwidth", rows, [Goal("forward %", 90), Goal("backward %", 90)])


def run(options: Options) -> list[Table]:
    return [beside_bandwidth([TINY] if options.quick else LARGE, options)]
