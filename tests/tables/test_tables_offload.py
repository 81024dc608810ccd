import copy
import json
import os
import pickle
import threading

import pytest
import torch
from safetensors.torch import save_file

from engram import Engram, EngramConfig
from engram.checkpoint import export_layer, load_layer
from engram.offload import map_table, to_host
from engram.offload.host import HostTable
from engram.optim import table_parameters
from tests.modules.fp8_tensors import random_fp8
from tests.modules.small_layers import assert_near, empty_layer, gradients, random_inputs, random_layer

KEY = "layers.3.engram.embed.weight"


def resident_and_file(folder, dtype):
    """A layer whose table holds exactly the values that the file stores in `dtype`."""
    layer = random_layer("deepseek_v41", head_dim=64)
    if dtype == torch.float8_e4m3fn:
        tensors, table = random_fp8("layers.3.engram.embed", *layer.table.weight.shape)
    else:
        table = layer.table.weight.detach().to(dtype)
        tensors = {KEY: table}
    layer.table.weight.data.copy_(table)
    save_file({**tensors, "a.neighbour": torch.ones(3)}, folder / "table.safetensors", metadata={"format": "pt"})
    return layer, folder / "table.safetensors"


@pytest.fixture(params=["host", torch.bfloat16, torch.float32, torch.float8_e4m3fn], ids=str)
def layers(request, tmp_path):
    """A resident layer and its offloaded copy."""
    resident, path = resident_and_file(tmp_path, torch.float32 if request.param == "host" else request.param)
    other = copy.deepcopy(resident)
    return resident, to_host(other) if request.param == "host" else map_table(other, path, KEY)


def record_reads(table, monkeypatch):
    """For each read from now on, whether it ran in the background."""
    reads, read = [], table.read

    def recorded(rows):
        reads.append(threading.current_thread() is not threading.main_thread())
        return read(rows)

    monkeypatch.setattr(table, "read", recorded)
    return reads


def test_outputs_and_gradients_equal_the_resident_tables(layers):
    resident, layer = layers
    hidden, ids, options = random_inputs(masked=True, packed=True)
    layer.prefetch(ids, **options)
    actual = gradients(lambda x: layer(x, ids, **options), hidden, layer.named_parameters())
    expected = gradients(lambda x: resident(x, ids, **options), hidden, resident.named_parameters())
    if not table_parameters(layer):
        del expected["table.weight"]
    assert_near(actual, expected, 0)
    assert layer(hidden[:, :0], ids[:, :0]).shape == hidden[:, :0].shape


@torch.inference_mode()
def test_decoding_uses_the_rows_that_were_read_in_the_background(layers, monkeypatch):
    resident, layer = layers
    reads = record_reads(layer.table, monkeypatch)
    hidden, ids, _ = random_inputs()
    state, resident_state = layer.new_state(3), resident.new_state(3)
    for x, tokens in zip(hidden.split([19, 1, 1], 1), ids.split([19, 1, 1], 1), strict=True):
        layer.prefetch(tokens, state=state)
        assert torch.equal(layer(x, tokens, state=state), resident(x, tokens, state=resident_state))
    checks = 3 * isinstance(layer.table, HostTable)  # such a table looks whether the rows have changed
    assert sorted(reads) == [False] * checks + [True] * 3

    layer.prefetch(ids)
    (prefetch,) = layer.table._pending
    (values, *scales), _ = prefetch.values.result()
    assert (layer.table(layer.hash(ids)).data_ptr() == values.data_ptr()) == (not scales)


@torch.no_grad()
def test_a_prefetch_serves_only_its_own_rows(layers, monkeypatch):
    resident, layer = layers
    reads = record_reads(layer.table, monkeypatch)
    hidden, ids, options = random_inputs(masked=True)
    first = ids.clone()
    layer.prefetch(ids)
    assert torch.equal(layer(hidden, ids, **options), resident(hidden, ids, **options))
    ids.numpy()[0, 0] ^= 1  # the same tensor, and no version counter shows the write
    assert torch.equal(layer(hidden, ids), resident(hidden, ids))
    assert torch.equal(layer(hidden, first), resident(hidden, first))
    assert sorted(reads) == [False] * (2 + isinstance(layer.table, HostTable)) + [True]
    for _ in range(20):
        layer.prefetch(ids)
    assert len(layer.table._pending) == 4


@pytest.mark.slow
@torch.no_grad()
def test_copies_and_compiled_layers_work_with_a_prefetch_pending(layers):
    resident, layer = layers
    hidden, ids, _ = random_inputs()
    layer.prefetch(ids)
    torch.compiler.reset()
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), torch.compile(layer, backend="eager")):
        assert torch.equal(other(hidden, ids), resident(hidden, ids))


def prefetch_and_wait(layer, ids):
    with torch.no_grad():
        layer.prefetch(ids)
    layer.table._pending[-1].values.result()


def assert_reads_its_weight(layer, ids):
    rows = layer.hash(ids)
    torch.testing.assert_close(layer.table(rows), layer.table.weight[rows], rtol=0, atol=0)


