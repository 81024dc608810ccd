"""What release 1 saved still opens.

Release 1 itself wrote `fixtures/release_1`. Never write those files again with later code.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from engram.optim import RowAdam
from tests.oracle import assert_close

SAVED = Path(__file__).parent / "fixtures" / "release_1"


@pytest.fixture
def values():
    return load_file(SAVED / "values.safetensors")


@pytest.fixture
def modules():
    return torch.load(SAVED / "modules.pt", weights_only=False)


def check_training(layer, values):
    hidden = values["hidden"].requires_grad_()
    out = layer(hidden, values["ids"])
    out.backward(values["grad_out"])
    assert_close(out, values["resident"])
    assert_close(hidden.grad, values["grad_hidden"])
    assert_close(layer.table.weight.grad, values["grad_table"])


def test_a_pickled_layer_trains(modules, values):
    check_training(modules["resident"], values)


def test_a_pickled_state_goes_on_decoding(modules, values):
    out = modules["resident"](values["hidden"][:, 5:], values["ids"][:, 5:], state=modules["state"])
    assert_close(out, values["resident"][:, 5:])


def test_a_pickled_layer_with_a_host_table_and_a_frozen_gate_serves_and_trains(modules, values):
    layer = modules["host"]
    with torch.no_grad():
        layer.prefetch(values["ids"])
        assert_close(layer(values["hidden"], values["ids"]), values["host"])
    layer.gate.unfreeze()
    layer(values["hidden"], values["ids"]).sum().backward()
    assert layer.table.weight.grad.is_sparse and layer.gate.weight_hidden.grad.any()


@pytest.mark.parametrize("name", ["resident", "host"])
def test_a_pickled_layer_can_be_moved_saved_and_reset(modules, values, name):
    layer = modules[name].double()
    layer.load_state_dict(layer.state_dict())
    assert_close(layer(values["hidden"].double(), values["ids"]).float(), values[name])
    assert repr(layer).startswith("Engram(")
    layer.reset_parameters()
    assert layer.table.weight.std() < 0.1


@pytest.mark.slow
def test_an_exported_program_trains_and_checks_ids(values):
    program = torch.export.load(SAVED / "program.pt2")
    ops = {f"engram.{name}.default" for name in ("gate_fwd", "short_conv_fwd", "checked_tokens")}
    assert ops <= {str(node.target) for node in program.graph.nodes}
    check_training(program.module(), values)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        program.module()(values["hidden"], values["ids"] + 50)


def test_row_adam_resumes(values):
    tables = {name: torch.nn.Parameter(values[f"{name}_before"]) for name in ("narrow", "wide")}
    optimizer = RowAdam([{"params": [table]} for table in tables.values()])
    optimizer.load_state_dict(torch.load(SAVED / "row_adam.pt", weights_only=True))
    for table in tables.values():
        grads = values["row_grads"].to(table.dtype)
        table.grad = torch.sparse_coo_tensor(values["rows"][None], grads, table.shape, check_invariants=True)
    optimizer.step()
    for name, table in tables.items():
        assert_close(table, values[f"{name}_after"], name)
        for moment in "exp_avg", "exp_avg_sq":
            assert_close(optimizer.state[table][moment], values[f"{name}_{moment}"], moment)
