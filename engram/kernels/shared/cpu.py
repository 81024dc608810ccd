"""Steps that several CPU programs take."""

from dataclasses import dataclass

import tilelang.cpu.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cpu.simd import Rows


@dataclass(frozen=True)
class Product:
    """The fused weight's rows, computed as they are loaded."""

    hidden: Rows
    embed: Rows
    shift: Expr

    def __getitem__(self, index: Expr) -> "Product":
        return Product(self.hidden[index], self.embed[index], self.shift)

    def load(self, d: Expr, count: Expr) -> Expr:
        return (self.hidden.load(d, count) + self.shift) * (self.embed.load(d, count) + self.shift)


@T.macro
def copy_rows(d: Expr, count: Expr, target: Rows, source: Product) -> None:
    target.store(d, count, source.load(d, count))


@T.macro
def pass_through(targets: Rows, residuals: Rows | None, H: int, D: Expr) -> None:
    """A masked token's rows: the residual's bits, or zeros without one."""
    for h in T.serial(H):
        if residuals is not None:
            targets[h].copy_bits(residuals[h], D)
        else:
            targets[h].clear(D)
