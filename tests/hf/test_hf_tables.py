"""`from_pretrained(table=...)`, beside transformers' own load of the same files."""

import copy
import itertools
import json
import pickle
import shutil

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, Trainer, TrainingArguments

from benchmarks.sparse_files import write_tiny_qwen
from engram.checkpoint.pieces import name_table
from engram.hf import add_engram, from_pretrained, fuse, qwen_table, save_engram
from engram.kernels.lookup.formats import FORMATS
from engram.offload import mapped, pages, quantize_table
from engram.offload.host import HostTable
from engram.offload.mapped import MappedTable
from engram.offload.prefetch import OffloadedTable
from tests import processes
from tests.hf import models
from tests.hf.models import assert_same, layers_of, left_padded, memory_config, scramble, tokens
from tests.modules.fp8_tensors import exact_values, random_encoded
from tests.tables.model_folders import edit_json, read_tensors, write_tensors

pytestmark = pytest.mark.slow
in_each_place = pytest.mark.parametrize("place", ["disk", "host"])

SHARDS, HEAD_DIM = 4, 32
TABLE = "model.layers.1.ple.ple_embedding.ngram_embedding."
IMAGE = {"pixel_values": torch.linspace(-1, 1, 48).view(4, 12), "image_grid_thw": torch.tensor([[1, 2, 2]])}


def qwen(family="qwen4_exp", multimodal=False):
    model = models.base_model(f"{family}_text", ple_embed_dim=4 * HEAD_DIM, split_ngram_parts=SHARDS)
    if multimodal:
        vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
        vision |= {"temporal_patch_size": 1, "out_hidden_size": models.WIDTH, "num_position_embeddings": 4}
        ids = {"image_token_id": 63, "video_token_id": 62, "vision_start_token_id": 61, "vision_end_token_id": 60}
        config = transformers.AutoConfig.for_model(family, text_config=model.config, vision_config=vision, **ids)
        model = AutoModelForImageTextToText.from_config(config).eval()
    scramble(*(block.ple for block in model.get_decoder().layers[:2]))
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, folder = qwen(), tmp_path_factory.mktemp("qwen")
    model.save_pretrained(folder, max_shard_size=30_000)
    return model, folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[1], tmp_path / "model")


@torch.no_grad()
def assert_acts_as(model, twin, **inputs):
    inputs = inputs or left_padded(tokens() % 60)
    assert torch.equal(model(**inputs).logits, twin(**inputs).logits)


def lora(model):
    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules=["q_proj", "key_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return get_peft_model(model, config)


@in_each_place
@pytest.mark.parametrize("multimodal", [False, True])
@pytest.mark.parametrize("family", ["qwen4_exp", "qwen4_moe"])
def test_it_is_transformers_own_model_and_saves_the_same_tensors(tmp_path, family, multimodal, place):
    twin = qwen(family, multimodal)
    twin.save_pretrained(tmp_path / "given")
    model, report = from_pretrained(tmp_path / "given", table=place, output_loading_info=True)
    assert type(model) is type(twin) and not any(report.values())
    assert not any("ngram_embedding" in name for name, _ in (*model.named_parameters(), *model.named_buffers()))
    assert_acts_as(model, twin)
    if multimodal:
        ids = torch.tensor([[5, 61, 63, 60, 7, 8]])
        assert_acts_as(model, twin, input_ids=ids, mm_token_type_ids=(ids == 63).int(), **IMAGE)
    model.save_pretrained(tmp_path / "again", max_shard_size=30_000)
    torch.testing.assert_close(read_tensors(tmp_path / "again"), read_tensors(tmp_path / "given"), rtol=0, atol=0)
    assert_acts_as(type(twin).from_pretrained(tmp_path / "again"), twin)


@in_each_place
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_read_and_saved_as_it_is(saved, folder, name, place):
    twin, tensors = copy.deepcopy(saved[0]), read_tensors(folder)
    table = twin.get_submodule(TABLE[:-1]).weight
    table.data = exact_values(stored := random_encoded(name, *table.shape)).float()
    tensors = {key: each for key, each in tensors.items() if TABLE not in key}
    write_tensors(folder, tensors := tensors | name_table(f"{TABLE}weight", stored, SHARDS))
    model = from_pretrained(folder, table=place)
    assert_same(model(tokens()).logits, twin(tokens()).logits)
    model.save_pretrained(folder.with_name("again"))
    for key, each in read_tensors(folder.with_name("again")).items():
        assert each.dtype == tensors[key].dtype and each.view(torch.uint8).equal(tensors.pop(key).view(torch.uint8))
    assert not tensors


def test_the_rest_may_be_quantised_too(saved, folder):
    twin, tensors = copy.deepcopy(saved[0]), read_tensors(folder)
    for key in [key for key in tensors if TABLE in key or key.endswith("o_proj.weight")]:
        tensors[key] = (tensors[key] * 4).to(torch.float8_e4m3fn)
        tensors |= {f"{TABLE}weight_scale": torch.tensor([0.25])} if TABLE in key else {}
        tensors |= {} if TABLE in key else {f"{key}_scale_inv": torch.full((1, 1), 0.25)}
    for name, weight in twin.named_parameters():
        if TABLE in name or name.endswith("o_proj.weight"):
            weight.data = (weight.data * 4).to(torch.float8_e4m3fn).float() / 4
    write_tensors(folder, tensors)
    scheme = {"quant_method": "fp8", "weight_block_size": [32, 32], "modules_to_convert": ["ngram_embedding"]}
    edit_json(folder / "config.json", lambda fields: fields.update(quantization_config=scheme | {"dequantize": True}))
    assert_same(from_pretrained(folder, table="disk")(tokens()).logits, twin(tokens()).logits)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}, {"use_cache": False}])
