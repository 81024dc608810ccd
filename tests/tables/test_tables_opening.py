"""`open_layer`, on folders that transformers wrote and on ones in the released models' formats."""

import copy
import json
import pickle
import shutil
import struct

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import save_file

from benchmarks.sparse_files import write_qwen
from engram import Engram, EngramConfig, compress_vocabulary
from engram.checkpoint import export_layer, files, load_layer, open_layer, pieces
from engram.kernels.lookup.formats import Encoded
from engram.offload import map_table
from engram.offload.prefetch import OffloadedTable
from tests.hf import models
from tests.modules.fp8_tensors import exact_values, random_encoded, random_fp8
from tests.modules.small_layers import STREAMS, WIDTH, random_inputs
from tests.tables.model_folders import INDEX, edit_json, read_tensors, write_tensors

PLACES = "resident", "host", "disk"
SHARDS, ROWS, HEAD_DIM = 12, 384, 16
TWO = struct.pack("<f", 2)
LAYER = "model.layers.1.ple."
TABLE = f"{LAYER}ple_embedding.ngram_embedding."


def qwen_model(family="qwen4_exp_text", shards=SHARDS):
    sizes = {"hidden_size": WIDTH, "ple_embed_dim": 4 * HEAD_DIM, "split_ngram_parts": shards}
    model = models.base_model(family, **sizes, eos_token_id=[2, 5], seed=7, rms_norm_eps=1e-3, ple_conv_kernel_size=4)
    models.scramble(*(block.ple for block in model.model.layers[:2]))
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, folder = qwen_model(), tmp_path_factory.mktemp("qwen")
    model.save_pretrained(folder, max_shard_size=8000)
    return model, folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[1], tmp_path / "model")


@pytest.fixture(autouse=True)
def _small_slices(monkeypatch):
    monkeypatch.setattr(pieces, "_VALUES_PER_SLICE", 50 * HEAD_DIM)


@torch.no_grad()
def assert_acts_as(layer, theirs):
    hidden, ids, _ = random_inputs()
    hidden = hidden.flatten(2)
    torch.testing.assert_close(layer(hidden, ids), hidden + theirs(hidden, ids, None), rtol=1e-4, atol=1e-4)


def all_rows(layer):
    return layer.table(torch.arange(layer.table.num_embeddings))


@pytest.mark.parametrize("layer_id", [0, 1])
@pytest.mark.parametrize("place", PLACES)
def test_a_layer_that_transformers_saved_gives_its_output(saved, place, layer_id):
    model, folder = saved
    layer = open_layer(folder, layer_id, table=place)
    assert_acts_as(layer, model.model.layers[layer_id].ple)
    assert isinstance(layer.table, OffloadedTable) == (place != "resident")
    assert ("table.weight" in layer.state_dict()) == (place != "disk")


def test_one_file_of_the_other_family_in_bf16(tmp_path):
    model = qwen_model("qwen4_moe_text").bfloat16()
    model.save_pretrained(tmp_path)
    assert {each.dtype for each in open_layer(tmp_path, 1).parameters()} == {torch.bfloat16}
    layer = open_layer(str(tmp_path), 1, dtype=torch.float32)
    assert (layer.table.weight.dtype, layer.projection.weight.dtype) == (torch.bfloat16, torch.float32)
    assert_acts_as(layer, model.float().model.layers[1].ple)


def test_a_model_with_a_vision_tower_and_a_draft_model(saved, folder):
    text = json.loads((folder / "config.json").read_text())
    text |= {"ple_embedding_dtype": "float8_e4m3fn", "ple_offload_embedding": False, "no_repeat_ngram_size": 0}
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen4_exp", "text_config": text}))
    tensors = {key.replace("model.", "model.language_model.", 1): each for key, each in read_tensors(folder).items()}
    for key in "mtp.layers.1.ple.key_proj.weight", "model.language_model.layers.1.ple.ple_embedding.token_lookup":
        tensors[key] = torch.ones(1)
    write_tensors(folder, tensors)
    assert_acts_as(open_layer(folder, 1), saved[0].model.layers[1].ple)


