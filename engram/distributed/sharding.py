"""`shard_table`, and keeping its tables out of DDP and FSDP2."""

from typing import Literal

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from engram import torch_private
from engram.distributed.rows import as_sharded, copy_from_first_replica, first_row, local_rows, shard_size
from engram.distributed.table import ShardedTable
from engram.modules.ddp import watch_ddp
from engram.modules.layer import Engram, resident_table
from engram.modules.table import Table


def shard_table(layer: Engram, mesh: DeviceMesh, *, reduce: Literal["mean", "sum"] = "mean") -> Engram:
    """Make `layer.table.weight` a `DTensor` whose rows are split over `mesh`, and return the layer.

    A mesh of two dimensions is replicas × shards, as in FSDP2: each replica holds one copy of the table, and starts
    from the first one's values.

    A table on `meta` stays there, for `to_empty` and then `reset_parameters` or a checkpoint. Of any other, each rank
    keeps its own rows. From here on, all ranks must call the layer, and its backward, together.

    Args:
        reduce: the table's gradient is the ranks' "mean", as under DDP and by default FSDP2, or their "sum", for a
            trainer that sets FSDP2's divide factor to 1. A lookup is refused if FSDP2 around the layer disagrees.
    """
    table = resident_table(layer)
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, but got {type(mesh).__name__}")
    if mesh.ndim > 2:
        raise ValueError(f"mesh must have one dimension, or two for replicas × shards, but got shape {mesh.shape}")
    if reduce not in ("mean", "sum"):
        raise ValueError(f"reduce must be 'mean' or 'sum', but got {reduce!r}")
    first, size = first_row(table.num_embeddings, mesh), shard_size(table.num_embeddings, mesh)
    weight = as_sharded(table.weight.detach()[first : first + size].clone(), mesh, table.weight.shape)
    if not weight.is_meta:
        copy_from_first_replica(local_rows(weight)[0], mesh)
    sharded = ShardedTable.from_pretrained(weight, freeze=not table.weight.requires_grad, sparse=table.sparse)
    sharded.reduce = reduce
    layer.table = sharded.train(table.training)
    watch_ddp(Table)
    return layer


def ignore_tables_in_ddp(model: nn.Module) -> None:
    """Put the sharded tables on DDP's ignore list. Call it on the module that DDP is about to wrap."""
    names = [f"{name}.weight" for name, part in model.named_modules() if isinstance(part, ShardedTable)]
    torch_private.ignore_in_ddp(model, names)


def ignore_tables_in_fsdp(model: nn.Module) -> None:
    """Make `fully_shard` pass by the sharded tables, where a trainer calls it and takes no `ignored_params`."""
    for part in model.modules():
        if isinstance(part, ShardedTable):
            torch_private.ignore_in_fsdp(part)
