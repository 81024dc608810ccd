import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

from engram import Engram
from engram.checkpoint import export_layer, load_layer, pieces
from tests.modules.fp8_tensors import random_fp8
from tests.modules.small_layers import FAMILIES, VOCAB, empty_layer, random_inputs, random_layer, small_config


@pytest.mark.parametrize("family", FAMILIES)
def test_each_layout_round_trips_exactly_through_a_file_into_a_meta_layer(family, tmp_path):
    source = random_layer(family, dtype=torch.bfloat16)
    save_file(export_layer(source, family), tmp_path / "layer.safetensors")
    layer = empty_layer(family, device="meta", dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="to_empty"):
        load_layer(layer, load_file(tmp_path / "layer.safetensors"), family)
    load_layer(layer.to_empty(device="cpu"), load_file(tmp_path / "layer.safetensors"), family)
    torch.testing.assert_close(layer.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_deepseek_v41_keys_have_their_published_roles():
    layer = random_layer("deepseek_v41")
    expected = {
        "embed.weight": layer.table.weight,
        "wkv.weight": layer.projection.weight,
        "q_weight": layer.gate.weight_hidden,
        "k_weight": layer.gate.weight_embed,
    }
    torch.testing.assert_close(export_layer(layer, "deepseek_v41"), expected)


def test_paper_keys_have_their_published_roles():
    layer = random_layer("paper")
    weight, bias = layer.projection.weight, layer.projection.bias
    expected = {
        "multi_head_embedding.embedding.weight": layer.table.weight,
        "multi_head_embedding.offsets": torch.tensor([0, 47, 100, 159]),
        "value_proj.weight": weight[48:],
        "value_proj.bias": bias[48:],
        "short_conv.conv.weight": layer.conv.weight,
    }
    for h, rows in enumerate([slice(0, 24), slice(24, 48)]):
        expected[f"key_projs.{h}.weight"], expected[f"key_projs.{h}.bias"] = weight[rows], bias[rows]
        expected[f"norm1.{h}.weight"] = layer.gate.weight_embed[h]
        expected[f"norm2.{h}.weight"] = layer.gate.weight_hidden[h]
        expected[f"short_conv.norms.{h}.weight"] = layer.conv.norm_weight[h]
    torch.testing.assert_close(export_layer(layer, "paper"), expected)


@pytest.mark.parametrize("head_dim", [64, 40])
def test_fp8_is_decoded_exactly(head_dim, monkeypatch):
    monkeypatch.setattr(pieces, "_VALUES_PER_SLICE", 3000)
    layer = empty_layer("deepseek_v41", head_dim=head_dim)
    embed, table = random_fp8("embed", *layer.table.weight.shape)
    wkv, projection = random_fp8("wkv", *layer.projection.weight.shape, rows_per_scale=32)
    tensors = export_layer(layer, "deepseek_v41") | embed | wkv
    load_layer(layer, tensors, "deepseek_v41")
    assert torch.equal(layer.table.weight.double(), table)
    assert torch.equal(layer.projection.weight.double(), projection)

    with pytest.raises(ValueError, match=r"wkv\.scale must be torch\.float8_e8m0fnu, but got torch\.int8"):
        load_layer(layer, tensors | {"wkv.scale": wkv["wkv.scale"].view(torch.int8)}, "deepseek_v41")
    del tensors["embed.scale"]
    with pytest.raises(ValueError, match=r"there is weight float8_e4m3fn \S+ \S+\. The formats"):
        load_layer(layer, tensors, "deepseek_v41")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("conv1d.weight", None, "is missing"),
        ("conv1d.bias", torch.zeros(48), "is not expected"),
        ("conv1d.weight", torch.zeros(48, 1, 1), r"must have shape \[48, 1, 4\], but got \[48, 1, 1\]"),
        ("conv1d.weight", torch.zeros(48, 1, 4, dtype=torch.float8_e4m3fn), "must be floating-point"),
        ("conv1d.weight", torch.zeros(48, 1, 4, device="meta"), "must be a dense tensor with values"),
        ("conv1d.weight", [1.0], "must be a tensor"),
        ("ple_embedding.layer_multipliers", torch.ones(3), "must be torch.int64"),
        ("ple_embedding.layer_multipliers", torch.full((3,), 3**30).float().long(), "must be odd"),
        ("ple_embedding.ngram_heads_vocab_sizes", torch.tensor([2, 3, 5, 7]), "must be .*check rows_per_head"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named_and_nothing_is_written(key, value, message):
    tensors = export_layer(random_layer("qwen"), "qwen") | {key: value}
    layer = empty_layer("qwen")
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match=f"{key} {message}"):
        load_layer(layer, {name: tensor for name, tensor in tensors.items() if tensor is not None}, "qwen")
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "overrides", "layout", "message"),
    [
        ("qwen", {"zero_centered": False}, "qwen", "needs zero_centered=True"),
        ("paper", {}, "deepseek_v41", "needs bias=False"),
        ("paper", {"bias": False}, "deepseek_v41", "conv_kernel_size of 0, but got 4"),
        ("paper", {"bias": False, "zero_centered": True, "cut_at_pad": True}, "qwen", "no token_map"),
        ("paper", {}, "llama", "layout must be one of"),
    ],
)
def test_a_layout_that_would_change_the_layers_meaning_is_refused(family, overrides, layout, message):
    with pytest.raises(ValueError, match=message):
        export_layer(empty_layer(family, **overrides), layout)