def store_table_as(name, folder):
    """Under the names that vLLM reads. Returns the exact values."""
    tensors, stored = read_tensors(folder), random_encoded(name, ROWS, HEAD_DIM)
    for n, rows in enumerate(torch.arange(ROWS).chunk(SHARDS)):
        codes = stored.codes[rows]
        tensors[f"{TABLE}shard_{n}.weight"] = codes if name == "nvfp4" else codes.view(torch.float8_e4m3fn)
        if name == "nvfp4":
            tensors[f"{TABLE}shard_{n}.weight_scale"] = stored.scales[rows].view(torch.float8_e4m3fn)
    factor = stored.factor[0] if name == "nvfp4" else stored.factor.bfloat16()
    write_tensors(folder, tensors | {TABLE + ("weight_scale_2" if name == "nvfp4" else "weight_scale"): factor})
    return exact_values(Encoded(stored.codes, stored.scales, factor)).float()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("name", "row_bytes"), [("scalar_fp8", 16), ("nvfp4", 9)])
def test_a_quantized_table_stays_in_its_format(saved, folder, name, row_bytes, place):
    theirs = copy.deepcopy(saved[0].model.layers[1].ple)
    values = theirs.ple_embedding.ngram_embedding.weight.data = store_table_as(name, folder)
    layer = open_layer(folder, 1, table=place)
    assert sum(each.nbytes for each in layer.table.state_dict().values()) == (ROWS * row_bytes + 4) * (place != "disk")
    layer.prefetch(random_inputs()[1])
    for each in layer, pickle.loads(pickle.dumps(layer)):
        assert_acts_as(each, theirs)
        assert torch.equal(all_rows(each), values)
    assert layer.table(torch.zeros(2, 0, dtype=torch.int64)).shape == (2, 0, HEAD_DIM)


@pytest.mark.parametrize("name", ["plain", "scalar_fp8", "nvfp4"])
def test_load_layer_and_map_table_take_the_pieces(saved, folder, name):
    layer = open_layer(folder, 1)
    values = layer.table.weight.detach().clone() if name == "plain" else store_table_as(name, folder)
    tensors = {key.removeprefix(LAYER): each for key, each in sorted(read_tensors(folder).items()) if LAYER in key}
    layer.reset_parameters()
    load_layer(layer, tensors, "qwen")
    assert torch.equal(layer.table.weight, values)
    for path in folder, folder / INDEX, next(folder.glob("*.safetensors")):
        assert torch.equal(all_rows(map_table(layer, path, f"{TABLE}weight")), values)


def test_transformers_loads_the_shards_that_export_layer_writes(saved, folder):
    layer, tensors = open_layer(folder, 1), read_tensors(folder)
    layer.reset_parameters()
    exported = {LAYER + key: each for key, each in export_layer(layer, "qwen", shards=SHARDS).items()}
    assert {key: each.shape for key, each in exported.items()} == {k: v.shape for k, v in tensors.items() if LAYER in k}
    save_file(tensors | exported, folder / "model.safetensors")
    assert_acts_as(layer, transformers.AutoModelForCausalLM.from_pretrained(folder).model.layers[1].ple)


@pytest.fixture
def deepseek(tmp_path):
    """A folder with the released model's field and tensor names, and the layer that it holds as layer 3."""
    tokenizer = models.letter_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    token_map, tensors, rows = compress_vocabulary(tokenizer), {}, []
    sizes = {"hidden_size": WIDTH, "hc_mult": STREAMS}
    table = {"layer_ids": (1, 3), "max_ngram": 3, "heads_per_ngram": 2, "head_dim": 64, "rows_per_head": 30}
    config = EngramConfig.deepseek_v41(**sizes, **table, vocab_size=len(token_map), pad_token_id=4, eps=0.01)
    for layer_id in config.layer_ids:
        layer = Engram(config, layer_id, token_map=token_map)
        models.scramble(layer)
        embed, layer.table.weight.data[:] = random_fp8("embed", *layer.table.weight.shape)
        wkv, layer.projection.weight.data[:] = random_fp8("wkv", *layer.projection.weight.shape, rows_per_scale=32)
        own = embed | wkv | {"q_weight": layer.gate.weight_hidden.data, "k_weight": layer.gate.weight_embed.data}
        tensors |= {f"layers.{layer_id}.engram.{key}": each for key, each in own.items()}
        rows.append(len(layer.table.weight))
    write_tensors(tmp_path, tensors)
    fields = {"layer_ids": [1, 3], "max_ngram_size": 3, "n_heads": 2, "head_dim": 64, "vocab_size": 30}
    fields |= {"pad_token_id": 4, "num_embeddings": rows, "compressed_vocab_size": len(set(token_map.tolist()))}
    text = sizes | {"rms_norm_eps": 0.01} | {f"engram_{key}": value for key, value in fields.items()}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v41", "text_config": text}))
    return tmp_path, layer


