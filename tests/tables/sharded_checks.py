"""What each rank checks. Starting ranks is slow, so one job runs all of these."""

import copy
import itertools
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from engram.checkpoint import export_layer, load_layer
from engram.distributed import ignore_tables_in_ddp, shard_table
from engram.optim import RowAdam, clip_grad_norm_, param_groups, table_parameters
from tests.modules.fp8_tensors import random_fp8
from tests.modules.small_layers import STREAMS, VOCAB, WIDTH, assert_near, empty_layer, random_inputs, random_layer
from tests.sinkhorn.sharded_checks import check_a_layers_table, check_sinkhorn
from tests.strict_group import refuse_what_nccl_refuses
from tests.tables.context_checks import check_context_parallel
from tests.tables.prefetch_checks import check_prefetch
from tests.tables.trainer_checks import (
    check_all_ranks_skip_an_overflow,
    check_masked_tokens_are_in_no_gradient,
    check_one_graph,
    check_trainers,
)

# Sequences per rank at each step: uneven, and at times none.
BATCHES = {2: [(4, 2), (0, 6), (3, 3), (6, 0)], 3: [(3, 2, 1), (4, 0, 2), (0, 0, 6), (2, 2, 2)]}
BATCHES[4] = [(3, 1, 0, 2), (0, 0, 5, 1), (1, 2, 2, 1), (0, 6, 0, 0)]
# 227 rows, which neither 2 nor 3 ranks divide.
UNEVEN = {"rows_multiple": 227}


class Model(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(VOCAB, STREAMS * WIDTH, dtype=torch.float64)
        self.memory = random_layer("paper", sparse=sparse, dtype=torch.float64, **UNEVEN)
        self.head = nn.Linear(STREAMS * WIDTH, VOCAB, dtype=torch.float64)

    def forward(self, ids):
        return self.head(self.memory(self.words(ids), ids))


class Training:
    """On one process without a mesh; else under `wrapper`, with a table that is sharded unless "replicated"."""

    def __init__(self, sparse, mesh=None, wrapper=None):
        self.model = self.wrapped = Model(sparse)
        self.mesh = mesh
        if wrapper not in (None, "replicated"):
            shard_table(self.model.memory, mesh)
        if wrapper in ("ddp", "replicated"):
            ignore_tables_in_ddp(self.model)
            self.wrapped = DistributedDataParallel(self.model)
        elif wrapper == "fsdp":
            fully_shard(self.model, mesh=mesh, ignored_params=set(table_parameters(self.model)))
        self.optimizers = [torch.optim.AdamW(param_groups(self.model, 0.01, 0.1))]
        if sparse:
            self.optimizers.append(RowAdam(table_parameters(self.model), 0.05))

    def step(self, number):
        """The loss and the gradient norm of two accumulated batches."""
        loss, ranks = 0, 1 if self.mesh is None else self.mesh.size()
        for seed in (number, number + 50):
            ids = random_inputs(6, seed=seed)[1]
            if self.mesh is not None:
                ids = ids.split(BATCHES[ranks][number])[dist.get_rank()]
            logits = self.wrapped(ids[:, :-1])
            part = nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="sum") / 240
            (part * ranks).backward()  # ranks average their gradients
            loss += part.detach()
        if self.mesh is not None:
            dist.all_reduce(loss)
        norm = clip_grad_norm_(self.model.parameters(), 1.0)
        for optimizer in self.optimizers:
            optimizer.step()
        self.model.zero_grad()
        return {"loss": loss, "norm": norm}

    def weights(self):
        return {name: whole(parameter) for name, parameter in self.model.named_parameters()}

    def state(self):
        return dict(zip(("model", "optimizers"), get_state_dict(self.wrapped, self.optimizers), strict=True))

    def resume(self, folder):
        state = self.state()
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            self.wrapped, self.optimizers, model_state_dict=state["model"], optim_state_dict=state["optimizers"]
        )


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check_training_follows_one_process(mesh, folder):
    """Two ranks save halfway, and more resume from there."""
    for sparse in (False, True):
        alone = Training(sparse)
        expected = [alone.step(number) for number in range(4)]
        for wrapper in ("ddp", "fsdp", "replicated")[: 2 + sparse]:
            training, saved = Training(sparse, mesh, wrapper), folder / f"{wrapper}-{sparse}"
            for number in range(4):
                if number == 2 and mesh.size() == 2:
                    dcp.save(training.state(), checkpoint_id=saved)
                elif number == 2:
                    training = Training(sparse, mesh, wrapper)
                    training.resume(saved)
                assert_near(training.step(number), expected[number], 1e-9)
            assert_near(training.weights(), alone.weights(), 1e-9)

            table = training.model.memory.table.weight
            if wrapper == "replicated":
                dist.broadcast(first_ranks := table.detach().clone(), 0)
                assert torch.equal(table, first_ranks)
                continue
            assert table.placements == (Replicate(), Shard(0))[-mesh.ndim :]
            assert training.optimizers[-1].state[table]["exp_avg"].to_local().shape == table.to_local().shape


