"""The fused weight, and the reduce step that turns the workers' partials into the two weights' gradients."""
# mypy: disable-error-code="valid-type"

from typing import Any

import tilelang.cpu.language as T

from engram.kernels.contracts import FusedWeightSpec, GradWeightReduceSpec, compute_dtype
from engram.kernels.cpu.simd import Rows, memory, program, scalar_type, share, sweep, vector_type, zeros
from engram.kernels.formulas import Expr


@T.macro
def store_fused(d: Expr, count: Expr, hidden: Rows, embed: Rows, shift: Expr, fused: Rows) -> None:
    fused.store(d, count, (hidden.load(d, count) + shift) * (embed.load(d, count) + shift))


def fused_weight(spec: FusedWeightSpec) -> Any:
    real = compute_dtype(spec.weight_dtype)

    @program
    def main(
        weight_hidden: memory(spec.weight_dtype),
        weight_embed: memory(spec.weight_dtype),
        fused: memory(real),
        size: T.int64,
        shift: T.float64,
        worker: T.int64,
        workers: T.int64,
    ) -> None:
        with T.Kernel(1):
            hidden = Rows(real, spec.weight_dtype, weight_hidden, 0)
            embed = Rows(real, spec.weight_dtype, weight_embed, 0)
            sweep(
                share(size, worker, workers),
                store_fused,
                hidden,
                embed,
                T.cast(shift, scalar_type(real)),
                Rows(real, real, fused, 0),
            )

    return main


@T.macro
def _store_gradient(d: Expr, count: Expr, gradient: Rows, term: Expr, accumulate: Expr) -> None:
    if accumulate != 0:
        gradient.store(d, count, gradient.load(d, count) + term)
    else:
        gradient.store(d, count, term)


def grad_weight_reduce(spec: GradWeightReduceSpec) -> Any:
    real = compute_dtype(spec.weight_dtype)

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

    @program
    def main(
        partial: memory(real),
        weight_hidden: memory(spec.weight_dtype),
        weight_embed: memory(spec.weight_dtype),
        grad_hidden: memory(real),
        grad_embed: memory(real),
        size: T.int64,
        partials: T.int64,
        accumulate: T.int64,
        shift: T.float64,
        worker: T.int64,
        workers: T.int64,
    ) -> None:
        with T.Kernel(1):
            weights = Rows(real, spec.weight_dtype, weight_hidden, 0), Rows(real, spec.weight_dtype, weight_embed, 0)
            grads = Rows(real, real, grad_hidden, 0), Rows(real, real, grad_embed, 0)
            rows = Rows(real, real, partial, 0, size)
            sweep(
                share(size, worker, workers),
                reduce,
                rows,
                partials,
                weights,
                grads,
                T.cast(shift, scalar_type(real)),
                accumulate,
            )

    return main
