"""The gate's two weights: their product, and the reduce step that turns partial sums into their gradients."""

from collections.abc import Iterable

import torch
from torch import Tensor

from engram.kernels.declaration import CpuProgram, CudaProgram, Declaration, Program
from engram.kernels.samples import Samples
from engram.kernels.weights import plan, reference
from engram.kernels.weights.contract import FUSE_COLUMNS, REDUCE_COLUMNS, FusedWeightSpec, GradWeightReduceSpec


def _draw_weights(dtype: torch.dtype, draw: Samples) -> tuple[Tensor, Tensor]:
    rows = 9 if draw.many else 1
    return draw.floats(dtype, rows, 1000), draw.floats(dtype, rows, 1000)


def _sample_fuse(spec: FusedWeightSpec, draw: Samples) -> Iterable[Tensor]:
    return [plan.fuse(draw, *_draw_weights(spec.weight_dtype, draw), draw.many, spec.real)]


def _sample_reduce(spec: GradWeightReduceSpec, draw: Samples) -> Iterable[Tensor]:
    hidden, embed = _draw_weights(spec.weight_dtype, draw)
    partial = draw.floats(spec.real, 3, *hidden.shape)
    into = (draw.floats(spec.real, *hidden.shape), draw.floats(spec.real, *hidden.shape)) if draw.many else None
    return plan.reduce(draw, partial, hidden, embed, draw.many, into)


KERNELS = (
    Declaration(
        "fused_weight",
        FusedWeightSpec,
        reference.fuse_kernel,
        _sample_fuse,
        lambda sizes: map(FusedWeightSpec, sizes.weight_dtypes()),
        {
            "cpu": CpuProgram("weights.cpu:fused_weight"),
            "cuda": CudaProgram("weights.cuda:fused_weight", lambda _, s, sms: -(-s.size // FUSE_COLUMNS)),
            "ascend": Program("weights.ascend:fused_weight"),
        },
    ),
    Declaration(
        "grad_weight_reduce",
        GradWeightReduceSpec,
        reference.reduce_kernel,
        _sample_reduce,
        lambda sizes: map(GradWeightReduceSpec, sizes.weight_dtypes()),
        {
            "cpu": CpuProgram("weights.cpu:grad_weight_reduce"),
            "cuda": CudaProgram("weights.cuda:grad_weight_reduce", lambda _, s, sms: -(-s.size // REDUCE_COLUMNS)),
            "ascend": Program("weights.ascend:grad_weight_reduce"),
        },
    ),
)