def check_a_table_starts_from_meta(mesh):
    # Far beyond any memory, so nothing may be allocated yet.
    assert shard_table(empty_layer("paper", rows_per_head=2**34, device="meta"), mesh).table.weight.is_meta

    layer = shard_table(empty_layer("paper", device="meta", **UNEVEN), mesh).to_empty(device="cpu")
    torch.manual_seed(0)
    layer.reset_parameters()
    assert layer.table.weight.to_local().untyped_storage().nbytes() <= -(-227 // mesh.size()) * 8 * 4
    table = whole(layer.table.weight)
    assert len(table.unique(dim=0)) == 227 and 0.015 < table.std() < 0.025
    first_ranks = layer.projection.weight.detach().clone()
    dist.broadcast(first_ranks, 0)
    assert torch.equal(first_ranks, layer.projection.weight)


def check_fsdp_from_meta_with_mixed_precision(mesh):
    layer = shard_table(empty_layer("qwen", zero_init=True, sparse=True, device="meta"), mesh)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    fully_shard(layer, mesh=mesh, mp_policy=policy, ignored_params=set(table_parameters(layer)))
    layer.to_empty(device="cpu").reset_parameters()
    assert whole(layer.projection.weight).any(dim=1).tolist() == [True] * STREAMS * WIDTH + [False] * WIDTH
    hidden, ids, _ = random_inputs()
    state = layer.new_state(3)
    out = layer(hidden, ids, state=state)
    assert torch.equal(out, hidden.bfloat16()) and torch.equal(state.tokens, ids[:, -2:])
    out.sum().backward()
    assert layer.table.weight.grad.is_sparse and layer.table.weight.grad.dtype == torch.float32


def check_only_distinct_rows_travel(mesh):
    layer = shard_table(random_layer("paper", sparse=True), mesh)
    hidden, ids, _ = random_inputs(seed=mesh.get_local_rank())
    ids = ids % 2
    distinct = len(layer.hash(ids).unique())
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        with torch.profiler.profile() as profile:
            layer(hidden, ids).sum().backward()
        _, (_, asked), (received, _), _, _, (_, returned) = (call.args[:2] for call in exchange.call_args_list)
    assert len(asked) == len(received) == len(returned) == distinct < 40
    assert {event.name for event in profile.events() if event.name.startswith("gloo")} == {"gloo:all_to_all"}


def check_an_empty_shard_recomputation_and_compilation(mesh):
    # Two rows in all, so a third rank has none.
    alone = random_layer("paper", layer_ids=(3,), max_ngram=2, heads_per_ngram=1, rows_per_head=2)
    layer = shard_table(copy.deepcopy(alone), mesh)
    hidden, ids, _ = random_inputs()
    alone(hidden, ids).square().sum().backward()
    for run in (lambda *args: checkpoint(layer, *args, use_reentrant=False), torch.compile(layer, backend="aot_eager")):
        layer.zero_grad()
        run(hidden, ids).square().sum().backward()
        assert_near({"table": whole(layer.table.weight.grad)}, {"table": alone.table.weight.grad}, 1e-5)


def check_16_bit_gradients_are_summed_in_fp32(mesh):
    """No rank's sum fits 16 bits exactly, and in fp16 the first one's overflows."""
    counts = [4111, 263, 1033][: mesh.size()]
    rows = torch.ones(counts[mesh.get_local_rank()], dtype=torch.long)
    for dtype, sparse in itertools.product((torch.bfloat16, torch.float16), (False, True)):
        table = shard_table(empty_layer("paper", sparse=sparse, dtype=dtype), mesh).table
        table(rows).backward(torch.full((len(rows), 8), 16.0, dtype=dtype))
        assert frequent_row(table.weight.grad) == torch.tensor(16 * sum(counts) / mesh.size()).to(dtype)

    table = shard_table(empty_layer("paper", sparse=True, dtype=torch.bfloat16), mesh).table
    for count in 256, 1, 1, 1, 1:
        table(rows[:count]).sum().backward()
    assert frequent_row(table.weight.grad) == 260


def check_row_adam_rounds_shards_and_replicas_as_it_does_a_whole_table(mesh, folder):
    """Row-wise, in bf16, and through a checkpoint. Every rank has the same batch, whose mean is exact."""
    alone = random_layer("paper", sparse=True, dtype=torch.bfloat16, **UNEVEN)
    sharded, replica = shard_table(copy.deepcopy(alone), mesh).table, copy.deepcopy(alone.table)
    rows, saved = torch.arange(0, 227, 2), folder / f"row-wise-{mesh.size()}"
    for table, run in (alone.table, alone.table), (sharded, sharded), (replica, DistributedDataParallel(replica)):
        optimizer = RowAdam(table.parameters(), 1e-3, row_wise=True)
        for number in range(3):
            if number == 2 and table is sharded:
                dcp.save(get_state_dict(table, optimizer)[1], checkpoint_id=saved)
                optimizer = RowAdam(table.parameters(), row_wise=True)
                dcp.load(state := get_state_dict(table, optimizer)[1], checkpoint_id=saved)
                set_state_dict(table, optimizer, model_state_dict=table.state_dict(), optim_state_dict=state)
            run(rows).backward(torch.full((len(rows), 8), 3.0 * 2**number, dtype=torch.bfloat16))
            optimizer.step()
            optimizer.zero_grad()
        assert torch.equal(whole(table.weight), alone.table.weight), type(run)


def frequent_row(grad):
    if not grad.is_sparse:
        return whole(grad)[1, 0]
    value = grad.coalesce().to_dense()[1, 0].float()
    dist.all_reduce(value)  # only the row's owner has it
    return value


def check_a_replicated_sparse_bf16_table_under_ddp(mesh):
    """The table is all that DDP has to train."""
    table = empty_layer("paper", sparse=True, dtype=torch.bfloat16).table
    wrapped, rows = DistributedDataParallel(table), torch.ones(3072, dtype=torch.long)
    for micro_batches, total in (0, 3072), (48, 3072 + 192), (0, 3072):
        table.zero_grad()
        wrapped(rows).sum().backward()
        if micro_batches:
            with wrapped.no_sync():
                for _ in range(micro_batches - 1):
                    wrapped(rows[:4]).sum().backward()
            wrapped(rows[:4]).sum().backward()
        assert table.weight.grad.to_dense()[1].tolist() == [total] * 8


def check_loading_fp8(mesh):
    layer, other = (shard_table(empty_layer("deepseek_v41", head_dim=32), mesh) for _ in range(2))
    embed, table = random_fp8("embed", *layer.table.weight.shape)
    load_layer(layer, export_layer(layer, "deepseek_v41") | embed, "deepseek_v41")
    load_layer(other, export_layer(layer, "deepseek_v41"), "deepseek_v41")
    assert torch.equal(whole(other.table.weight).double(), table)


def check_bad_input_raises_on_every_rank(mesh):
    alone = random_layer("paper")
    layer = shard_table(copy.deepcopy(alone), mesh)
    hidden, ids, _ = random_inputs()
    if mesh.get_local_rank() == 1:
        with pytest.raises(ValueError, match="outside the vocabulary"):
            layer(hidden, ids - 100)
    else:
        with pytest.raises(RuntimeError, match=r"rank 1 .* bad input"):
            layer(hidden, ids)
    assert torch.equal(layer(hidden, ids), alone(hidden, ids))

    with pytest.raises(ValueError, match="already sharded"):
        shard_table(layer, mesh)
    with pytest.raises(ValueError, match="one dimension, or two"):
        shard_table(alone, init_device_mesh("cpu", (1, 1, mesh.size())))


def check_replicas_start_and_stay_equal(mesh):
    """Each rank is seeded differently, and has its own batch."""
    torch.manual_seed(dist.get_rank())
    layers = [shard_table(empty_layer("paper", sparse=True, device=device), mesh) for device in ("cpu", "meta")]
    layers[1].to_empty(device="cpu").reset_parameters()
    for layer in layers:
        layer(*random_inputs(seed=dist.get_rank())[:2]).square().sum().backward()
        RowAdam(table_parameters(layer), row_wise=True).step()
        table = whole(layer.table.weight).detach()
        dist.broadcast(first_ranks := table.clone(), 0)
        assert torch.equal(table, first_ranks) and len(table.unique(dim=0)) == len(table)


def check_clipping_over_pipeline_stages(mesh):
    """The first stage has a sharded sparse table. The second has a gradient in another dtype, or none."""
    stages, (hidden, ids, _) = mesh["stage"], random_inputs()
    for second_grad, group in (torch.full((4,), 3e3, dtype=torch.float64), stages), (None, stages.get_group()):
        alone, second = random_layer("paper", sparse=True), nn.Parameter(torch.zeros(4, dtype=torch.float64))
        first = shard_table(copy.deepcopy(alone), mesh["shard"])
        for layer in alone, first:
            layer(hidden, ids).square().sum().backward()
        second.grad = second_grad
        grads = [each.grad.to_dense().double() for each in (*alone.parameters(), second) if each.grad is not None]
        expected = torch.cat([each.flatten() for each in grads]).norm().item()
        own = first.parameters() if stages.get_local_rank() == 0 else [second]
        norm = clip_grad_norm_(own, 1.0, pipeline_group=group)
        assert norm.item() == pytest.approx(expected, rel=1e-5)
        if stages.get_local_rank() == 0:
            assert_near({"grad": first.projection.weight.grad}, {"grad": alone.projection.weight.grad / expected}, 1e-5)
        elif second_grad is not None:
            assert second.grad.tolist() == pytest.approx([3e3 / expected] * 4, rel=1e-5)
    with pytest.raises(ValueError, match="one dimension"):
        clip_grad_norm_([], 1.0, pipeline_group=mesh)
    with pytest.raises(TypeError, match="ProcessGroup or a DeviceMesh"):
        clip_grad_norm_([], 1.0, pipeline_group="stage")


def run_all(rank, ranks, folder):
    torch.set_num_threads(1)
    refuse_what_nccl_refuses()
    store = dist.FileStore(str(folder / f"store-{ranks}"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=300))
    if ranks == 4:
        check_two_dimensions(init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "shard")), folder)
    else:
        check_one_dimension(init_device_mesh("cpu", (ranks,)), folder)
    dist.destroy_process_group()


def check_two_dimensions(mesh, folder):
    check_training_follows_one_process(mesh, folder)
    check_replicas_start_and_stay_equal(mesh)
    check_a_layers_table(mesh)
    check_prefetch(mesh)
    check_clipping_over_pipeline_stages(mesh)
    check_all_ranks_skip_an_overflow(mesh)
    check_masked_tokens_are_in_no_gradient(mesh)
    check_one_graph(mesh)


def check_one_dimension(mesh, folder):
    check_training_follows_one_process(mesh, folder)
    check_a_table_starts_from_meta(mesh)
    check_fsdp_from_meta_with_mixed_precision(mesh)
    check_only_distinct_rows_travel(mesh)
    check_an_empty_shard_recomputation_and_compilation(mesh)
    check_16_bit_gradients_are_summed_in_fp32(mesh)
    check_row_adam_rounds_shards_and_replicas_as_it_does_a_whole_table(mesh, folder)
    check_a_replicated_sparse_bf16_table_under_ddp(mesh)
    check_sinkhorn(mesh, folder)
    check_loading_fp8(mesh)
    check_bad_input_raises_on_every_rank(mesh)
    check_prefetch(mesh)
    check_context_parallel(mesh)
    check_trainers(mesh)
