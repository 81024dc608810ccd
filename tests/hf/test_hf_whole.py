"""A whole save is a model of its own kind."""

import copy
import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from engram.hf import add_engram, from_pretrained, load_engram, remove_engram, save_engram
from engram.offload import map_table, quantize_table
from tests import processes
from tests.hf.models import (
    assert_same,
    base_model,
    gradients,
    layers_of,
    letter_tokenizer,
    memory_config,
    scramble,
    tokens,
    trained_model,
)
from tests.hf.test_hf_loading import logits, named_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:the base is not")]


@pytest.fixture
def model(tmp_path):
    model = add_engram(base_model(), memory_config(), letter_tokenizer(), freeze_base=True)
    scramble(*layers_of(model))
    model.save_pretrained(tmp_path / "saved")
    return model


STRANGER = """
import sys, torch, transformers, pytest
from transformers import AutoModelForCausalLM as Auto
assert "engram" not in sys.modules
for load in (Auto.from_pretrained, lambda name: transformers.pipeline("text-generation", name)):
    with pytest.raises(ValueError, match="trust_remote_code"):
        load("saved")
with pytest.raises(ValueError, match="has an Engram memory"):
    transformers.LlamaForCausalLM.from_pretrained("saved")
with pytest.raises(KeyError, match="engram.hf.from_pretrained"):
    Auto.from_pretrained("adapter")

sys.modules["engram"] = None  # as if it were not installed
with pytest.raises(ImportError, match="In a clone") as error:
    Auto.from_pretrained("saved", trust_remote_code=True)
assert "pip install engram" not in str(error.value)
del sys.modules["engram"]

model = Auto.from_pretrained("saved", trust_remote_code=True)
model.save_pretrained("again")
pipe = transformers.pipeline("text-generation", "again", trust_remote_code=True)
text = pipe("cat", max_new_tokens=6, do_sample=False)[0]["generated_text"]
torch.save((model(torch.load("ids.pt")).logits, text), "results.pt")
"""


def test_in_a_process_that_never_imported_us(model, tmp_path):
    from peft import LoraConfig, get_peft_model

    get_peft_model(named_model(tmp_path), LoraConfig(r=2)).save_pretrained(tmp_path / "adapter")
    torch.save(tokens(), tmp_path / "ids.pt")
    offline = {"HF_HUB_OFFLINE": 1, "HF_MODULES_CACHE": tmp_path / "modules", "PYTHONPATH": processes.ROOT}
    processes.run("-c", f"import sys; sys.stdin.close(){STRANGER}", cwd=tmp_path, **offline)
    found, text = torch.load(tmp_path / "results.pt")
    assert torch.equal(found, logits(model))
    letters = letter_tokenizer()
    ids = model.generate(torch.tensor([letters.encode("cat")]), max_new_tokens=6)
    assert text == letters.decode(ids[0], skip_special_tokens=True)
    first, second = (
        {path.name: path.read_bytes() for path in (tmp_path / each).iterdir()} for each in ("saved", "again")
    )
    assert first.keys() == second.keys()
    assert all(first[name] == second[name] for name in ("config.json", "model.safetensors", "modeling_engram.py"))


@pytest.mark.parametrize("load", [AutoModelForCausalLM.from_pretrained, from_pretrained])
def test_options_reach_the_model(model, tmp_path, load):
    loaded = load(tmp_path / "saved", dtype=torch.bfloat16, attn_implementation="eager", rms_norm_eps=0.5)
    assert (loaded.lm_head.weight.dtype, layers_of(loaded)[0].table.weight.dtype) == (torch.bfloat16, torch.float32)
    assert (loaded.config._attn_implementation, loaded.model.norm.variance_epsilon) == ("eager", 0.5)
    assert list(gradients(loaded)) == list(gradients(model))
    places = {"model.embed_tokens": "disk", "model.layers.0": "disk", "model.layers.1": "cpu", "model.layers.2": "cpu"}
    places |= {"model.norm": "cpu", "model.rotary_emb": "cpu", "lm_head": "cpu"}
    for device_map in ("auto", places):
        loaded = load(tmp_path / "saved", device_map=device_map, offload_folder=tmp_path / "offload")
        assert torch.equal(logits(loaded), logits(model))
    assert loaded.model.embed_tokens.weight.is_meta


def test_another_head_gets_the_memory_too(model, tmp_path):
    expected = model.model(tokens()).last_hidden_state
    bare = transformers.AutoModel.from_pretrained(tmp_path / "saved")
    assert torch.equal(bare(tokens()).last_hidden_state, expected)
    bare.save_pretrained(tmp_path / "bare")
    assert torch.equal(from_pretrained(tmp_path / "bare")(tokens()).last_hidden_state, expected)
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved", num_labels=3)
    assert_same(judge(tokens()).logits, judge.score(expected[:, -1]))
    assert judge.score.weight.requires_grad
    assert judge.score.out_features == 3


def llava():
    vision = transformers.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=4, patch_size=2
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=base_model().config, image_token_index=1)
    return transformers.LlavaForConditionalGeneration(config).eval()