def test_generate_asks_for_each_calls_rows_before_the_first_block(saved, options, monkeypatch):
    model, events = from_pretrained(saved[1], table="disk"), []
    for method in MappedTable.announce, MappedTable.prefetch, MappedTable.forward:

        def logged(table, rows, original=method):
            events.append((original.__name__, rows.flatten().tolist()))
            return original(table, rows)

        monkeypatch.setattr(MappedTable, method.__name__, logged)
    monkeypatch.setattr(qwen_table, "_MOST_ANNOUNCED", 20)
    model.model.layers[0].register_forward_pre_hook(lambda *_: events.append("block"))
    is_drafted = "prompt_lookup_num_tokens" in options
    inputs = {"input_ids": tokens(1, 3).repeat(1, 3)} if is_drafted else left_padded(tokens())
    inputs |= options | {"min_new_tokens": 4, "max_new_tokens": 4}
    assert torch.equal(model.generate(**inputs), saved[0].generate(**inputs))
    assert len(events) >= 10
    for start in range(0, len(events), 5):
        *asked, block, first, second = events[start : start + 5]
        assert asked == [("announce" if len(rows) <= 20 else "prefetch", rows) for _, rows in (first, second)]
        assert (block, first[0], second[0]) == ("block", "forward", "forward")


def test_a_step_asks_ahead_only_until_the_rows_seem_cached_and_again_after_a_miss(saved, monkeypatch):
    model, asked, counts = from_pretrained(saved[1], table="disk"), [], itertools.count()
    monkeypatch.setattr(MappedTable, "announce", lambda table, rows: asked.append(rows))
    monkeypatch.setattr(mapped, "_WARM_READS", 2)

    def asks(disk_reads):
        asked.clear()
        monkeypatch.setattr(pages, "_disk_reads", disk_reads)
        model(tokens(1, 2))
        return bool(asked)

    assert [asks(each) for each in (int, int, int, counts.__next__, int)] == [True, True, False, False, True]


@in_each_place
def test_casts_copies_and_fuse(saved, place):
    twin, model = (
        AutoModelForCausalLM.from_pretrained(saved[1], dtype=torch.bfloat16),
        from_pretrained(saved[1], table=place),
    )
    assert_acts_as(from_pretrained(saved[1], table=place, dtype=torch.bfloat16), twin)
    assert_acts_as(copy.deepcopy(model).bfloat16(), copy.deepcopy(saved[0]).bfloat16())
    assert_acts_as(pickle.loads(pickle.dumps(model)), saved[0])
    assert_same(fuse(model)(tokens()).logits, saved[0](tokens()).logits)


