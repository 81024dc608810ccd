"""Whatever peft does with LoRA's weights, it does with a memory that belongs to the adapter.

Each workflow runs on plain LoRA, and on each way of giving an adapter a memory. It yields what must hold.
"""

import copy
import pickle

import pytest
import torch
from peft import (
    AutoPeftModelForCausalLM,
    LoraConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    set_peft_model_state_dict,
)
from transformers import AutoModelForCausalLM

from engram.hf import EngramLoraConfig, add_engram, from_pretrained, prepare_trainer
from tests.hf.models import base_model, gradients, letter_tokenizer, memory_config, tokens
from tests.hf.test_hf_trainers import trainer_for

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*adapter keys")]

IDS = tokens(2, 8)
WORKFLOWS = []


def workflow(function):
    WORKFLOWS.append(function)
    return function


def lora(kind=LoraConfig, **options):
    return kind(**{"r": 2, "task_type": "CAUSAL_LM"} | options)


class Plain:
    """Makes adapters on one saved base."""

    def __init__(self, folder, base=base_model):
        self.folder = folder
        base().save_pretrained(folder / "base")

    def base(self):
        return AutoModelForCausalLM.from_pretrained(self.folder / "base")

    def config(self, variant, **options):
        return lora(**options)

    def complete(self, model, variant):
        return model

    def new(self, variant=0, **options):
        return self.complete(get_peft_model(self.base(), self.config(variant, **options)), variant)

    def trained(self, variant=0, **options):
        return train(self.new(variant, **options), variant)

    def saved(self, name, variant=0):
        (model := self.trained(variant)).save_pretrained(self.folder / name)
        return model, self.folder / name


class InOneStep(Plain):
    def config(self, variant, **options):
        return lora(EngramLoraConfig, memory=memory_config(layer_ids=(variant, 2), seed=variant), **options)


class AddedAfter(Plain):
    def complete(self, model, variant):
        config = memory_config(layer_ids=(variant, 2), sparse=True)
        return add_engram(model, config, letter_tokenizer(), table_only=bool(variant))


