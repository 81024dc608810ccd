"""The messages of a sharded table: row numbers go to their owners, values come back, and gradients go out again.

The host must know the messages' sizes, so each direction waits for the device once.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from engram.functional.row_sums import dense_sums
from engram.kernels.contract import compute_dtype
from engram.kernels.shared.reference import starts_run
from engram.modules.ddp import gather, is_of_masked_tokens


class Shard(NamedTuple):
    """This rank's place in a table."""

    table_rows: int
    shards: dist.ProcessGroup  # the ranks that hold one copy of the table together
    replicas: dist.ProcessGroup | None  # those that hold the same rows, if there are others

    @property
    def size(self) -> int:
        return -(-self.table_rows // self.shards.size())

    @property
    def first(self) -> int:
        return self.size * self.shards.rank()

    @property
    def ranks(self) -> int:
        return self.shards.size() * (1 if self.replicas is None else self.replicas.size())


class Counts(NamedTuple):
    wanted: list[int]  # rows that this rank asks of each shard
    served: list[int]  # rows that each shard's rank asks of this one
    served_by_replica: list[int]  # the sum of `served` in each replica
    alarms: list[int]  # of every rank of the mesh


class Request(NamedTuple):
    """A lookup's rows, by owner. The shapes don't depend on their values."""

    wanted: Tensor  # the distinct rows in order, then padding
    position: Tensor  # of each row of the lookup among them
    per_owner: Tensor  # how many of them each shard holds


class Fetch(NamedTuple):
    """A lookup whose values are on their way."""

    rows: Tensor  # as asked for, flat
    request: Request
    served: Tensor  # the rows that were asked of this rank
    sent: Tensor  # their values at that time
    values: Tensor  # of the distinct rows; readable after `arrival.wait()`
    arrival: Any


def start_fetch(local: Tensor, rows: Tensor, shard: Shard) -> Fetch:
    rows = rows.flatten().to(torch.int64, copy=True)
    request = _by_owner(rows, shard)
    counts = _exchange_counts(request.per_owner, rows.new_zeros(()), shard)
    if any(counts.alarms):
        raise RuntimeError(
            f"rank {counts.alarms.index(1)} of the table's mesh gave its Engram layer bad input, such as "
            "an id outside the vocabulary. That rank's error has the details."
        )
    served = _to_owners(request.wanted, counts, shard)
    sent, values = local.index_select(0, served - shard.first), local.new_empty(sum(counts.wanted), local.shape[1])
    arrival = dist.all_to_all_single(values, sent, counts.wanted, counts.served, group=shard.shards, async_op=True)
    return Fetch(rows, request, served, sent, values, arrival)


def abandon_fetch(device: torch.device, shard: Shard) -> None:
    """Make the other ranks' `start_fetch` raise."""
    nothing = torch.zeros(shard.shards.size(), dtype=torch.int64, device=device)
    _exchange_counts(nothing, nothing.new_ones(()), shard)


def return_gradients(grad: Tensor, request: Request, shard: Shard, divisor: int) -> tuple[Tensor, Tensor, bool]:
    """From the gradient of a lookup: this rank's rows, all ranks' shares for them, and if any overflowed.

    The shares are in at least fp32, so that their total is rounded once.
    """
    (wanted, position, per_owner), grad, real = request, grad.reshape(-1, grad.shape[-1]), compute_dtype(grad.dtype)
    extremes = torch.stack(grad.aminmax()).to(real) if grad.numel() else grad.new_zeros(1, dtype=real)
    # With room to spare, so that no later sum can overflow on the row's owner alone.
    overflows = ~(extremes.abs() < torch.finfo(real).max / 2**40).all()
    counts = _exchange_counts(per_owner * ~is_of_masked_tokens(wanted, extremes), overflows.long(), shard)
    sent = len(grad) if any(counts.wanted) else 0
    shares = dense_sums(position[:sent], grad[:sent], sum(counts.wanted), real).div_(divisor)
    rows, shares = _to_owners(wanted, counts, shard), _to_owners(shares, counts, shard)
    if shard.replicas is not None:
        rows, shares = (gather(each, counts.served_by_replica, shard.replicas) for each in (rows, shares))
    return rows, shares, any(counts.alarms)


def with_nan(rows: Tensor, shares: Tensor, shard: Shard) -> tuple[Tensor, Tensor]:
    """`GradScaler` looks at this rank's entries alone, and all ranks must skip the step together."""
    return F.pad(rows, (0, 1), value=min(shard.first, shard.table_rows - 1)), F.pad(
        shares, (0, 0, 0, 1), value=math.nan
    )


def _by_owner(rows: Tensor, shard: Shard) -> Request:
    ordered, order = rows.sort()
    seen = F.pad(starts_run(ordered).cumsum(0), (1, 0))
    slot, firsts = seen[1:] - 1, torch.arange(shard.shards.size() + 1, device=rows.device) * shard.size
    per_owner = seen.index_select(0, torch.searchsorted(ordered, firsts)).diff()
    return Request(ordered.scatter(0, slot, ordered), slot.scatter(0, order, slot), per_owner)


def _exchange_counts(per_owner: Tensor, alarm: Tensor, shard: Shard) -> Counts:
    outgoing, replicas = torch.stack([per_owner, alarm.expand_as(per_owner)], 1), shard.replicas
    dist.all_to_all_single(incoming := torch.empty_like(outgoing), outgoing, group=shard.shards)
    incoming = incoming[None] if replicas is None else gather(incoming[None], [1] * replicas.size(), replicas)
    (wanted, *asked), (_, *alarms) = torch.cat([outgoing[None], incoming]).permute(2, 0, 1).tolist()
    served = asked[0 if replicas is None else replicas.rank()]
    return Counts(wanted, served, list(map(sum, asked)), [each for replica in alarms for each in replica])


def _to_owners(outgoing: Tensor, counts: Counts, shard: Shard) -> Tensor:
    incoming = outgoing.new_empty(sum(counts.served), *outgoing.shape[1:])
    dist.all_to_all_single(incoming, outgoing[: sum(counts.wanted)], counts.served, counts.wanted, group=shard.shards)
    return incoming
