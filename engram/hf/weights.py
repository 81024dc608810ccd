"""Telling the memory's weights from the base's and the adapters', inside whatever has wrapped them."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from engram.checkpoint.saved_memory import Record
from engram.dispatch.routing import is_dtensor
from engram.hf.decoder import find_blocks, find_model
from engram.modules.layer import Engram

_TORCH_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_PEFT_WRAPPERS = re.compile(r"\b(base_layer|original_module|token_adapter)\.")


def sites_of(model: nn.Module) -> dict[Any, Any]:
    """From each block that has an `engram` to that: a layer, or peft's wrapper of some."""
    return {block: block.engram for block in find_blocks(find_model(model))[1] if hasattr(block, "engram")}


def find_layers(model: nn.Module) -> list[Engram]:
    """The layers from `add_engram` that run, or would if they were not disabled."""
    return [layer for layer in map(_active_layer, sites_of(model).values()) if layer is not None]


def _active_layer(site: Any) -> Engram | None:
    if isinstance(site, Engram):
        return site
    if hasattr(site, "lora_memory"):
        return site.active()
    copies = [site.modules_to_save[name] for name in site.active_adapters if name in site.modules_to_save]
    return copies[0] if copies else site.original_module


def own_keys(state: Mapping[str, Tensor]) -> dict[str, str]:
    """From each key of a plain layer's `state_dict` to its key in `state`, that of one with wrapped parts."""
    keys = {_PEFT_WRAPPERS.sub("", _TORCH_WRAPPERS.sub("", key)): key for key in state}
    return {name: key for name, key in keys.items() if name.count(".") == 1}


def own_tensors(layer: Engram) -> dict[str, Tensor]:
    state = layer.state_dict(keep_vars=True)
    return {name: state[key] for name, key in own_keys(state).items()}


def path_of(part: nn.Module, model: nn.Module) -> str:
    """How `part`'s keys begin in `model`'s `state_dict`."""
    return next(_TORCH_WRAPPERS.sub("", f"{path}.") for path, module in model.named_modules() if module is part)


def state_of(part: nn.Module, model: nn.Module, gathered: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
    """`part`'s `state_dict`. It is taken from `model`'s if that is given whole: `Trainer` has only one rank save."""
    path, own = path_of(part, model), part.state_dict(keep_vars=True)
    given = {_TORCH_WRAPPERS.sub("", key): tensor for key, tensor in (gathered or {}).items() if "engram" in key}
    return own | {key.removeprefix(path): each for key, each in given.items() if key.startswith(path)}


def base_keys(state: Mapping[str, Tensor]) -> dict[str, str]:
    """From each name in the bare base to its key in `state`. What an adapter adds or replaces is left out."""
    paths = [key.split(".") for key in state]
    inner = "base_layer", "original_module"
    wrappers = {tuple(path[:i]) for path in paths for i, part in enumerate(path) if part in inner}
    return {
        _PEFT_WRAPPERS.sub("", _TORCH_WRAPPERS.sub("", key)): key
        for key, path in zip(state, paths, strict=True)
        if "engram" not in path and all(p == "base_layer" for i, p in enumerate(path) if tuple(path[:i]) in wrappers)
    }


def whole(tensor: Any, module: nn.Module, key: str) -> Tensor:
    """The values of `module`'s tensor `key`, on the CPU, even if it is sharded or accelerate has offloaded it."""
    if tensor.is_meta:
        from accelerate.utils import align_module_device  # type: ignore[import-untyped]

        path, _, name = key.rpartition(".")
        with align_module_device(owner := module.get_submodule(path)):
            tensor = getattr(owner, name)
    return (tensor.full_tensor() if is_dtensor(tensor) else tensor).detach().cpu().contiguous()


def what_trains(model: nn.Module, layers: list[Engram]) -> dict[str, Any]:
    """For a `Record`."""
    return {field: _shortest_prefixes(weights) for field, weights in _by_field(model, layers).items()}


def train_as_saved(model: nn.Module, record: Record, field: str) -> None:
    for name, weight in _by_field(model, find_layers(model))[field].items():
        weight.requires_grad_(weight.is_floating_point() and name.startswith(tuple(getattr(record, field))))


def _by_field(model: nn.Module, layers: list[Engram]) -> dict[str, dict[str, Any]]:
    memory = {
        f"{layer.layer_id}.{name}.": tensor
        for layer in layers
        for name, tensor in own_tensors(layer).items()
        if isinstance(tensor, nn.Parameter)
    }
    ours, named = set(memory.values()), find_model(model).named_parameters()
    others = {_TORCH_WRAPPERS.sub("", f"{name}."): weight for name, weight in named if weight not in ours}
    return {"trainable": memory, "base_trainable": others}


def _shortest_prefixes(weights: dict[str, Tensor]) -> list[str]:
    """Those that cover the trained weights and no others. Each name ends in a dot."""
    prefixes = {name: ["", *(name[: dot.end()] for dot in re.finditer(r"\.", name))] for name in weights}
    frozen = {prefix for name, weight in weights.items() if not weight.requires_grad for prefix in prefixes[name]}
    trained = (prefixes[name] for name, weight in weights.items() if weight.requires_grad)
    return sorted({next(prefix for prefix in each if prefix not in frozen) for each in trained})
