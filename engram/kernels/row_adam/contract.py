"""One step of Adam on the rows that have a gradient."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from engram.kernels.contract import Access, Grid, Operand, Spec, Stride, compute_dtype


class RowAdamTensors(NamedTuple):
    # [entries]. One that equals the entry before it is skipped; the others are distinct.
    rows: Annotated[Tensor, Operand(torch.int64)]
    grad: Annotated[Tensor, Operand("grad_dtype", vectors=True)]  # [entries, width]
    step: Annotated[Tensor, Operand(torch.int64)]  # [], from 1. In memory, so that a graph's replay can count on.
    lr_factor: Annotated[Tensor | None, Operand("real")]  # [], in memory for the same reason
    weight: Annotated[Tensor, Operand("dtype", Access.UPDATE, vectors=True)]  # [size, width]
    mean: Annotated[Tensor | None, Operand("real", Access.UPDATE, vectors=True)]  # [size, width], if it is kept
    square: Annotated[Tensor, Operand("real", Access.UPDATE, vectors=True)]  # the same, or [size, 1] if row-wise


class RowAdamScalars(NamedTuple):
    entries: int
    width: Stride
    first: int  # the number of `weight`'s first row. A row that it doesn't hold is skipped.
    size: int
    has_lr_factor: int
    stochastic: int  # 1 rounds a 16-bit weight as `engram.kernels.row_adam.rounding` says
    lr: float
    sign: float  # -1 to maximize
    rate1: float  # 1 - beta1, which fp32 holds more exactly than beta1
    rate2: float
    eps: float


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

    Tensors = RowAdamTensors
    Scalars = RowAdamScalars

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

    def grid(self, scalars: RowAdamScalars) -> Grid:
        return Grid(scalars.entries, scalars.width)
