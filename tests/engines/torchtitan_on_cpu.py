"""Runs `examples/torchtitan` through torchtitan's own `main`, on gloo, with a tiny Llama.

torchtitan expects an accelerator, so this stands in for one. It takes a folder, and forks the ranks of all the runs, so
that they share one round of imports. Each run leaves a file of JSON lines there.
"""

import dataclasses
import json
import os
import shutil
import signal
import sys
import types
from datetime import timedelta
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import torch
import torch._inductor.compile_fx
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils

sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = mock.MagicMock()  # Triton's, for experts alone
utils.device_type, utils.device_module = "cpu", mock.Mock()
utils.device_module.configure_mock(
    **{
        "device_count.return_value": 1,
        "current_device.return_value": 0,
        "get_device_name.return_value": "cpu",
        "get_device_properties.return_value.total_memory": 2**34,
        "memory_stats.return_value": {},
    }
)
utils.get_peak_flops = lambda name: 1e12
sys.path.insert(0, str(Path(__file__).parents[2] / "examples/torchtitan"))

# ruff: noqa: E402
import llama_with_memory
import torchtitan.train
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import Configurable
from torchtitan.models import llama3
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.trainer import Trainer

from engram.distributed import local_rows
from tests.strict_group import refuse_what_nccl_refuses

TEXT = torch.tensor(list("".join(topics.values()).encode()))
WIDTH, LENGTH, BATCH, DOCUMENT, STEPS = 32, 32, 12, 20, 6
MEMORY = {"layer_ids": (1,), "rows_per_head": 97, "heads_per_ngram": 2, "head_dim": 8}


def batch(step):
    starts = torch.randint(len(TEXT) - LENGTH, (BATCH,), generator=torch.Generator().manual_seed(step))
    return TEXT.unfold(0, LENGTH + 1, 1)[starts]


