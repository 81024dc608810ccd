import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from engram.checkpoint.saved_memory import unpack
from engram.hf import add_engram, load_engram, save_engram
from tests.hf.models import base_model, gradients, layers_of, memory_config, tokens

pytestmark = pytest.mark.slow

FIXTURE = Path(__file__).parent / "saved_v2"
SIZES = {"rows_per_head": 2000, "layer_ids": (1,)}


def taught_model():
    model = add_engram(base_model(), memory_config(**SIZES), table_only=True)
    model(tokens(), labels=tokens()).loss.backward()
    torch.optim.Adam(model.parameters(), 0.2).step()
    return model


@pytest.mark.parametrize("options", [{}, {"bias": True}])
def test_it_starts_as_the_identity_and_only_tables_learn(options):
    model = add_engram(base_model(), memory_config(**options), table_only=True)
    output = model(tokens(), labels=tokens())
    assert torch.equal(output.logits, base_model()(tokens()).logits)
    output.loss.backward()
    assert list(gradients(model)) == [f"model.layers.{i}.engram.table.weight" for i in (0, 2)]
    assert all(grad.any() for grad in gradients(model).values())
    assert layers_of(model)[0].projection.weight.std().item() == pytest.approx(16**-0.5, rel=0.1)


def test_text_that_reads_no_taught_row_is_untouched():
    model, other = taught_model(), tokens(1, 6, seed=3)
    (layer,) = layers_of(model)
    assert not layer.table.weight[layer.hash(other)].any()
    assert torch.equal(model(other).logits, base_model()(other).logits)
    assert not torch.allclose(model(tokens()).logits, base_model()(tokens()).logits, atol=0.01)


def test_a_save_holds_only_the_taught_rows(tmp_path):
    model = taught_model()
    save_engram(model, tmp_path)
    (layer,), (weights,) = layers_of(model), tmp_path.glob("*.safetensors")
    assert load_file(weights)["1.table.rows"].tolist() == layer.hash(tokens()[:, :-1]).unique().tolist()
    assert weights.stat().st_size < layer.table.weight.nbytes / 8
    assert json.loads((tmp_path / "engram.json").read_text())["format_version"] == 2
    loaded = load_engram(base_model().requires_grad_(False), tmp_path)
    assert torch.equal(loaded(tokens()).logits, model(tokens()).logits)
    assert list(gradients(loaded)) == list(gradients(model))


def test_the_saved_format_keeps_loading(tmp_path):
    """The fixture's table is zero, but for row 7, which counts from 1, and row 4000, which counts from 5."""
    (layer,) = layers_of(load_engram(base_model(), shutil.copytree(FIXTURE, tmp_path / "memory")))
    expected = torch.zeros_like(layer.table.weight)
    expected[[7, 4000]] = torch.arange(1.0, 9).view(2, 4)
    assert torch.equal(layer.table.weight, expected)


@pytest.mark.parametrize("rows", [[-1], [10**6], [1, 2], [1.0]])
def test_rows_that_dont_fit_are_refused(rows):
    with pytest.raises(ValueError, match="don't fit"):
        unpack({"1.table.rows": torch.tensor(rows), "1.table.values": torch.ones(1, 4)}, memory_config(**SIZES))
