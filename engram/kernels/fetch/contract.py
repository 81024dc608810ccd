"""Reads rows from a table in pinned host memory: ahead of their lookup, and again where that guess was wrong."""

from typing import Any

import torch

from engram.kernels.contract import INT, STRIDE, UPDATE, Grid, Operand, Spec

PROBLEM = "a row is outside the table"
LANES = 16  # bytes in an aligned vector
IN_FLIGHT = 4  # vectors that a thread asks for before it stores the first


class FetchSpec(Spec):
    """`values[i] = table[rows[i]]` wherever `held[i]` differs. A row outside the table fails a device-side assert."""

    rows = Operand(torch.int64)  # [total]
    held = Operand(torch.int64, flag="has_held")  # [total]: the rows that `values` already has
    table = Operand(torch.uint8, vectors=True)  # of any dtype, moved as bytes
    values = Operand(torch.uint8, UPDATE, vectors=True)  # [total, head_dim]
    total = table_rows = INT
    width = STRIDE

    def grid(self, s: Any) -> Grid:
        return Grid(s.total, s.width)
