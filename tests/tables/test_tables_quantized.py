import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from engram import Engram
from engram.checkpoint import export_layer, load_layer, pieces
from engram.hf import load_engram, save_engram
from engram.kernels.lookup.formats import FORMATS
from engram.offload import map_table, quantize_table, to_host
from engram.optim import table_parameters
from tests.hf import models
from tests.modules.fp8_tensors import E2M1, exact_values
from tests.modules.small_layers import assert_near, empty_layer, gradients, random_inputs, random_layer, small_config

every_format = pytest.mark.parametrize("name", FORMATS)
usual_formats = pytest.mark.parametrize("name", ["fp8", "scalar_fp8", "nvfp4", "mxfp4", "int8"])
E4M3 = torch.arange(127).byte().view(torch.float8_e4m3fn).double()


def quantized(name, family="qwen", **options):
    return quantize_table(random_layer(family, head_dim=96, **options), name)


def decoded_twin(layer, family="qwen"):
    """An ordinary layer with the same values."""
    twin = random_layer(family, head_dim=96)
    twin.table.weight.data.copy_(exact_values(layer.table.encoded))
    return twin


@every_format
@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_each_value_is_rounded_to_the_nearest_on_a_tight_scale(name, size, monkeypatch):
    monkeypatch.setattr(pieces, "_VALUES_PER_SLICE", 1000)
    layer = random_layer("qwen", head_dim=96)
    weight = layer.table.weight.data.mul_(torch.logspace(-1, 1, 256)[:, None] * size)
    weight[7], weight[9, :16] = 0, 0
    wanted = weight.double()
    stored = quantize_table(layer, name).table.encoded

    one, steps = (0x22, E2M1[:8]) if "fp4" in name else (1, torch.arange(128)) if "int8" in name else (0x38, E4M3)
    scale = exact_values(stored._replace(codes=torch.full_like(stored.codes, one)))
    least_error = (wanted.abs()[..., None] - scale[..., None] * steps).abs().amin(-1)
    assert ((exact_values(stored) - wanted).abs() <= least_error + 1e-6 * wanted.abs()).all()
    block = {"scalar_fp8": wanted.numel(), "nvfp4": 16, "fp8": 32, "mxfp4": 32, "block_int8": 32}.get(name, 96)
    largest = (wanted.abs() / scale).view(-1, block).amax(1).nan_to_num(0) / steps[-1]
    # A power of two wastes up to half of the range. Any other scale is off by its rounding.
    error = {"nvfp4": 1 / 16, "int8": 1e-6, "row_fp8": 1e-6, "int8_bf16": 1 / 256, "row_fp8_bf16": 1 / 256}.get(name)
    low, high = (1 / (1 + error), 1 + error) if error else (0.5, 1)
    assert low <= largest[largest > 0].min() <= largest.max() <= high


@every_format
def test_a_table_of_zeros_stays_one(name):
    layer = empty_layer("qwen", head_dim=32)
    layer.table.weight.data.zero_()
    assert not exact_values(quantize_table(layer, name).table.encoded).any()


@pytest.mark.parametrize(
    ("name", "bits"), [("fp8", 8.25), ("scalar_fp8", 8), ("nvfp4", 4.5), ("mxfp4", 4.25), ("int8", 8.125)]
)
def test_the_size(name, bits):
    layer = quantize_table(empty_layer("qwen", head_dim=256, device="meta"), name)
    assert sum(each.nbytes for each in layer.table.state_dict().values()) - bits * 256 * 256 / 8 in (0, 4)


@usual_formats
@pytest.mark.parametrize("how", ["resident", "hooked", "to host", "on host"])
def test_the_rest_of_the_layer_learns_as_with_the_decoded_table(spy, name, how):
    layer = quantize_table(to_host(random_layer("qwen", head_dim=96)), name) if how == "on host" else quantized(name)
    twin, (hidden, ids, options) = decoded_twin(layer), random_inputs(masked=True, packed=True)
    if how == "hooked":
        layer.table.register_forward_hook(lambda *_: None)
    elif how == "to host":
        to_host(layer)
    layer.prefetch(ids, **options)
    spy.launches.clear()
    actual = gradients(lambda x: layer(x, ids, **options), hidden, layer.named_parameters())
    decoding = [type(spec).__name__ for spec, *_ in spy.launches if getattr(spec, "stored", None) == name]
    assert decoding == ["LookupSpec" if how == "resident" else "DecodeSpec"]
    expected = gradients(lambda x: twin(x, ids, **options), hidden, twin.named_parameters())
    assert not table_parameters(layer) and expected.pop("table.weight").any()
    assert_near(actual, expected, 0)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["compiled", "exported", "portable", "vmap"])
@torch.no_grad()
def test_a_quantized_layer_can_be_traced(how, monkeypatch):
    layer, (hidden, ids, _) = quantized("nvfp4"), random_inputs()
    expected = decoded_twin(layer)(hidden, ids)
    if how == "portable":
        monkeypatch.setenv("ENGRAM_BACKEND", "reference")
    if how == "compiled":
        torch.compiler.reset()
        actual = torch.compile(layer, fullgraph=True, backend="aot_eager")(hidden, ids)
    elif how == "vmap":
        actual = torch.vmap(layer)(hidden[:, None], ids[:, None])[:, 0]
    else:
        program = torch.export.export(layer, (hidden, ids))
        assert any("engram" in str(node.target) for node in program.graph.nodes) == (how == "exported")
        actual = program.module()(hidden, ids)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@torch.no_grad()
