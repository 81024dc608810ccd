"""The mixer's output for one worker's tokens.

A term that is left out reads the row of one that counts, with a factor of zero. That selects, because a NaN in that
row spoils the result in any case.
"""

from typing import Any

import tilelang.cpu.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cpu.simd import (
    STREAMING_BYTES,
    Rows,
    fma,
    one_plus_decay,
    prefetch_each,
    scalar_type,
    share,
    sweep,
)
from engram.kernels.backends.scalars import once
from engram.kernels.mixer.contract import MixSpec
from engram.kernels.mixer.cpu.taps import Sequences, convolve
from engram.kernels.shared.cpu import pass_through

# This many tokens go through one stream before the next, so that its taps and their values stay in the cache.
_RUN = 16
# Columns that go through three short sweeps. In a single one, the processor would wait on a long chain of steps.
_PIECE = 256


def mix(spec: MixSpec, a: Any) -> None:
    H, K, real = spec.hc_mult, spec.kernel_size, spec.real
    scalar = scalar_type(real)

    @T.macro
    def write_y(d: Expr, n: Expr, ys: Rows, vs: Rows, taps: Rows, source: Any, c: Any, upcoming: Any) -> None:
        prefetch_each(d, upcoming)
        ys.store(d, n, convolve(d, n, taps, [c[j] * vs[source[j]].load(d, n) for j in range(K)]))

    @T.macro
    def write_denominator(d: Expr, n: Expr, ys: Rows) -> None:
        ys[1].store(d, n, one_plus_decay(ys.load(d, n)))

    @T.macro
    def write_output(d: Expr, n: Expr, outs: Rows, xs: Rows, vs: Rows, g: Expr, ys: Rows) -> None:
        silu = ys.load(d, n) / ys[1].load(d, n)
        outs.store(d, n, fma(g, vs.load(d, n), xs.load(d, n)) + silu if spec.residual else fma(g, vs.load(d, n), silu))

    @T.macro
    def main() -> None:
        g, kept = T.alloc_var(scalar), T.alloc_local((2 * _PIECE,), scalar)
        c = T.alloc_local((K,), scalar)
        source = T.alloc_local((K,), "int64")  # the position that each tap reads
        counted = T.alloc_var("int64")  # the position of a term that counts, or -1
        sequences = Sequences(a.past + a.length, a.segment, a.packed)
        streaming = a.batch * a.length * a.D * (H * spec.dtype.itemsize) > STREAMING_BYTES
        first, last = share(a.batch * a.length, a.worker, a.workers)
        for run in T.serial(T.ceildiv(last - first, _RUN)):
            begin = once(first + run * _RUN)
            for h in T.serial(H):
                for t in T.serial(begin, T.min(begin + _RUN, last)):
                    b = once(T.truncdiv(t, a.length))
                    s = once(t - b * a.length)
                    joined = once(t + (b + 1) * a.past)
                    counted = -1
                    for j in T.unroll(K, explicit=True):
                        lag = (K - 1 - j) * spec.dilation
                        c[j] = 0
                        if sequences.joins(joined, a.past + s, -lag):
                            c[j] = a.scale[(joined - lag) * H + h]
                        if c[j] != 0:
                            counted = a.past + s - lag
                    for j in T.unroll(K, explicit=True):
                        source[j] = T.if_then_else(c[j] != 0, a.past + s - (K - 1 - j) * spec.dilation, counted)
                    outs = Rows(real, spec.dtype, a.out, once((t * H + h) * a.D), 0, streaming)
                    xs = Rows(real, spec.dtype, a.x, once(b * a.x_outer + s * a.x_inner + h * a.x_stream), a.x_inner)
                    vs = Rows(real, spec.kv_dtype, a.value, once(a.value_offset + b * a.value_outer), a.value_inner)
                    if counted >= 0:
                        g = T.if_then_else(c[K - 1] != 0, a.gate[t * H + h], T.cast(0, scalar))
                        ahead = once(T.min(1, a.length - 1 - s))
                        upcoming = (vs[a.past + s + ahead], xs[ahead])[: 1 + spec.residual]
                        taps = Rows(real, real, a.taps, h * a.D, H * a.D)
                        for piece in T.serial(T.ceildiv(a.D, _PIECE)):
                            span = piece * _PIECE, T.min(piece * _PIECE + _PIECE, a.D)
                            ys = Rows(real, real, kept, -piece * _PIECE, _PIECE)
                            sweep(span, write_y, ys, vs, taps, source, c, upcoming)
                            sweep(span, write_denominator, ys)
                            sweep(span, write_output, outs, xs, vs[source[K - 1]], g, ys)
                    else:
                        pass_through(outs, xs if spec.residual else None, 1, a.D)

    main()
