"""What each rank checks of tables under a trainer's wrappers, in the job of `tests.tables.sharded_checks`."""

import copy
import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from engram.distributed import ignore_tables_in_ddp, ignore_tables_in_fsdp, local_rows, shard_table
from engram.kernels.backends import devices
from engram.optim import RowAdam, Sinkhorn, clip_grad_norm_, for_clipping, split_parameters, table_parameters
from tests.modules.small_layers import assert_near, empty_layer, random_inputs, random_layer
from tests.rows.test_step_costs import WAITING

TWO_ROWS = {"layer_ids": (3,), "max_ngram": 2, "heads_per_ngram": 1, "rows_per_head": 2}  # a third rank has none


def as_on_a_device():
    return mock.patch.dict(devices.TRAITS, cpu=devices.TRAITS["cpu"]._replace(has_queue=True))


def whole_gradient(weight):
    if not weight.grad.is_sparse:
        return weight.grad.full_tensor() if isinstance(weight, DTensor) else weight.grad
    dense = weight.grad.to_dense()
    if isinstance(weight, DTensor):
        dist.all_reduce(dense, group=weight.device_mesh.get_group(weight.device_mesh.ndim - 1))
    return dense


def placed(layer, mesh, placement):
    """A copy of the layer with its table placed, and what calls it."""
    layer = copy.deepcopy(layer)
    if placement != "replicated":
        shard_table(layer, mesh)
    if placement == "fsdp":
        return layer, fully_shard(layer, mesh=mesh, ignored_params=set(table_parameters(layer)))
    ignore_tables_in_ddp(layer)
    return layer, DistributedDataParallel(layer)


def check_the_group_is_strict():
    wrapped = DistributedDataParallel(nn.Embedding(4, 4, sparse=True))
    with pytest.raises(RuntimeError, match=r"NCCL .* sparse"):
        wrapped(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match=r"NCCL .* strides"):
        dist.all_reduce(torch.zeros(2, 2).T)
    with pytest.raises(RuntimeError, match=r"NCCL .* bitwise"):
        dist.all_reduce(torch.zeros(2, dtype=torch.int32), dist.ReduceOp.BOR)


