"""The sum of a tensor's squares, for its norm."""

from dataclasses import dataclass
from typing import Any

import torch

from engram.kernels.contract import INT, WRITE, Grid, Operand, Spec, compute_dtype

# Elements. Each has its own partial sum, so no worker count changes the result.
PART = 1 << 14


@dataclass(frozen=True)
class SquareSumSpec(Spec):
    """The partial sums add up to the sum of `values²`."""

    dtype: torch.dtype

    values = Operand("dtype")
    partial = Operand("real", WRITE)  # one for each `PART`
    size = INT

    @property
    def real(self) -> torch.dtype:
        return compute_dtype(self.dtype)

    def grid(self, s: Any) -> Grid:
        return Grid(-(-s.size // PART), PART)
