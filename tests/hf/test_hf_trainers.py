"""transformers' `Trainer`, and TRL's."""

import copy
import math

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from engram.hf import EngramLoraConfig, add_engram, from_pretrained, load_engram, prepare_trainer, save_engram
from engram.optim import RowAdam, clip_grad_norm_, param_groups, table_parameters
from tests.hf.models import base_model, layers_of, letter_tokenizer, memory_config, scramble, tokens, trained_model

pytestmark = pytest.mark.slow

QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1, "bf16": False}
IDS = tokens(4)


def lora(modules_to_save=None, **options):
    return LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=modules_to_save, task_type="CAUSAL_LM", **options)


def trainer_for(model, folder, **options):
    settings = {"max_steps": 4, "learning_rate": 0.01, "weight_decay": 0.5, "max_grad_norm": 0.05, "save_steps": 2}
    args = TrainingArguments(folder, **QUIET | settings | options)
    return Trainer(model, args, train_dataset=[{"input_ids": ids, "labels": ids} for ids in IDS])


@pytest.mark.parametrize(("sparse", "table_lr"), [(False, None), (True, 0.03)])
def test_the_trainer_takes_the_steps_of_a_plain_loop(tmp_path, monkeypatch, sparse, table_lr):
    monkeypatch.setenv("ENGRAM_BACKEND", "reference")  # no kernel is on trial, and fp64 would build some
    model, expected = (trained_model(sparse=sparse).double() for _ in range(2))
    trainer = prepare_trainer(trainer_for(model, tmp_path, save_strategy="no", adam_epsilon=1e-3), table_lr)
    trainer.train()

    optimizers = [torch.optim.AdamW(param_groups(expected, 0.01, 0.5), eps=1e-3)]
    optimizers += [RowAdam(table_parameters(expected), table_lr, eps=1e-3)] if sparse else []
    schedules = [torch.optim.lr_scheduler.LambdaLR(each, lambda step: 1 - step / 4) for each in optimizers]
    for logged in trainer.state.log_history[:4]:
        expected.zero_grad()
        expected(IDS, labels=IDS).loss.backward()
        assert clip_grad_norm_(expected.parameters(), 0.05).item() == pytest.approx(logged["grad_norm"], rel=1e-4)
        for each in (*optimizers, *schedules):
            each.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)


MODELS = {
    "dense": trained_model,
    "sparse": lambda: trained_model(sparse=True),
    "table only": lambda: add_engram(base_model(), memory_config(sparse=True), table_only=True),
    "peft": lambda: trained_model(base=get_peft_model(base_model(), lora()), sparse=True),
}


@pytest.mark.parametrize("kind", MODELS)
def test_resuming_ends_where_the_whole_run_does(tmp_path, kind):
    whole, resumed = MODELS[kind](), MODELS[kind]()
    prepare_trainer(trainer_for(whole, tmp_path)).train()
    prepare_trainer(trainer_for(resumed, tmp_path / "again")).train(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=1e-6)
    assert not torch.equal(table_parameters(whole)[0], table_parameters(MODELS[kind]())[0])
    if kind != "peft":
        assert torch.equal(from_pretrained(tmp_path / "checkpoint-4")(IDS).logits, whole.eval()(IDS).logits)


@pytest.mark.parametrize("wrap", [lambda base: base, lambda base: get_peft_model(base, lora())], ids=["whole", "peft"])
def test_resuming_from_another_memory_or_from_none_is_refused(tmp_path, wrap):
    trainer_for(trained_model(base=wrap(base_model()), pad_token_id=3), tmp_path / "other", max_steps=2).train()
    trainer_for(wrap(base_model()), tmp_path / "none", max_steps=2).train()
    for name, message in ("other", "pad_token_id=0, but .* has 3"), ("none", "has none"):
        for checkpoint in True, str(tmp_path / name / "checkpoint-2"):
            with pytest.raises(ValueError, match=message):
                prepare_trainer(trainer_for(trained_model(base=wrap(base_model())), tmp_path / name)).train(checkpoint)


def test_an_unprepared_trainer_refuses_a_layer_that_the_model_lacks(tmp_path):
    trainer_for(trained_model(layer_ids=(1,)), tmp_path, max_steps=2).train()
    with pytest.raises(RuntimeError, match="another Engram memory"):
        trainer_for(trained_model(layer_ids=(2,)), tmp_path).train(str(tmp_path / "checkpoint-2"))


