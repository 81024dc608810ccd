"""A save without its base proves its base."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from engram.hf import from_pretrained, load_engram, save_engram
from tests.hf.models import assert_same, base_model, gradients, letter_tokenizer, tokens, trained_model
from tests.hf.test_hf_loading import logits, named_base, named_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:the base is not")]


def merged(model):
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(model, config).merge_and_unload()


def nudged(model):
    weight = model.model.layers[1].mlp.up_proj.weight.data
    weight[3, 4] = weight[3, 4].nextafter(torch.tensor(9.0))
    return model


def swapped(model):
    first, second = (model.model.layers[i].mlp.up_proj for i in (0, 1))
    first.weight, second.weight = second.weight, first.weight
    return model


def resized(model):
    model.resize_token_embeddings(70, mean_resizing=False)
    return model


def adapted(model):
    model.add_adapter(LoraConfig(r=2, init_lora_weights=False))
    return model


@pytest.mark.parametrize("is_before", [False, True])
@pytest.mark.parametrize("change", [merged, nudged, swapped, resized, adapted])
def test_a_base_that_changed_is_refused(tmp_path, change, is_before):
    if is_before:
        base = change(named_base(tmp_path))
        model = trained_model(base=base, vocab_size=base.config.vocab_size)
    else:
        model = change(named_model(tmp_path))
    with pytest.warns(UserWarning, match=r"the base is not what .*base loads.*save_pretrained"):
        save_engram(model, tmp_path / "memory")
    for options in ({}, {"dtype": torch.bfloat16}):
        with pytest.raises(ValueError, match=r"another base.*load_engram"):
            from_pretrained(tmp_path / "memory", **options)
    model.save_pretrained(tmp_path / "kept")
    assert torch.equal(logits(from_pretrained(tmp_path / "kept")), logits(model))


@pytest.mark.parametrize("is_version_3", [False, True])
def test_a_base_is_the_same_to_a_transformers_that_adds_the_commit_to_its_config(tmp_path, monkeypatch, is_version_3):
    model, fields_in = named_model(tmp_path), "engram.hf.base_model.fields_in"
    fields = json.loads((tmp_path / "base" / "config.json").read_bytes()) | {"_commit_hash": None}
    with monkeypatch.context() as patch:
        patch.setattr("engram.hf.base_model.named_fields" if is_version_3 else fields_in, lambda *_, **__: dict(fields))
        save_engram(model, tmp_path / "saved")
    assert torch.equal(logits(from_pretrained(tmp_path / "saved")), logits(model))
    monkeypatch.setattr(fields_in, lambda *_: dict(fields))
    assert torch.equal(logits(from_pretrained(tmp_path / "saved")), logits(model))


def test_a_name_that_now_holds_another_base(tmp_path):
    model = named_model(tmp_path)
    save_engram(model, tmp_path / "saved")
    for other, cause in ((nudged(base_model()), "1 weights differ.*up_proj"), (base_model(rms_norm_eps=0.1), "config")):
        other.save_pretrained(tmp_path / "base")
        with pytest.raises(ValueError, match=f"another base.*{cause}"):
            from_pretrained(tmp_path / "saved")
    assert_same(logits(load_engram(nudged(base_model()), tmp_path / "saved")), logits(model))


DTYPES = torch.float32, torch.bfloat16, torch.float16


@pytest.mark.parametrize("stored", DTYPES[:2])
@pytest.mark.parametrize("used", DTYPES)
def test_a_dtype_is_no_mismatch(tmp_path, stored, used):
    base_model().to(stored).save_pretrained(tmp_path / "base")
    model = trained_model(base=AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=used))
    save_engram(model, tmp_path / "memory")
    assert torch.equal(logits(from_pretrained(tmp_path / "memory")), logits(model))
    assert [from_pretrained(tmp_path / "memory", dtype=each).dtype for each in DTYPES] == list(DTYPES)


def test_the_base_is_loaded_as_it_was(tmp_path):
    base_model().save_pretrained(tmp_path / "base")
    options = {"rms_norm_eps": 0.3, "attn_implementation": "eager"}
    model = trained_model(base=AutoModelForCausalLM.from_pretrained(tmp_path / "base", **options))
    state = torch.get_rng_state()
    save_engram(model, tmp_path / "memory")
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(logits(from_pretrained(tmp_path / "memory")), logits(model))


def test_a_base_on_the_hub_keeps_its_revision(tmp_path, monkeypatch):
    repo = tmp_path / "models--someone--base"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def publish(base, commit):
        base.save_pretrained(repo / "snapshots" / commit)
        (repo / "refs").mkdir(exist_ok=True)
        (repo / "refs" / "main").write_text(commit)

    publish(base_model(), "a" * 40)
    model = trained_model(base=AutoModelForCausalLM.from_pretrained("someone/base"))
    save_engram(model, tmp_path / "memory")
    publish(swapped(base_model()), "b" * 40)
    assert torch.equal(logits(from_pretrained(tmp_path / "memory")), logits(model))


def test_a_memory_alone_is_not_written_beside_an_adapter(tmp_path):
    model = get_peft_model(named_model(tmp_path), LoraConfig(r=2))
    model.save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match="must hold no adapter"):
        save_engram(model, tmp_path / "saved")
    assert not (tmp_path / "saved" / "engram.json").exists()


def test_a_whole_model_that_is_older_than_the_memory_beside_it(tmp_path):
    model = named_model(tmp_path)
    model.save_pretrained(tmp_path / "saved")
    with pytest.warns(UserWarning, match="up_proj"):
        save_engram(nudged(model), tmp_path / "saved")
    with pytest.raises(ValueError, match="another base"):
        from_pretrained(tmp_path / "saved")


def test_an_offloaded_model_runs_and_saves(tmp_path):
    from accelerate import cpu_offload

    model = named_model(tmp_path)
    expected = logits(model), model.generate(tokens(), max_new_tokens=3)
    cpu_offload(model, "cpu")
    assert_same((logits(model), model.generate(tokens(), max_new_tokens=3)), expected)
    save_engram(model, tmp_path / "memory")
    assert torch.equal(logits(from_pretrained(tmp_path / "memory")), expected[0])
    with pytest.raises(ValueError, match="offload_buffers=False"):
        logits(cpu_offload(trained_model(), "cpu", offload_buffers=True))


@pytest.mark.parametrize("save", ["save_engram", "adapter"])
def test_the_tokenizer_is_saved_and_saved_again(tmp_path, save):
    model = named_model(tmp_path)
    if save == "adapter":
        get_peft_model(model, LoraConfig(r=2)).save_pretrained(tmp_path / "first")
    else:
        save_engram(model, tmp_path / "first")
    from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    for name in ("first", "second"):
        assert AutoTokenizer.from_pretrained(tmp_path / name).encode("Cat") == letter_tokenizer().encode("Cat")


@pytest.mark.parametrize("name", ["whole", "memory", "adapter"])
def test_this_format_keeps_loading(monkeypatch, name):
    """Never write these folders again: they stand for what users have saved. Only their paths were made relative."""
    monkeypatch.chdir(Path(__file__).parent / "saved_v3")
    expected = load_file("values.safetensors")
    loaded = from_pretrained(name, is_trainable=True)
    assert_same(loaded(expected["ids"]).logits, expected[name])
    assert {key.split(".")[-2] for key in gradients(loaded)} - {"default"} == {"table"}  # LoRA's end in its name
