"""The two kernels that work on the gate's weights alone."""

from dataclasses import dataclass
from typing import Any

import torch

from engram.kernels.contract import FLOAT, INT, UPDATE, WRITE, Grid, Operand, Spec, compute_dtype

# Of a CUDA block.
FUSE_COLUMNS, REDUCE_COLUMNS = 256, 32


@dataclass(frozen=True)
class WeightsSpec(Spec):
    weight_dtype: torch.dtype

    weight_hidden = weight_embed = Operand("weight_dtype")
    size = INT  # H·D
    shift = FLOAT  # 1 for zero-centred weights, else 0

    @property
    def real(self) -> torch.dtype:
        return compute_dtype(self.weight_dtype)

    def grid(self, s: Any) -> Grid:
        return Grid(s.size, 1)


class FusedWeightSpec(WeightsSpec):
    """`fused = (weight_hidden + shift) * (weight_embed + shift)`."""

    fused = Operand("real", WRITE)


class GradWeightReduceSpec(WeightsSpec):
    """Sums the partials in a fixed order, and multiplies the sum by each weight's (shifted) partner."""

    partial = Operand("real")  # [partials, H, D]
    grad_hidden = grad_embed = Operand("real", UPDATE)
    partials = INT
    accumulate = INT  # 1 adds to the gradients, 0 overwrites them
