"""The kernels that add up the gradients of table rows: those of one lookup, and those of several micro-batches.

An *entry* is a row number with its values. Among sorted entries, those of one row form a *run*.
"""

from dataclasses import dataclass
from typing import Any

import torch

from engram.kernels.contract import INT, STRIDE, UPDATE, Grid, Operand, Spec, compute_dtype

# Entries. Runs are cut at its multiples, so a long one is shared out, in an order that no worker count changes.
CHUNK = 64


@dataclass(frozen=True)
class RowSumsSpec(Spec):
    """Sums each run in the compute dtype, and rounds once. It takes two launches.

    In the first, a chunk that begins inside a run writes the sum of its part of that run to `carries`. In the second,
    the chunk in which a run begins adds those to its own part.
    """

    dtype: torch.dtype
    sum_dtype: torch.dtype

    values = Operand("dtype", vectors=True)  # [entries, width]
    rows = Operand(torch.int64)  # [entries], sorted
    order = Operand(torch.int64)  # [entries]: where each sorted entry is in `values`
    # [entries]: where its run's sum goes in `sums`. Without it, to the run's first place, and zeros to the others.
    slots = Operand(torch.int64, flag="has_slots")
    carries = Operand("real", UPDATE, vectors=True)  # [chunks, width]
    sums = Operand("sum_dtype", UPDATE, vectors=True)  # [size, width]; a slot outside it is skipped
    entries, width, size = INT, STRIDE, INT
    carrying = INT  # 1 in the first launch, 0 in the second

    @property
    def real(self) -> torch.dtype:
        return compute_dtype(self.dtype)

    def grid(self, s: Any) -> Grid:
        return Grid(-(-s.entries // CHUNK), CHUNK * s.width)


@dataclass(frozen=True)
class AddRowsSpec(Spec):
    """`totals[slots] += values`, with each total rounded once, however often it is added to.

    An element goes on from `unrounded` if that still rounds to its total. If not, someone has written the total since,
    as clipping does, and it goes on from there.
    """

    dtype: torch.dtype
    total_dtype: torch.dtype

    values = Operand("dtype", vectors=True)  # [entries, width]
    slots = Operand(torch.int64)  # [entries], distinct. A negative one is skipped; the first is never negative.
    totals = Operand("total_dtype", UPDATE, vectors=True)  # [size, width]
    unrounded = Operand("real", UPDATE, vectors=True)  # the same before rounding, if `total_dtype` has 16 bits
    entries, width = INT, STRIDE
    filled = INT  # the slots from here on are uninitialised, and count as zeros

    @property
    def real(self) -> torch.dtype:
        return compute_dtype(self.total_dtype)

    @property
    def rounds(self) -> bool:
        return self.total_dtype is not self.real

    def grid(self, s: Any) -> Grid:
        return Grid(s.entries, s.width)
