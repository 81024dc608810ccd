"""The gate's backward pass for one worker's tokens.

A token is read from memory once: the first sweep forms `grad_v` and `sum_d go·v`, and the second finds `go` in the
cache. Both prefetch ahead, so memory never waits for the arithmetic.
"""

from typing import Any

import tilelang.cpu.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cpu.simd import (
    STREAMING_BYTES,
    Rows,
    fma,
    scalar_type,
    share,
    sum_row,
    sweep,
    tokens_of,
    vector_type,
    zeros,
)
from engram.kernels.gate.contract import GateBackwardSpec
from engram.kernels.gate.cpu.steps import stream_gradients, write_coefficients
from engram.kernels.shared.cpu import pass_through


def gate_backward(spec: GateBackwardSpec, a: Any) -> None:
    H, real = spec.hc_mult, spec.real
    scalar = scalar_type(real)

    @T.macro
    def value_gradient(
        d: Expr, n: Expr, sums: Any, gos: Rows, g: Any, vs: Rows, grad_vs: Rows, want_value: Expr, upcoming: Rows
    ) -> None:
        grad_v = T.alloc_local((1,), vector_type(real))
        grad_v[0] = zeros(scalar)
        v = vs.load(d, n)
        for h in T.unroll(H, explicit=True):
            go = gos[h].load(d, n)
            sums[h] = fma(go, v, sums[h])
            grad_v[0] = fma(g[h], go, grad_v[0])
            upcoming[h].prefetch(d)
        if want_value != 0:
            grad_vs.store(d, n, grad_v[0])

    @T.macro
    def main() -> None:
        g = T.alloc_local((H,), scalar)
        grad_g = T.alloc_local((H,), scalar)
        cs = T.alloc_local((H, 3), scalar)
        width = T.cast(a.D, scalar)
        streaming = a.tokens * a.D * (H * spec.dtype.itemsize) > STREAMING_BYTES
        ws = Rows(real, real, a.weight, 0, a.D)
        grad_ws = Rows(real, real, a.partial, a.worker * H * a.D, a.D)
        if a.want_weight != 0:
            grad_ws.clear(H * a.D)
        first, last = share(a.tokens, a.worker, a.workers)
        all_gos = tokens_of(spec, a, "grad_out")
        all_xs = tokens_of(spec, a, "x")
        all_ks = tokens_of(spec, a, "keys")
        all_vs = tokens_of(spec, a, "value")
        wanted = a.want_x, a.want_keys, a.want_weight
        for t in T.serial(first, last):
            gos, xs, ks, vs = all_gos[t], all_xs[t], all_ks[t], all_vs[t]
            after = T.min(t + 1, last - 1)
            next_gos, next_ks = all_gos[after], all_ks[after]
            grad_xs = Rows(real, spec.dtype, a.grad_x, t * H * a.D, a.D, streaming)
            grad_ks = Rows(real, spec.kv_dtype, a.grad_keys, t * a.grad_keys_token, a.D, streaming)
            grad_vs = Rows(
                real, spec.kv_dtype, a.grad_value, a.grad_value_offset + t * a.grad_value_token, 0, streaming
            )
            if a.masked == 0 or a.mask[t] != 0:
                for h in T.serial(H):
                    g[h] = a.gate[t * H + h]
                sum_row(grad_g, a.D, value_gradient, gos, g, vs, grad_vs, a.want_value, xs)
                if a.want_x + a.want_keys + a.want_weight != 0:
                    for h in T.serial(H):
                        stats = a.dot[t * H + h], a.rstd_x[t * H + h], a.rstd_k[t * H + h]
                        write_coefficients(cs, h, grad_g[h], stats, width, a.clamp)
                    for h in T.serial(H):
                        c0, c1, c2 = cs[h, 0], cs[h, 1], cs[h, 2]
                        inputs = gos[h] if spec.residual else None, xs[h], ks[h], ws[h]
                        upcoming = next_gos[h], next_ks[h]
                        outputs = grad_xs[h], grad_ks[h], grad_ws[h]
                        sweep((0, a.D), stream_gradients, inputs, (c0, c1, c2), outputs, wanted, upcoming)
            else:
                if a.want_x != 0:
                    pass_through(grad_xs, gos if spec.residual else None, H, a.D)
                if a.want_keys != 0:
                    grad_ks.clear(H * a.D)
                if a.want_value != 0:
                    grad_vs.clear(a.D)

    main()