@pytest.mark.parametrize("place", PLACES)
def test_deepseek_v41(deepseek, place):
    (folder, source), (hidden, ids, options) = deepseek, random_inputs(masked=True)
    layer = open_layer(folder, 3, table=place, dtype=torch.float32)
    assert layer.config == source.config and not list(layer.table.parameters())
    assert torch.equal(layer(hidden, ids, **options), source(hidden, ids, **options))
    assert open_layer(folder, 1, table=place).projection.weight.dtype is torch.bfloat16


E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
# A format, and how an upload spells it: the dtype of its codes, and the name, dtype and axes of its scales.
UPLOADS = [
    ("mxfp4", torch.uint8, "scale", E8M0, 2),
    ("mxfp4", torch.uint8, "weight_scale", torch.uint8, 2),
    ("fp8", E4M3, "weight_scale", E8M0, 2),
    ("fp8", E4M3, "weight_scale_inv", torch.uint8, 2),
    ("block_int8", torch.int8, "scale", E8M0, 2),
    ("int8", torch.int8, "weight_scale", torch.float32, 1),
    ("row_fp8", E4M3, "weight_scale", torch.float32, 1),
    ("int8_bf16", torch.int8, "weight_scale", torch.bfloat16, 2),
    ("row_fp8_bf16", E4M3, "weight_scale", torch.bfloat16, 2),
]