def test_quantized_layers_share_their_graph():
    config, (hidden, ids, _) = small_config("qwen", head_dim=16, layer_ids=(0, 1, 2), rows_multiple=1), random_inputs()
    torch.compiler.reset()
    for layer_id, stance in enumerate(["default", "default", "fail_on_recompile"]):
        layer = quantize_table(Engram(config, layer_id), "nvfp4")
        compiled = torch.compile(layer, fullgraph=True, backend="eager")
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(hidden, ids), layer(hidden, ids))


@usual_formats
@pytest.mark.parametrize("assign", [False, True])
def test_the_state_dict_loads_into_a_layer_from_meta(name, assign, tmp_path):
    source, (hidden, ids, _) = quantized(name), random_inputs()
    save_file(source.state_dict(), tmp_path / "layer.safetensors")
    layer = quantized(name, device="meta")
    (layer if assign else layer.to_empty(device="cpu")).load_state_dict(
        load_file(tmp_path / "layer.safetensors"), assign=assign
    )
    assert torch.equal(layer(hidden, ids), source(hidden, ids))
    with pytest.raises(RuntimeError, match=r"Missing key.*table\.weight"):
        empty_layer("qwen", head_dim=96).load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match=r"table\.codes must be torch\.u?int8.*before quantize_table"):
        layer.load_state_dict({key: (each + each) / 2 for key, each in source.state_dict().items()})


@every_format
def test_the_first_saved_tables_still_give_their_values(name):
    version, width = (1, 16) if name in ("fp8", "scalar_fp8", "nvfp4") else (2, 32)
    saved = load_file(Path(__file__).parent.parent / "fixtures" / f"quantized_v{version}.safetensors")
    table = quantize_table(empty_layer("qwen", head_dim=width, rows_per_head=2, rows_multiple=1), name).table
    table.load_state_dict({key.split(".")[1]: each for key, each in saved.items() if key.startswith(f"{name}.")})
    assert torch.equal(table(torch.arange(table.num_embeddings)).float(), saved[name])


@every_format
@pytest.mark.parametrize("family", ["qwen", "deepseek_v41"])
@pytest.mark.parametrize("shards", [None, 11, 200])
def test_a_layout_round_trips_through_a_file(name, family, shards, tmp_path):
    source, path = quantized(name, family), tmp_path / "layer.safetensors"
    save_file(export_layer(source, family, shards=shards), path)
    layer = quantized(name, family, seed=1)
    load_layer(layer, load_file(path), family)
    torch.testing.assert_close(layer.state_dict(), source.state_dict(), rtol=0, atol=0)
    key = "embed.weight" if family == "deepseek_v41" else "ple_embedding.ngram_embedding.weight"
    mapped, rows = map_table(empty_layer(family, head_dim=96), path, key), torch.arange(source.table.num_embeddings)
    assert torch.equal(mapped.table(rows), source.table(rows))


def test_another_format_is_refused_and_nothing_is_written():
    layer = quantized("fp8", seed=1)
    before = copy.deepcopy(layer.state_dict())
    for source, given in (quantized("nvfp4"), "nvfp4"), (random_layer("qwen", head_dim=96), "torch.float32"):
        with pytest.raises(ValueError, match=f"must be in fp8 like the layer's table, but is in {given}"):
            load_layer(layer, export_layer(source, "qwen"), "qwen")
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_a_hugging_face_models_memory_saves_and_loads(tmp_path):
    model = models.trained_model(head_dim=16)
    quantize_table(models.layers_of(model)[0], "nvfp4")
    save_engram(model, tmp_path)
    loaded = load_engram(models.base_model(), tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(loaded(models.tokens()).logits, model(models.tokens()).logits)


@pytest.mark.parametrize("on_host", [False, True])
def test_a_cast_changes_the_values_dtype_and_not_the_table(on_host):
    layer = to_host(quantized("nvfp4")) if on_host else quantized("nvfp4")
    before = copy.deepcopy(layer.table.state_dict())
    values = layer.bfloat16().table(torch.arange(256))
    assert torch.equal(values, exact_values(layer.table.encoded).float().bfloat16())
    torch.testing.assert_close(layer.type(torch.float16).table.state_dict(), before, rtol=0, atol=0)
    assert {each.is_meta for each in layer.to("meta").table.buffers()} == {not on_host}


@torch.no_grad()
def test_a_prefetch_does_not_outlive_a_load():
    layer, other, (hidden, ids, _) = to_host(quantized("scalar_fp8")), quantized("scalar_fp8"), random_inputs()
    other.table.factor *= 2
    layer.prefetch(ids)
    layer.table._pending[0].values.result()
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer(hidden, ids), other(hidden, ids))


def test_what_cannot_be_quantized_is_refused_and_left_as_it_was():
    layer = random_layer("qwen", head_dim=24)
    table = layer.table
    table.weight.data[200, 3] = torch.nan
    for name, message in ("int4", "format must be one of"), ("nvfp4", "multiple of 16.*got 24"), ("fp8", "holds nan"):
        with pytest.raises(ValueError, match=message):
            quantize_table(layer, name)
    assert layer.table is table
    with pytest.raises(ValueError, match=r"already .* quantised"):
        quantize_table(quantized("fp8"), "nvfp4")
    with pytest.raises(TypeError, match="layer must be an Engram"):
        quantize_table(table, "fp8")
