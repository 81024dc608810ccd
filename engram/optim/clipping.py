"""Clipping dense, sparse and sharded gradients together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from engram import torch_private
from engram.distributed.rows import as_sharded
from engram.functional.row_sums import at_least_fp32, counts_without_waiting, mark_summed, sparse_gradient, summed_parts
from engram.functional.square_sum import square_sum

# Elements. On the CPU, PyTorch's norm takes one thread, and copies 16-bit values to fp32 first.
_LARGE = 1 << 18
# Elements. torch_npu's norm first copies all of a call's 16-bit values to fp32.
_MOST_COPIED = 1 << 26


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    *,
    pipeline_group: dist.ProcessGroup | DeviceMesh | None = None,
) -> Tensor:
    """Scale dense, sparse and sharded gradients so that their joint 2-norm is at most `max_norm`.

    Returns the norm before clipping. It never waits for an accelerator. With sharded parameters, all ranks must call
    it. `pipeline_group` holds one rank of each pipeline stage, as a process group or a mesh of one dimension. The norm
    is then that of all stages' gradients, and every stage must call this.
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be at least 0, but got {max_norm}")
    stages = _as_group(pipeline_group)
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    grads = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
    total = _joint_square_sum(grads) if grads else torch.tensor(0.0)
    norm = (total if stages is None else _sum_over_stages(total, stages)).sqrt()

    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    if not (_is_readable(factor) and factor == 1):
        for values in (_own_memory(grad) for _, grad in grads if grad.is_sparse):
            # An accelerator would round a factor with no axis to the values' dtype.
            values.mul_(factor.cpu() if values.is_cpu else factor.to(values.device).view(1))
        for group in _alike(_own_memory(grad) for _, grad in grads if not grad.is_sparse):
            for each in _factors_for(group[0], factor):
                torch_private.scale_each(group, each)
    return norm


def for_clipping(parameters: Iterable[Tensor]) -> Iterator[Tensor]:
    """The parameters as `torch.nn.utils.clip_grad_norm_` can take them, for a trainer that insists on calling it.

    A table with a sparse gradient is replaced by a stand-in, whose dense gradient is the memory of the summed rows.
    """
    for parameter in parameters:
        if (grad := parameter.grad) is None or not grad.is_sparse:
            yield parameter
            continue
        rows, values = summed_parts(grad)
        rows, values = mark_summed(rows, values.to(grad.dtype))
        grad.data = sparse_gradient(rows, values, len(grad))
        if isinstance(parameter, DTensor):  # the rows that are left out are zero, so no norm misses them
            values = as_sharded(values, parameter.device_mesh, parameter.shape)
        stand_in = values.detach()
        stand_in.grad = values
        yield stand_in


def _factors_for(grad: Tensor, factor: Tensor) -> list[Tensor]:
    """An accelerator scales many tensors in one launch only by a factor of their own dtype."""
    factor = factor.to(grad.device)
    if counts_without_waiting(grad):
        return [factor]
    if grad.dtype is not torch.float16:
        return [factor.to(grad.dtype)]
    normal = factor.clamp(min=torch.finfo(torch.float16).tiny)  # a smaller one would lose its digits
    return [normal.half(), (factor / normal).half()]


def _as_group(stages: Any) -> dist.ProcessGroup | None:
    if isinstance(stages, DeviceMesh):
        if stages.ndim != 1:
            raise ValueError(f"pipeline_group must be a mesh of one dimension, but got shape {stages.shape}")
        return stages.get_group()
    if stages is not None and not isinstance(stages, dist.ProcessGroup):
        raise TypeError(f"pipeline_group must be a ProcessGroup or a DeviceMesh, but got {type(stages).__name__}")
    return stages


def _sum_over_stages(total: Tensor, stages: dist.ProcessGroup) -> Tensor:
    """The message's device and dtype follow from the group alone: a stage may have other gradients, or none."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or dist.get_backend(stages) == "gloo":
        message = total.to("cpu", torch.float64)
    else:
        message = total.to(accelerator, torch.float32)
    dist.all_reduce(message, group=stages)
    return message.to(total)


def _joint_square_sum(grads: list[tuple[Tensor, Tensor]]) -> Tensor:
    """From pairs of a parameter and its gradient, over all the ranks that they are sharded on."""
    device = grads[0][1].device
    # One reduction serves all gradients that are sharded alike.
    by_sharding: dict[Any, list[Tensor]] = defaultdict(list)
    for parameter, grad in grads:
        values, sharding = _local_values(parameter, grad)
        by_sharding[sharding].append(values)
    totals = []
    for sharding, tensors in by_sharding.items():
        total = _total([_square_sum(group).to(device) for group in _alike(tensors)])
        if sharding is not None:
            mesh, placements = sharding
            over_ranks = [Replicate() if placement.is_replicate() else Partial() for placement in placements]
            total = DTensor.from_local(total, mesh, over_ranks).full_tensor().to(device)
        totals.append(total)
    return _total(totals)


def _local_values(parameter: Tensor, grad: Tensor) -> tuple[Tensor, Any]:
    """This rank's part of a gradient's elements, and the mesh and placements that hold the rest, if any."""
    if grad.is_sparse:
        by_row = grad.ndim == 2 and grad.sparse_dim() == 1 and grad.is_floating_point()
        values = summed_parts(grad)[1] if by_row else at_least_fp32(grad).coalesce().values()
        return values, (parameter.device_mesh, parameter.placements) if isinstance(parameter, DTensor) else None
    if not isinstance(grad, DTensor):
        return grad, None
    if any(placement.is_partial() for placement in grad.placements):
        return grad.full_tensor(), None
    return grad.to_local(), (grad.device_mesh, grad.placements)


def _own_memory(grad: Tensor) -> Tensor:
    if isinstance(grad, DTensor):
        return grad.to_local()
    return torch_private.sparse_parts(grad)[1] if grad.is_sparse else grad


def _alike(tensors: Iterable[Tensor]) -> Iterable[list[Tensor]]:
    """Groups that one launch can take."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor)
    return groups.values()


def _square_sum(group: list[Tensor]) -> Tensor:
    ours = [each.is_cpu and each.numel() >= _LARGE and each.is_floating_point() for each in group]
    parts = [square_sum(each) for each, is_ours in zip(group, ours, strict=True) if is_ours]
    if others := [each for each, is_ours in zip(group, ours, strict=True) if not is_ours]:
        dtype = torch.promote_types(others[0].dtype, torch.float32)
        batches = [others] if others[0].is_cuda or others[0].dtype is dtype else _in_batches(others)
        norms = [norm for batch in batches for norm in torch_private.norm_of_each(batch, dtype)]
        parts.append(torch.stack(norms).square().sum())
    return _total(parts)


def _in_batches(tensors: list[Tensor]) -> list[list[Tensor]]:
    batches: list[list[Tensor]] = []
    room = -1
    for piece in (piece for each in tensors for piece in each.flatten().split(_MOST_COPIED)):
        if piece.numel() > room:
            batches.append([])
            room = _MOST_COPIED
        batches[-1].append(piece)
        room -= piece.numel()
    return batches


def _total(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.stack(parts).sum()


def _is_readable(tensor: Tensor) -> bool:
    return counts_without_waiting(tensor) and type(tensor) is Tensor and not torch.compiler.is_compiling()
