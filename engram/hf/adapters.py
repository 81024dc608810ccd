"""A memory beside peft's adapters, be they a `PeftModel`'s or from transformers' `add_adapter`.

A saved adapter's config gets a sentence in place of its `peft_type`. Whoever would load it without the memory then
fails, and shows that sentence.
"""

import contextlib
import dataclasses
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from engram.checkpoint.files import Locate, locator_for, read_json
from engram.checkpoint.saved_memory import INDEX, Record, find, read_memory
from engram.hf import base_model, hooks, weights
from engram.hf.decoder import find_model
from engram.modules.layer import Engram

CONFIG = "adapter_config.json"
_REFUSAL = {
    "peft_type": "this adapter has an Engram memory: load both with engram.hf.from_pretrained",
    "modules_to_save": ["engram"],  # for vLLM, which doesn't read the type
}
_REPLACED, _CHECKSUM = "engram_replaced", "engram_checksum"


def checksums(model: Any, state_dict: Mapping[str, Tensor] | None) -> dict[str, str]:
    """Of each active adapter's weights."""
    base = find_model(model)
    if not getattr(model, "peft_config", None) and not hasattr(base, "peft_config"):
        return {}
    state = weights.state_of(base, model, state_dict)
    layer: Any = next((each for each in base.modules() if "base_layer" in dict(each.named_children())), model)
    found = {}
    for name in layer.active_adapters:
        own = [weights.whole(each, base, key) for key, each in state.items() if name in key.split(".")]
        found[name] = f"{zlib.crc32(str(list(map(base_model.checksum, own))).encode()):08x}"
    return found


def mark(folder: Path, name: str, record: Record) -> None:
    """After peft has written the adapter `name` to `folder`."""
    fields = read_json(folder / CONFIG)
    replaced = fields.get(_REPLACED) or {key: fields[key] for key in _REFUSAL if key in fields}
    fields |= _REFUSAL | {_REPLACED: replaced, _CHECKSUM: record.fingerprint["adapters"].get(name)}
    (folder / CONFIG).write_text(json.dumps(fields, indent=2), encoding="utf-8")


def check_saved(folder: Path | Locate, record: Record) -> tuple[str, str] | None:
    """The name and subfolder of the adapter that was active at the save. It must be there as it was then."""
    locate = locator_for(folder) if isinstance(folder, Path) else folder
    if not record.fingerprint:
        return ("default", "") if find(locate, CONFIG) else None
    if len(stated := record.fingerprint["adapters"]) > 1:
        raise ValueError(f"it had several active adapters, {list(stated)}")
    for name, checksum in stated.items():
        for subfolder in ("", name):
            if (path := find(locate, os.path.join(subfolder, CONFIG))) and read_json(path).get(_CHECKSUM) == checksum:
                return name, subfolder
        raise ValueError(f"it had the adapter {name!r}, which the folder doesn't hold as it was then")
    return None


def locate_in(name: Any, options: Mapping[str, Any]) -> Locate:
    """The files of a folder or a Hub id, with the `revision`, `subfolder` and Hub options that `options` has."""
    chosen = {key: options[key] for key in (*base_model.HUB_OPTIONS, "revision") if options.get(key)}
    locate = locator_for(name, **chosen)
    return lambda file: locate(os.path.normpath(os.path.join(options.get("subfolder") or "", file)))


def find_saved(model: nn.Module, name: Any, options: Mapping[str, Any]) -> tuple[Any, Locate | None]:
    """The config of a saved adapter that has a memory, and the files of that memory. Or twice `None`.

    For a model without a memory the Hub is not asked: peft will raise if the adapter has one.
    """
    if name is None or not (os.path.isdir(name) or hooks.has_memory(model)):
        return None, None
    locate = locate_in(name, options)
    fields = read_json(path) if (path := find(locate, CONFIG)) else {}
    if not (fields and find(locate, INDEX)):
        # peft gives each adapter but the default a subfolder. Release 2 didn't mark those.
        if not (_REPLACED in fields or (fields and all(Path(name, "..", each).is_file() for each in (INDEX, CONFIG)))):
            return None, None
        locate = locate_in(name, {**options, "subfolder": os.path.join(options.get("subfolder") or "", "..")})
    from peft import PeftConfig

    left_out = _REFUSAL if _REPLACED in fields else ()
    own = {key: value for key, value in fields.items() if "engram" not in key and key not in left_out}
    return PeftConfig.from_peft_type(**own | fields.get(_REPLACED, {})), locate


@contextlib.contextmanager
def loading_memory(model: Any, folder: Any, locate: Locate | None, adapter: str, config: Any) -> Iterator[None]:
    """Around the loading of `adapter`: give the model the folder's memory, or refuse before anything changes."""
    present, trained = getattr(model, "peft_config", {}), trained_weights(model)
    layers = own_layers(model) if hooks.has_memory(model) else []
    if "engram" in (getattr(present.get(adapter, config), "modules_to_save", None) or ()):
        layers = []  # peft loads this adapter's own copy
    if locate is None and adapter in present and layers and trained:
        raise ValueError(f"{folder} holds no Engram memory, so the model's would stay as it is, and not as it was then")
    if locate is not None and not hooks.has_memory(model):
        raise ValueError(f"{folder} holds an Engram memory, but the model has none. Call load_engram first.")
    states = _states_for(layers, folder, locate) if locate is not None and layers else []
    if present and adapter not in present and not all(map(_is_loaded, layers, states)):
        raise ValueError(
            f"{folder} holds another Engram memory than the one that the model's adapters share. Load it on its own, "
            "with engram.hf.from_pretrained."
        )
    with keeping(trained):
        yield
    for layer, state in zip(layers, states, strict=False):
        keys = weights.own_keys(layer.state_dict())  # only now: the adapter may have wrapped a part
        layer.load_state_dict({keys[name]: tensor for name, tensor in state.items()}, strict=False)


def own_layers(model: nn.Module) -> list[Engram]:
    """The layers, less the copies that peft makes for `modules_to_save`."""
    layers: list[Any] = [dict(module.named_children()).get("engram") for module in find_model(model).modules()]
    return [getattr(layer, "original_module", layer) for layer in layers if layer is not None]


def trained_weights(model: nn.Module) -> list[Tensor]:
    """Those of `own_layers`. An adapter that peft put inside them doesn't count."""
    layers = own_layers(model) if hooks.has_memory(model) else []
    return [each for layer in layers for each in weights.own_tensors(layer).values() if each.requires_grad]


@contextlib.contextmanager
def keeping(trained: list[Tensor]) -> Iterator[None]:
    """Adding an adapter freezes all that peft doesn't know."""
    try:
        yield
    finally:
        for weight in trained:
            weight.requires_grad_(True)


def _states_for(layers: list[Engram], folder: Any, locate: Locate) -> list[dict[str, Tensor]]:
    saved, own = read_memory(folder, locate), layers[0].config
    keys = {f"{layer.layer_id}.{name}" for layer in layers for name in weights.own_tensors(layer)}
    if dataclasses.replace(saved.config, sparse=own.sparse) != own or keys != saved.tensors.keys():
        raise ValueError(
            f"{folder} holds an Engram memory of another config, vocabulary map or table format than the model's. "
            "Load it with engram.hf.from_pretrained."
        )
    return [{name: saved.tensors[f"{each.layer_id}.{name}"] for name in weights.own_tensors(each)} for each in layers]


def _is_loaded(layer: Engram, saved: dict[str, Tensor]) -> bool:
    return all(weights.whole(own, layer, name).equal(saved[name]) for name, own in weights.own_tensors(layer).items())
