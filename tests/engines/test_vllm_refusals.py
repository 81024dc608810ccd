"""What the plugin does before an engine runs: it refuses, or for any other model it does nothing."""

import json
import re
import shlex
import subprocess
import sys

import pytest
import vllm
from safetensors.torch import load_file, save_file
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from vllm.config import KVTransferConfig
from vllm.lora.peft_helper import PEFTHelper

from engram.hf import save_engram
from tests import processes
from tests.engines.vllm_harness import SMALL, base_model, trained_model
from tests.hf import models

RELEASE_2 = processes.ROOT / "tests/fixtures/release_2/hf"
TRANSFER = KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_both")


def configure(folder, **options):
    return vllm.EngineArgs(str(folder), skip_tokenizer_init=True, **options).create_engine_config()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    trained_model().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("flag", "options"),
    [
        ("--pipeline-parallel-size", {"pipeline_parallel_size": 2}),
        ("--decode-context-parallel-size", {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}),
        ("--enable-dbo", {"enable_dbo": True}),
        ("--enable-prompt-embeds", {"enable_prompt_embeds": True}),
        ("--kv-offloading-size", {"kv_offloading_size": 1}),
        ("--kv-transfer-config", {"kv_transfer_config": TRANSFER}),
        ("--runner", {"runner": "pooling"}),
        ("--compilation-config", {"compilation_config": {"mode": 1}}),
    ],
)
def test_a_flag_that_would_give_wrong_tokens_is_named(folder, flag, options):
    with pytest.raises(ValueError, match=f"Engram memory can't be served .*{flag}"):
        configure(folder, **options)


def test_a_draft_model_is_refused(folder):
    draft = {"method": "draft_model", "model": str(folder), "num_speculative_tokens": 2}
    with pytest.raises(ValueError, match="use the method ngram"):
        configure(folder, speculative_config=draft)


def test_the_transformers_back_end_is_refused(folder):
    with pytest.raises(ValueError, match=r"--model-impl|not a registered model"):  # 0.32 refuses it before we can
        configure(folder, model_impl="transformers")


@pytest.mark.parametrize(
    ("base", "cause"),
    [
        (lambda: base_model("lfm2", layer_types=["conv", "full_attention", "conv"]), "has conv layers"),
        (lambda: base_model("llama4_text", intermediate_size_mlp=8), "has chunked_attention layers"),
        (models.llava, "not one of transformers' own models of text alone"),
    ],
)
def test_a_base_that_the_history_cannot_follow_is_refused(tmp_path, base, cause):
    models.trained_model(base=base()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{cause}.*transformers serve"):
        configure(tmp_path)


def test_a_head_that_an_older_vllm_would_not_scale_is_refused(tmp_path, monkeypatch):
    models.trained_model(base=base_model("granite", logits_scaling=8.0)).save_pretrained(tmp_path)
    monkeypatch.setattr(vllm, "__version_tuple__", (0, 35, 0))
    with pytest.raises(ValueError, match=r"needs vLLM 0\.36 for its logits_scaling"):
        configure(tmp_path)


def test_a_vllm_that_passes_a_layer_by_fails_in_its_first_step(folder, monkeypatch):
    monkeypatch.setattr(LlamaDecoderLayer, "__call__", lambda self, *args, **kwargs: self.forward(*args, **kwargs))
    with pytest.raises(RuntimeError, match=r"ran the Engram layers \[\], and not \[0, 2\]"):
        vllm.LLM(str(folder), **SMALL).generate({"prompt_token_ids": [1]}, vllm.SamplingParams(detokenize=False))


def test_a_later_format_is_refused(folder, tmp_path):
    fields = json.loads((folder / "config.json").read_bytes())
    fields["added_engram"]["format_version"] += 1
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=r"newer than this release.* Upgrade engram-gate"):
        configure(tmp_path)


@pytest.mark.parametrize("name", ["whole", "whole_quantized"])
def test_a_whole_save_of_release_2_is_recognised(name):
    assert configure(RELEASE_2 / name).model_config.architecture == "EngramDecoderForCausalLM"


@pytest.mark.parametrize("name", ["memory", "peft"])
def test_a_memory_of_release_2_without_its_base_is_refused(name):
    with pytest.raises(ValueError, match="needs a whole save") as refusal:
        configure(RELEASE_2 / name)
    assert ("merge_and_unload" in str(refusal.value)) == (name == "peft")