@pytest.mark.parametrize("build", [llava, lambda: base_model("qwen4_moe_text", hc_count=2), lambda: base_model("gpt2")])
def test_models_whose_files_have_other_names(build, tmp_path):
    build().save_pretrained(tmp_path / "base")
    auto = transformers.AutoModelForImageTextToText if build is llava else AutoModelForCausalLM
    base = auto.from_pretrained(tmp_path / "base")
    model = trained_model(base=base, hc_mult=getattr(base.config, "hc_count", 1))
    model.save_pretrained(tmp_path / "whole")
    save_engram(model, tmp_path / "memory")
    for loaded in (auto.from_pretrained(tmp_path / "whole"), from_pretrained(tmp_path / "memory")):
        assert torch.equal(logits(loaded), logits(model))
    assert AutoConfig.from_pretrained(tmp_path / "whole").get_text_config().vocab_size == 64


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own_llama"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_base_with_code_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    base_model().save_pretrained(tmp_path / "base")
    (tmp_path / "base" / "own.py").write_text(OWN_CODE)
    fields = json.loads((tmp_path / "base" / "config.json").read_bytes()) | {"model_type": "own_llama"}
    fields["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    (tmp_path / "base" / "config.json").write_text(json.dumps(fields))
    model = trained_model(base=AutoModelForCausalLM.from_pretrained(tmp_path / "base", trust_remote_code=True))
    model.save_pretrained(tmp_path / "whole")
    save_engram(model, tmp_path / "memory")
    assert (tmp_path / "whole" / "own.py").is_file()
    for load, name in ((AutoModelForCausalLM.from_pretrained, "whole"), (from_pretrained, "memory")):
        loaded = load(tmp_path / name, trust_remote_code=True)
        assert type(loaded).__name__ == "OwnForCausalLM"
        assert torch.equal(logits(loaded), logits(model))


def test_a_subclass_loads_as_the_manual_says(model, tmp_path):
    class Own(transformers.LlamaForCausalLM): ...

    base = Own.from_pretrained(tmp_path / "saved", config=AutoConfig.from_pretrained(tmp_path / "saved").base_config())
    assert torch.equal(logits(load_engram(base, tmp_path / "saved")), logits(model))


def test_no_message_advises_a_name_that_pypi_gives_to_others():
    files = (processes.ROOT / "engram").rglob("*.py")
    assert not [path for path in files if re.search(r"pip install ['\"]?engram[-_\[ '\"]", path.read_text())]


def test_saving_the_config_again_keeps_the_kind(model, tmp_path):
    model.config.use_cache = False
    model.config.save_pretrained(tmp_path / "saved")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert torch.equal(logits(loaded), logits(model))
    assert not loaded.config.use_cache
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").encode("cat") == letter_tokenizer().encode("cat")


def test_weights_and_config_that_are_saved_apart(tmp_path):
    from accelerate import Accelerator

    base = base_model()
    sibling = type(base)(base.config)
    model = copy.deepcopy(trained_model(base=base))
    Accelerator(cpu=True).save_model(model, tmp_path / "apart")
    model.config.save_pretrained(tmp_path / "apart")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "apart")), logits(model))
    assert model.model.layers[0].self_attn.config is model.config
    sibling.save_pretrained(tmp_path / "sibling")
    assert not layers_of(AutoModelForCausalLM.from_pretrained(tmp_path / "sibling"))


def test_a_config_beside_an_adapter(tmp_path):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(named_model(tmp_path), LoraConfig(r=2, init_lora_weights=False))
    for _ in range(2):
        model.save_pretrained(tmp_path / "saved")
        model.config.save_pretrained(tmp_path / "saved")
        assert torch.equal(logits(from_pretrained(tmp_path / "saved")), logits(model))


def test_a_model_without_the_memory_saves_as_the_base(model, tmp_path):
    twin = type(model)(model.config)
    for bare in (twin, remove_engram(from_pretrained(tmp_path / "saved"))):
        bare.save_pretrained(tmp_path / "saved")
        assert json.loads((tmp_path / "saved" / "config.json").read_bytes())["model_type"] == "llama"
        model.save_pretrained(tmp_path / "saved")
        assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "saved")), logits(model))


def test_what_could_not_be_loaded_is_not_written(tmp_path):
    from peft import LoraConfig, get_peft_model

    model = trained_model()
    save_file({"table": layers_of(model)[0].table.weight}, tmp_path / "table.safetensors")
    partial = {key: each for key, each in model.state_dict().items() if ".table." not in key}
    with pytest.raises(ValueError, match="all of the Engram memory"):
        model.save_pretrained(tmp_path / "saved", state_dict=partial)
    map_table(layers_of(model)[0], tmp_path / "table.safetensors", "table")
    wrapped = get_peft_model(trained_model(), LoraConfig(r=2))
    for each, message in ((model, "is mapped from"), (wrapped.get_base_model(), "holds peft's layers")):
        with pytest.raises(ValueError, match=message):
            each.save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match="is mapped from"):
        get_peft_model(model, LoraConfig(r=2)).save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_a_folder_that_has_lost_its_memory_is_refused(model, tmp_path):
    file = tmp_path / "saved" / "model.safetensors"
    save_file({key: each.clone() for key, each in load_file(file).items() if "2.engram" not in key}, file)
    with pytest.raises(ValueError, match=r"2\.table\.weight is missing"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "saved")


def test_a_quantised_table_and_a_variant(tmp_path):
    model = trained_model(head_dim=16)
    quantize_table(layers_of(model)[0], "nvfp4")
    model.save_pretrained(tmp_path / "saved", variant="small", max_shard_size="20KB")
    moved = shutil.move(tmp_path / "saved", tmp_path / "moved")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(moved, variant="small")), logits(model))
