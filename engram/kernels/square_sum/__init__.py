"""The square of a large gradient's norm.

Only the CPU has a program. There PyTorch first copies 16-bit values to fp32; on an accelerator it reads them once,
and one launch takes all the gradients of a model.
"""

from typing import Any

import torch
from torch import Tensor

from engram.kernels.declaration import Declaration
from engram.kernels.plan import Plan
from engram.kernels.square_sum.contract import PART, SquareSumSpec


def plan(p: Plan, values: Tensor) -> Tensor:
    spec = SquareSumSpec(values.dtype)
    partial = p.empty(((values.numel() + PART - 1) // PART,), spec.real)
    if p.needs(values, spec):
        p.launch(spec, values=p.dense(values), partial=partial, size=values.numel())
    return p.call(torch.sum, partial, gives=[((), spec.real)])


def _reference(spec: SquareSumSpec, t: Any, s: Any) -> None:
    t.partial.zero_()[0] = torch.linalg.vector_norm(t.values, dtype=spec.real).square()


Declaration(
    "square_sum",
    SquareSumSpec,
    _reference,
    lambda spec, draw: [plan(draw, draw.floats(spec.dtype, 3 * PART + 5 if draw.many else 1))],
    lambda sizes: dict.fromkeys(SquareSumSpec(table) for table, _ in sizes.table_and_sum_dtypes()),
).cpu("square_sum")
