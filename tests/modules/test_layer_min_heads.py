"""`min_heads` holds on every way from a table to the output."""

import dataclasses

import pytest
import torch

from engram import Engram, EngramConfig
from engram.offload import quantize_table, to_host
from tests.modules.layer_oracle import oracle_layer
from tests.modules.small_layers import random_inputs, random_layer, small_config
from tests.oracle import assert_close, exact

SIZES = {"heads_per_ngram": 4, "min_heads": 3}


@pytest.fixture
def case():
    """A layer with half of its rows zero, inputs, and which tokens have an n-gram that counts."""
    layer = random_layer("deepseek_v41", **SIZES).requires_grad_(False)
    layer.table.weight[::2] = 0
    hidden, ids, _ = random_inputs()
    found = (layer.hash(ids) % 2).unflatten(2, (-1, 4)).sum(3)
    assert found.unique().tolist() == [0, 1, 2, 3, 4]
    return layer, hidden, ids, (found >= 3).any(2)


def changed(out, hidden):
    return (out != hidden).flatten(2).any(2)


def test_each_order_counts_by_itself(case):
    layer, hidden, ids, _ = case
    rows, out = layer.hash(ids), layer(hidden, ids)
    weights = {name: exact(parameter) for name, parameter in layer.named_parameters()}
    for token in range(ids.shape[1]):
        table = torch.zeros_like(weights["table.weight"])
        for heads in rows[0, token].view(-1, 4):
            if sum(heads % 2) >= 3:
                table[heads] = weights["table.weight"][heads]
        expected = oracle_layer(layer, weights | {"table.weight": table}, hidden[:1].double(), ids[:1])
        assert_close(out[0, token], expected[0, token])


def stepped(layer, hidden, ids):
    pool, slots = layer.new_pool(len(ids)), torch.arange(len(ids))
    steps = zip(hidden.unbind(1), ids.unbind(1), strict=True)
    return torch.stack([layer.step(x.contiguous(), token.contiguous(), pool, slots) for x, token in steps], 1)


def rebuilt(layer):
    new = Engram(EngramConfig.from_json(layer.config.to_json()), 3, token_map=layer.hasher.token_map)
    new.load_state_dict(layer.state_dict())
    return new


WAYS = {
    "forward": lambda layer, *inputs: layer(*inputs),
    "step": stepped,
    "saved": lambda layer, *inputs: rebuilt(layer)(*inputs),
    "host": lambda layer, *inputs: to_host(layer)(*inputs),
    "fp8": lambda layer, *inputs: quantize_table(layer, "fp8")(*inputs),
    "compiled": lambda layer, *inputs: torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs),
    "exported": lambda layer, *inputs: torch.export.export(layer, inputs).module()(*inputs),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_token_with_too_few_heads_passes_unchanged(case, way):
    layer, hidden, ids, counts = case
    assert 0 < counts.sum() < counts.numel()
    assert torch.equal(changed(WAYS[way](layer, hidden, ids), hidden), counts)


def test_the_json_has_the_key_only_if_it_is_set():
    assert "min_heads" not in small_config("deepseek_v41").to_dict()
    assert small_config("deepseek_v41", **SIZES).to_dict()["min_heads"] == 3


@pytest.mark.parametrize("change", [{"min_heads": 5}, {"min_heads": -1}, {"conv_kernel_size": 2}])
def test_bad_settings_are_refused(change):
    with pytest.raises(ValueError, match="min_heads"):
        dataclasses.replace(small_config("deepseek_v41", **SIZES), **change)