@in_each_place
@pytest.mark.parametrize("offloaded", [False, True])
def test_device_map(saved, tmp_path, place, offloaded):
    names = "model.embed_tokens", "model.rotary_emb", "model.hyper_connection_mixer", "model.layers.0", "lm_head"
    device_map = dict.fromkeys(names, "cpu") | {"model.layers.1": "disk", "model.layers.2": "disk"}
    options = {"device_map": device_map if offloaded else "auto", "offload_folder": tmp_path}
    model = from_pretrained(saved[1], table=place, **options)
    assert model.model.layers[1].ple.key_proj.weight.is_meta == offloaded
    assert_acts_as(model, saved[0])


@in_each_place
def test_lora_trains_and_resumes_as_on_a_resident_table(saved, tmp_path, place):
    def trained(base, name, resume=None):
        settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.05, "activation_checkpointing": True}
        args = TrainingArguments(tmp_path / name, use_cpu=True, report_to=[], disable_tqdm=True, **settings)
        trainer = Trainer(lora(base), args, train_dataset=[{"input_ids": ids, "labels": ids} for ids in tokens(8)])
        trainer.train(resume)
        assert trainer.model.is_activation_checkpointing
        return trainer.model.eval()

    twin = trained(AutoModelForCausalLM.from_pretrained(saved[1]), "twin")
    assert not torch.equal(twin(tokens()).logits, lora(copy.deepcopy(saved[0]))(tokens()).logits)
    assert_acts_as(trained(from_pretrained(saved[1], table=place), "ours"), twin)
    ours, theirs = (tmp_path / name / "checkpoint-4" for name in ("ours", "twin"))
    torch.testing.assert_close(read_tensors(ours), read_tensors(theirs), rtol=0, atol=0)
    assert json.loads((ours / "adapter_config.json").read_text())["peft_type"] == "LORA"
    assert_acts_as(trained(from_pretrained(saved[1], table=place), "on", str(ours.with_name("checkpoint-2"))), twin)

    model = from_pretrained(ours, table=place)
    assert f"table={place!r}" in repr(model)
    assert_acts_as(model, twin)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_acts_as(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), twin.merge_and_unload())


@pytest.mark.parametrize("place", ["disk", None])
@pytest.mark.parametrize("head", [AutoModelForCausalLM, AutoModelForImageTextToText])
def test_an_adapter_finds_the_head_that_it_was_trained_on(tmp_path, head, place):
    qwen(multimodal=True).save_pretrained(tmp_path / "base")
    twin = lora(head.from_pretrained(tmp_path / "base"))
    twin.save_pretrained(tmp_path / "adapter")
    assert_acts_as(from_pretrained(tmp_path / "adapter", table=place), twin)


@in_each_place
def test_a_hub_id_with_a_revision_a_subfolder_and_a_variant(saved, tmp_path, place):
    repository, commit = tmp_path / "models--owner--qwen", "1" * 40
    saved[0].save_pretrained(repository / "snapshots" / commit / "inner", max_shard_size=30_000, variant="v")
    (repository / "refs").mkdir()
    (repository / "refs" / "old").write_text(commit)
    options = {"cache_dir": tmp_path, "local_files_only": True, "revision": "old", "subfolder": "inner", "variant": "v"}
    assert_acts_as(from_pretrained("owner/qwen", table=place, **options), saved[0])


def test_transformers_loads_an_adapter_into_it(saved, tmp_path):
    twin, model = lora(copy.deepcopy(saved[0])), from_pretrained(saved[1], table="disk")
    twin.save_pretrained(tmp_path)
    model.load_adapter(str(tmp_path))
    assert_acts_as(model, twin)


@pytest.mark.parametrize("size", [30_000, "1GB"])
def test_a_save_over_its_own_files_keeps_the_table(saved, folder, size):
    model = from_pretrained(folder, table="disk")
    for _ in range(2):
        model.save_pretrained(folder, max_shard_size=size)
        assert_acts_as(model, saved[0])
        assert_acts_as(from_pretrained(folder, table="disk"), saved[0])


def test_a_state_dict_loads_only_with_the_same_table(saved):
    model = from_pretrained(saved[1], table="disk")
    state = {key: each.clone() for key, each in model.state_dict().items()}
    model.load_state_dict(state)
    state[f"{TABLE}shard_1.weight"][0, 0] += 1
    for other in state, saved[0].state_dict():
        with pytest.raises(ValueError, match="read-only"):
            model.load_state_dict(other)
    model.state_dict()[f"{TABLE}shard_1.weight"].zero_()
    assert_acts_as(from_pretrained(saved[1], table="disk"), saved[0])


