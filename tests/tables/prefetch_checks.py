"""What each rank checks of a sharded table's prefetch, in the job of `tests.tables.sharded_checks`."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from engram.distributed import local_rows, shard_table
from engram.distributed.table import prefetches
from tests.modules.small_layers import assert_near, random_inputs, random_layer


def check_prefetch(mesh):
    alone, rank, last = random_layer("paper"), dist.get_rank(), mesh.size() - 1
    layer = shard_table(copy.deepcopy(alone), mesh)
    (hidden, ids, _), other_ids = random_inputs(seed=rank), random_inputs(seed=99)[1]

    def fetches(ids, layer=layer):
        """Whether a call, which must be right either way, had to fetch its rows."""
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
            assert torch.equal(layer(hidden, ids), alone(hidden, ids))
        return exchange.called

    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        layer.prefetch(ids)
    assert exchange.call_args.kwargs["async_op"]
    layer.prefetch(other_ids)
    assert fetches(ids, copy.deepcopy(layer))
    assert [fetches(each) for each in (other_ids, ids, ids)] == [False, False, True]

    layer.prefetch(ids)
    assert fetches(other_ids if rank == last else ids) and not fetches(ids)

    # One shard is written behind autograd's back.
    layer.prefetch(ids)
    local, first = local_rows(layer.table.weight)
    local.data += first > 0
    alone.table.weight.data.copy_(layer.table.weight.full_tensor())
    assert fetches(ids) and not prefetches(local)

    with torch.inference_mode():
        layer.prefetch(ids)
    for each in layer, alone:
        each(hidden, ids).square().sum().backward()
    assert not prefetches(local)
    dist.all_reduce(mean := alone.table.weight.grad / mesh.size())
    assert_near({"table": layer.table.weight.grad.full_tensor()}, {"table": mean}, 1e-5)

    for length in range(1, 7):
        layer.prefetch(ids[:, :length])
    assert len(prefetches(local)) == 4
    error, message = (ValueError, "outside the vocabulary") if rank == last else (RuntimeError, f"rank {last} .* bad")
    for run in layer.prefetch, lambda ids: layer(hidden, ids):
        with pytest.raises(error, match=message):
            run(ids - 100 * (rank == last))
    assert fetches(ids)
