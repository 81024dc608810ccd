"""Arithmetic on a `state_dict` or on the buffers gives the same rows, or a refusal that names the key."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from engram import Engram, EngramConfig
from tests.modules.layer_oracle import oracle_rows
from tests.modules.small_layers import empty_layer, random_inputs, random_layer

ARITHMETIC = {
    "mean": lambda a, b: (a + b) / 2,
    "weighted mean": lambda a, b: 0.3 * a + 0.7 * b,
    "mean in the old dtype": lambda a, b: ((a + b) / 2).to(a.dtype),
    "bf16": lambda a, b: a.bfloat16(),
    "bf16 and back, as a loader casts": lambda a, b: a.bfloat16().to(a.dtype),
    "fp64": lambda a, b: a.double(),
}


def combined(how, family="paper", **overrides):
    first, second = (random_layer(family, seed=seed).state_dict() for seed in (1, 2))
    for saved in first, second:
        saved |= empty_layer(family, **overrides).hasher.state_dict(prefix="hasher.")
    return {key: how(first[key], second[key]) for key in first}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("how", ARITHMETIC)
def test_a_combined_checkpoint_reads_the_same_rows(how, assign):
    saved, ids = combined(ARITHMETIC[how]), random_inputs()[1]
    before = copy.deepcopy(saved)
    layer = empty_layer("paper", device="meta" if assign else None)
    layer.load_state_dict(saved, assign=assign)
    assert torch.equal(layer.hash(ids), oracle_rows(empty_layer("paper"), ids))
    assert torch.equal(layer.table.weight, saved["table.weight"].to(layer.table.weight.dtype))
    torch.testing.assert_close(saved, before, rtol=0, atol=0)


def test_a_rounded_hash_is_recognised_as_the_one_loaded_before():
    layer, ids = empty_layer("paper"), random_inputs()[1]
    layer.load_state_dict(empty_layer("paper", multiplier_rule="splitmix").state_dict())
    layer.load_state_dict(combined(ARITHMETIC["mean"], multiplier_rule="splitmix"))
    assert torch.equal(layer.hash(ids), oracle_rows(empty_layer("paper", multiplier_rule="splitmix"), ids))


def test_floats_that_hold_another_hash_exactly_are_loaded():
    source, layer = (Engram(EngramConfig(4, 5000, head_dim=1, rows_per_head=5, seed=seed), 1) for seed in (1, 2))
    layer.load_state_dict({key: value.double() for key, value in source.state_dict().items()})
    torch.testing.assert_close(layer.hasher.state_dict(), source.hasher.state_dict(), rtol=0, atol=0)


def another_map():
    saved = combined(ARITHMETIC["mean"])
    saved["hasher.token_map"][7] += 1
    return saved


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        *(lambda how=how: combined(how, seed=7) for how in ARITHMETIC.values()),
        lambda: combined(lambda a, b: a.half()),
        lambda: combined(lambda a, b: a + b),
        another_map,
    ],
)
def test_a_hash_that_cannot_be_recognised_is_refused_and_nothing_is_written(make, assign):
    model = nn.ModuleDict({"memory": random_layer("paper")})
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"^memory\.hasher\.multipliers must.*Copy the keys memory\.hasher\.\*"):
        model.load_state_dict({f"memory.{key}": value for key, value in make().items()}, assign=assign)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def averaged(layer, **options):
    average = AveragedModel(layer, **options)
    for _ in range(3):
        average.update_parameters(layer)
    return average.module


def cast_as_fsdp_does(layer, *dtypes):
    layer = copy.deepcopy(layer)
    for dtype in dtypes:
        for buffer in layer.hasher.buffers():
            buffer.data = buffer.to(dtype)
    return layer


SPOILERS = {
    "SWA": lambda layer: averaged(layer, use_buffers=True),
    "EMA": lambda layer: averaged(layer, use_buffers=True, multi_avg_fn=get_ema_multi_avg_fn(0.9)),
    "buffer_dtype": lambda layer: cast_as_fsdp_does(layer, torch.bfloat16),
    "buffer_dtype, and back": lambda layer: cast_as_fsdp_does(layer, torch.bfloat16, torch.int64),
}


@pytest.mark.parametrize("spoil", SPOILERS)
def test_rounded_buffers_are_refused_at_the_call_and_the_named_cure_works(spoil):
    layer = random_layer("paper")
    hidden, ids, _ = random_inputs()
    spoiled = SPOILERS[spoil](layer)
    with pytest.raises(ValueError, match=r"^hasher\.multipliers must.*hasher\.load_state_dict"):
        spoiled(hidden, ids)
    spoiled.hasher.load_state_dict(layer.hasher.state_dict())
    assert torch.equal(spoiled.hash(ids), oracle_rows(layer, ids))


def test_an_average_that_leaves_the_buffers_out_reads_the_same_rows():
    layer, ids = random_layer("paper"), random_inputs()[1]
    assert torch.equal(averaged(layer, multi_avg_fn=get_ema_multi_avg_fn()).hash(ids), oracle_rows(layer, ids))


@pytest.mark.slow
@torch.no_grad()
def test_a_graph_refuses_buffers_that_were_rounded_after_it_was_made():
    layer = random_layer("deepseek_v41")
    hidden, ids, _ = random_inputs()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    compiled(hidden, ids)
    layer.hasher.multipliers.data.copy_(layer.hasher.multipliers.float())
    with pytest.raises(ValueError, match=r"hasher\.multipliers must"):
        compiled(hidden, ids)


@pytest.mark.parametrize("strict", [False, True])
def test_a_map_on_one_side_only_is_refused_before_anything_is_written(strict):
    mapped = empty_layer("paper")
    plain = Engram(mapped.config, 3)
    for layer, source, side in (plain, mapped, "checkpoint"), (mapped, plain, "layer"):
        before = {name: each.clone() for name, each in layer.state_dict().items()}
        with pytest.raises(ValueError, match=rf"hasher\.token_map is in the {side} alone"):
            layer.load_state_dict(source.state_dict(), strict=strict)
        torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
