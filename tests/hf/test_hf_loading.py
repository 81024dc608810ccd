import copy
import json
import pickle
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from engram import Engram
from engram.hf import add_engram, disable_engram, from_pretrained, load_engram, remove_engram, save_engram
from tests.hf.models import (
    base_model,
    gradients,
    layers_of,
    letter_tokenizer,
    memory_config,
    scramble,
    tokens,
    trained_model,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*Engram")]


def logits(model):
    return model(tokens()).logits


def named_base(tmp_path, family="llama"):
    base_model(family).save_pretrained(tmp_path / "base")
    return AutoModelForCausalLM.from_pretrained(tmp_path / "base")


def named_model(tmp_path, family="llama", **options):
    options = {"freeze_base": True} | options
    model = add_engram(named_base(tmp_path, family), memory_config(eps=0.01), letter_tokenizer(), **options)
    scramble(*layers_of(model))
    return model


SAVES = {
    "save_engram": save_engram,
    "save_pretrained": lambda model, folder: model.save_pretrained(folder),
    "shards": lambda model, folder: model.save_pretrained(folder, max_shard_size="20KB"),
}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("save", SAVES)
def test_every_save_loads(tmp_path, save, family):
    model = named_model(tmp_path, family, table_only=family == "gpt2")
    SAVES[save](model, tmp_path / "saved")
    loaded, report = from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert torch.equal(logits(loaded), logits(model))
    assert list(gradients(loaded)) == list(gradients(model))
    assert not report["unexpected_keys"]
    assert torch.equal(logits(load_engram(base_model(family), tmp_path / "saved")), logits(model))


def test_a_checkpoint_brings_its_own_base_and_takes_options(tmp_path):
    model = named_model(tmp_path, freeze_base=False)
    scramble(model.lm_head)
    model.resize_token_embeddings(70, mean_resizing=False)
    model.save_pretrained(tmp_path / "run" / "last")
    assert torch.equal(logits(from_pretrained(tmp_path / "run", subfolder="last")), logits(model))
    halved = from_pretrained(tmp_path / "run" / "last", dtype=torch.bfloat16)
    assert (halved.lm_head.weight.dtype, layers_of(halved)[0].table.weight.dtype) == (torch.bfloat16, torch.float32)


def test_a_name_on_the_hub(tmp_path):
    model, repo, commit = named_model(tmp_path), tmp_path / "models--someone--memory", "a" * 40
    save_engram(model, repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    loaded = from_pretrained("someone/memory", cache_dir=tmp_path, local_files_only=True)
    assert torch.equal(logits(loaded), logits(model))


def test_what_cant_be_loaded_says_why(tmp_path):
    save_engram(trained_model(), tmp_path / "nameless")
    with pytest.raises(ValueError, match=r"doesn't name its base.*load_engram"):
        from_pretrained(tmp_path / "nameless")
    with pytest.raises(FileNotFoundError, match="must be a model's folder"):
        from_pretrained(tmp_path / "missing")
    model = named_model(tmp_path, freeze_base=False)
    with pytest.raises(FileNotFoundError, match="no Engram memory"):
        from_pretrained(tmp_path / "base")
    save_engram(model, tmp_path / "both")
    model.save_pretrained(tmp_path / "both")
    assert torch.equal(logits(from_pretrained(tmp_path / "both")), logits(model))
    layers_of(model)[0].table.reset_parameters()
    save_engram(model, tmp_path / "both")
    with pytest.raises(ValueError, match="two different memories"):
        from_pretrained(tmp_path / "both")


@pytest.mark.parametrize("order", ["peft first", "modules_to_save", "frozen", "all-linear"])
def test_a_folder_of_peft(tmp_path, order):
    lora = LoraConfig(
        target_modules="all-linear" if order == "all-linear" else ["q_proj"],
        modules_to_save=["engram"] if order == "modules_to_save" else None,
    )
    if order == "peft first":
        model = add_engram(get_peft_model(named_base(tmp_path), lora), memory_config())
    else:
        model = get_peft_model(named_model(tmp_path), lora)
    scramble(torch.nn.ParameterList(each for each in model.parameters() if each.requires_grad))
    model.save_pretrained(tmp_path / "saved")
    loaded = from_pretrained(tmp_path / "saved", is_trainable=True)
    assert torch.equal(logits(loaded), logits(model))
    assert list(gradients(loaded)) == list(gradients(model))


def test_a_model_with_layers_of_its_own_is_left_alone(tmp_path):
    own = base_model(engram={"size": 1})
    own.model.layers[0].engram = Engram(memory_config(), 0)
    model = get_peft_model(own, LoraConfig(target_modules=["q_proj"]))
    with model.requires_grad_(True).disable_adapter():
        model.save_pretrained(tmp_path)
    assert own.config.engram == {"size": 1}
    assert not (tmp_path / "engram.json").exists()


def test_disabling_gives_the_base_until_the_block_ends():
    model, base = trained_model(), base_model()
    before, options = logits(model), {"max_new_tokens": 4}
    with pytest.raises(KeyError), disable_engram(model):
        with disable_engram(model):
            assert torch.equal(model.generate(tokens(), **options), base.generate(tokens(), **options))
        assert torch.equal(logits(model), logits(base))
        assert torch.equal(model(inputs_embeds=base.model.embed_tokens(tokens())).logits, logits(base))
        raise KeyError
    assert torch.equal(logits(model), before)
    assert not torch.allclose(before, logits(base))


def test_blocks_that_overlap_as_two_threads_do():
    model, base = trained_model(), base_model()
    before, first, second = logits(model), disable_engram(model), disable_engram(model)
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert torch.equal(logits(model), logits(base))
    second.__exit__(None, None, None)
    assert torch.equal(logits(model), before)


def test_a_compiled_model_follows_the_switch():
    model = trained_model()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with torch.no_grad():
        before = logits(compiled)
        with disable_engram(compiled):
            assert torch.equal(logits(compiled), logits(base_model()))
        assert torch.equal(logits(compiled), before)


def test_removing_leaves_the_base_and_room_for_another(tmp_path):
    other, base = trained_model(layer_ids=(1,)), base_model()
    save_engram(other, tmp_path)
    original = trained_model()
    model = remove_engram(copy.deepcopy(original))
    assert torch.equal(logits(model), logits(base))
    assert model.state_dict().keys() == base.state_dict().keys()
    assert model.config.to_dict() == base.config.to_dict()
    assert b"engram" not in pickle.dumps(model)
    assert torch.equal(logits(original), logits(trained_model()))
    for function in (remove_engram, lambda each: disable_engram(each).__enter__()):
        with pytest.raises(ValueError, match="has none"):
            function(model)
    assert torch.equal(logits(load_engram(model, tmp_path)), logits(other))


def test_a_folder_with_no_base_name_loads_beside_its_base(tmp_path):
    """As release 1 left them."""
    model = trained_model()
    save_engram(model, tmp_path / "memory")
    fields = json.loads((tmp_path / "memory" / "engram.json").read_text())
    old = {key: value for key, value in fields.items() if not key.startswith(("base_", "train", "has_", "fingerprint"))}
    (tmp_path / "memory" / "engram.json").write_text(json.dumps(old))
    base_model().save_pretrained(shutil.copytree(tmp_path / "memory", tmp_path / "all"))
    assert torch.equal(logits(from_pretrained(tmp_path / "all")), logits(model))
