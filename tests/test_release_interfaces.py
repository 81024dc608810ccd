"""What each release offered is still there. Each release wrote its own `interface.json`."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest
import torch

from engram import EngramConfig

FILES = sorted((Path(__file__).parent / "fixtures").glob("release_*/interface.json"))


def each_released(kind):
    cases = [
        pytest.param(name, released, id=f"{file.parent.name}-{name}")
        for file in FILES
        for name, released in json.loads(file.read_bytes())[kind].items()
    ]
    return pytest.mark.parametrize(("name", "released"), cases)


@each_released("signatures")
def test_a_public_signature_only_gains_optional_arguments(name, released):
    namespace = {"torch": torch}
    exec(f"def released{released}: ...", namespace)
    old = inspect.signature(namespace["released"]).parameters
    new = inspect.signature(pkgutil.resolve_name(name)).parameters

    kept = [each.replace(annotation=each.empty) for each in new.values() if each.name in old]
    assert kept == list(old.values())
    positional = [each.name for each in old.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    assert list(new)[: len(positional)] == positional
    for each in new.values():
        assert each.name in old or each.default is not each.empty, f"{each.name} is new and has no default"


@each_released("schemas")
def test_an_op_keeps_its_schema(name, released):
    import engram.distributed
    import engram.optim  # noqa: F401  (these define ops of their own)

    assert str(getattr(torch.ops.engram, name).default._schema) == released


@each_released("presets")
def test_a_preset_keeps_its_values(name, released):
    preset = getattr(EngramConfig, name)()
    assert preset == EngramConfig.from_dict(released)
    for key in released.keys() - {"format_version"}:
        assert preset.to_dict()[key] == released[key], key