def test_an_adapter_that_has_a_memory_is_refused(folder, tmp_path):
    configure(folder)  # loads the plugin
    with pytest.raises(ValueError, match="saved with an Engram memory"):
        PEFTHelper.from_local_dir(str(RELEASE_2 / "peft"), None)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}))
    assert PEFTHelper.from_local_dir(str(tmp_path), None).r == 2


def test_an_adapter_of_our_method_is_refused_with_and_without_the_plugin(folder, tmp_path):
    adapter = processes.ROOT / "tests/fixtures/release_4/adapter"
    with pytest.raises(ValueError, match=r"needs a whole save(.|\n)*merge_and_unload"):
        configure(adapter)
    with pytest.raises(ValueError, match="saved with an Engram memory"):
        PEFTHelper.from_local_dir(str(adapter), None)
    script = """
import sys
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper
LoRAModel.from_local_checkpoint(sys.argv[1], {"q_proj"}, PEFTHelper.from_local_dir(sys.argv[1], None), device="cpu")
"""
    assert "engram.lora_memory" in processes.run("-c", script, adapter, status=1, VLLM_PLUGINS="")


def test_the_line_in_the_refusal_makes_a_whole_save(tmp_path):
    base, memory = tmp_path / "base", tmp_path / "my memory"
    base_model("llama").save_pretrained(base)
    model = models.trained_model(base=type(base_model("llama")).from_pretrained(base))
    save_engram(model, memory)
    with pytest.raises(ValueError, match="needs a whole save") as refusal:
        configure(memory)
    line = shlex.split(re.search(r"python (-c .*)", str(refusal.value))[1])
    (tmp_path / "peft").mkdir()  # which is no package, and this environment has none
    subprocess.run([sys.executable, *line], cwd=tmp_path, check=True)
    assert configure(tmp_path / "whole").model_config.architecture == "EngramDecoderForCausalLM"

    save_engram(model, base)  # vLLM would find a config.json there, and serve the bare base
    with pytest.raises(ValueError, match="needs a whole save"):
        configure(base)


def test_a_sliding_window_that_is_too_short_is_refused(tmp_path):
    models.trained_model(base=base_model("mistral", sliding_window=11)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="reads 12 tokens"):
        vllm.LLM(str(tmp_path), **SMALL)


@pytest.mark.parametrize("name", ["dummy", "ipc_cache", "modelexpress", "sharded_state", "tensorizer", "a_new_one"])
def test_a_loader_that_may_skip_the_memory_is_refused(folder, name):
    with pytest.raises(ValueError, match="--load-format"):
        configure(folder, load_format=name)


@pytest.mark.parametrize("missing", [".engram.", "0.engram.conv.weight"])
def test_a_checkpoint_that_lacks_part_of_the_memory_is_refused(tmp_path, missing):
    trained_model().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(
        {key: each.clone() for key, each in tensors.items() if missing not in key}, tmp_path / "model.safetensors"
    )
    with pytest.raises(ValueError, match="checkpoint doesn't hold"):
        vllm.LLM(str(tmp_path), **SMALL)


def test_another_model_is_left_alone_and_nothing_is_imported_for_it(folder, tmp_path):
    base_model("llama").save_pretrained(tmp_path)
    script = """
import sys, vllm.engine.arg_utils, vllm.lora.peft_helper, vllm.model_executor.models, vllm.plugins
import engram_vllm
before = set(sys.modules)
engram_vllm.register()
assert set(sys.modules) - before == {"engram_vllm.startup"}, set(sys.modules) - before
config = vllm.config.model.get_config(sys.argv[1], False)
assert config.architectures == ["LlamaForCausalLM"] and "engram" not in sys.modules

# The plugin must not make transformers load a whole save as its bare base.
import transformers
assert hasattr(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[2]).model.layers[0], "engram")
"""
    processes.run("-c", script, tmp_path, folder)


def test_a_vllm_that_the_plugin_does_not_know_still_starts(tmp_path):
    (tmp_path / "vllm.py").write_text("")
    output = processes.run("-c", "import engram_vllm; engram_vllm.register()", cwd=tmp_path)
    assert "can't serve models with an Engram memory" in output


def test_an_older_vllm_refuses_only_a_memory(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm, "__version_tuple__", (0, 31, 0))
    with pytest.raises(ValueError, match=r"needs vLLM 0\.32"):
        configure(folder)
    base_model("llama").save_pretrained(tmp_path)
    assert vllm.config.model.get_config(tmp_path, False).architectures == ["LlamaForCausalLM"]
