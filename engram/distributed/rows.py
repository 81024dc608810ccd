"""Which rank holds which rows. They are split over a mesh's last dimension, and repeated over the one before it."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard


def local_rows(table: Tensor) -> tuple[Tensor, int]:
    """This rank's rows of a whole or sharded table, detached, and the number of the first."""
    if not isinstance(table, DTensor):
        return table.detach(), 0
    with torch.no_grad():
        return table.to_local().detach(), first_row(len(table), table.device_mesh)


def shard_size(rows: int, mesh: DeviceMesh) -> int:
    """As in `torch.chunk`, which `DTensor` follows: the last shards may be smaller, or empty."""
    return -(-rows // mesh.shape[-1])


def first_row(rows: int, mesh: DeviceMesh) -> int:
    return shard_size(rows, mesh) * mesh.get_local_rank(mesh.ndim - 1)


def by_row(mesh: DeviceMesh) -> tuple[Placement, ...]:
    return *[Replicate()] * (mesh.ndim - 1), Shard(0)


def as_sharded(local: Tensor, mesh: DeviceMesh, shape: Sequence[int]) -> DTensor:
    return DTensor.from_local(local, mesh, by_row(mesh), shape=torch.Size(shape), stride=(shape[1], 1))


def shard_group(mesh: DeviceMesh) -> dist.ProcessGroup:
    """The ranks that hold one copy of the table together with this one."""
    return mesh.get_group(mesh.ndim - 1)


def replica_group(mesh: DeviceMesh) -> dist.ProcessGroup | None:
    """The ranks that hold the same rows as this one, if there are others."""
    return mesh.get_group(0) if mesh.size() > mesh.shape[-1] else None


def copy_from_first_replica(tensor: Tensor, mesh: DeviceMesh) -> None:
    """Replicas get equal updates, so nothing would ever mend a difference at the start."""
    if (replicas := replica_group(mesh)) is not None:
        dist.broadcast(tensor, group=replicas, group_src=0)
