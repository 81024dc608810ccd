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
    planner: Callable[[Any, int], plan.Plan] | None = None
    block_columns: int = 0


class Variant(NamedTuple):
    """One `__global__` function. A spec has one for any alignment, and may have a second that needs 16 bytes."""

    name: str
    parameters: list[str]  # TileLang sorts them, and drops the unused
    threads: int
    shared_bytes: int
    stride_multiple: int  # 1 for the kernel that takes any alignment


def signature_of(spec: c.Spec) -> Signature:
    match spec:
        case c.FusedWeightSpec():
            tensors = _dtypes(c.FusedWeightTensors, ("weight_hidden weight_embed", spec.weight_dtype))
            return Signature("fused_weight", tensors, c.FusedWeightScalars.__annotations__, None, plan.FUSE_THREADS)
        case c.GradWeightReduceSpec():
            tensors = _dtypes(c.GradWeightReduceTensors, ("weight_hidden weight_embed", spec.weight_dtype))
            return Signature("grad_weight_reduce", tensors, c.GradWeightReduceScalars.__annotations__, None, plan.WARP)
        case c.GateForwardSpec():
            tensors = _dtypes(
                c.GateForwardTensors,
                ("x out", spec.dtype),
                ("keys value", spec.kv_dtype),
                ("weight weight_embed", spec.weight_dtype or torch.float32),
                ("mask", torch.bool),
            )
            return Signature("gate_forward", tensors, c.GateForwardScalars.__annotations__, plan.gate_forward)
        case c.GateBackwardSpec():
            tensors = _dtypes(
                c.GateBackwardTensors,
                ("grad_out x grad_x", spec.dtype),
                ("keys value grad_keys grad_value", spec.kv_dtype),
                ("mask", torch.bool),
            )
            return Signature("gate_backward", tensors, c.GateBackwardScalars.__annotations__, plan.gate_backward)
        case c.ConvForwardSpec():
            tensors = _dtypes(c.ConvForwardTensors, ("u x out", spec.dtype), ("segment", torch.int32))
            return Signature("conv_forward", tensors, c.ConvForwardScalars.__annotations__, plan.conv_forward)
        case c.ConvBackwardSpec():
            tensors = _dtypes(c.ConvBackwardTensors, ("grad_out u grad_u", spec.dtype), ("segment", torch.int32))
            return Signature("conv_backward", tensors, c.ConvBackwardScalars.__annotations__, plan.conv_backward)


def _dtypes(tensors: Any, *groups: tuple[str, torch.dtype]) -> dict[str, torch.dtype]:
    """Tensors that no group names are fp32."""
    named = {name: dtype for names, dtype in groups for name in names.split()}
    return {name: named.get(name, torch.float32) for name in tensors._fields}