@in_each_place
@pytest.mark.parametrize("stored", [None, "nvfp4", "int8", "scalar_fp8"])
def test_a_whole_save_of_ours(tmp_path, place, stored):
    twin = models.trained_model(head_dim=16)
    for layer in layers_of(twin) if stored else ():
        quantize_table(layer, stored)
    twin.save_pretrained(tmp_path / "given")
    model = from_pretrained(tmp_path / "given", table=place)
    assert all(isinstance(each.table, MappedTable if place == "disk" else OffloadedTable) for each in layers_of(model))
    assert_acts_as(model, twin)
    if place == "disk":
        with pytest.raises(ValueError, match="a save would lack it"):
            model.save_pretrained(tmp_path / "again")
        assert not (tmp_path / "again").exists()
    else:
        assert stored or all(
            type(each.table) is HostTable and each.table.weight.requires_grad for each in layers_of(model)
        )
        model.save_pretrained(tmp_path / "again")
        assert_acts_as(from_pretrained(tmp_path / "again"), twin)
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    (model := get_peft_model(model, config)).save_pretrained(tmp_path / "adapter")
    assert_acts_as(from_pretrained(tmp_path / "adapter", table=place), model)


@pytest.mark.parametrize("way", ["whole", "save_engram", "adapter"])
def test_a_memory_added_to_it_is_saved_and_opens_on_disk_again(saved, tmp_path, way):
    model = from_pretrained(saved[1], table="disk")
    model = add_engram(lora(model) if way == "adapter" else model, memory_config(hc_mult=2))
    scramble(*layers_of(model))
    save_engram(model, tmp_path) if way == "save_engram" else model.save_pretrained(tmp_path)
    again = from_pretrained(tmp_path, **{"table": "disk"} if way == "whole" else {})
    assert "table='disk'" in repr(again)
    assert_acts_as(again, model)


def test_other_models_and_damaged_files_are_refused_by_name(folder, tmp_path):
    models.base_model().save_pretrained(tmp_path / "llama")
    models.base_model("qwen4_exp_text", ple_layer_ids=[]).save_pretrained(tmp_path / "bare")
    save_engram(
        add_engram(AutoModelForCausalLM.from_pretrained(tmp_path / "llama"), memory_config()), tmp_path / "memory"
    )
    for name, cause in ("llama", "llama"), ("bare", "qwen4_exp_text with no ple_layer_ids"), ("memory", "llama"):
        with pytest.raises(ValueError, match=f"^table is for .* is a {cause}"):
            from_pretrained(tmp_path / name, table="disk")
    with pytest.raises(ValueError, match=r"table must be None or one of \['host', 'disk'\], but got 'ssd'"):
        from_pretrained(folder, table="ssd")
    with pytest.raises(FileNotFoundError, match="pass table='disk'"):
        from_pretrained(folder)
    write_tensors(folder, {key: each for key, each in read_tensors(folder).items() if key != f"{TABLE}shard_3.weight"})
    with pytest.raises(ValueError, match=r"a piece after .*shard_2\.weight is missing"):
        from_pretrained(folder, table="disk")


def test_a_whole_save_takes_no_memory_for_the_table(tmp_path):
    write_tiny_qwen(tmp_path, rows_per_head=80_000)
    script = """
import resource, sys, engram.hf
model = engram.hf.from_pretrained(sys.argv[1], table="disk")
(used,) = (int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith("VmData"))
resource.setrlimit(resource.RLIMIT_DATA, (used + 200_000_000,) * 2)
model.save_pretrained(sys.argv[2])
"""
    processes.run("-c", script, tmp_path, tmp_path / "again")
    assert (tmp_path / "again/model.safetensors").stat().st_size > 400e6
    shutil.rmtree(tmp_path / "again")


def test_a_table_of_the_real_size_in_one_file_is_never_loaded(tmp_path):
    write_tiny_qwen(tmp_path, files=1)
    assert (tmp_path / "model.safetensors").stat().st_size > 100e9
    script = """
import sys, torch, engram.hf
model = engram.hf.from_pretrained(sys.argv[1], table="disk")
assert model.generate(torch.tensor([[5, 6, 7]]), min_new_tokens=2, max_new_tokens=2).shape == (1, 5)
assert sum(each.nbytes for each in model.state_dict().values()) > 100e9
"""
    processes.run("-c", script, tmp_path)
