"""A sharded table must reduce its gradient as FSDP2 does the rest of its layer's."""

import weakref

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from engram import torch_private
from engram.distributed.exchange import Shard
from engram.distributed.rows import local_rows
from engram.modules.table import Table

_units = WeakIdKeyDictionary()  # by a shard's storage: a weak reference to the FSDP2 module around it


def check_reduction(local: Tensor, shard: Shard, reduce: str) -> None:
    """At each lookup, for FSDP2's factor is set after wrapping, and may change."""
    if (unit := _unit_around(local)) is None:
        return
    for ranks, divisor in torch_private.fsdp_reductions(unit):
        if ranks > shard.ranks:
            raise ValueError(
                f"FSDP2 reduces gradients over {ranks} ranks, but the table's mesh has {shard.ranks}, so its copies "
                "would drift apart. Give shard_table FSDP2's mesh, or one of replicas × shards over the same ranks."
            )
        if divisor != (ranks if reduce == "mean" else 1):
            other = "sum" if divisor == 1 else "mean" if divisor == ranks else None
            raise ValueError(
                f"the table's gradient is the {reduce} over the ranks, but FSDP2 divides the sum of its {ranks} by "
                f"{divisor:g}. "
                + (f'Give shard_table reduce="{other}".' if other else "Scale the loss, and leave that factor.")
            )


def _unit_around(local: Tensor) -> nn.Module | None:
    """The innermost one that has weights."""
    storage = local.untyped_storage()
    if storage not in _units:
        units = filter(torch_private.fsdp_reductions, torch_private.fsdp_modules())
        if not (around := [unit for unit in units if any(each is storage for each in _table_storages(unit))]):
            return None
        _units[storage] = weakref.ref(min(around, key=lambda unit: len(list(unit.modules()))))
    return _units[storage]()


def _table_storages(unit: nn.Module) -> list[object]:
    return [local_rows(each.weight)[0].untyped_storage() for each in unit.modules() if isinstance(each, Table)]
