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
    llava,
    memory_config,
    scramble,
    tokens,
    trained_model,
)
from tests.hf.test_hf_loading import logits, named_model
from tests.oracle import assert_same_bits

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
with pytest.raises(KeyError, match="ENGRAM_LORA"):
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
    assert all(first[name] == second[name] for name in ("model.safetensors", "modeling_engram.py"))
    first, second = (json.loads(each["config.json"]) for each in (first, second))
    first["added_engram"]["base_trainable"] = [""]  # an Auto class leaves nothing frozen
    assert first == second


@pytest.mark.parametrize("load", [AutoModelForCausalLM.from_pretrained, from_pretrained])
def test_options_reach_the_model(model, tmp_path, load):
    loaded = load(tmp_path / "saved", dtype=torch.bfloat16, attn_implementation="eager", rms_norm_eps=0.5)
    assert (loaded.lm_head.weight.dtype, layers_of(loaded)[0].table.weight.dtype) == (torch.bfloat16, torch.float32)
    assert (loaded.config._attn_implementation, loaded.model.norm.variance_epsilon) == ("eager", 0.5)
    assert list(gradients(loaded)) == list(
        gradients(model) if load is from_pretrained else dict(model.named_parameters())
    )
    places = {"model.embed_tokens": "disk", "model.layers.0": "disk", "model.layers.1": "cpu", "model.layers.2": "cpu"}
    places |= {"model.norm": "cpu", "model.rotary_emb": "cpu", "lm_head": "cpu"}
    for device_map in ("auto", places):
        loaded = load(tmp_path / "saved", device_map=device_map, offload_folder=tmp_path / "offload")
        # A layer whose parts accelerate has hooked runs PyTorch's own convolution.
        (assert_same if device_map is places else assert_same_bits)(logits(loaded), logits(model))
    assert loaded.model.embed_tokens.weight.is_meta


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


def test_a_model_that_shared_the_config_stays_the_base(tmp_path):
    base = base_model()
    sibling = type(base)(base.config)
    model = trained_model(base=base)
    assert model.model.layers[0].self_attn.config is model.config
    sibling.save_pretrained(tmp_path)
    assert not layers_of(AutoModelForCausalLM.from_pretrained(tmp_path))


def test_the_bases_own_class_refuses_every_form_of_the_config(model, tmp_path):
    folder = tmp_path / "saved"
    for config in None, model.config, copy.deepcopy(model.config), AutoConfig.from_pretrained(folder):
        with pytest.raises(ValueError, match="has an Engram memory"):
            transformers.LlamaForCausalLM.from_pretrained(folder, config=config)
    (folder / "config.json").write_text(json.dumps(model.config.to_dict()))
    with pytest.raises(ValueError, match=r"has an Engram memory: use engram\.hf\.from_pretrained"):
        AutoModelForCausalLM.from_pretrained(folder)
    assert torch.equal(logits(from_pretrained(folder)), logits(model))


def test_the_class_that_the_config_names_loads_the_memory(model, tmp_path):
    """So do TRL and `transformers serve`."""
    config = AutoConfig.from_pretrained(tmp_path / "saved")
    assert (config.model_type, isinstance(config, transformers.LlamaConfig)) == ("llama", True)
    for options in {}, {"config": config}:
        loaded = getattr(transformers, config.architectures[0]).from_pretrained(tmp_path / "saved", **options)
        assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("save", ["whole", "memory", "adapter"])
def test_the_users_tokenizer_stays(tmp_path, save):
    from peft import LoraConfig, get_peft_model

    model, own = named_model(tmp_path), letter_tokenizer()
    own.eos_token = "$"
    own.save_pretrained(tmp_path / "own")
    model = get_peft_model(model, LoraConfig(r=2)) if save == "adapter" else model
    save_engram(model, tmp_path / "own") if save == "memory" else model.save_pretrained(tmp_path / "own")
    assert AutoTokenizer.from_pretrained(tmp_path / "own").eos_token == "$"


def test_quantising_a_live_table_reaches_the_config():
    model = trained_model(head_dim=32)
    quantize_table(layers_of(model)[1], "fp8")
    rebuilt = AutoModelForCausalLM.from_config(copy.deepcopy(model.config)).eval()
    rebuilt.load_state_dict(model.state_dict())
    assert torch.equal(logits(rebuilt), logits(model))


def test_a_loaded_vocabulary_map_outlasts_a_reset(model, tmp_path):
    layer = layers_of(AutoModelForCausalLM.from_pretrained(tmp_path / "saved"))[0]
    layer.reset_parameters()
    assert torch.equal(layer.hash(tokens()), layers_of(model)[0].hash(tokens()))


def test_a_hash_that_an_export_has_cast_is_mended_or_refused(model, tmp_path):
    plain = trained_model()
    for name, each in ("plain", plain), ("mapped", model):
        state = {key: value.bfloat16() if "hasher" in key else value for key, value in each.state_dict().items()}
        each.save_pretrained(tmp_path / name)
        save_file(state, tmp_path / name / "model.safetensors")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "plain")), logits(plain))
    with pytest.raises(ValueError, match="cast or averaged"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "mapped")


def test_the_text_head_of_a_multimodal_model_has_the_memory(tmp_path):
    text = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 3, "intermediate_size": 8, "head_dim": 16}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "layer_types": ["full_attention"] * 3}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    model = trained_model(base=transformers.AutoModelForImageTextToText.from_config(config).eval())
    model.save_pretrained(tmp_path / "whole")
    head = AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    assert not any("visual" in key for key in head.state_dict())
    head.save_pretrained(tmp_path / "text")
    for each in head, from_pretrained(tmp_path / "text"):
        assert_same(logits(each), logits(model))


def test_a_config_beside_an_adapter(tmp_path):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(named_model(tmp_path), LoraConfig(r=2, init_lora_weights=False))
    for _ in range(2):
        model.save_pretrained(tmp_path / "saved")
        model.config.save_pretrained(tmp_path / "saved")
        assert torch.equal(logits(from_pretrained(tmp_path / "saved")), logits(model))


def test_a_model_without_the_memory_saves_as_the_base(model, tmp_path):
    for bare in (type(model)(model.config.base_config()), remove_engram(from_pretrained(tmp_path / "saved"))):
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
    assert [path.name for path in (tmp_path / "saved").iterdir()] == ["README.md"]  # which peft writes first


def test_a_folder_that_has_lost_its_memory_is_refused(model, tmp_path):
    file = tmp_path / "saved" / "model.safetensors"
    save_file({key: each.clone() for key, each in load_file(file).items() if "2.engram" not in key}, file)
    with pytest.raises(ValueError, match=r"2\.engram\.table\.weight is missing"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "saved")


def test_a_quantised_table_and_a_variant(tmp_path):
    model = trained_model(head_dim=16)
    quantize_table(layers_of(model)[0], "nvfp4")
    model.save_pretrained(tmp_path / "saved", variant="small", max_shard_size="20KB")
    moved = shutil.move(tmp_path / "saved", tmp_path / "moved")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(moved, variant="small")), logits(model))
