"""Each kernel's name, parameters and plan, known without TileLang."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from engram.kernels import contracts as c
from engram.kernels.cuda import plan


class Signature(NamedTuple):
    name: str
    tensors: dict[str, torch.dtype]  # in the contract's order
    scalars: dict[str, type]
    # Row kernels have a planner, and run one block per worker. A block of the others takes a few columns.
    planner: Callable[[Any, int], plan.Plan] | None
    block_columns: int


class Variant(NamedTuple):
    """One `__global__` function. A spec has one for any alignment, and may have a second that needs 16 bytes."""

    name: str
    parameters: list[str]  # TileLang sorts them, and drops the unused
    threads: int
    shared_bytes: int
    stride_multiple: int  # 1 for the kernel that takes any alignment


# Each kernel's name, planner and columns for a block.
_KERNELS: dict[type, tuple[str, Any, int]] = {
    c.FusedWeightSpec: ("fused_weight", None, plan.FUSE_THREADS),
    c.GradWeightReduceSpec: ("grad_weight_reduce", None, plan.WARP),
    c.GateForwardSpec: ("gate_forward", plan.gate_forward, 0),
    c.GateBackwardSpec: ("gate_backward", plan.gate_backward, 0),
    c.ConvForwardSpec: ("conv_forward", plan.conv_forward, 0),
    c.ConvBackwardSpec: ("conv_backward", plan.conv_backward, 0),
}


def signature_of(spec: c.Spec) -> Signature:
    name, planner, block_columns = _KERNELS[type(spec)]
    _, scalars = c.ARGUMENTS[type(spec)]
    return Signature(name, c.tensor_dtypes(spec), scalars.__annotations__, planner, block_columns)