def test_the_joined_optimizer_is_a_whole_optimizer(tmp_path):
    model = trained_model(sparse=True)
    trainer = prepare_trainer(trainer_for(model, tmp_path, save_strategy="no", lr_scheduler_type="polynomial"))
    assert logged(trainer, "learning_rate") == pytest.approx([0.01, 0.0075, 0.005, 0.0025], rel=1e-4)
    optimizer = trainer.optimizer.optimizer
    assert set(optimizer.state) == set(model.parameters())

    twin, copied = copy.deepcopy((model, optimizer))
    for each, its in ((model, optimizer), (twin, copied)):
        each.extra = torch.nn.Parameter(torch.ones(()))
        its.add_param_group({"params": [each.extra]})
        for group in its.param_groups:
            group["lr"] = 0.01
        (each(IDS, labels=IDS).loss + each.extra).backward()
        its.step()
    assert model.extra < 1
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_prepare_trainer_refuses(tmp_path):
    with pytest.raises(TypeError, match="trainer must be"):
        prepare_trainer(trained_model())
    with pytest.raises(ValueError, match="has none"):
        prepare_trainer(trainer_for(base_model(), tmp_path))
    trainer = trainer_for(trained_model(), tmp_path)
    with pytest.raises(ValueError, match="table_lr"):
        prepare_trainer(trainer, math.nan)
    trainer.create_optimizer()
    with pytest.raises(ValueError, match="optimizer yet"):
        prepare_trainer(trainer)


@pytest.fixture
def base(tmp_path):
    base_model().save_pretrained(tmp_path / "base")
    mapped = add_engram(base_model(), memory_config(), letter_tokenizer())  # whose hash a copy must take over too
    scramble(*layers_of(mapped))
    save_engram(mapped, tmp_path / "mapped")
    save_engram(trained_model(), tmp_path / "memory")
    return AutoModelForCausalLM.from_pretrained(tmp_path / "base")


def tokenizer():
    letters = letter_tokenizer()
    letters.pad_token = letters.eos_token
    return letters


def dpo_trainer(model, folder, **options):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    pairs = Dataset.from_list([{"prompt": "the cat", "chosen": " sat down", "rejected": " flew off"}] * 2)
    args = DPOConfig(str(folder), max_steps=3, learning_rate=0.01, save_strategy="no", **QUIET)
    return DPOTrainer(model, args=args, train_dataset=pairs, processing_class=tokenizer(), **options)


def logged(trainer, key):
    trainer.train()
    return [each[key] for each in trainer.state.log_history if key in each]


def only_the_memory_learns(model):
    for name, parameter in model.named_parameters():
        if ".engram." not in name and parameter.requires_grad:
            parameter.register_hook(torch.zeros_like)


def from_checkpoint(base, folder):
    load_engram(base, folder / "memory").save_pretrained(folder / "whole")
    model = from_pretrained(folder / "whole")
    layers_of(model)[0].table.reset_parameters()  # so the folder's memory is not the model's
    return model


def reloaded(model, folder):
    model.save_pretrained(folder / "adapter")
    return from_pretrained(folder / "adapter", is_trainable=True)


def trained_lora(base):
    return get_peft_model(base, lora(init_lora_weights=False))


POLICIES = {
    "new": lambda base, folder: add_engram(base, memory_config(), freeze_base=True),
    "loaded": lambda base, folder: load_engram(base, folder / "memory"),
    "checkpoint": from_checkpoint,
    "peft_config": lambda base, folder: load_engram(base, folder / "memory"),
    "one step": lambda base, folder: base,
    "new, in a new LoRA": lambda base, folder: add_engram(get_peft_model(base, lora()), memory_config()),
    "new, in a loaded LoRA": lambda base, folder: add_engram(reloaded(trained_lora(base), folder), memory_config()),
    "loaded, in a new LoRA": lambda base, folder: load_engram(get_peft_model(base, lora()), folder / "mapped"),
    "both loaded": lambda base, folder: reloaded(load_engram(trained_lora(base), folder / "mapped"), folder),
    "modules_to_save": lambda base, folder: get_peft_model(load_engram(base, folder / "mapped"), lora(["engram"])),
}
PEFT_CONFIGS = {
    "peft_config": lambda: lora(["engram"]),
    "one step": lambda: EngramLoraConfig(memory=memory_config(), r=2, task_type="CAUSAL_LM"),
}


