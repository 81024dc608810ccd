"""The gate and the convolution in one, beside the gate alone and the time of their least traffic."""

from typing import Any

import torch
from torch import Tensor

from benchmarks import peers, replay
from benchmarks.harness import Case, Goal, Options, Table
from benchmarks.workload import TINY, Shape, Workload
from engram import EngramGate
from engram.functional.gate import count_workers
from engram.functional.mixer import mixer

OURS, MCORE_BRIDGE = "engram", "mcore-bridge"
KERNEL_SIZE, DILATION, EPS = 4, 3, 1e-6


def shape_for(options: Options) -> Shape:
    return TINY if options.quick else Shape(2400, 4, 2048) if options.device.type == "cpu" else Shape(8192, 4, 2560)


def steps(workload: Workload) -> dict[str, Case]:
    """As in Qwen's layer, but ours also adds the residual."""
    _, hc_mult, width, dtype = workload.shape
    rows = workload.x.flatten(1), workload.kv[:, :-1].flatten(1), workload.kv[:, -1]
    weights = *torch.randn(3, hc_mult, width) / 8, torch.randn(hc_mult * width, 1, KERNEL_SIZE) / 2
    leaves = [each.to(workload.device, dtype).contiguous() for each in (*(row[None] for row in rows), *weights)]
    leaves = [each.detach().requires_grad_() for each in leaves]

    def ours() -> Tensor:
        options = EPS, 1e-6, EPS, DILATION, True, True, count_workers(*leaves[:2], leaves[3])
        return mixer((*leaves, None, None, None, None), options)[0]

    def step(forward: Case) -> Case:
        return lambda: torch.autograd.grad(out := forward(), leaves, workload.grad_out.view_as(out))

    cases = {OURS: step(ours)}
    if workload.device.type == "cuda" and peers.is_installed("mcore-bridge"):
        cases[MCORE_BRIDGE] = step(lambda: peers.mcore_bridge_mixer(*leaves, dilation=DILATION, eps=EPS))
    return cases


def run(options: Options) -> list[Table]:
    shape = shape_for(options)
    workload = Workload(shape, options.device)
    cases = replay.that_run(steps(workload), OURS)
    cases["gate alone"] = workload.step(EngramGate(shape.width, shape.hc_mult, device=options.device))
    times = replay.compare(cases | {"add": workload.add()}, options)
    least = (shape.bytes_moved(False) + shape.bytes_moved(True)) / (3 * workload.x.nbytes) * times["add"].median
    row: dict[str, Any] = {"shape": str(shape), **{f"{name} ms": times[name].median * 1e3 for name in cases}}
    row |= {"least traffic ms": least * 1e3, "time / least": times[OURS].median / least}
    row["time / gate"] = times[OURS].median / times["gate alone"].median
    goals = [Goal("time / least", most=2), Goal("time / gate", most=1.45)]
    return [Table("The gate and the convolution, forward plus backward", [row], goals)]
