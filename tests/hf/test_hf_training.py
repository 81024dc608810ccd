import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening, StaticCache, Trainer, TrainingArguments

from engram.distributed import context_parallel
from engram.hf import add_engram, from_pretrained, load_engram, save_engram
from tests.hf.models import (
    FAMILIES,
    assert_same,
    base_model,
    gradients,
    layers_of,
    left_padded,
    memory_config,
    scramble,
    tokens,
    trained_model,
)
from tests.strict_group import refuse_what_nccl_refuses

pytestmark = pytest.mark.slow


def loss_of(model, batch):
    return model(**batch, labels=batch["input_ids"]).loss


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_two_forward_passes(family, reentrant):
    plain = add_engram(base_model(family), memory_config(), freeze_base=True).train()
    scramble(*layers_of(plain))
    checkpointed, runs = copy.deepcopy(plain), []
    checkpointed.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": reentrant})
    last_block = [module for module in checkpointed.modules() if hasattr(module, "engram")][-1]
    last_block.mlp.register_forward_pre_hook(lambda *_: runs.append(1))
    for model in (plain, checkpointed):
        (loss_of(model, left_padded(tokens(seed=1))) + loss_of(model, {"input_ids": tokens(seed=2)})).backward()
    assert len(runs) == 4
    assert_same(gradients(checkpointed), gradients(plain))


def lora(model, **options):
    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", **options))


def frozen_base():
    return add_engram(base_model(), memory_config(), freeze_base=True)


def beside_lora():
    return lora(frozen_base(), modules_to_save=["engram"])


@pytest.mark.parametrize("build", [frozen_base, beside_lora])
def test_trainer_resumes(build, tmp_path):
    def train(**options):
        arguments = TrainingArguments(
            tmp_path,
            max_steps=6,
            save_steps=3,
            learning_rate=1e-2,
            per_device_train_batch_size=2,
            use_cpu=True,
            disable_tqdm=True,
        )
        data = [{"input_ids": ids.tolist()} for ids in tokens(8)]
        trainer = Trainer(build(), arguments, train_dataset=data, data_collator=DataCollatorWithFlattening())
        trainer.train(**options)
        return trainer.model.eval()

    whole, resumed = train(), train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert layers_of(whole)[-1].conv.weight.any()


@pytest.mark.parametrize("engram_first", [True, False])
def test_lora_beside_it(engram_first, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Engram")
        model = beside_lora() if engram_first else add_engram(lora(base_model()), memory_config(), freeze_base=True)
        batch = left_padded(tokens())
        assert torch.equal(model(**batch).logits, base_model()(**batch).logits)
        optimizer = torch.optim.Adam(model.train().parameters(), lr=2e-2)
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
        save_engram(model, tmp_path)
    learning = [name for name, grad in gradients(model).items() if grad.any()]
    assert {".engram." in name for name in learning} == {".q_proj." in name for name in learning} == {True, False}
    assert learning == list(gradients(model))
    cached, uncached = (model.eval().generate(**batch, max_new_tokens=5, use_cache=each) for each in (True, False))
    assert torch.equal(cached, uncached)

    reloaded = lora(base_model())
    reloaded.load_state_dict({name: each for name, each in model.named_parameters() if "q_proj" in name}, strict=False)
    assert torch.equal(load_engram(reloaded, tmp_path)(**batch).logits, model(**batch).logits)


def test_peft_drops_nothing_silently(tmp_path):
    table_only = add_engram(base_model(), memory_config(), table_only=True)
    everywhere = get_peft_model(frozen_base(), LoraConfig(target_modules="all-linear"))
    for model in lora(frozen_base()), lora(table_only), everywhere:
        for _ in range(2):
            with pytest.raises(ValueError, match=r"would train none of it.*add_engram after.*modules_to_save"):
                model.train()(tokens())
    with pytest.raises(ValueError, match=r"could not rebuild them: .*lora_A"):
        save_engram(get_peft_model(trained_model(), LoraConfig(target_modules="all-linear")), tmp_path)


@pytest.mark.parametrize("modules_to_save", [None, ["engram"]])
def test_lora_on_every_linear_layer(modules_to_save, tmp_path):
    config = LoraConfig(r=2, target_modules="all-linear", modules_to_save=modules_to_save, task_type="CAUSAL_LM")
    model, batch = (
        get_peft_model(frozen_base() if modules_to_save else trained_model(), config).train(),
        {"input_ids": tokens()},
    )
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=2e-2), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(loss_of(model, batch))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.3
    assert all(grad.any() for grad in gradients(model).values())
    assert any(".engram." in name for name in gradients(model))

    logits, ids = model.eval()(**batch).logits, batch["input_ids"]
    beside = model.generate(**batch, inputs_embeds=model.get_input_embeddings()(ids), max_new_tokens=2)
    assert torch.equal(beside, model.generate(**batch, max_new_tokens=2))
    merged, base = model.merge_and_unload(), base_model()
    save_engram(merged, tmp_path)
    base.load_state_dict(merged.state_dict(), strict=False)
    assert_same(load_engram(base, tmp_path)(**batch).logits, logits)


@pytest.fixture
def compiler():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_compiles_to_one_graph(family, compiler):
    eager, batch = trained_model(family, layer_ids=(1,)).train(), left_padded(tokens())
    compiled = copy.deepcopy(eager)
    logits = [model(**batch).logits for model in (eager, torch.compile(compiled, fullgraph=True, backend="aot_eager"))]
    sum(each.logsumexp(-1).mean() for each in logits).backward()
    assert_same(*logits)
    assert_same(gradients(compiled), gradients(eager))