class Loader(BaseDataLoader):
    """A step has the same packed sequences on any number of ranks."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_world_size, dp_rank, local_batch_size, **others):
        self.own, self.size, self.step = slice(dp_rank, None, dp_world_size), local_batch_size, 0

    def __iter__(self):
        while True:
            self.step += 1
            for part in batch(self.step)[self.own].split(self.size):
                positions = (torch.arange(LENGTH) % DOCUMENT).repeat(len(part), 1)
                yield {"input": part[:, :-1].contiguous(), "positions": positions}, part[:, 1:].contiguous()

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


class NoTokenizer(Configurable):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, **others):
        pass


def tiny():
    job = llama3.config_registry.llama3_debugmodel()
    model, rope = job.model_spec.model, llama3.ComplexRoPE.Config(dim=16, max_seq_len=LENGTH, theta=10000)
    model.dim, model.vocab_size = WIDTH, 256
    model.tok_embeddings = dataclasses.replace(model.tok_embeddings, num_embeddings=256, embedding_dim=WIDTH)
    model.norm = dataclasses.replace(model.norm, normalized_shape=WIDTH)
    model.lm_head = dataclasses.replace(model.lm_head, in_features=WIDTH, out_features=256)
    sizes = {"n_layers": 2, "dim": WIDTH, "n_heads": 2, "hidden_dim": 64}
    model.layers = llama3._build_llama3_layers(**sizes, rope=rope, attn_backend="flex")
    for block in model.layers:  # flex attention has no backward pass on the CPU
        block.attention.inner_attention = ScaledDotProductAttention.Config()
    job.tokenizer, job.dataloader = NoTokenizer.Config(), Loader.Config()
    job.loss = ChunkedLossWrapper.Config(loss_fn=CrossEntropyLoss.Config(global_vocab_size=256), num_chunks=2)
    training = job.training
    training.seq_len, training.local_batch_size, training.global_batch_size = LENGTH, 2, BATCH
    training.steps, training.mixed_precision_param, training.max_norm = STEPS, "float32", 0.5
    job.checkpoint.enable, job.checkpoint.interval, job.checkpoint.keep_latest_k, job.debug.seed = True, 3, 0, 0
    job.optimizer.param_groups[0].optimizer_kwargs["lr"] = 0.01
    return llama_with_memory.with_memory(job, **MEMORY)


def by_hand(folder):
    """The same training with none of the example's plumbing: one batch, a whole table, PyTorch's own optimizers."""
    job = tiny()
    model = job.model_spec.model.build()
    torch.distributed.checkpoint.load(seed := model.state_dict(), checkpoint_id=folder / "seed/checkpoint/step-0")
    model.load_state_dict(seed)
    block = model.layers["1"]
    table, weights = block.memory.table.weight, [each for _, each in model.named_parameters()]
    rest = torch.optim.AdamW([each for each in weights if each is not table], 0.01, (0.9, 0.95), weight_decay=0.1)
    optimizers = [rest, torch.optim.SparseAdam([table], 0.05, (0.9, 0.95))]
    schedule = job.lr_scheduler.build(optimizers=optimizers, training_steps=STEPS)
    positions = (torch.arange(LENGTH) % DOCUMENT).repeat(BATCH, 1)
    for step in range(1, STEPS + 1):
        ids, labels = batch(step)[:, :-1], batch(step)[:, 1:]
        hidden = model.layers["0"](model.tok_embeddings(ids), None, positions)
        documents = zip(hidden.split(DOCUMENT, 1), ids.split(DOCUMENT, 1), strict=True)
        hidden = torch.cat([block.memory(*each) for each in documents], 1)
        hidden = llama3.model.Llama3TransformerBlock.forward(block, hidden, None, positions)
        loss = torch.nn.functional.cross_entropy(model.lm_head(model.norm(hidden)).flatten(0, 1), labels.flatten())
        loss.backward()
        norm = torch.cat([each.grad.to_dense().flatten() for each in weights]).double().norm().item()
        for each in weights:
            each.grad = each.grad * min(1, job.training.max_norm / norm)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
        record(folder / "by-hand", step=step, loss=loss.item(), norm=norm)


def record(folder, **facts):
    with folder.with_suffix(".jsonl").open("a") as file:
        print(json.dumps(facts), file=file)


def run_rank(rank, ranks, folder, killed_after, arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(ranks))
    refuse_what_nccl_refuses()
    store = dist.FileStore(f"{folder}-{ranks}.store", ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(minutes=10))
    train, divide = Trainer.train, FSDPModule.set_gradient_divide_factor

    def divide_after_a_sum(module, factor):  # gloo has no PREMUL_SUM
        module.set_force_sum_reduction_for_comms(True)
        divide(module, factor)

    def train_and_record(trainer):
        table, metrics = trainer.model_parts[0].layers["1"].memory.table.weight, trainer.metrics_processor
        facts = {"flops": metrics.num_flops_per_token, "own_rows": len(local_rows(table)[0]), "rows": len(table)}
        facts["table_std"] = table.full_tensor().std().item()

        def log(step, loss, largest_loss, norm, **others):
            graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
            if rank == 0:
                record(folder, step=step, loss=loss, norm=norm, graphs=graphs, **facts)
            if step == killed_after:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)

        metrics.log = log
        train(trainer)

    FSDPModule.set_gradient_divide_factor, Trainer.train = divide_after_a_sum, train_and_record
    torchtitan.distributed.utils.set_pg_timeouts = mock.Mock()
    torchtitan.trainer.time = types.SimpleNamespace(
        sleep=mock.Mock(), perf_counter=torchtitan.trainer.time.perf_counter
    )
    sys.argv[1:] = ["--module", "__main__", "--config", "tiny", "--dump_folder", str(folder), *arguments]
    torchtitan.train.main()


def run(folder, ranks, *arguments, start=None, killed_after=None):
    if start is not None:
        shutil.copytree(start / "checkpoint", folder / "checkpoint")
    try:
        torch.multiprocessing.start_processes(
            run_rank, (ranks, folder, killed_after, arguments), ranks, start_method="fork"
        )
    except torch.multiprocessing.ProcessExitedException as error:
        if killed_after is None or error.signal_name != "SIGKILL":
            raise


if __name__ == "__main__":
    root = Path(sys.argv[1])
    seed, traced = root / "seed", ("--compile.enable", "--compile.backend", "aot_eager")
    run(seed, 1, "--checkpoint.create_seed_checkpoint")
    run(root / "one", 1, start=seed)
    run(root / "two", 2, "--compile.enable", "--compile.components", "model", start=seed)
    run(root / "three", 3, *traced, start=seed)
    run(root / "killed", 2, "--parallelism.data_parallel_replicate_degree", "2", start=seed, killed_after=4)
    run(root / "resumed", 3, start=root / "killed")
    run(root / "from-meta", 2, "--training.mixed_precision_param", "bfloat16")
    by_hand(root)
