import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from engram.checkpoint import saved_memory
from engram.hf import add_engram, load_engram, save_engram
from tests.hf.models import (
    FAMILIES,
    assert_same,
    base_model,
    layers_of,
    letter_tokenizer,
    memory_config,
    scramble,
    tokens,
    trained_model,
)

pytestmark = pytest.mark.slow

# Never write this folder again: it stands for what users have saved.
VERSION_1 = Path(__file__).parent / "saved_v1"


def weights_file(folder):
    (path,) = folder.glob("*.safetensors")
    return path


def loads_as(folder, model):
    return torch.equal(load_engram(base_model(), folder)(tokens()).logits, model(tokens()).logits)


@pytest.fixture
def saved(tmp_path):
    save_engram(trained_model(), tmp_path)
    return tmp_path


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("mapped", [False, True])
def test_round_trip(family, mapped, tmp_path):
    model = add_engram(base_model(family), memory_config(layer_ids=(2, 0)), letter_tokenizer(60) if mapped else None)
    scramble(*layers_of(model))
    save_engram(model, str(tmp_path / "new" / "folder"))
    loaded = load_engram(base_model(family), tmp_path / "new" / "folder")
    assert torch.equal(loaded(tokens()).logits, model(tokens()).logits)
    added = [tensor for key, tensor in model.state_dict().items() if ".engram." in key]
    stored = load_file(weights_file(tmp_path / "new" / "folder"))
    assert sum(map(torch.numel, stored.values())) == sum(map(torch.numel, added))


def test_version_1_still_loads():
    model = load_engram(base_model(hidden_size=8, num_hidden_layers=2), VERSION_1)
    expected = load_file(VERSION_1.with_suffix(".safetensors"))
    assert_same(layers_of(model)[0](expected["hidden_states"], expected["input_ids"]), expected["output"])


def test_a_new_save_replaces_only_the_last(saved):
    (saved / "model.safetensors").write_text("someone else's")
    (saved / ".engram-draft").mkdir()
    (saved / ".engram-draft" / "weights").write_text("left by a killed process")
    model = trained_model(layer_ids=(1,))
    for _ in range(2):
        save_engram(model, saved)
    assert loads_as(saved, model)
    weights, index, other = sorted(path for path in saved.iterdir() if path.name != ".engram.lock")
    assert (weights.suffix, index.name, other.read_text()) == (".safetensors", "engram.json", "someone else's")
    assert weights.stat().st_mode == index.stat().st_mode


def test_a_save_that_stops_anywhere_leaves_a_whole_one(saved, tmp_path_factory, monkeypatch):
    """Copies the folder around every step that changes it, as a killed process would leave it."""
    old, new, moments = trained_model(), trained_model(layer_ids=(1,)), []

    def watched(step):
        def run(*args, **kwargs):
            moments.append(shutil.copytree(saved, tmp_path_factory.mktemp("moment"), dirs_exist_ok=True))
            step(*args, **kwargs)
            moments.append(shutil.copytree(saved, tmp_path_factory.mktemp("moment"), dirs_exist_ok=True))

        return run

    with monkeypatch.context() as patch:
        for name in ("replace", "fsync"):
            patch.setattr(os, name, watched(getattr(os, name)))
        save_engram(new, saved)
    states = ["old" if loads_as(each, old) else "new" if loads_as(each, new) else "mixed" for each in moments]
    assert states == ["old"] * states.count("old") + ["new"] * states.count("new")
    assert (states[0], states[-1]) == ("old", "new")


@pytest.mark.parametrize(
    ("owner", "step"),
    [
        *((saved_memory, step) for step in ("_parse", "sha256", "_mapped")),
        (torch.UntypedStorage, "from_file"),
    ],
)
def test_a_save_that_overtakes_a_load(saved, owner, step, monkeypatch):
    new, original = trained_model(layer_ids=(1,)), getattr(owner, step)

    def save_first(*args, **kwargs):
        monkeypatch.undo()
        save_engram(new, saved)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, step, save_first)
    assert loads_as(saved, new)


def test_a_full_disk_leaves_nothing_behind(saved, monkeypatch):
    def write_half(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = sorted(saved.iterdir())
    monkeypatch.setattr("engram.hf.folder.save_file", write_half)
    with pytest.raises(OSError, match="No space"):
        save_engram(trained_model(layer_ids=(1,)), saved)
    assert sorted(saved.iterdir()) == before
    assert loads_as(saved, trained_model())


def assert_refused(base, folder, message, error=ValueError):
    keys = list(base.state_dict())
    with pytest.raises(error, match=message):
        load_engram(base, folder)
    assert list(base.state_dict()) == keys
    assert not any(module._forward_pre_hooks for module in base.modules())


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.safetensors", lambda data: data[:-1], r"safetensors is truncated"),
        ("*.safetensors", lambda data: b"", r"safetensors is truncated"),
        ("*.safetensors", lambda data: data[:-4] + bytes(4), "damaged"),
        ("*.json", lambda data: data[:100], r"engram\.json is truncated"),
        ("*.json", lambda data: b"[]", "must hold a JSON object"),
    ],
)
def test_damaged_files(saved, pattern, damage, message):
    (path,) = saved.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(base_model(), saved, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3, "config": None}, "format_version 3 is newer"),
        ({"format_version": "1"}, "format_version must be"),
        ({"blocks": None}, "blocks must be of type int"),
        ({"base_vocab_size": "64"}, "base_vocab_size must be of type int"),
        ({"weights_sha256": "../other"}, "64 hex digits"),
        ({"config": memory_config().to_dict() | {"format_version": 2}}, "format_version is 2"),
        ({"config": memory_config(head_dim=8).to_dict()}, r"0\.table\.weight must have shape"),
        ({"config": memory_config(layer_ids=(0, 1)).to_dict()}, r"1\.table\.weight is missing"),
    ],
)
def test_edited_json(saved, change, message):
    index = saved / "engram.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    assert_refused(base_model(), saved, message)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_by_a_windows_editor(saved, encoding):
    index = saved / "engram.json"
    index.write_text(index.read_text(), encoding=encoding, newline="\r\n")
    assert loads_as(saved, trained_model())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_size": 48}, "width is 48.*hidden_size=32"),
        ({"vocab_size": 80}, "vocabulary has 80.*vocab_size=64"),
        ({"num_hidden_layers": 4}, "'llama' with 3 blocks, but got 'llama' with 4"),
        ({"family": "gpt2"}, "but got 'gpt2'"),
    ],
)
def test_another_base(saved, settings, message):
    assert_refused(base_model(**settings), saved, f"another base: .*{message}")


def test_missing_and_doubled_things(saved):
    with pytest.raises(ValueError, match="already has Engram"):
        load_engram(trained_model(), saved)
    with pytest.raises(ValueError, match="must have layers from add_engram"):
        save_engram(base_model(), saved)
    assert_refused(base_model(), saved / "nowhere", "must be a model's folder", FileNotFoundError)
    (saved / "empty").mkdir()
    assert_refused(base_model(), saved / "empty", r"there is no .*engram\.json", FileNotFoundError)
    weights_file(saved).unlink()
    assert_refused(base_model(), saved, "safetensors is missing", FileNotFoundError)
