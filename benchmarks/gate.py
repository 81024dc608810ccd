"""The module at sizes that exceed the caches, beside eager PyTorch and `torch.compile`.

One table needs tcmalloc: Debian's `libtcmalloc-minimal4`.
"""

import ctypes.util
from typing import Any

import torch

from benchmarks import harness, kernels
from benchmarks.harness import Goal, Options, Table
from benchmarks.workload import COMPILED, HEADLINE, LARGE, OURS, TILE_KERNELS, TINY, Shape, Workload, speedups
from engram import EngramGate

KEEPING = "A step, under tcmalloc, which keeps freed memory for all of PyTorch"


def headline(shape: Shape, options: Options) -> Table:
    workload = Workload(shape, options.device)
    modules = workload.modules(eager=True)
    rows: dict[str, dict[str, Any]] = {name: {"": name} for name in modules}
    for label, training in ("forward", False), ("step", True):
        cases = {name: (workload.step if training else workload.forward)(module) for name, module in modules.items()}
        moved = shape.bytes_moved(backward=False) + training * shape.bytes_moved(backward=True)
        with torch.set_grad_enabled(training):
            times = harness.compare(cases, options)
            for name, case in cases.items():
                rows[name][f"{label} ms"] = times[name].median * 1e3
                rows[name][f"{label} GB/s"] = moved / times[name].median / 1e9
                rows[name][f"{label} × ours"] = times[name].median / times[OURS].median
                rows[name][f"{label} peak MB"] = harness.peak_memory(case, options.device) / 1e6
    return Table(f"The gate at {shape}. A step is forward plus backward", list(rows.values()))


def scaling(shape: Shape, options: Options) -> Table:
    shapes = [shape._replace(tokens=factor * shape.tokens) for factor in (1, 3, 10)]
    gate = Workload(shape, options.device).modules()[OURS]
    cases = {str(each): Workload(each, options.device).step(gate) for each in shapes}
    times = harness.compare(cases, options)
    rows = [
        {
            "shape": str(each),
            "µs per token": times[str(each)].median / each.tokens * 1e6,
            "peak kB per token": harness.peak_memory(cases[str(each)], options.device) / each.tokens / 1e3,
        }
        for each in shapes
    ]
    return Table("A step at up to ten times the batch", rows)


def steadiness(shape: Shape, options: Options) -> dict[str, Any]:
    workload = Workload(shape, options.device)
    step = workload.step(EngramGate(shape.width, shape.hc_mult, device=options.device))
    launches = kernels.launches(workload)
    times = harness.compare({"step": step, "kernels": lambda: [launch() for launch in launches]}, options)
    return {
        "shape": str(shape),
        **{f"{name} ms": timing.median * 1e3 for name, timing in times.items()},
        "step / kernels": times["step"].median / times["kernels"].median,
        "worst / median": times["step"].worst / times["step"].median,
        "page faults": harness.page_faults(step),
    }


def run(options: Options) -> list[Table]:
    shape, shapes = (TINY, [TINY]) if options.quick else (HEADLINE, LARGE)
    on_cpu, ratio = options.device.type == "cpu", f"× {COMPILED}"
    goal = Goal(ratio, 4) if on_cpu else Goal(f"× {TILE_KERNELS}", 1)
    tables = [headline(shape, options), Table("A step", speedups(shapes, options), [goal])]
    if on_cpu and not options.quick and (tcmalloc := ctypes.util.find_library("tcmalloc_minimal")):
        keeping = {"LD_PRELOAD": tcmalloc, "TCMALLOC_RELEASE_RATE": "0"}
        tables.append(Table(KEEPING, harness.in_new_process(keeping, speedups, shapes, options), [Goal(ratio, 2)]))
    if on_cpu:
        goals = [Goal("step / kernels", most=1.25), Goal("worst / median", most=2), Goal("page faults", most=0)]
        tables.append(Table("A step beside its kernels", [steadiness(each, options) for each in shapes], goals))
    return [*tables, scaling(shape, options)]
