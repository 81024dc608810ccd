"""How many kernels a layer launches, and that whoever watches the hasher or the table still sees it called."""

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.nn.utils import parametrize

from benchmarks.step import PRODUCTS, count_launches, layer_step
from engram import Engram, EngramConfig
from engram.kernels.backends import devices
from tests.host_model import cuda
from tests.modules.layer_oracle import oracle_layer, oracle_rows
from tests.modules.small_layers import FAMILIES, VOCAB, assert_near, fp64_layer, gradients, random_inputs, random_layer
from tests.oracle import exact

CPU = torch.device("cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda-model", marks=pytest.mark.slow)])
def backend(request, use_backend):
    return use_backend(devices.backend_for("cpu") if request.param == "cpu" else cuda.make_backend())


@pytest.mark.parametrize("sparse", [False, True])
def test_a_step_of_the_default_layer_takes_few_launches(backend, sparse):
    # The width and the streams are those of the mixer's tests, whose builds these share.
    layer = Engram(EngramConfig(40, VOCAB, hc_mult=2, rows_per_head=20, sparse=sparse), 1)
    ours, theirs = count_launches(layer_step(layer, 40), CPU)
    mixer = {f"mixer_{name}": 1 for name in ("score", "mix", "mix_backward", "score_backward", "reduce")}
    assert ours == {"lookup": 1, **mixer, "row_sums": 2}
    assert sum(theirs.pop(name, 0) for name in PRODUCTS) == 3
    assert theirs == {"aten::sort": 1, "aten::unique_consecutive" if sparse else "aten::zero_": 1}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_hash_is_one_launch_with_all_its_checks(backend, family):
    layer, (_, ids, options) = random_layer(family), random_inputs(masked=True, packed=True)
    state = layer.new_state(len(ids))
    assert count_launches(lambda: layer.hash(ids, state=state, **options), CPU) == ({"lookup": 1}, {})


def check_against_the_oracle(layer, plain, weights, table_of):
    """`layer` must act as `plain` would with the table `table_of(weights)`."""
    hidden, ids, options = random_inputs(dtype=torch.float64, masked=True, packed=True)
    leaves = {name: exact(weight) for name, weight in weights.items()}
    others = {name: weight.detach() for name, weight in plain.named_parameters()}

    def oracle(x):
        return oracle_layer(plain, others | {"table.weight": table_of(leaves)}, x, ids, **options)

    actual = gradients(lambda x: layer(x, ids, **options), hidden, weights)
    assert_near(actual, gradients(oracle, hidden, leaves), 1e-12)


def test_a_hook_on_the_table_sees_the_rows_and_changes_the_values():
    layer, seen = fp64_layer(), []
    layer.table.register_forward_hook(lambda table, arguments, values: seen.extend(arguments) or 2 * values)
    check_against_the_oracle(layer, fp64_layer(), {"table": layer.table.weight}, lambda w: 2 * w["table"])
    _, ids, options = random_inputs(dtype=torch.float64, masked=True, packed=True)
    assert torch.equal(*seen, oracle_rows(layer, ids, **options))


def test_a_hook_on_the_hasher_changes_the_rows():
    layer = fp64_layer()
    layer.hasher.register_forward_hook(lambda hasher, arguments, rows: hasher.rows - 1 - rows)
    check_against_the_oracle(layer, fp64_layer(), {"table": layer.table.weight}, lambda w: w["table"].flip(0))


def test_a_parametrized_table_learns():
    layer = fp64_layer()
    parametrize.register_parametrization(layer.table, "weight", nn.Tanh())
    weights = {"table": layer.table.parametrizations.weight.original}
    check_against_the_oracle(layer, fp64_layer(), weights, lambda w: w["table"].tanh())


def test_lora_on_the_table_learns():
    plain, config = fp64_layer(), LoraConfig(r=2, lora_alpha=2, target_modules=["table"])
    layer = inject_adapter_in_model(config, fp64_layer())
    weights = {"A": layer.table.lora_embedding_A["default"], "B": layer.table.lora_embedding_B["default"]}
    for seed, weight in enumerate(weights.values()):
        nn.init.normal_(weight, generator=torch.Generator().manual_seed(seed))
    check_against_the_oracle(layer, plain, weights, lambda w: plain.table.weight + (w["B"] @ w["A"]).T)