def check_all_ranks_skip_an_overflow(mesh):
    """Only the last rank has tokens, and one overflows in fp16. Its rows belong to the first shard."""
    rows = torch.zeros(3 * (dist.get_rank() == mesh.size() - 1), dtype=torch.long)
    kinds = [(True, RowAdam), (True, Sinkhorn), (False, Sinkhorn), (False, torch.optim.AdamW)]
    for (sparse, kind), sharded, sizes in itertools.product(kinds, (True, False), ({}, TWO_ROWS)):
        layer = random_layer("paper", sparse=sparse, **sizes)
        table = (shard_table(layer, mesh) if sharded else layer).table
        run = table if sharded else DistributedDataParallel(table)
        optimizer, scaler = kind(table.parameters(), 0.1), torch.amp.GradScaler("cpu", 1024.0)
        start = local_rows(table.weight)[0].clone()
        for largest in 100.0, 1.0:
            for weights in [largest, 1, 1], [1.0, 1, 1]:  # the second micro-batch must not hide it
                scaler.scale((run(rows + 1).half().float().T * torch.tensor(weights)[: len(rows)]).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            local, first = local_rows(table.weight)
            assert scaler.get_scale() == 512 and local.isfinite().all()
            assert int(optimizer.state[table.weight].get("step", 0)) == (largest == 1), (kind, sharded)
            if largest != 1 or first <= 1 < first + len(local):
                assert torch.equal(local, start) == (largest != 1)


def check_a_whole_layer_skips_an_overflow(mesh):
    """Under each wrapper, one token of the last rank overflows."""
    hidden, ids, _ = random_inputs(seed=dist.get_rank())
    weights = torch.ones_like(hidden)
    weights[0, 0] = 1e38 if dist.get_rank() == mesh.size() - 1 else 1
    for sparse, placement in itertools.product((False, True), ("replicated", "ddp", "fsdp")):
        layer, run = placed(random_layer("paper", sparse=sparse), mesh, placement)
        (matrices, tables, rest), scaler = split_parameters(layer), torch.amp.GradScaler("cpu", 1024.0)
        optimizers = [torch.optim.AdamW(matrices + rest), (RowAdam if sparse else torch.optim.AdamW)(tables)]
        start = [local_rows(each)[0].clone() for each in layer.parameters()]
        scaler.scale((run(hidden, ids) * weights).sum()).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 512
        assert all(torch.equal(local_rows(now)[0], old) for now, old in zip(layer.parameters(), start, strict=True))


def check_masked_tokens_are_in_no_gradient(mesh):
    """The last rank has nothing but padding."""
    alone, rank = random_layer("paper", sparse=True), dist.get_rank()
    batches = [random_inputs(seed=each)[:2] for each in range(mesh.size())]
    length = 4
    for hidden, ids in batches[:-1]:
        alone(hidden[:, :length], ids[:, :length]).square().sum().div(mesh.size()).backward()
    expected, (hidden, ids) = alone.table.weight.grad.coalesce(), batches[rank]
    mask = (torch.arange(ids.shape[1]) < length * (rank < mesh.size() - 1)).expand_as(ids)
    for placement, queued in itertools.product(("replicated", "ddp"), (mock.MagicMock, as_on_a_device)):
        layer, run = placed(alone, mesh, placement)
        layer.zero_grad()
        with queued():
            run(hidden, ids, token_mask=mask)[mask].square().sum().backward()
        local, first = local_rows(layer.table.weight)
        own = [row for row in expected.indices()[0].tolist() if first <= row < first + len(local)]
        assert layer.table.weight.grad.coalesce().indices()[0].tolist() == own
        assert_near({"table": whole_gradient(layer.table.weight)}, {"table": expected.to_dense()}, 1e-5)


def check_one_graph(mesh):
    """Two tables of different sizes share a function, as a trainer's blocks do. The first rank has no tokens."""
    ranks, (hidden, ids, options) = mesh.size(), random_inputs(masked=True)
    count, mask = len(ids) * (dist.get_rank() > 0), options["token_mask"]
    sparse, backend = ranks != 3, "inductor" if ranks == 2 else "aot_eager"  # compiling is slow, so the jobs share out
    torch._dynamo.reset()

    @torch.compile(fullgraph=True, backend=backend)
    def block(layer, hidden, ids, mask):
        return checkpoint(layer, hidden, ids, token_mask=mask, use_reentrant=False)

    for sizes in {}, {"rows_per_head": 41}:
        alone = random_layer("paper", sparse=sparse, **sizes)
        layer = shard_table(copy.deepcopy(alone), mesh, reduce="sum")
        alone(hidden, ids, token_mask=mask).square().sum().mul(2 * (ranks - 1)).backward()
        for _ in range(2):
            layer.prefetch(ids[:count], token_mask=mask[:count])
            block(layer, hidden[:count], ids[:count], mask[:count]).square().sum().backward()
        assert layer.table.weight.grad.is_sparse == sparse
        assert_near(*({"table": whole_gradient(each.table.weight)} for each in (layer, alone)), 1e-5)


def check_each_direction_waits_once(mesh):
    rows = torch.arange(40) % 13
    for sparse, placement in (False, "ddp"), (True, "ddp"), (True, "replicated"):
        table = placed(random_layer("paper", sparse=sparse), mesh, placement)[0].table
        run = table if placement == "ddp" else DistributedDataParallel(copy.deepcopy(table))
        tolist = mock.Mock(wraps=torch.Tensor.tolist)
        counted = mock.patch.object(torch.Tensor, "tolist", functools.partialmethod(tolist))
        run(rows).sum().backward()  # DDP and the kernels' first use
        run.zero_grad()
        with as_on_a_device(), counted, torch.autograd.profiler.profile() as profile:
            run(rows).sum().backward()
        ours = [each for each in profile.function_events if not (each.cpu_parent and "aten" in each.cpu_parent.name)]
        assert not [each.name for each in ours if each.name.removeprefix("aten::").lstrip("_").startswith(WAITING)]
        assert tolist.call_count == (2 if placement == "ddp" else 1)


def check_fsdp_and_the_table_reduce_alike(mesh):
    hidden, ids, _ = random_inputs()
    alone = random_layer("paper", sparse=True)
    alone(hidden, ids).square().sum().mul(mesh.size()).backward()

    def wrapped(reduce, factor, table_mesh=mesh):
        model = nn.ModuleDict({"memory": shard_table(copy.deepcopy(alone), table_mesh, reduce=reduce)})
        model.zero_grad()
        ignore_tables_in_fsdp(model)
        layer = fully_shard(model.memory, mesh=mesh)
        layer.set_force_sum_reduction_for_comms(True)  # gloo has no other way to divide
        layer.set_gradient_divide_factor(factor)
        return layer

    layer = wrapped("sum", 1.0)
    layer(hidden, ids).square().sum().backward()
    assert_near(*({name: whole_gradient(p) for name, p in each.named_parameters()} for each in (layer, alone)), 1e-5)
    norm = torch.nn.utils.clip_grad_norm_(for_clipping(layer.parameters()), 1.0, foreach=True)
    assert norm.full_tensor().item() == pytest.approx(clip_grad_norm_(alone.parameters(), 1.0).item(), rel=1e-5)
    assert_near(*({"table": whole_gradient(each.table.weight)} for each in (layer, alone)), 1e-5)

    own_rank = init_device_mesh("cpu", (mesh.size(), 1), mesh_dim_names=("all", "own"))["own"]
    layer.set_gradient_divide_factor(mesh.size())
    refusals = {'Give shard_table reduce="mean"': layer, 'Give shard_table reduce="sum"': wrapped("mean", 1.0)}
    refusals |= {"Scale the loss": wrapped("mean", 7.0), "drift apart": wrapped("mean", mesh.size(), own_rank)}
    for message, layer in refusals.items():
        with torch.no_grad():
            layer(hidden, ids)
        with pytest.raises(ValueError, match=message):
            layer(hidden, ids)
    with pytest.raises(ValueError, match="reduce must be 'mean' or 'sum', but got 'avg'"):
        shard_table(alone, mesh, reduce="avg")


def check_wrappers_refuse_what_they_cannot_take(mesh):
    # FSDP2 fails in its own words, which differ between versions.
    for sparse in False, True:
        with pytest.raises((AssertionError, TypeError, ValueError)):
            fully_shard(shard_table(empty_layer("paper", sparse=sparse), mesh), mesh=mesh)
    with pytest.raises(NotImplementedError, match="Sparse"):
        fully_shard(empty_layer("paper", sparse=True), mesh=mesh)(*random_inputs()[:2]).sum().backward()
    layer = empty_layer("paper", sparse=True)
    layer.table.requires_grad_(False)
    fully_shard(layer, mesh=mesh)

    model = nn.Sequential(shard_table(empty_layer("paper"), mesh))
    ignore_tables_in_ddp(model[0])  # not the module that is wrapped
    with pytest.raises(ValueError, match=r"0\.table\.weight.*ignore_tables_in_ddp"):
        DistributedDataParallel(model)
    model[0].table.requires_grad_(False)
    DistributedDataParallel(model)

    hooked = DistributedDataParallel(empty_layer("paper", sparse=True))
    hooked.register_comm_hook(None, allreduce_hook)
    with mock.patch.object(dist, "get_backend", return_value="nccl"), pytest.raises(ValueError, match="Remove your"):
        hooked(*random_inputs()[:2])


def check_ddp_copied_and_compiled(mesh):
    wrapped, rank = DistributedDataParallel(empty_layer("paper", sparse=True).table), dist.get_rank()
    with mock.patch.object(dist, "get_backend", return_value="nccl"):
        for change in copy.deepcopy, copy.deepcopy, functools.partial(torch.compile, backend="aot_eager"):
            wrapped = change(wrapped)
            for _ in range(2):
                wrapped.zero_grad()
                wrapped(torch.tensor([rank])).sum().mul(mesh.size()).backward()
                assert wrapped.module.weight.grad.to_dense()[: mesh.size()].eq(1).all()


def check_trainers(mesh):
    check_ddp_copied_and_compiled(mesh)
    check_all_ranks_skip_an_overflow(mesh)
    check_a_whole_layer_skips_an_overflow(mesh)
    check_masked_tokens_are_in_no_gradient(mesh)
    check_one_graph(mesh)
    check_each_direction_waits_once(mesh)
    check_fsdp_and_the_table_reduce_alike(mesh)
    check_wrappers_refuse_what_they_cannot_take(mesh)
    check_the_group_is_strict()
