"""A step of `Sinkhorn` beside memory bandwidth, beside its formula under `torch.compile`, and on ten times the rows."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.harness import Case, Goal, Options, Table
from engram.kernels import memory
from engram.optim import Sinkhorn

LR = 1e-3
BETA = 1 - 1e-5  # no row fades while the step is repeated
ROW_PASSES = 5  # that only read, with the default of 11 steps


class Shape(NamedTuple):
    rows: int
    width: int
    dtype: torch.dtype = torch.float32
    sparse: bool = True  # a gradient for one row in 16, or for all
    live: float = 1.0  # the share of rows that aren't masked

    def __str__(self) -> str:
        gradient = "sparse" if self.sparse else "dense"
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.rows:,} × {self.width}, {dtype}, {gradient} gradient, {self.live:.0%} live"


LARGE = (
    Shape(1 << 18, 256),
    Shape(1 << 18, 256, torch.bfloat16),
    Shape(1 << 18, 256, sparse=False),
    Shape(400_000, 160),
    Shape(1 << 20, 64),
    Shape(1 << 20, 256, live=0.1),
)
TINY = Shape(320, 24)


def formula(table: Tensor, momentum: Tensor, grad: Tensor) -> None:
    """The same step in plain PyTorch."""
    momentum.mul_(BETA).add_(grad, alpha=1 - BETA)
    u = BETA * momentum + (1 - BETA) * grad
    norms = u.norm(dim=1, keepdim=True)
    u = u.masked_fill(norms <= 1e-3 * norms.mean(), 0)
    for step in range(11):
        u = u / (u.norm(dim=1 - step % 2, keepdim=True) + 1e-20)
    table.sub_(0.18 * LR * math.sqrt(table.shape[1]) * u)


class Workload:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        torch.manual_seed(0)
        self.shape, self.like = shape, torch.empty(0, device=device)
        self.table = self.random(shape.dtype).requires_grad_()
        self.optimizer = Sinkhorn([self.table], LR, momentum=BETA)
        order = torch.randperm(shape.rows, device=device)
        self.live = order[: int(shape.rows * shape.live)]
        self.momentum = self.optimizer.state[self.table]["momentum_buffer"]
        if shape.sparse:
            rows = self.live[: shape.rows // 16].sort().values
            values = torch.randn(len(rows), shape.width, dtype=shape.dtype, device=device)
            self.table.grad = torch.sparse_coo_tensor(
                rows[None], values, self.table.shape, is_coalesced=True, check_invariants=False
            )
        else:
            self.table.grad = self.random(shape.dtype)
        self.momentum[self.live] = torch.randn(shape.width, device=device)

    def random(self, dtype: torch.dtype) -> Tensor:
        return memory.advise_huge_pages(self.like.new_empty(self.shape[:2], dtype=dtype)).uniform_(-1, 1)

    def bytes_moved(self) -> int:
        """All rows of the momentum are read once. Live rows are written once, and read by each later pass."""
        rows, width, dtype, sparse, _ = self.shape
        live, grad = len(self.live) * width, (rows // 16 if sparse else rows) * width * dtype.itemsize
        return 4 * rows * width + 4 * live * (ROW_PASSES + 2) + grad * (ROW_PASSES + 2) + 2 * live * dtype.itemsize

    def add(self) -> Case:
        a, b, out = (self.random(torch.float32) for _ in range(3))
        return lambda: torch.add(a, b, out=out)

    def compiled(self) -> Case:
        """It is given a dense gradient, which it needs, for nothing."""
        table, momentum, grad = self.table.detach().clone(), self.momentum.clone(), self.table.grad.to_dense()
        torch.compiler.reset()
        step = torch.compile(formula, dynamic=False)
        return lambda: step(table, momentum, grad)


def beside_bandwidth(shape: Shape, options: Options) -> dict[str, Any]:
    workload = Workload(shape, options.device)
    times = harness.compare({"add": workload.add(), "step": workload.optimizer.step}, options)
    bandwidth, speed = 3 * workload.momentum.nbytes / times["add"].median, workload.bytes_moved() / times["step"].median
    return {
        "table": str(shape),
        "step ms": times["step"].median * 1e3,
        "torch.add GB/s": bandwidth / 1e9,
        "step GB/s": speed / 1e9,
        "% of bandwidth": speed / bandwidth * 100,
    }


def beside_compiled(shape: Shape, options: Options) -> dict[str, Any]:
    workload = Workload(shape, options.device)
    times = harness.compare({"compiled": workload.compiled(), "step": workload.optimizer.step}, options)
    ours, theirs = times["step"].median, times["compiled"].median
    return {"table": str(shape), "step ms": ours * 1e3, "torch.compile ms": theirs * 1e3, "speed-up": theirs / ours}


def growth(shape: Shape, options: Options) -> dict[str, Any]:
    small, large = (Workload(shape._replace(rows=shape.rows * factor), options.device) for factor in (1, 10))
    times = harness.compare({"small": small.optimizer.step, "large": large.optimizer.step}, options)
    before, after = times["small"].median, times["large"].median
    return {"table": str(shape), "ms": before * 1e3, "10× the rows, ms": after * 1e3, "growth": after / before}


def run(options: Options) -> list[Table]:
    shapes = (TINY,) if options.quick else LARGE
    return [
        Table(
            "A Sinkhorn step beside memory bandwidth",
            [beside_bandwidth(shape, options) for shape in shapes],
            [Goal("% of bandwidth", 80)],
        ),
        Table(
            "A Sinkhorn step beside its formula under torch.compile",
            [beside_compiled(shape, options) for shape in shapes[:3]],
            [Goal("speed-up", 3)],
        ),
        Table(
            "A Sinkhorn step on ten times the rows",
            [growth(TINY if options.quick else Shape(1 << 17, 256), options)],
            [Goal("growth", most=10)],
        ),
    ]
