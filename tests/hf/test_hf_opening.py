"""`open_layer` on our own saves."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from engram.checkpoint import open_layer
from engram.hf import add_engram, save_engram
from engram.offload import quantize_table
from tests import processes
from tests.hf.models import (
    WIDTH,
    base_model,
    layers_of,
    letter_tokenizer,
    memory_config,
    scramble,
    tokens,
    trained_model,
)

pytestmark = pytest.mark.slow

SAVES = {
    "save_engram": save_engram,
    "whole": lambda model, folder: model.save_pretrained(folder),
    "shards": lambda model, folder: model.save_pretrained(folder, max_shard_size="10KB"),
    "adapter": lambda model, folder: get_peft_model(model, LoraConfig(r=2)).save_pretrained(folder),
    "copy": lambda model, folder: get_peft_model(model, LoraConfig(modules_to_save=["engram"])).save_pretrained(folder),
}


@pytest.mark.parametrize("save", SAVES)
def test_each_save_opens_in_each_place(tmp_path, save):
    model = add_engram(base_model(), memory_config(head_dim=16), letter_tokenizer())
    layers, hidden = layers_of(model), torch.randn(2, 14, WIDTH)
    scramble(*layers)
    quantize_table(layers[0], "nvfp4")
    SAVES[save](model, tmp_path)
    for layer in layers:
        for table in ("resident", "host", "disk")[: 2 if layer is layers[0] else 3]:
            opened = open_layer(tmp_path, layer.layer_id, table=table)
            assert torch.equal(opened(hidden, tokens()), layer(hidden, tokens()))
    halved = open_layer(tmp_path, 2, dtype=torch.bfloat16)
    assert (halved.projection.weight.dtype, halved.table.weight.dtype) == (torch.bfloat16, torch.float32)


def test_refusals(tmp_path):
    save_engram(add_engram(base_model(), memory_config(), table_only=True), tmp_path / "empty")
    assert not open_layer(tmp_path / "empty", 0).table.weight.any()
    get_peft_model(trained_model(), LoraConfig(target_modules="all-linear")).save_pretrained(tmp_path / "lora")
    trained_model("qwen4_exp_text", hc_mult=2).save_pretrained(tmp_path / "qwen")
    assert open_layer(tmp_path / "qwen", 2).layer_id == 2
    for name, layer_id, table, message in [
        ("empty", 1, "resident", r"one of \[0, 2\]"),
        ("empty", 0, "disk", "quantised or packed"),
        ("lora", 0, "resident", "an adapter inside its layers"),
        ("qwen", 0, "resident", "two layers"),
    ]:
        with pytest.raises(ValueError, match=message):
            open_layer(tmp_path / name, layer_id, table=table)


def test_it_needs_no_transformers():
    script = """
import sys
from engram.checkpoint import open_layer
for folder in ("tests/hf/saved_v3/whole", "tests/hf/saved_v3/memory"):
    assert open_layer(folder, 0).table.weight.any()
assert "transformers" not in sys.modules
"""
    processes.run("-c", script)
