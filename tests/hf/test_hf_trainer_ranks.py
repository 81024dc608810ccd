"""`Trainer` with sparse tables under DDP, on a group that has no sparse all-reduce."""

import multiprocessing
import os
import sys

import pytest
import torch
import torch.distributed as dist

from engram.hf import prepare_trainer
from tests.hf.test_hf_trainers import MODELS, trainer_for
from tests.strict_group import refuse_what_nccl_refuses

KINDS = "sparse", "table only"


def trained(kind, folder, ranks):
    """Each step takes all four sequences, in two micro-batches."""
    model = MODELS[kind]().double()
    options = {"per_device_train_batch_size": 2 // ranks, "gradient_accumulation_steps": 2, "adam_epsilon": 1e-3}
    trainer = prepare_trainer(trainer_for(model, folder, save_strategy="no", **options))
    trainer.train()
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel) == (ranks > 1)
    return model.state_dict()


def run_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    os.environ["ENGRAM_BACKEND"] = "reference"
    refuse_what_nccl_refuses()
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    torch.save([trained(kind, folder, 2) for kind in KINDS], folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_take_the_steps_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGRAM_BACKEND", "reference")  # no kernel is on trial, and fp64 would build some
    multiprocessing.set_forkserver_preload([__name__])
    torch.multiprocessing.start_processes(run_rank, (tmp_path,), 2, start_method="forkserver")
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, [trained(kind, tmp_path, 1) for kind in KINDS], rtol=0, atol=1e-6)
