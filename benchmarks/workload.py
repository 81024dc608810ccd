"""The gate's inputs at one shape, and the ways of computing it that the suites compare."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks import harness
from benchmarks.harness import Case, Options
from engram import EngramGate, empty_cache

OURS, COMPILED, EAGER, TILE_KERNELS = "EngramGate", "torch.compile", "eager", "TileKernels"
_DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


class Shape(NamedTuple):
    tokens: int
    hc_mult: int
    width: int
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        return f"{self.tokens:,} × {self.hc_mult} × {self.width:,} {_DTYPE_NAMES[self.dtype]}"

    def bytes_moved(self, backward: bool) -> int:
        """Each activation read or written once."""
        rows = 5 * self.hc_mult + 2 if backward else 3 * self.hc_mult + 1
        return rows * self.tokens * self.width * self.dtype.itemsize


HEADLINE = Shape(2048, 4, 5120)
LARGE = [Shape(2048, 4, width, dtype) for dtype in _DTYPE_NAMES for width in (2560, 5120, 7168)]
TINY = Shape(64, 4, 40)


class PlainGate(nn.Module):
    """The formula as one would write it without this package."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.weight_hidden = nn.Parameter(torch.ones(shape.hc_mult, shape.width))
        self.weight_embed = nn.Parameter(torch.ones(shape.hc_mult, shape.width))

    def forward(self, hidden_states: Tensor, kv: Tensor) -> Tensor:
        x = hidden_states.float()
        k, v = kv.float().split([x.shape[-2], 1], -2)
        rstd_x, rstd_k = (x.square().mean(-1) + 1e-20).rsqrt(), (k.square().mean(-1) + 1e-20).rsqrt()
        z = (x * (self.weight_hidden * self.weight_embed) * k).sum(-1) * rstd_x * rstd_k * x.shape[-1] ** -0.5
        g = torch.sigmoid(z.sign() * z.abs().clamp_min(1e-6).sqrt())
        return (x + g.unsqueeze(-1) * v).to(hidden_states.dtype)


class TileKernelsGate(PlainGate):
    def forward(self, hidden_states: Tensor, kv: Tensor) -> Tensor:
        gate = importlib.import_module("tile_kernels.modeling.engram").engram_gate
        # Its backward gives `kv` a flat gradient, whatever shape came in.
        return gate(hidden_states, kv.flatten(-2), self.weight_hidden, self.weight_embed, 1e-6, 1e-20, None)

    @staticmethod
    def supports(shape: Shape, device: torch.device) -> bool:
        """The limits of release 2.1.0."""
        widths = {"cuda": range(512, 2**16, 256), "npu": range(256, 7168 + 1, 256)}.get(device.type, ())
        fits = shape.width in widths and (shape.hc_mult, shape.dtype) == (4, torch.bfloat16)
        return fits and importlib.util.find_spec("tile_kernels") is not None


class Workload:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape, self.device = shape, device
        empty_cache()  # an earlier shape's memory would lie idle meanwhile, and Linux may take it
        torch.manual_seed(0)
        self.x, self.kv, self.grad_out = (
            torch.randn(shape.tokens, rows, shape.width, device=device).to(shape.dtype)
            for rows in (shape.hc_mult, shape.hc_mult + 1, shape.hc_mult)
        )

    def modules(self, *, eager: bool = False) -> dict[str, Any]:
        torch.compiler.reset()  # each shape gets a graph of its own
        backend = "eager" if self.shape == TINY else "inductor"  # a quick run measures nothing
        modules = {
            OURS: EngramGate(self.shape.width, self.shape.hc_mult, device=self.device),
            COMPILED: torch.compile(
                PlainGate(self.shape).to(self.device), fullgraph=True, dynamic=False, backend=backend
            ),
        }
        if eager:
            modules[EAGER] = PlainGate(self.shape).to(self.device)
        if TileKernelsGate.supports(self.shape, self.device):
            modules[TILE_KERNELS] = TileKernelsGate(self.shape).to(self.device, torch.bfloat16)
        return modules

    def forward(self, module: nn.Module) -> Case:
        """To be called without gradients."""
        return lambda: module(self.x, self.kv)

    def step(self, module: nn.Module) -> Case:
        """Forward plus backward."""
        x, kv = self.x.detach().requires_grad_(), self.kv.detach().requires_grad_()
        leaves = [x, kv, *module.parameters()]
        return lambda: torch.autograd.grad(module(x, kv), leaves, self.grad_out)

    def add(self) -> Case:
        """The yardstick of memory bandwidth. It moves `3 * x.nbytes`."""
        out = torch.zeros_like(self.x)
        return lambda: torch.add(self.x, self.grad_out, out=out)


def speedups(shapes: list[Shape], options: Options, training: bool = True) -> list[dict[str, Any]]:
    """One row for each shape: the module's time beside the compiled formula's."""
    rows = []
    for shape in shapes:
        workload = Workload(shape, options.device)
        case: Callable[[nn.Module], Case] = workload.step if training else workload.forward
        with torch.set_grad_enabled(training):
            times = harness.compare({name: case(module) for name, module in workload.modules().items()}, options)
        row: dict[str, Any] = {"shape": str(shape)}
        row |= {f"{name} ms": timing.median * 1e3 for name, timing in times.items()}
        row |= {f"× {name}": timing.median / times[OURS].median for name, timing in times.items() if name != OURS}
        rows.append(row)
    return rows
