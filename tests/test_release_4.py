"""The formats that are new in release 4 keep loading. Once it is out, never write `fixtures/release_4` again."""

from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.test_release_3 import assert_logits


@pytest.mark.slow
@pytest.mark.parametrize("name", ["whole", "adapter", "adapter_with_bases_memory"])
def test_a_hugging_face_folder_gives_its_logits(monkeypatch, name):
    from engram.hf import from_pretrained

    monkeypatch.chdir(Path(__file__).parent / "fixtures" / "release_4")  # the adapters name their base relative to this
    values = load_file("values.safetensors")
    assert_logits(from_pretrained(name), values["ids"], values[name])


@pytest.mark.slow
def test_a_taught_model_answers_lists_and_forgets(monkeypatch):
    from transformers import AutoTokenizer

    from engram.hf import forget, from_pretrained, taught

    monkeypatch.chdir(Path(__file__).parent / "fixtures" / "release_4")
    model, values = from_pretrained("taught"), load_file("taught/values.safetensors")
    assert taught(model) == {"Zorv": [("we make Zorv", "Oslo")], "Mib": [("Mib is", "Paris")]}
    assert_logits(model, values["ids"], values["both"])
    assert_logits(forget(model, AutoTokenizer.from_pretrained("taught"), ["Mib"]), values["ids"], values["zorv"])