@torch.no_grad()
def test_loading_brings_saved_multipliers_and_refreshes_a_frozen_gate():
    source, layer = random_layer("qwen"), empty_layer("qwen")
    source.hasher.multipliers += 2
    layer.gate.freeze()
    load_layer(layer, export_layer(source, "qwen"), "qwen")
    hidden, ids, _ = random_inputs()
    assert torch.equal(layer(hidden, ids), source(hidden, ids))


@pytest.mark.parametrize(
    ("family", "overrides", "token_map", "cure"),
    [
        ("deepseek_v41", {}, None, r"token_map=compress_vocabulary\(tokenizer\)"),
        ("paper", {}, None, r"token_map=compress_vocabulary\(tokenizer\)"),
        ("paper", {"multiplier_rule": "splitmix"}, range(VOCAB), "multiplier_rule='numpy'"),
        ("deepseek_v41", {"min_heads": 1}, range(VOCAB), "min_heads=0"),
        ("deepseek_v41", {"seed": 5}, range(VOCAB), "seed=0"),
        ("deepseek_v41", {"cut_at_pad": True}, range(VOCAB), "cut_at_pad=False"),
        ("qwen", {"cut_at_pad": False}, None, "cut_at_pad=True"),
    ],
)
def test_a_hash_that_is_not_the_familys_is_refused_and_nothing_is_written(family, overrides, token_map, cure):
    layer = Engram(small_config(family, **overrides), 3, token_map=token_map)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match=cure):
        load_layer(layer, export_layer(random_layer(family), family), family)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    if overrides:  # no reader of the layout could tell
        with pytest.raises(ValueError, match=cure):
            export_layer(layer, family)


@pytest.mark.parametrize("part", ["table", "projection"])
def test_a_weight_that_the_layout_has_no_place_for_is_not_left_out(part):
    layer = random_layer("qwen")
    tensors = export_layer(layer, "qwen")
    torch.nn.utils.parametrizations.weight_norm(layer.get_submodule(part))
    for route in lambda: export_layer(layer, "qwen"), lambda: load_layer(layer, tensors, "qwen"):
        with pytest.raises(ValueError, match=rf"no place for this layer's {part}\.parametrizations"):
            route()


def test_the_identity_map_loads_a_layer_trained_without_one():
    config, ids = small_config("deepseek_v41"), random_inputs()[1]
    source, layer = Engram(config, 3), Engram(config, 3, token_map=range(VOCAB))
    load_layer(layer, export_layer(source, "deepseek_v41"), "deepseek_v41")
    assert torch.equal(layer.hash(ids), source.hash(ids))
