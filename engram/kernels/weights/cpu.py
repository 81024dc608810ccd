"""The fused weight, and the reduce step that turns the workers' partials into the two weights' gradients."""

from typing import Any

import tilelang.cpu.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cpu.simd import Rows, scalar_type, share, sweep, vector_type, zeros
from engram.kernels.shared.cpu import Product, copy_rows
from engram.kernels.weights.contract import FusedWeightSpec, GradWeightReduceSpec


@T.macro
def fused_weight(spec: FusedWeightSpec, a: Any) -> None:
    real = spec.real
    hidden = Rows(real, spec.weight_dtype, a.weight_hidden, 0)
    embed = Rows(real, spec.weight_dtype, a.weight_embed, 0)
    product = Product(hidden, embed, T.cast(a.shift, scalar_type(real)))
    sweep(share(a.size, a.worker, a.workers), copy_rows, Rows(real, real, a.fused, 0), product)


@T.macro
def _store_gradient(d: Expr, count: Expr, gradient: Rows, term: Expr, accumulate: Expr) -> None:
    if accumulate != 0:
        gradient.store(d, count, gradient.load(d, count) + term)
    else:
        gradient.store(d, count, term)


def grad_weight_reduce(spec: GradWeightReduceSpec, a: Any) -> None:
    real = spec.real

    @T.macro
    def reduce(
        d: Expr, count: Expr, partial: Rows, partials: Expr, weights: Any, grads: Any, shift: Expr, accumulate: Expr
    ) -> None:
        grad_w = T.alloc_local((1,), vector_type(real))
        grad_w[0] = zeros(scalar_type(real))
        for p in T.serial(partials):
            grad_w[0] = grad_w[0] + partial[p].load(d, count)
        _store_gradient(d, count, grads[0], grad_w[0] * (weights[1].load(d, count) + shift), accumulate)
        _store_gradient(d, count, grads[1], grad_w[0] * (weights[0].load(d, count) + shift), accumulate)

    @T.macro
    def main() -> None:
        weights = Rows(real, spec.weight_dtype, a.weight_hidden, 0), Rows(real, spec.weight_dtype, a.weight_embed, 0)
        grads = Rows(real, real, a.grad_hidden, 0), Rows(real, real, a.grad_embed, 0)
        rows = Rows(real, real, a.partial, 0, a.size)
        addend = T.cast(a.shift, scalar_type(real))
        sweep(share(a.size, a.worker, a.workers), reduce, rows, a.partials, weights, grads, addend, a.accumulate)

    main()
