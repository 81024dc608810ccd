import torch

from engram.kernels.contract import FLOAT, INT, WRITE, Grid, Operand, Spec


class ParabolaSpec(Spec):
    """`y = factor · x²`."""

    x = Operand(torch.float32, strides=("stride",))
    y = Operand(torch.float32, WRITE)
    total = INT
    factor = FLOAT

    def grid(self, s):
        return Grid(s.total, 1)
