"""Sums the partials, and gives each of the four weights its gradient."""

from typing import Any

import tilelang.cuda.language as T

from engram.kernels.backends.cuda.language import each, fma, hold, macro
from engram.kernels.backends.cuda.limits import WARP
from engram.kernels.mixer.contract import ReduceSpec
from engram.kernels.shared.cuda import REDUCE_SLICES, sum_partials


@macro
def mixer_reduce(spec: ReduceSpec, aligned: bool, args: Any) -> None:
    K, size = spec.kernel_size, args.size
    with T.Kernel(args.blocks, threads=WARP * REDUCE_SLICES) as block:
        cell = block * WARP + T.get_thread_binding() % WARP
        grad_w = sum_partials(args.fused_partial, args.fused_partials, size, cell, cell < size)
        grad_taps = [
            sum_partials(args.taps_partial, args.taps_partials, K * size, j * size + cell, cell < size) for j in each(K)
        ]
        if T.get_thread_binding() < WARP and cell < size:
            hidden, embed, norm = [
                hold(T.cast(weight[cell], "float32") + args.shift)
                for weight in (args.weight_hidden, args.weight_embed, args.norm_weight)
            ]
            grad_norm = T.alloc_var("float32", init=0.0)
            for j in each(K):
                grad_norm = fma(grad_taps[j], T.cast(args.conv_weight[cell * K + j], "float32"), grad_norm)
                args.grad_conv[cell * K + j] = T.cast(grad_taps[j] * norm, args.grad_conv.dtype)
            args.grad_norm[cell] = T.cast(grad_norm, args.grad_norm.dtype)
            args.grad_hidden[cell] = T.cast(grad_w * embed, args.grad_hidden.dtype)
            args.grad_embed[cell] = T.cast(grad_w * hidden, args.grad_embed.dtype)
