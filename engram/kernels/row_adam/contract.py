"""One step of Adam on the rows that have a gradient."""

from dataclasses import dataclass
from typing import Any

import torch

from engram.kernels.contract import FLOAT, INT, STRIDE, UPDATE, Grid, Operand, Spec, compute_dtype


@dataclass(frozen=True)
class RowAdamSpec(Spec):
    """With `g = sign · grad`, in each of the rows:

    mean += rate1 · (g - mean), or mean = g if none is kept
    square += rate2 · (g² - square), where a row-wise step takes the mean of g² over the row
    weight -= lr · lr_factor · sqrt(1 - beta2^step) / (1 - beta1^step) · mean / (sqrt(square) + eps)
    """

    dtype: torch.dtype
    grad_dtype: torch.dtype
    row_wise: bool
    keeps_mean: bool = True

    rows = Operand(torch.int64)  # [entries]. One that equals the entry before it is skipped; the others are distinct.
    grad = Operand("grad_dtype", vectors=True)  # [entries, width]
    step = Operand(torch.int64)  # [], from 1. In memory, so that a graph's replay can count on.
    lr_factor = Operand("real", flag="has_lr_factor")  # [], in memory for the same reason
    weight = Operand("dtype", UPDATE, vectors=True)  # [size, width]
    mean = Operand("real", UPDATE, vectors=True)  # [size, width], if it is kept
    square = Operand("real", UPDATE, vectors=True)  # the same, or [size, 1] if row-wise
    entries, width, size = INT, STRIDE, INT
    first = INT  # the number of `weight`'s first row. A row that it doesn't hold is skipped.
    stochastic = INT  # 1 rounds a 16-bit weight as `engram.kernels.shared.rounding` says
    lr = eps = FLOAT
    sign = FLOAT  # -1 to maximize
    rate1 = rate2 = FLOAT  # 1 - beta, which fp32 holds more exactly than beta

    @property
    def real(self) -> torch.dtype:
        return compute_dtype(self.dtype)

    @property
    def rounds(self) -> bool:
        return self.dtype is not self.real

    @property
    def whole_rows(self) -> tuple[str, ...]:
        """The written tensors that have the table's width. Only a row-wise step does without the mean."""
        return ("weight", "mean", "square")[: 1 + self.keeps_mean + (not self.row_wise)]

    def grid(self, s: Any) -> Grid:
        return Grid(s.entries, s.width)