@torch.no_grad()
def train(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for weight in (each for each in model.parameters() if each.requires_grad):
        weight.copy_(0.3 * torch.randn(weight.shape, generator=generator))
    return model


@torch.no_grad()
def logits(model):
    return model.eval()(IDS).logits


def same(one, other):
    one, other = (each if torch.is_tensor(each) else logits(each) for each in (one, other))
    return torch.allclose(one, other, rtol=1e-4, atol=1e-4)


def files(folder):
    return {path.name for path in folder.iterdir() if "token" not in path.name}


@workflow
def starting_as_the_base(kind):
    yield same(kind.new(), kind.base())
    yield not same(kind.trained(), kind.base())


@workflow
def saving_and_loading(kind):
    model, folder = kind.saved("saved")
    yield files(folder) == {"README.md", "adapter_config.json", "adapter_model.safetensors"}
    for load in AutoPeftModelForCausalLM.from_pretrained, AutoModelForCausalLM.from_pretrained, from_pretrained:
        yield same(loaded := load(str(folder)), model)
        yield not gradients(loaded)
    for options in {}, {"low_cpu_mem_usage": True}:
        yield same(loaded := PeftModel.from_pretrained(kind.base(), folder, is_trainable=True, **options), model)
        yield list(gradients(loaded)) == list(gradients(model))


@workflow
def disabling(kind):
    model, folder = kind.saved("saved", 1)
    expected, trained = logits(model), list(gradients(model))
    for each in model, PeftModel.from_pretrained(kind.base(), folder):
        with each.disable_adapter():
            yield torch.equal(logits(each), logits(kind.base()))
        yield same(each, expected)
    yield list(gradients(model)) == trained


@workflow
def generating(kind):
    model = kind.trained().eval()
    expected, embeds = model.generate(IDS, max_new_tokens=3, use_cache=False), model.get_input_embeddings()(IDS)
    for options in {}, {"inputs_embeds": embeds}, {"cache_implementation": "static"}:
        yield torch.equal(model.generate(input_ids=IDS, max_new_tokens=3, **options), expected)


@workflow
def moving_the_state_dict(kind):
    trained, new = kind.trained(), kind.new()
    set_peft_model_state_dict(new, get_peft_model_state_dict(trained))
    yield same(new, trained)


@workflow
def copying(kind):
    model = kind.trained()
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        twin.save_pretrained(kind.folder / "copy")
        yield same(from_pretrained(kind.folder / "copy"), model)
        yield not same(train(twin, 5), model)


@workflow
def switching_between_several(kind):
    saved = {
        "first": kind.saved("first"),
        "second": kind.saved("second", 1),
        "plain": Plain(kind.folder).saved("plain"),
    }
    for first, *others in ["first", "second", "plain"], ["plain", "second", "first"]:
        model = PeftModel.from_pretrained(kind.base(), saved[first][1], first)
        for name in others:
            model.load_adapter(saved[name][1], name)
        yield same(model, saved[first][0])
        model.save_pretrained(kind.folder / "all", True, ["first", "plain"])
        for name in saved:
            model.set_adapter(name)
            yield same(model, saved[name][0])
            yield {name} == {part for key in gradients(model) for part in key.split(".") if part in saved}
        for name in "first", "plain":
            yield same(from_pretrained(kind.folder / "all" / name), saved[name][0])
        model.delete_adapter("first")
        yield same(model, saved["plain"][0])
        yield not any(".first." in key for key in model.state_dict())


@workflow
def deleting_the_active_one(kind):
    model, (other, folder) = kind.trained(), kind.saved("other", 1)
    model.load_adapter(folder, "other")
    with pytest.warns(UserWarning, match="was active"):
        model.delete_adapter("default")
    yield same(model, other)


@workflow
def switching_in_transformers(kind):
    (first, first_folder), (plain, plain_folder) = kind.saved("first"), Plain(kind.folder).saved("plain")
    model = kind.base()
    model.load_adapter(str(first_folder), "first")
    model.load_adapter(str(plain_folder), "plain")
    yield same(model, plain)
    model.set_adapter("first")
    yield same(model, first)
    model.disable_adapters()
    yield same(model, kind.base())


@workflow
def adding_in_transformers(kind):
    model = kind.base()
    model.add_adapter(kind.config(0))
    train(kind.complete(model, 0)).save_pretrained(kind.folder / "saved")
    yield same(AutoPeftModelForCausalLM.from_pretrained(kind.folder / "saved"), model)
    yield not same(model, kind.base())


@workflow
def merging_and_unloading(kind):
    model, (plain, plain_folder) = kind.trained(), Plain(kind.folder).saved("plain")
    expected = logits(model)
    model.merge_adapter()
    yield same(model, expected)
    model.unmerge_adapter()
    copy.deepcopy(model).merge_and_unload().save_pretrained(kind.folder / "whole")
    yield same(AutoModelForCausalLM.from_pretrained(kind.folder / "whole"), expected)
    bare = model.unload()
    yield type(bare) is type(kind.base()) and bare.state_dict().keys() == kind.base().state_dict().keys()
    yield same(PeftModel.from_pretrained(bare, plain_folder), plain)


@workflow
def saving_over_and_inside_another_run(kind):
    (_, folder), plain = kind.saved("run"), Plain(kind.folder).trained(3)
    for place in folder / "baseline", folder:
        plain.save_pretrained(place)
        yield same(PeftModel.from_pretrained(kind.base(), place), plain)
        yield same(from_pretrained(place), plain)


@workflow
def a_base_that_was_rounded(kind):
    model = kind.trained().bfloat16().float()
    model.save_pretrained(kind.folder / "saved")
    yield torch.allclose(logits(from_pretrained(kind.folder / "saved")), logits(model), atol=0.2)


@workflow
def adapting_all_linear_layers(kind):
    model = kind.new(target_modules="all-linear")
    model.add_adapter("second", lora(target_modules="all-linear"))
    yield not any("projection.lora_" in key for key in model.state_dict())
    train(model).save_pretrained(kind.folder / "saved")
    yield same(from_pretrained(kind.folder / "saved"), model)


@workflow
def resuming_beside_a_reference(kind):
    models = [kind.new(init_lora_weights=False) for _ in range(2)]
    for model, checkpoint in zip(models, (None, str(kind.folder / "checkpoint-2")), strict=True):
        model.add_adapter("ref", copy.copy(model.peft_config["default"]))
        trainer = trainer_for(model, kind.folder)
        (trainer if type(kind) is Plain else prepare_trainer(trainer)).train(checkpoint)
    yield all(map(torch.equal, *(each.state_dict().values() for each in models)))


@pytest.mark.parametrize("kind", [Plain, InOneStep, AddedAfter])
@pytest.mark.parametrize("run", WORKFLOWS, ids=lambda each: each.__name__)
def test_a_workflow(run, kind, tmp_path):
    seen = list(run(kind(tmp_path)))
    assert seen
    assert all(seen), seen


@pytest.mark.parametrize("kind", [Plain, InOneStep])
def test_targets_in_a_mixture_of_experts_are_translated(kind, tmp_path):
    maker = kind(tmp_path, lambda: base_model("mixtral", num_local_experts=2, num_experts_per_tok=1))
    model = maker.trained(target_modules=["w1", "w3"])
    assert any("experts" in name for name in gradients(model))
    model.save_pretrained(tmp_path / "saved")
    assert same(from_pretrained(tmp_path / "saved"), model)
