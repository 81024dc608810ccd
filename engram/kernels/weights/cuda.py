"""The kernels that touch only the weights. They move so little that latency, not bandwidth, sets their time."""

from typing import Any

import tilelang.cuda.language as T

from engram.kernels.backends.cuda.language import fma, macro
from engram.kernels.backends.cuda.limits import WARP
from engram.kernels.contract import Spec
from engram.kernels.shared.cuda import REDUCE_SLICES, sum_partials
from engram.kernels.weights.contract import FUSE_COLUMNS


@macro
def fused_weight(spec: Spec, aligned: bool, args: Any) -> None:
    with T.Kernel(args.blocks, threads=FUSE_COLUMNS) as block:
        cell = T.cast(block, "int64") * FUSE_COLUMNS + T.get_thread_binding()
        if cell < args.size:
            hidden = T.cast(args.weight_hidden[cell], "float32") + args.shift
            embed = T.cast(args.weight_embed[cell], "float32") + args.shift
            args.fused[cell] = hidden * embed


@macro
def grad_weight_reduce(spec: Spec, aligned: bool, args: Any) -> None:
    with T.Kernel(args.blocks, threads=WARP * REDUCE_SLICES) as block:
        cell = block * WARP + T.get_thread_binding() % WARP
        total = sum_partials(args.partial, args.partials, args.size, cell, cell < args.size)
        if T.get_thread_binding() < WARP and cell < args.size:
            embed = T.cast(args.weight_embed[cell], "float32") + args.shift
            hidden = T.cast(args.weight_hidden[cell], "float32") + args.shift
            if args.accumulate != 0:
                args.grad_hidden[cell] = fma(total, embed, args.grad_hidden[cell])
                args.grad_embed[cell] = fma(total, hidden, args.grad_embed[cell])
            else:
                args.grad_hidden[cell] = total * embed
                args.grad_embed[cell] = total * hidden
