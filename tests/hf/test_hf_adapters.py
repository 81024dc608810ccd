"""Every way of loading an adapter takes its memory, or raises."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from engram.hf import add_engram, from_pretrained, load_engram
from tests.hf.models import base_model, gradients, layers_of, memory_config, scramble, trained_model
from tests.hf.test_hf_loading import logits, named_base
from tests.hf.test_hf_trainers import trainer_for

pytestmark = pytest.mark.slow


def lora():
    return LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")


def fresh(**overrides):
    return add_engram(get_peft_model(base_model(), lora()), memory_config(**overrides))


@pytest.fixture
def model(tmp_path):
    model = trained_model(base=get_peft_model(named_base(tmp_path), lora()))
    model.save_pretrained(tmp_path / "saved")
    return model


def test_transformers_own_adapter_under_a_trainer(tmp_path):
    model = named_base(tmp_path)
    model.add_adapter(lora())
    add_engram(model, memory_config())
    trainer_for(model, tmp_path / "run").train()
    assert layers_of(model)[0].conv.weight.any()
    loaded = from_pretrained(tmp_path / "run" / "checkpoint-4")
    assert torch.equal(logits(loaded), logits(model.eval()))
    again = add_engram(base_model(), memory_config())
    again.load_adapter(str(tmp_path / "run" / "checkpoint-4"), is_trainable=True)
    assert torch.equal(logits(again), logits(model))
    assert list(gradients(again)) == list(gradients(model))


def test_peft_takes_the_memory(model, tmp_path):
    for base in (
        base_model(),
        load_engram(base_model(), tmp_path / "saved"),
        add_engram(base_model(), memory_config()),
    ):
        loaded = PeftModel.from_pretrained(base, tmp_path / "saved", "default", True)
        assert torch.equal(logits(loaded), logits(model))
        assert list(gradients(loaded)) == list(gradients(model))
    frozen = fresh().requires_grad_(False)
    frozen.load_adapter(tmp_path / "saved", "default")
    assert torch.equal(logits(frozen), logits(model))


def test_those_who_cant_take_it_raise(model, tmp_path):
    folder = str(tmp_path / "saved")
    for load in (
        AutoModelForCausalLM.from_pretrained,
        AutoPeftModelForCausalLM.from_pretrained,
        base_model().load_adapter,
    ):
        with pytest.raises(KeyError, match=r"engram\.hf\.from_pretrained"):
            load(folder)
    get_peft_model(base_model(), lora()).save_pretrained(tmp_path / "plain")
    for other, name, adapter, message in [
        (get_peft_model(base_model(), lora()), "saved", "default", "the model has none"),
        (fresh(), "plain", "default", "holds no Engram memory"),
        (fresh(seed=1), "saved", "default", "another config"),
        (fresh(), "saved", "second", "another Engram memory"),
    ]:
        before = logits(other)
        with pytest.raises(ValueError, match=message):
            other.load_adapter(tmp_path / name, adapter)
        assert torch.equal(logits(other), before)


def test_several_adapters_share_one_memory(model, tmp_path):
    model.load_adapter(tmp_path / "saved", "second", is_trainable=True)
    model.set_adapter("second")
    scramble(model.base_model.model.model.layers[0].self_attn.q_proj.lora_B["second"])
    model.save_pretrained(tmp_path / "both")
    assert torch.equal(logits(from_pretrained(tmp_path / "both")), logits(model))
    assert torch.equal(logits(PeftModel.from_pretrained(base_model(), tmp_path / "both" / "second")), logits(model))


@pytest.mark.parametrize("is_marked", [True, False])
def test_resuming_with_trls_reference_adapter(tmp_path, is_marked):
    whole, resumed = fresh(), fresh()
    for each in (whole, resumed):
        each.add_adapter("ref", lora())
    trainer_for(whole, tmp_path).train()
    if not is_marked:  # as release 2 left it
        lora().save_pretrained(tmp_path / "checkpoint-2" / "ref")
    trainer_for(resumed, tmp_path / "again").train(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=1e-6)


def test_a_memory_that_was_added_inside_the_wrapper(tmp_path):
    model = get_peft_model(named_base(tmp_path), lora())
    trained_model(base=model.get_base_model())
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(from_pretrained(tmp_path / "saved")), logits(model))


def test_a_head_that_only_the_adapter_holds(tmp_path):
    from transformers import AutoModelForSequenceClassification

    named_base(tmp_path)
    judge = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    model = trained_model(base=get_peft_model(judge, LoraConfig(r=2, task_type="SEQ_CLS")))
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(from_pretrained(tmp_path / "saved")), logits(model))
    assert from_pretrained(tmp_path / "saved", dtype=torch.bfloat16).dtype == torch.bfloat16


def test_resuming_from_another_memory_is_refused(tmp_path):
    trainer_for(trained_model(layer_ids=(1,)), tmp_path, max_steps=2).train()
    with pytest.raises(RuntimeError, match="another Engram memory"):
        trainer_for(trained_model(layer_ids=(2,)), tmp_path).train(str(tmp_path / "checkpoint-2"))