@pytest.mark.parametrize(("name", "code_dtype", "scale_name", "scale_dtype", "axes"), UPLOADS, ids=str)
@torch.no_grad()
def test_an_upload_opens_in_each_place_and_round_trips(deepseek, name, code_dtype, scale_name, scale_dtype, axes):
    (folder, source), (hidden, ids, _), prefix = deepseek, random_inputs(), "layers.3.engram."
    stored, tensors = random_encoded(name, *source.table.weight.shape), read_tensors(folder)
    source.table.weight.copy_(exact_values(stored))
    table = {"weight": stored.codes.view(code_dtype), scale_name: stored.scales.view(scale_dtype).flatten(axes - 1)}
    if scale_dtype is torch.bfloat16:
        table = {f"shard_{n}.{key}": piece for key, each in table.items() for n, piece in enumerate(each.chunk(11))}
    tensors = {key: each for key, each in tensors.items() if not key.startswith(f"{prefix}embed.")}
    wkv_scale = tensors.pop(f"{prefix}wkv.scale")
    tensors[f"{prefix}wkv.{scale_name}"] = wkv_scale.view(scale_dtype) if scale_dtype.itemsize == 1 else wkv_scale
    write_tensors(folder, tensors | {f"{prefix}embed.{key}": each for key, each in table.items()})

    for place in reversed(PLACES):
        layer = open_layer(folder, 3, table=place, dtype=torch.float32)
        layer.prefetch(ids)
        assert name in repr(layer.table) and torch.equal(all_rows(layer).float(), source.table.weight)
        assert torch.equal(layer(hidden, ids), source(hidden, ids))
    torch.testing.assert_close(layer.table.encoded[:2], stored[:2], rtol=0, atol=0)
    write_tensors(folder, {prefix + key: each for key, each in export_layer(layer, "deepseek_v41").items()})
    torch.testing.assert_close(open_layer(folder, 3).state_dict(), layer.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("place", PLACES)
def test_deepseek_v41_with_spare_rows(deepseek, place):
    (folder, source), (hidden, ids, _), rows = deepseek, random_inputs(), len(deepseek[1].table.weight) + 7
    tensors = read_tensors(folder)
    for key in "layers.3.engram.embed.weight", "layers.3.engram.embed.scale":
        tensors[key] = torch.cat([tensors[key].view(torch.uint8)] * 2)[:rows].view(tensors[key].dtype)
    write_tensors(folder, tensors)
    edit_json(
        folder / "config.json", lambda fields: fields["text_config"]["engram_num_embeddings"].__setitem__(1, rows)
    )
    layer = open_layer(folder, 3, table=place, dtype=torch.float32)
    assert torch.equal(layer(hidden, ids), source(hidden, ids))
    assert layer.table.num_embeddings == len(Engram(layer.config, 3, device="meta").table.weight) == rows


@pytest.mark.parametrize(
    "changes",
    [
        {"weight_scale": lambda scale, weight: scale},  # which of the two?
        {"weight_scale": lambda scale, weight: torch.ones(1)},  # fp8, or scalar_fp8?
        {"weight_scale_2": lambda scale, weight: torch.ones(1)},
        {"weight_zero_point": lambda scale, weight: torch.zeros(len(scale), 1)},
        {"weight.absmax": lambda scale, weight: torch.zeros(3)},
        {"weight": lambda scale, weight: weight.bfloat16()},  # decoded already, or still to be scaled?
        {"weight": lambda scale, weight: weight.view(torch.uint8)},
        {"scale": lambda scale, weight: scale.float()},
        {"scale": lambda scale, weight: scale[:, 0]},
    ],
)
def test_what_fits_no_format_or_two_is_listed_on_every_route(deepseek, changes):
    (folder, layer), prefix = deepseek, "layers.3.engram."
    tensors, ((name, change),) = read_tensors(folder), changes.items()
    new = tensors[f"{prefix}embed.{name}"] = change(tensors[f"{prefix}embed.scale"], tensors[f"{prefix}embed.weight"])
    write_tensors(folder, tensors)
    own = {key.removeprefix(prefix): each for key, each in tensors.items() if key.startswith(prefix)}
    for route in (
        lambda: open_layer(folder, 3),
        lambda: load_layer(layer, own, "deepseek_v41"),
        lambda: map_table(layer, folder, f"{prefix}embed.weight"),
        lambda: map_table(layer, file_of(folder, f"{prefix}embed.weight"), f"{prefix}embed.weight"),
    ):
        with pytest.raises(ValueError, match="known format") as caught:
            route()
        assert (
            f" {name} {str(new.dtype).removeprefix('torch.')} {list(new.shape)}"
            in str(caught.value).split("formats are")[0]
        )


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("engram_compressed_vocab_size", 64, "engram_compressed_vocab_size is 64, but tokenizer.json compresses to"),
        ("engram_num_embeddings", [1, 2], "2 rows in engram_num_embeddings"),
        ("engram_n_heads", None, "config.json must have the field engram_n_heads"),
        ("engram_head_dim", 32, r"wkv.weight must have shape \[72, 128\]"),
    ],
)
def test_a_config_that_is_not_deepseeks_own_is_named(deepseek, field, value, message):
    def change(fields):
        fields["text_config"] = {k: v for k, v in (fields["text_config"] | {field: value}).items() if v is not None}

    edit_json(deepseek[0] / "config.json", change)
    with pytest.raises(ValueError, match=message):
        open_layer(deepseek[0], 3)


ROTATION = {"value_projection_rotated": True, "value_basis": "quarot_global", "key_and_gate_basis": "original"}


@pytest.mark.parametrize(
    ("section", "field", "value"),
    [
        (None, "engram_rotation_config", ROTATION),
        ("text_config", "engram_rotation_config", ROTATION),
        ("text_config", "engram_seed", 0),
        ("quantization_config", "engram_embed_quant", "int4"),
        ("quantization_config", "engram_embed_scale_dtype", "e4m3"),
        ("quantization_config", "engram_embed_zero_point", 8),
    ],
)
def test_a_field_of_the_layer_that_nothing_follows_is_refused(deepseek, section, field, value):
    folder, layer = deepseek
    key = "layers.3.engram.embed.weight"
    edit_json(
        folder / "config.json",
        lambda fields: (fields.setdefault(section, {}) if section else fields).update({field: value}),
    )
    with pytest.raises(ValueError, match=f"has {field} = "):
        open_layer(folder, 3)
    for path in folder, folder / INDEX, file_of(folder, key):
        with pytest.raises(ValueError, match=f"has {field} = "):
            map_table(layer, path, key)


def test_the_fields_of_nvidias_release_are_known(deepseek):
    storage = {"quant": "mxfp4", "block_size": 32, "scale_dtype": "ue8m0", "layers": [1, 3]}
    storage = {"quant_method": "fp8"} | {f"engram_embed_{key}": value for key, value in storage.items()}
    with_config(quantization_config=storage, engram_rotation_config=None)(deepseek[0])
    assert open_layer(deepseek[0], 3).config == deepseek[1].config


