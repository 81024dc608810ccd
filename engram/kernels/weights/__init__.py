"""The gate's two weights: their product, and the reduce step that turns partial sums into their gradients."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from engram.kernels.declaration import Declaration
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


def _specs(kind: Any) -> Any:
    return lambda sizes: map(kind, sizes.weight_dtypes())


FUSE = Declaration("fused_weight", FusedWeightSpec, reference.fuse_kernel, _sample_fuse, _specs(FusedWeightSpec))
FUSE.cpu("fused_weight")
FUSE.cuda("fused_weight", lambda _, s, sms: -(-s.size // FUSE_COLUMNS))
FUSE.ascend("fused_weight")

REDUCE = Declaration(
    "grad_weight_reduce", GradWeightReduceSpec, reference.reduce_kernel, _sample_reduce, _specs(GradWeightReduceSpec)
)
REDUCE.cpu("grad_weight_reduce")
REDUCE.cuda("grad_weight_reduce", lambda _, s, sms: -(-s.size // REDUCE_COLUMNS))
REDUCE.ascend("grad_weight_reduce")