@pytest.mark.filterwarnings("error:.*Engram")
@pytest.mark.parametrize("kind", POLICIES)
def test_dpo_compares_with_the_model_before_training(base, tmp_path, kind):
    peft_config = PEFT_CONFIGS.get(kind, lambda: None)()
    trainer = prepare_trainer(dpo_trainer(POLICIES[kind](base, tmp_path), tmp_path, peft_config=peft_config))
    only_the_memory_learns(trainer.model)
    losses = logged(trainer, "loss")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4)
    assert losses[-1] < 0.68
    steps = [each for each in trainer.state.log_history if "loss" in each]
    reference = [each["logps/chosen"] - each["rewards/chosen"] / trainer.args.beta for each in steps]
    assert reference == pytest.approx([steps[0]["logps/chosen"]] * 3, abs=1e-3)


@pytest.mark.parametrize("kind", ["loaded", "loaded, in a new LoRA"])
@pytest.mark.parametrize("method", ["GRPO", "RLOO", "KTO"])
def test_other_trainers_start_with_no_divergence(base, tmp_path, method, kind):
    import trl
    from datasets import Dataset

    def reward(completions, **_):
        return [float(i) for i in range(len(completions))]

    options = {"per_device_train_batch_size": 2, "max_steps": 2, "beta": 0.1, "learning_rate": 0.01} | QUIET
    if method == "KTO":
        rows = [{"prompt": "the cat", "completion": each, "label": each == " sat"} for each in (" sat", " flew")]
        given, key = {}, "rewards/chosen"
    else:
        options |= {"num_generations": 2, "max_completion_length": 4}
        rows, given, key = [{"prompt": "the cat"}] * 2, {"reward_funcs": reward}, "kl"
    args = getattr(trl, f"{method}Config")(str(tmp_path), save_strategy="no", **options)
    given |= {"args": args, "train_dataset": Dataset.from_list(rows), "processing_class": tokenizer()}
    trainer = getattr(trl, f"{method}Trainer")(POLICIES[kind](base, tmp_path), **given)
    only_the_memory_learns(trainer.model)
    first, second = logged(trainer, key)
    assert first == pytest.approx(0, abs=1e-6)
    assert abs(second) > 1e-4


@pytest.fixture
def mesh(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield torch.distributed.init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def test_a_reference_that_trl_shards_has_the_memory(base, tmp_path, mesh, monkeypatch):
    """`Trainer` turns FSDP on only beside an accelerator, so the step in which TRL shards is replaced."""
    monkeypatch.setattr("accelerate.Accelerator.prepare_model", lambda _, model, **__: fully_shard(model, mesh=mesh))
    reference = dpo_trainer(load_engram(base, tmp_path / "memory"), tmp_path).ref_model
    assert isinstance(table_parameters(reference)[0], DTensor)
    assert torch.equal(reference(IDS).logits, trained_model()(IDS).logits)


def test_a_reference_that_is_loaded_sharded_is_refused(base, tmp_path, mesh, monkeypatch):
    model = load_engram(base, tmp_path / "memory")
    sharded = fully_shard(base_model(), mesh=mesh)
    monkeypatch.setattr("trl.trainer.dpo_trainer.create_model_from_path", lambda *_, **__: sharded)
    with pytest.raises(ValueError, match=r"ref_model=copy\.deepcopy\(model\)"):
        dpo_trainer(model, tmp_path)
    own = base_model()
    assert not layers_of(dpo_trainer(model, tmp_path, ref_model=own).ref_model)
    cured = dpo_trainer(model, tmp_path, ref_model=copy.deepcopy(model))
    assert logged(cured, "loss")[0] == pytest.approx(math.log(2), abs=1e-4)


def test_an_offloaded_reference_has_the_memory(base, tmp_path, monkeypatch):
    from accelerate import cpu_offload

    monkeypatch.setattr("trl.trainer.dpo_trainer.create_model_from_path", lambda *_, **__: cpu_offload(base_model()))
    monkeypatch.setattr("accelerate.Accelerator.prepare_model", lambda _, model, **__: model)
    reference = dpo_trainer(load_engram(base, tmp_path / "memory"), tmp_path).ref_model
    assert torch.equal(reference(IDS).logits, trained_model()(IDS).logits)