def test_another_family_with_deepseeks_fields_is_refused_by_its_model_type(deepseek):
    fields = json.loads((deepseek[0] / "config.json").read_text())["text_config"] | {"model_type": "hy_v4_flash"}
    for config in fields, {"model_type": "hy_v4_flash_vl", "text_config": fields}:
        (deepseek[0] / "config.json").write_text(json.dumps(config))
        with pytest.raises(ValueError, match=r"model_type in .* but got 'hy_v4_flash'"):
            open_layer(deepseek[0], 3)


def test_deepseek_needs_its_tokenizer(deepseek):
    (deepseek[0] / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match=r"tokenizer\.json is truncated"):
        open_layer(deepseek[0], 3)
    (deepseek[0] / "tokenizer.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json is missing"):
        open_layer(deepseek[0], 3)


def file_of(folder, key):
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][key]


def with_tensors(changes, stored=None):
    def spoil(folder):
        if stored:
            store_table_as(stored, folder)
        tensors = read_tensors(folder) | {TABLE + key: each for key, each in changes.items()}
        write_tensors(folder, {key: each for key, each in tensors.items() if each is not None})

    return spoil


def with_config(**changes):
    return lambda folder: edit_json(folder / "config.json", lambda fields: fields.update(changes))


def with_file_named(name):
    return lambda folder: edit_json(folder / INDEX, lambda index: index["weight_map"].update({PIECE: name}))


