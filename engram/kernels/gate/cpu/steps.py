"""The steps that the gate's programs share with the mixer's. `upcoming` holds the rows to prefetch."""

from typing import Any

import tilelang.cpu.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cpu.simd import Rows, fma, prefetch_each
from engram.kernels.gate import formulas
from engram.kernels.shared.cpu import Product

# From here on, a worker gains by multiplying the two weights once, into its scratch space.
TOKENS_WORTH_A_COPY = 3


@T.macro
def add_products(d: Expr, n: Expr, sums: Any, xs: Rows, ks: Rows, ws: Rows | Product, upcoming: Any) -> None:
    prefetch_each(d, upcoming)
    x = xs.load(d, n)
    k = ks.load(d, n)
    sums[0] = fma(x * ws.load(d, n), k, sums[0])
    sums[1] = fma(x, x, sums[1])
    sums[2] = fma(k, k, sums[2])


@T.macro
def write_statistics(stats: Any, h: Expr, sums: Any, width: Expr, eps: Expr, clamp: Expr) -> None:
    """`dot`, `g`, `rstd_x` and `rstd_k`, from the sums of `add_products`."""
    stats[0, h] = sums[0]
    stats[2, h] = formulas.inverse_rms(sums[1], width, T.cast(eps, stats.dtype))
    stats[3, h] = formulas.inverse_rms(sums[2], width, T.cast(eps, stats.dtype))
    z = formulas.score(stats[0, h], stats[2, h], stats[3, h], width)
    stats[1, h] = formulas.gate(z, T.cast(clamp, stats.dtype))


@T.macro
def write_coefficients(cs: Any, h: Expr, grad_g: Expr, stats: Any, width: Expr, clamp: Expr) -> None:
    """The `c` of `stream_gradients`."""
    dot, rstd_x, rstd_k = stats
    z = formulas.score(dot, rstd_x, rstd_k, width)
    grad_z = formulas.score_gradient(grad_g, z, T.cast(clamp, cs.dtype))
    beta, x_decay, k_decay = formulas.coefficients(grad_z, z, rstd_x, rstd_k, width)
    cs[h, 0], cs[h, 1], cs[h, 2] = beta, -x_decay, -k_decay


@T.macro
def stream_gradients(d: Expr, n: Expr, inputs: Any, c: Any, outputs: Any, wanted: Any, upcoming: Any) -> None:
    """`gos` is `None` without the residual."""
    gos, xs, ks, ws = inputs
    grad_xs, grad_ks, grad_ws = outputs
    prefetch_each(d, upcoming)
    x = xs.load(d, n)
    k = ks.load(d, n)
    beta_w = c[0] * ws.load(d, n)
    if wanted[0] != 0:
        if gos is not None:
            go = gos.load(d, n)
            grad_xs.store(d, n, fma(beta_w, k, fma(c[1], x, go)))
        else:
            grad_xs.store(d, n, fma(beta_w, k, c[1] * x))
    if wanted[1] != 0:
        grad_ks.store(d, n, fma(beta_w, x, c[2] * k))
    if wanted[2] != 0:
        grad_w = grad_ws.load(d, n)
        grad_ws.store(d, n, fma(c[0] * x, k, grad_w))
