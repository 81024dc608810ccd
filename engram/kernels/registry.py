"""Every kernel. Importing an op declares its kernels, so a new op adds its name here."""

from engram.kernels import fetch, gate, lookup, mixer, pool, row_adam, row_sums, sinkhorn, square_sum, weights
from engram.kernels.contract import Spec
from engram.kernels.declaration import DECLARATIONS, Declaration

OPS = fetch, gate, lookup, mixer, pool, row_adam, row_sums, sinkhorn, square_sum, weights


def declaration_of(spec: Spec) -> Declaration:
    return DECLARATIONS[type(spec)]