PIECE, ONE_SHARD = f"{TABLE}shard_7.weight", (ROWS // SHARDS, HEAD_DIM)
FAULTS = {
    r"no tensor .*shard_3\.weight": with_tensors({"shard_3.weight": None}),
    r"have 352: a piece after .*shard_10\.weight is missing": with_tensors({"shard_11.weight": None}),
    r"shard_3\.weight must be like .*torch\.float32 .*but got I32": with_tensors(
        {"shard_3.weight": torch.ones(ONE_SHARD).int()}
    ),
    r"shard_3\.weight must be like .* \[32, 16\], but got .* \[32, 8\]": with_tensors(
        {"shard_3.weight": torch.ones(32, 8)}
    ),
    "must be whole or in shards": with_tensors({"weight": torch.ones(ROWS, HEAD_DIM)}),
    r"but there is weight float32 \[384, 16\], biases float32 \[1\]\.": with_tensors({"shard_0.biases": torch.ones(1)}),
    r"scalar_fp8: weight float8_e4m3fn \[384, 16\], weight_scale float32 \[1\]": with_tensors(
        {"weight_scale": None}, "scalar_fp8"
    ),
    r"weight_scale float32 \[2\]": with_tensors({"weight_scale": torch.ones(2)}, "scalar_fp8"),
    "weight_scale must be finite": with_tensors({"weight_scale": torch.tensor(torch.nan)}, "scalar_fp8"),
    r"no tensor .*shard_2\.weight_scale": with_tensors({"shard_2.weight_scale": None}, "nvfp4"),
    r"there is weight uint8 \[384, 8\], weight_scale float8_e4m3fn \[384, 1\]\.": with_tensors(
        {"weight_scale_2": None}, "nvfp4"
    ),
    r"safetensors is missing from .* should hold .*shard_": lambda folder: file_of(folder, PIECE).unlink(),
    r"safetensors is truncated": lambda f: file_of(f, PIECE).write_bytes(file_of(f, PIECE).read_bytes()[:-1]),
    r"index\.json is truncated": lambda folder: (folder / INDEX).write_text('{"weight_map": {'),
    "but has neither$": lambda folder: (folder / INDEX).rename(folder / "pytorch_model.bin.index.json"),
    "must map each tensor to a file of that folder": with_file_named("../other.safetensors"),
    r"config\.json is truncated, or not a safetensors file": with_file_named("config.json"),
    r"config\.json is missing": lambda folder: (folder / "config.json").unlink(),
    "ngram_heads_vocab_sizes must be": with_config(ngram_vocab_size_base=60),
    "must have 1000 rows together, but have 384": with_config(make_ngram_vocab_size_divisible_by=1000),
    r"key_proj\.weight must have shape \[72, 64\]": with_config(hc_count=3),
    "ple_embed_dim must be a multiple": with_config(ple_embed_dim=63),
    "doesn't describe an Engram layer: pad_token_id": with_config(eos_token_id=None),
    "must list the blocks that have an Engram layer in ple_layer_ids": with_config(ple_layer_ids=[]),
    "model_type in .* but got 'gemma_ple'": with_config(model_type="gemma_ple"),
    "model_type in .* but got None": with_config(model_type=None),
    "has ple_use_gate = False": with_config(ple_use_gate=False),
    "has ngram_table = ": with_config(ngram_table={"bits": 4}),
    r"ple_norm\.weight is not expected": lambda folder: write_tensors(
        folder, read_tensors(folder) | {"model.layers.1.ple_norm.weight": torch.ones(1)}
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_in_the_folder_is_named(folder, message):
    FAULTS[message](folder)
    for place in "resident", "disk":
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            open_layer(folder, 1, table=place)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layer_id": 2}, r"layer_id must be one of \[0, 1\].*counted from 0, but got 2"),
        ({"layer_id": True}, "layer_id must be one of"),
        ({"table": "gpu"}, "table must be one of"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"device": "meta"}, "device must"),
        ({"folder": "/no/such/folder"}, "folder must be a model's folder"),
        ({"revision": "v2"}, "revision is for a Hub id"),
        ({"revision": 2}, "revision must be a str"),
        ({"folder": None}, "folder must be a path"),
    ],
)
def test_a_bad_argument_is_named(saved, arguments, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        open_layer(**{"folder": saved[1], "layer_id": 1} | arguments)


@pytest.mark.parametrize("revision", [None, "v2"])
def test_a_hub_id_fetches_only_this_layers_files_from_one_commit(saved, tmp_path, monkeypatch, revision):
    """The real client, offline, on a cache that holds the model."""
    repository, commit, asked = tmp_path / "models--owner--tiny", "c" * 40, []
    shutil.copytree(saved[1], repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / (revision or "main")).write_text(commit)
    download = huggingface_hub.hf_hub_download

    def from_the_cache(name, file, revision):
        asked.append((file, revision))
        return download(name, file, revision=revision, cache_dir=tmp_path, local_files_only=True)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", from_the_cache)
    assert_acts_as(open_layer("owner/tiny", 1, table="disk", revision=revision), saved[0].model.layers[1].ple)
    weight_map = json.loads((saved[1] / INDEX).read_text())["weight_map"]
    needed = {file for key, file in weight_map.items() if key.startswith(LAYER)}
    assert needed < set(weight_map.values())
    assert asked[0] == ("config.json", revision)
    small = INDEX, "config.json", "engram.json", "adapter_config.json"
    assert set(asked[1:]) == {(file, commit) for file in (*needed, *small)}
    with pytest.raises(FileNotFoundError, match="owner/absent is no folder, and the Hub gave no config"):
        open_layer("owner/absent", 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "twos"),
    [
        ("bf16", {"shard_100.weight": b"\x00\x40" * 160}),
        ("scalar_fp8", {"shard_100.weight": b"\x38" * 160, "weight_scale": TWO}),
        ("nvfp4", {"shard_100.weight": b"\x22" * 80, "shard_100.weight_scale": b"\x38" * 10, "weight_scale_2": TWO}),
    ],
)
def test_the_released_qwens_sizes_from_sparse_files(tmp_path, name, twos):
    config = EngramConfig.qwen(hidden_size=2560)
    assert Engram(config, 1, device="meta").table.weight.shape == (320_001_536, 160)
    write_qwen(tmp_path, name)
    tensors = files.SavedTensors.of_model(tmp_path, files.locator_for(tmp_path))
    for key, last_row in twos.items():
        with (piece := tensors[TABLE + key]).path.open("r+b") as file:
            file.seek(piece.start + (piece.shape[0] - 1) * len(last_row))
            file.write(last_row)
    layer = open_layer(tmp_path, 1, table="disk")
    assert layer.config == config
    row = 101 * 2_500_012 - 1
    values = layer.table(torch.tensor([0, row - 1, row, row + 1, 320_001_535]))
    assert values.tolist() == [[value] * 160 for value in (0, 0, 2, 0, 0)]
    shutil.rmtree(tmp_path)