WRITES = {
    "load": lambda layer: load_layer(layer, export_layer(random_layer("paper", seed=5), "paper"), "paper"),
    "in place": lambda layer: layer.table.weight.neg_(),
    ".data": lambda layer: layer.table.weight.data.neg_(),
    "numpy": lambda layer: layer.table.weight.detach().numpy().fill(1),
    "dtype": lambda layer: layer.double(),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_prefetch_does_not_outlive_a_change_of_the_host_table(mode, write):
    ids = random_inputs()[1]
    with mode():
        layer = to_host(random_layer("paper"))
        prefetch_and_wait(layer, ids)
        WRITES[write](layer)
        assert_reads_its_weight(layer, ids)


@pytest.mark.parametrize("moment", ["forward", "backward", "step"])
def test_a_prefetch_does_not_outlive_a_fused_optimizer_step(moment):
    layer = to_host(random_layer("deepseek_v41"))
    optimizer = torch.optim.AdamW(layer.parameters(), fused=True)
    hidden, ids, _ = random_inputs()
    losses = []
    actions = {
        "forward": lambda: losses.append(layer(hidden, ids).sum()),
        "backward": lambda: losses.pop().backward(),
        "step": optimizer.step,
    }
    for name, action in actions.items():
        if name == moment:
            prefetch_and_wait(layer, ids)
        action()
    assert layer.table.weight.grad.any()
    optimizer.zero_grad()
    with torch.no_grad():
        assert_reads_its_weight(layer, ids)


@torch.no_grad()
def test_a_prefetch_that_failed_or_is_another_processs_is_passed_over(layers, monkeypatch):
    resident, layer = layers
    hidden, ids, _ = random_inputs()
    with monkeypatch.context() as patch:
        patch.setattr(layer.table, "read", None)
        layer.prefetch(ids)
        assert layer.table._pending[0].values.exception()
    assert torch.equal(layer(hidden, ids), resident(hidden, ids))

    layer.prefetch(ids)
    monkeypatch.setattr(os, "getpid", lambda: -1)  # after a fork, nobody would ever finish it
    assert torch.equal(layer(hidden, ids), resident(hidden, ids))
    assert len(layer.table._pending) == 1


def test_a_host_table_stays_when_the_layer_moves():
    layer = random_layer("paper")
    table, keys = layer.table.weight, list(layer.state_dict())
    to_host(layer).to("meta", torch.bfloat16)
    assert layer.table.weight is table and list(layer.state_dict()) == keys
    assert (table.device.type, table.dtype, layer.projection.weight.is_meta) == ("cpu", torch.bfloat16, True)
    assert to_host(empty_layer("paper", device="meta")).to_empty(device="cpu").table.weight.device.type == "cpu"
    with pytest.raises(ValueError, match="already sharded or offloaded"):
        to_host(layer)


@torch.no_grad()
def test_a_layer_goes_from_meta_to_serving_without_ever_holding_its_table(tmp_path):
    resident, path = resident_and_file(tmp_path, torch.float8_e4m3fn)
    layer = map_table(empty_layer("deepseek_v41", head_dim=64, device="meta"), path, KEY).to_empty(device="cpu")
    layer.reset_parameters()
    tensors = export_layer(resident, "deepseek_v41")
    del tensors["embed.weight"]
    load_layer(layer, tensors, "deepseek_v41")
    hidden, ids, _ = random_inputs()
    assert torch.equal(layer(hidden, ids), resident(hidden, ids))


def test_a_row_beyond_four_gigabytes_is_read_from_a_sparse_file(tmp_path):
    config = EngramConfig(8, 9, max_ngram=2, heads_per_ngram=1, head_dim=256, rows_per_head=9_000_000)
    layer = Engram(config, 1, device="meta")
    rows = layer.table.num_embeddings
    header = json.dumps({KEY: {"dtype": "BF16", "shape": [rows, 256], "data_offsets": [0, rows * 512]}}).encode()
    last = torch.arange(256).bfloat16()
    with open(tmp_path / "huge.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek((rows - 1) * 512, 1)
        file.write(last.view(torch.uint8).numpy())
    map_table(layer, tmp_path / "huge.safetensors", KEY)
    assert torch.equal(layer.table(torch.tensor([rows - 1, rows - 2])), torch.stack([last, last * 0]))
    (tmp_path / "huge.safetensors").unlink()


@pytest.mark.parametrize("size", [0, 5, 30, -1])
def test_a_truncated_file_is_refused_at_opening(tmp_path, size):
    layer, path = resident_and_file(tmp_path, torch.bfloat16)
    table = layer.table
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ValueError, match=r"table\.safetensors is truncated"):
        map_table(layer, path, KEY)
    assert layer.table is table


def test_a_tensor_that_does_not_fit_is_refused_by_name(tmp_path):
    layer, path = empty_layer("deepseek_v41"), tmp_path / "table.safetensors"
    table = layer.table.weight.detach()
    save_file({"short": table[1:], "whole": table.int(), "e.weight": table.to(torch.float8_e4m3fn)}, path)
    messages = {
        "absent": "no tensor 'absent'.*'whole'",
        "short": "short must be a table of",
        "whole": "there is weight I32",
    }
    for key, message in (messages | {"e.weight": "fp8: weight float8_e4m3fn .*, scale float8_e8m0fnu"}).items():
        with pytest.raises(ValueError, match=message):
            map_table(layer, path, key)
    with pytest.raises(FileNotFoundError):
        map_table(layer, tmp_path / "absent", "key")
