"""Sums the partials, and gives each of the four weights its gradient, for one worker's channels."""

from typing import Any

import tilelang.cpu.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cpu.simd import LANES, Rows, fma, scalar_type, share, sweep, vector_type, zeros
from engram.kernels.mixer.contract import ReduceSpec
from engram.kernels.mixer.cpu.taps import load_by_tap, store_by_channel


def reduce(spec: ReduceSpec, a: Any) -> None:
    K, real = spec.kernel_size, spec.real
    scalar = scalar_type(real)

    @T.macro
    def sum_partials(d: Expr, n: Expr, partial: Rows, partials: Expr) -> Expr:
        total = T.alloc_local((1,), vector_type(real))
        total[0] = zeros(scalar)
        for p in T.serial(partials):
            total[0] = total[0] + partial[p].load(d, n)
        return total[0]

    @T.macro
    def gate_weights(d: Expr, n: Expr, partial: Rows, partials: Expr, weights: Any, grads: Any, shift: Expr) -> None:
        grad_w = sum_partials(d, n, partial, partials)
        grads[0].store(d, n, grad_w * (weights[1].load(d, n) + shift))
        grads[1].store(d, n, grad_w * (weights[0].load(d, n) + shift))

    @T.macro
    def conv_weights(
        d: Expr, n: Expr, partial: Any, size: Expr, partials: Expr, weights: Any, grads: Any, shift: Expr
    ) -> None:
        by_tap = T.alloc_local((K * LANES,), scalar)  # the weight, and then its gradient
        grad_norm = T.alloc_local((1,), vector_type(real))
        load_by_tap(by_tap, weights[1], d, n)
        norm = weights[0].load(d, n) + shift
        grad_norm[0] = zeros(scalar)
        for j in T.serial(K):
            tap = Rows(real, real, by_tap, j * LANES)
            grad_tap = sum_partials(d, n, Rows(real, real, partial, j * size, K * size), partials)
            grad_norm[0] = fma(grad_tap, tap.load(0, n), grad_norm[0])
            tap.store(0, n, grad_tap * norm)
        grads[0].store(d, n, grad_norm[0])
        store_by_channel(grads[1], by_tap, d, n)

    @T.macro
    def main() -> None:
        channels, addend = share(a.size, a.worker, a.workers), T.cast(a.shift, scalar)
        weights = Rows(real, spec.weight_dtype, a.weight_hidden, 0), Rows(real, spec.weight_dtype, a.weight_embed, 0)
        grads = Rows(real, spec.grad_dtype, a.grad_hidden, 0), Rows(real, spec.grad_dtype, a.grad_embed, 0)
        partial = Rows(real, real, a.fused_partial, 0, a.size)
        sweep(channels, gate_weights, partial, a.fused_partials, weights, grads, addend)
        weights = Rows(real, spec.weight_dtype, a.norm_weight, 0), Rows(real, spec.weight_dtype, a.conv_weight, 0, K)
        grads = Rows(real, spec.grad_dtype, a.grad_norm, 0), Rows(real, spec.grad_dtype, a.grad_conv, 0, K)
        sweep(channels, conv_weights, a.taps_partial, a.size, a.taps_partials, weights, grads, addend)

    main()
