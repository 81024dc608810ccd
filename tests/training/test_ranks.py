"""`create_optimizer` under DDP and FSDP2, and a sparse table where DDP's ranks differ."""

import multiprocessing
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from engram.distributed import ignore_tables_in_ddp, ignore_tables_in_fsdp, shard_table
from engram.functional.unstepped import PATIENCE
from engram.optim import create_optimizer, param_groups
from tests.strict_group import refuse_what_nccl_refuses
from tests.training.models import Model, batch, train


def small(seed=0, **overrides):
    return Model(seed, rows_per_head=50, zero_init=False, **overrides).double()


def placed(model, way):
    mesh = dist.init_device_mesh("cpu", (2,))
    if way != "replicated":
        shard_table(model.memory, mesh)
    if way == "fsdp":
        ignore_tables_in_fsdp(model)
        return fully_shard(model, mesh=mesh)
    ignore_tables_in_ddp(model)
    return DistributedDataParallel(model)


def train_share(model, optimizer, steps):
    for step in steps:
        model(batch(step).chunk(2)[dist.get_rank()]).backward()
        optimizer.step()
        optimizer.zero_grad()


def check_training_and_resuming(way, sparse, folder):
    options = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-3, "max_grad_norm": 0.1}
    expected = train(alone := small(sparse=sparse), create_optimizer(alone, **options), range(4)).state_dict()
    models = small(sparse=sparse), small(1, sparse=sparse)
    first, second = ((wrapped := placed(model, way), create_optimizer(wrapped, **options)) for model in models)
    train_share(*first, range(2))
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)
    dcp.load(state := dict(zip("mo", get_state_dict(*second), strict=True)), checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    train_share(*second, range(2, 4))
    found = {
        key: each.full_tensor() if isinstance(each, DTensor) else each for key, each in models[1].state_dict().items()
    }
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


def gradients(model):
    return [None if each.grad is None else each.grad.to_dense() for each in model.parameters()]


def check_a_skipped_layer_is_as_with_a_dense_table(rank):
    models = [DistributedDataParallel(small(sparse=each), find_unused_parameters=True) for each in (True, False)]
    for skipping, clears in ((), True), ((0,), True), ((0, 1), True), ((1,), False), ((0, 1), False), ((), True):
        for model in models:
            loss = model(batch(rank), skip=rank in skipping)
            if clears:
                model.zero_grad()
            loss.backward()
        torch.testing.assert_close(*map(gradients, models))
        assert (models[0].module.memory.table.weight.grad is None) == (len(skipping) == 2 and clears)


def check_join(rank):
    models = [DistributedDataParallel(small(sparse=each)) for each in (True, False)]
    for model in models:
        with model.join():
            for step in range(4 - 2 * rank):
                model.zero_grad()
                model(batch(step + rank)).backward()
    if rank == 0:
        torch.testing.assert_close(*map(gradients, models))
    model = DistributedDataParallel(small())
    with pytest.raises(ValueError, match="divide_by_initial_world_size=True"), model.join(False):
        model(batch(rank))


def check_a_sharded_table_that_nothing_steps():
    wrapped = placed(small(), "fsdp")
    optimizer = torch.optim.AdamW(param_groups(wrapped, 0.01, 0.0))
    with pytest.raises(RuntimeError, match="no optimizer steps it"):
        train_share(wrapped, optimizer, range(PATIENCE + 2))


def run_rank(rank, folder):
    torch.set_num_threads(1)
    refuse_what_nccl_refuses()
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
    for way, sparse in ("replicated", True), ("ddp", True), ("ddp", False), ("fsdp", True), ("fsdp", False):
        check_training_and_resuming(way, sparse, folder / f"{way}-{sparse}")
    check_a_skipped_layer_is_as_with_a_dense_table(rank)
    check_join(rank)
    healthy = placed(small(), "fsdp")
    train_share(healthy, create_optimizer(healthy, 0.01), range(PATIENCE + 2))
    check_a_sharded_table_that_nothing_steps()
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    multiprocessing.set_forkserver_preload([__name__])
    torch.multiprocessing.start_processes(run_rank, (tmp_path,), 2, start_method="forkserver")
