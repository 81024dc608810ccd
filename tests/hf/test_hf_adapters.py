"""What plain LoRA has no twin for: a base with a memory of its own, and what is refused."""

import copy
import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from engram.hf import EngramLoraConfig, add_engram, from_pretrained, load_engram, remove_engram
from engram.offload import quantize_table
from tests import processes
from tests.hf.models import base_model, gradients, layers_of, memory_config, tokens, trained_model
from tests.hf.test_hf_adapter_twin import InOneStep, Plain, logits, lora, same, train
from tests.hf.test_hf_loading import named_base, named_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*adapter keys")]

OPTIONS = [{}, {"modules_to_save": ["engram"]}, {"target_modules": "all-linear"}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_memory_that_the_bases_name_lacks_is_in_the_adapters_save(tmp_path, options):
    before = logits(base := named_model(tmp_path))
    model = train(get_peft_model(base, given := lora(**options)))
    assert type(given) is LoraConfig
    model.save_pretrained(folder := str(tmp_path / "saved"))
    for load in from_pretrained, AutoPeftModelForCausalLM.from_pretrained, AutoModelForCausalLM.from_pretrained:
        assert same(load(folder), model)
    loaded = from_pretrained(folder, is_trainable=True)
    assert list(gradients(loaded)) == list(gradients(model))
    for each in model, loaded:
        with each.disable_adapter():
            assert torch.equal(logits(each), before)


@pytest.mark.parametrize("options", OPTIONS[1:], ids=str)
def test_each_adapter_of_such_a_base_loads_alone_and_beside_the_other(tmp_path, options):
    model = train(get_peft_model(named_model(tmp_path), lora()))
    expected = {"": logits(model)}
    model.add_adapter("second", lora(**options))
    model.set_adapter("second")
    expected["second"] = logits(train(model, 1))
    model.save_pretrained(tmp_path / "saved")
    for name, other in ("", "second"), ("second", ""):
        loaded = from_pretrained(tmp_path / "saved" / name)
        assert same(loaded, expected[name])
        loaded.load_adapter(tmp_path / "saved" / other, "other")
        loaded.set_adapter("other")
        assert same(loaded, expected[other])


@pytest.mark.parametrize("config", [lora(), lora(modules_to_save=["engram"]), IA3Config()], ids=["lora", "copy", "ia3"])
def test_an_adapter_of_a_whole_save_is_a_plain_one(tmp_path, config):
    named_model(tmp_path).save_pretrained(tmp_path / "whole")
    model = train(get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "whole"), copy.copy(config)))
    model.save_pretrained(tmp_path / "saved")
    assert json.loads((tmp_path / "saved" / "adapter_config.json").read_bytes())["peft_type"] == config.peft_type
    assert same(from_pretrained(tmp_path / "saved"), model)


def test_another_method_is_refused_by_name():
    with pytest.raises(ValueError, match=r"must be LoRA, but got IA3.*save_pretrained"):
        get_peft_model(trained_model(), IA3Config())
    model = get_peft_model(base_model(), IA3Config())
    with pytest.raises(ValueError, match="must be LoRA, but got IA3"):
        add_engram(model, memory_config())
    assert not layers_of(model)


