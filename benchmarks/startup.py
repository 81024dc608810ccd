"""The first training step of a new process, on an empty kernel cache and on a filled one."""

import statistics
import tempfile
import time

from benchmarks import harness
from benchmarks.harness import Goal, Options, Table
from benchmarks.workload import HEADLINE, TINY, Shape, Workload
from engram import EngramGate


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
    return [Table("The first step of a process", [row], [Goal("cold s", most=6), Goal("warm s", most=0.2)])]
