"""The first training step of a new process, on an empty kernel cache and on a filled one."""

import statistics
import tempfile
import time

from benchmarks import harness
from benchmarks.harness import Goal, Options, Table
from benchmarks.workload import HEADLINE, TINY, Workload
from engram import EngramGate


def first_step(options: Options) -> float:
    shape = TINY if options.quick else HEADLINE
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
    cold, warm = [], []
    for _ in range(1 if options.quick else 3):
        with tempfile.TemporaryDirectory() as cache:
            for times in cold, warm:
                times.append(harness.in_new_process({"ENGRAM_CACHE_DIR": cache}, first_step, options))
    row = {"cold s": statistics.median(cold), "warm s": statistics.median(warm)}
    return [Table("The first step of a process", [row], [Goal("cold s", most=6), Goal("warm s", most=0.2)])]