def test_what_would_mix_memories_is_refused(tmp_path):
    kind = InOneStep(tmp_path)
    model = kind.trained()
    model.add_adapter("second", kind.config(1))
    before = logits(model)
    get_peft_model(trained_model(), lora()).save_pretrained(tmp_path / "carried")
    for attempt, message in [
        (lambda: model(tokens(), adapter_names=["default", "__base__"]), "adapter_names can't mix"),
        (lambda: model.add_weighted_adapter(["default"], [1.0], "sum"), "add_weighted_adapter can't mix"),
        (lambda: model.merge_and_unload(adapter_names=["default", "second"]), "can't both be merged"),
        (lambda: model.load_adapter(tmp_path / "carried", "third"), "doesn't go with"),
        (lambda: add_engram(model, memory_config()), "already has Engram"),
        (
            lambda: add_engram(get_peft_model(base_model(), lora()).get_base_model(), memory_config()),
            "PeftModel itself",
        ),
        (lambda: get_peft_model(trained_model(), kind.config(0)), "modules_to_save"),
        (lambda: model.load_adapter(Plain(tmp_path).saved("plain")[1], "default"), "the weights lack layer"),
        (lambda: get_peft_model(base_model(vocab_size=70), kind.config(0)), "vocabulary has 70"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()
        assert torch.equal(logits(model), before)
    model.base_model.set_adapter(["default", "second"])
    with pytest.raises(ValueError, match="only one active adapter"):
        logits(model)
    with pytest.raises(TypeError, match="memory must be an EngramConfig, but got NoneType"):
        EngramLoraConfig(r=2)


def test_an_adapter_of_another_bases_memory_is_refused(tmp_path):
    other = trained_model()
    layers_of(other)[0].table.reset_parameters()
    get_peft_model(other, lora()).save_pretrained(tmp_path)
    before = logits(model := get_peft_model(trained_model(), lora()))
    with pytest.raises(ValueError, match="another Engram memory"):
        model.load_adapter(tmp_path, "other")
    assert torch.equal(logits(model), before)


def test_a_cast_and_a_quantised_table_load_and_are_copied(tmp_path):
    model = train(add_engram(get_peft_model(named_base(tmp_path), lora()), memory_config(head_dim=32)))
    quantize_table(layers_of(model)[0], "fp8")
    model.add_adapter("ref", copy.copy(model.peft_config["default"]))
    assert torch.equal(*(layer.table.codes for layer in layers_of(model)[:2]))
    layers_of(model)[2].table.bfloat16()
    model.save_pretrained(tmp_path / "saved")
    loaded = from_pretrained(tmp_path / "saved")
    assert layers_of(loaded)[1].table.weight.dtype is torch.bfloat16
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("owner", ["adapter", "base"])
def test_a_memory_can_be_taken_from_an_adapters_save_and_removed(tmp_path, owner):
    base = named_base(tmp_path)
    model = get_peft_model(trained_model(base=base) if owner == "base" else base, lora())
    (model if owner == "base" else trained_model(base=model)).save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load_engram(base_model(), tmp_path / "saved")), logits(trained_model()))
    remove_engram(model).save_pretrained(tmp_path / "saved")
    assert same(model, base_model())
    assert not layers_of(from_pretrained(tmp_path / "saved"))


def test_a_head_that_only_the_adapter_holds(tmp_path):
    named_base(tmp_path)
    judge = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    model = trained_model(base=get_peft_model(judge, LoraConfig(r=2, task_type="SEQ_CLS")))
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(from_pretrained(tmp_path / "saved")), logits(model))
    assert from_pretrained(tmp_path / "saved", dtype=torch.bfloat16).dtype == torch.bfloat16


WITHOUT_US = """
import sys, peft, pytest, torch, transformers
with pytest.raises(KeyError, match="ENGRAM_LORA"):
    peft.AutoPeftModelForCausalLM.from_pretrained("saved")
methods = dict(vars(peft.PeftModel))
import engram.hf
assert [name for name, each in vars(peft.PeftModel).items() if each is not methods.get(name)] == ["add_adapter"]
assert type(peft.AutoPeftModelForCausalLM.from_pretrained("plain").base_model) is peft.LoraModel
ids, logits = torch.load("expected.pt")
assert torch.equal(peft.AutoPeftModelForCausalLM.from_pretrained("saved")(ids).logits, logits)
"""
WITHOUT_PEFT = """
import sys, pytest
sys.modules["peft"] = None
import engram.hf
with pytest.raises(ImportError, match="needs peft 0.21"):
    engram.hf.EngramLoraConfig(memory=None, r=2)
"""


def test_in_a_new_process(tmp_path):
    model, _ = InOneStep(tmp_path).saved("saved")
    Plain(tmp_path).saved("plain")
    torch.save((tokens(), model(tokens()).logits), tmp_path / "expected.pt")
    for script in WITHOUT_US, WITHOUT_PEFT:
        processes.run("-c", script, cwd=tmp_path, HF_HUB_OFFLINE=1, PYTHONPATH=processes.ROOT)
    assert isinstance(from_pretrained(tmp_path / "saved"), PeftModel)