@torch.no_grad()
def test_a_static_cache_decodes_in_one_graph(compiler):
    model, ids = trained_model(layer_ids=(1,)), tokens()
    cache, graphs = StaticCache(model.config, 20), []
    logits = [model(ids[:, :4], cache=cache).logits]
    addresses = [layer.values.data_ptr() for layer in cache.layers]
    step = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    logits += [
        step(column.clone(memory_format=torch.contiguous_format), cache=cache).logits
        for column in ids[:, 4:].split(1, 1)
    ]
    assert_same(torch.cat(logits, 1), model(ids).logits)
    assert len(graphs) == 1
    assert [layer.values.data_ptr() for layer in cache.layers] == addresses


def check_sharded_adapter(rank, folder):
    model = trained_model(base=lora(AutoModelForCausalLM.from_pretrained(folder / "base")))
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    model.save_pretrained(folder / "adapter", is_main_process=rank == 0)
    gathered = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if rank == 0:  # as `Trainer` does it
        model.save_pretrained(folder / "gathered", state_dict=gathered)
    state = copy.deepcopy(get_peft_model_state_dict(model))
    for layer in layers_of(model):
        layer.reset_parameters()
    set_peft_model_state_dict(model, state)  # as accelerate resumes
    assert torch.equal(model(tokens()).logits, trained_model()(tokens()).logits)


def check_split_documents(rank):
    """What the memory hands to the first block, whose attention is not split here."""
    mesh, ids = dist.init_device_mesh("cpu", (2,)), tokens(1, 16)

    def first_hidden(model, **arguments):
        seen = []
        with layers_of(model)[0].register_forward_hook(lambda *call: seen.append(call[-1])):
            model(**arguments, use_cache=False)
        return seen[0]

    shares = {"contiguous": [range(7), range(7, 16)], "zigzag": [[0, 1, 2, 3, 12, 13, 14, 15], range(4, 12)]}
    for lengths in ([3, 7, 6], [7, 9], [16]):
        positions = torch.cat([torch.arange(each) for each in lengths])[None]
        expected = first_hidden(trained_model(), input_ids=ids, position_ids=positions)
        for layout, share in shares.items():
            model, own = trained_model(), list(share[rank])
            for layer in layers_of(model):
                context_parallel(layer, mesh, layout=layout)
            for given in ({"position_ids": positions[:, own]}, {"seq_idx": (positions == 0).cumsum(1)[:, own]}):
                assert_same(first_hidden(model, input_ids=ids[:, own], **given), expected[:, own])
    with pytest.raises(ValueError, match="needs seq_idx"):
        model(ids[:, own], cu_seq_lens_q=torch.tensor([0, 8]), use_cache=False)


def two_ranks(rank, folder):
    refuse_what_nccl_refuses()
    refuse_what_nccl_refuses()
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    ids, alone = tokens(4), trained_model().train()
    loss_of(alone, {"input_ids": ids}).backward()
    wrapped = DistributedDataParallel(copy.deepcopy(alone))
    for _ in range(2):  # DDP reports an unused parameter at the second step
        wrapped.zero_grad()
        loss_of(wrapped, {"input_ids": ids.chunk(2)[rank]}).backward()
    assert_same(gradients(wrapped.module), gradients(alone))
    save_engram(wrapped, folder / "ddp")

    sharded = trained_model(base=AutoModelForCausalLM.from_pretrained(folder / "base")).train()
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    loss_of(sharded, {"input_ids": ids.chunk(2)[rank]}).backward()
    assert_same({name: grad.full_tensor() for name, grad in gradients(sharded).items()}, gradients(alone))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the base is not")
        save_engram(sharded, folder / "fsdp")
    with pytest.raises(ValueError, match="gathered state_dict"):
        sharded.save_pretrained(folder / "refused")
    check_sharded_adapter(rank, folder)
    check_split_documents(rank)

    # FSDP2 wants one dtype among the trained weights of a unit.
    for frozen in (True, False):
        mixed = add_engram(base_model().bfloat16(), memory_config(), freeze_base=frozen).train()
        scramble(*layers_of(mixed))
        whole = copy.deepcopy(mixed)
        for module in (*([] if frozen else layers_of(mixed)), *mixed.model.layers, mixed):
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
        for model in (whole, mixed):
            loss_of(model, {"input_ids": ids}).backward()
        assert_same({name: grad.full_tensor() for name, grad in gradients(mixed).items()}, gradients(whole))

    for late in (
        DistributedDataParallel(base_model()),
        fully_shard(base_model(), mesh=dist.init_device_mesh("cpu", (2,))),
    ):
        with pytest.raises(ValueError, match="Add Engram first"):
            add_engram(late, memory_config())
    dist.destroy_process_group()


def test_ddp_and_fsdp(tmp_path):
    base_model().save_pretrained(tmp_path / "base")
    torch.multiprocessing.spawn(two_ranks, (tmp_path,), nprocs=2)
    loaded = [from_pretrained(tmp_path / name) for name in ("fsdp", "adapter", "gathered")]
    for model in (load_engram(base_model(), tmp_path / "ddp"), *loaded):
        assert torch.equal(model(tokens()).logits, trained_model()(tokens()).logits)
