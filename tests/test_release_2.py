"""What release 2 saved still opens.

Release 2 itself wrote `fixtures/release_2`; only the paths in it were made relative. Never write those files again.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from engram.optim import RowAdam, Sinkhorn
from tests.oracle import assert_close
from tests.test_release_1 import check_training

SAVED = Path(__file__).parent / "fixtures" / "release_2"
LAYERS = "resident", "sparse", "no_conv", "host", "fp8", "scalar_fp8", "nvfp4", "host_fp8", "mapped"
SLOTS = torch.tensor([2, 0])  # of the two sequences in each pool: four tokens, and a draft of the next two


@pytest.fixture
def values():
    return load_file(SAVED / "values.safetensors")


@pytest.fixture
def modules(monkeypatch):
    monkeypatch.chdir(SAVED)  # the mapped table names its file relative to this
    return torch.load("modules.pt", weights_only=False)


@pytest.mark.parametrize("name", LAYERS)
def test_a_pickled_layer_gives_its_values_and_can_be_moved_and_reloaded(modules, values, name):
    layer = modules["layers"][name]
    assert_close(layer(values["hidden"], values["ids"]), values[name])
    layer.to("cpu").load_state_dict(layer.state_dict())
    assert_close(layer(values["hidden"], values["ids"]), values[name])
    assert repr(layer).startswith("Engram(")


def test_a_pickled_layer_trains(modules, values):
    check_training(modules["layers"]["resident"], values)


def test_a_pickled_state_goes_on_decoding(modules, values):
    out = modules["layers"]["resident"](values["hidden"][:, 5:], values["ids"][:, 5:], state=modules["state"])
    assert_close(out, values["resident"][:, 5:])


@pytest.mark.parametrize("name", ["resident", "no_conv"])
@torch.no_grad()
def test_a_pickled_pool_commits_its_draft_and_goes_on(modules, values, name):
    pool = modules["pools"][name]
    pool.commit(SLOTS, torch.tensor([2, 2]))
    out = modules["layers"][name].step(values["hidden"][:, 6], values["ids"][:, 6], pool, SLOTS)
    assert_close(out, values[name][:, 6])


@pytest.mark.slow
def test_exported_layers_train_and_serve(values):
    quantized = torch.export.load(SAVED / "nvfp4.pt2").module()
    assert_close(quantized(values["hidden"], values["ids"]), values["nvfp4"])
    check_training(torch.export.load(SAVED / "layer.pt2").module(), values)


@pytest.mark.slow
def test_an_exported_step_serves(modules, values):
    """For each of two layers, the program commits one drafted token and takes a step."""
    program, pools = torch.export.load(SAVED / "step.pt2").module(), modules["pools"]
    outs = program(values["hidden"][:, 5], values["ids"][:, 5], list(pools.values()), SLOTS)
    for name, out in zip(pools, outs, strict=True):
        assert_close(out, values[name][:, 5], name)


OPTIMIZERS = {
    "row_wise": lambda tables: RowAdam(tables, row_wise=True),
    "no_momentum": lambda tables: RowAdam(tables, betas=(0.0, 0.9), row_wise=True),
    "sinkhorn": lambda tables: Sinkhorn(tables, lr=1.0),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_resumes(values, name):
    table = torch.nn.Parameter(values[f"{name}_before"])
    optimizer = OPTIMIZERS[name]([table])
    optimizer.load_state_dict(torch.load(SAVED / "optimizers.pt", weights_only=True)[name])
    table.grad = torch.sparse_coo_tensor(values["rows"][None], values["row_grads"], table.shape, check_invariants=True)
    optimizer.step()
    assert_close(table, values[f"{name}_after"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["memory", "sparse_rows", "quantized", "whole", "whole_quantized", "peft", "modules_to_save"]
)
def test_a_hugging_face_folder_gives_its_logits(monkeypatch, values, name):
    from engram.hf import from_pretrained

    monkeypatch.chdir(SAVED / "hf")  # the folders name their base relative to this
    logits = from_pretrained(name)(values["ids"]).logits
    torch.testing.assert_close(logits, values[f"hf_{name}"], rtol=1e-4, atol=1e-4)
