"""A table whose rows are split over ranks. Its exchanges are two ops, whose results' shapes a compiler can know."""

from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from engram import torch_private
from engram.distributed.exchange import Fetch, Request, Shard, abandon_fetch, return_gradients, start_fetch, with_nan
from engram.distributed.fsdp import check_reduction
from engram.distributed.rows import as_sharded, copy_from_first_replica, local_rows, replica_group, shard_group
from engram.functional.embedding import on_huge_pages
from engram.functional.row_sums import dense_sums, sparse_gradient, sum_by_row
from engram.modules.table import INIT_STD, MOST_PREFETCHES, Table

# What a rank finds of a prefetch. The least of all ranks' findings holds.
_STALE, _OF_OTHER_ROWS, _USABLE = range(3)

_prefetches = WeakIdKeyDictionary()  # by a shard's storage, for an op doesn't see the module


class ShardedTable(Table):
    """A table whose lookups exchange the distinct rows in use.

    A `DTensor` can't be sparse. So with `sparse=True`, `weight.grad` is a plain sparse tensor of the whole table's
    shape, with entries in this rank's rows only. Accumulation and `zero_grad` then work as for any parameter.
    """

    reduce = "mean"

    @property
    def mesh(self) -> DeviceMesh:
        return cast(DTensor, self.weight).device_mesh

    def reset_parameters(self) -> None:
        local, _ = local_rows(self.weight)
        if not local.is_meta:
            # Ranks are often seeded alike. Their shards must differ, and their global generators stay in step.
            drawn = torch.randint(2**62, (), device="cpu").to(local.device)
            copy_from_first_replica(drawn, self.mesh)
            seed = int(drawn) + self.mesh.get_local_rank(self.mesh.ndim - 1)
            on_huge_pages(local).normal_(std=INIT_STD, generator=torch.Generator(local.device).manual_seed(seed))

    def forward(self, rows: Tensor) -> Tensor:
        self._watch_weight()
        reduce = self.reduce if self.weight.requires_grad and torch.is_grad_enabled() else None
        shards, replicas = shard_group(self.mesh), replica_group(self.mesh)
        groups = shards.group_name, None if replicas is None else replicas.group_name
        return _read(self.weight, rows, groups, reduce, self.sparse)

    @torch.compiler.disable
    def prefetch(self, rows: Tensor) -> None:
        # Selective checkpointing demands the same ops of its second pass, when the prefetches may be others.
        with torch.inference_mode(False), torch_private.without_dispatch_modes():
            local, shard = self._own_part()
            fetch = _take_prefetch(local, rows, shard) or start_fetch(local, rows, shard)
        if len(pending := prefetches(local)) == MOST_PREFETCHES:
            pending.pop(0).arrival.wait()
        pending.append(fetch)

    @torch.compiler.disable
    def abandon_lookup(self) -> None:
        local, shard = self._own_part()
        _take_prefetch(local, None, shard)
        abandon_fetch(local.device, shard)

    def _own_part(self) -> tuple[Tensor, Shard]:
        return local_rows(self.weight)[0], Shard(len(self.weight), shard_group(self.mesh), replica_group(self.mesh))


@torch.compiler.allow_in_graph  # Dynamo refuses a sparse tensor, and the compilers after it don't
def _read(*arguments: Any) -> Tensor:
    """The groups' names are arguments, so that a cached graph is not taken for one on other groups."""
    return _ShardedLookup.apply(*arguments)


class _ShardedLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: DTensor, rows: Tensor, groups: Any, reduce: str | None, sparse: bool) -> Tensor:
        ctx.mesh, ctx.table_rows, ctx.options = weight.device_mesh, weight.shape[0], (*groups, reduce)
        local = weight.to_local()
        ctx.dense_rows = None if sparse else local.shape[0]
        values, *request = _lookup(local, rows, ctx.table_rows, *ctx.options)
        ctx.save_for_backward(*request)
        return values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        request = list(ctx.saved_tensors)
        own = torch.ops.engram.sharded_gradient(grad, request, ctx.table_rows, *ctx.options, ctx.dense_rows)
        if ctx.dense_rows is not None:
            own = as_sharded(own, ctx.mesh, (ctx.table_rows, grad.shape[-1]))
        return own, None, None, None, None


def _shard(table_rows: int, shards: str, replicas: str | None) -> Shard:
    named = torch_private.process_group_named
    return Shard(table_rows, named(shards), None if replicas is None else named(replicas))


@torch.library.custom_op("engram::sharded_lookup", mutates_args=())
def _lookup(
    local: Tensor, rows: Tensor, table_rows: int, shards: str, replicas: str | None, reduce: str | None
) -> list[Tensor]:
    """The values, then the `Request`. `reduce` is `None` if no gradient will follow."""
    shard = _shard(table_rows, shards, replicas)
    if reduce is not None:
        check_reduction(local, shard, reduce)
    fetch = _take_prefetch(local, rows, shard) or start_fetch(local, rows, shard)
    fetch.arrival.wait()
    return [F.embedding(fetch.request.position.view(rows.shape), fetch.values), *fetch.request]


@_lookup.register_fake
def _(local: Tensor, rows: Tensor, table_rows: int, shards: str, *_: Any) -> list[Tensor]:
    sizes = rows.numel(), rows.numel(), torch_private.process_group_named(shards).size()
    return [local.new_empty(*rows.shape, local.shape[1]), *(rows.new_empty(each, dtype=torch.int64) for each in sizes)]


def _gradient(
    grad: Tensor,
    request: list[Tensor],
    table_rows: int,
    shards: str,
    replicas: str | None,
    reduce: str,
    dense_rows: int | None,
) -> Tensor:
    """The table's sparse gradient, or this rank's `dense_rows` of the dense one."""
    shard = _shard(table_rows, shards, replicas)
    rows, shares, overflows = return_gradients(grad, Request(*request), shard, shard.ranks if reduce == "mean" else 1)
    if dense_rows is not None:  # for a `DTensor`, the ranks' scalers tell each other
        return dense_sums(rows - shard.first, shares, dense_rows, grad.dtype)
    rows, shares = with_nan(rows, shares, shard) if overflows else (rows, shares)
    return sparse_gradient(*sum_by_row(rows, shares, grad.dtype), table_rows)


# Not `custom_op`, which in torch 2.10 asks a sparse result for its storage.
torch.library.define("engram::sharded_gradient", torch.library.infer_schema(_gradient, mutates_args=()))
torch.library.impl("engram::sharded_gradient", "default", _gradient)


@torch.library.register_fake("engram::sharded_gradient")
def _(grad: Tensor, request: list[Tensor], table_rows: int, *others: Any) -> Tensor:
    if (dense_rows := others[-1]) is None:
        return sparse_gradient(request[0].new_empty(0), grad.new_empty(0, grad.shape[-1]), table_rows)
    return grad.new_empty(dense_rows, grad.shape[-1])


# The other ranks wait for this one, whether or not it needs the result.
torch_private.keep_in_graphs(torch.ops.engram.sharded_lookup.default)


def prefetches(local: Tensor) -> list[Fetch]:
    """As many on every rank."""
    return _prefetches.setdefault(local.untyped_storage(), [])


def _take_prefetch(local: Tensor, rows: Tensor | None, shard: Shard) -> Fetch | None:
    """One that every rank can use, for all must make the same exchanges. Stale ones are dropped."""
    if not (pending := prefetches(local)):
        return None
    agreed = torch.stack([_examine(fetch, local, rows, shard.first) for fetch in pending])
    for group in filter(None, (shard.replicas, shard.shards)):
        dist.all_reduce(agreed, dist.ReduceOp.MIN, group)
    findings = list(zip(pending, agreed.tolist(), strict=True))
    for fetch, finding in findings:
        if finding == _STALE:
            fetch.arrival.wait()
    taken = next((fetch for fetch, finding in findings if finding == _USABLE), None)
    pending[:] = [fetch for fetch, finding in findings if finding != _STALE and fetch is not taken]
    return taken


def _examine(fetch: Fetch, local: Tensor, rows: Tensor | None, first: int) -> Tensor:
    """By the values themselves: a fused optimizer, or a write through `.data`, leaves no other trace."""
    finding = torch.full((), _OF_OTHER_ROWS, dtype=torch.int32, device=local.device)
    if rows is not None and rows.numel() == len(fetch.rows):
        finding.masked_fill_((rows.flatten() == fetch.rows).all(), _USABLE)
    return finding.masked_fill_((local.index_select(0, fetch.served - first) != fetch.sent).any(), _STALE)
