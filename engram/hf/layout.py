"""A memory's *layout*: what a model's or an adapter's config states, beside the `EngramConfig`, to build its layers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from engram.config import EngramConfig
from engram.modules.layer import Engram
from engram.offload.quantizing import quantize_table, saved_format


def layout_of(config: EngramConfig, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """From each layer's `state_dict`, under its id."""
    layout = {}
    for name in map(str, config.layer_ids):
        own = {key.partition(".")[2]: each for key, each in tensors.items() if key.startswith(f"{name}.")}
        layout[name] = {
            "has_token_map": "hasher.token_map" in own,
            "table_format": saved_format(own, ""),
            "dtypes": {key: str(each.dtype).removeprefix("torch.") for key, each in own.items() if "weight" in key},
        }
    return layout


def follow(layers: list[Engram], layout: dict[str, Any]) -> None:
    """From now on, `quantize_table` on one of `layers` reaches `layout`."""
    for layer in layers:
        layer.stated = layout[str(layer.layer_id)]


def new_dtype(base: torch.dtype) -> torch.dtype:
    """In fp16 Adam's moments underflow, and in bf16 a small update rounds away."""
    return torch.promote_types(base, torch.float32)


def loaded_dtype(saved: torch.dtype, saved_on: str, base: torch.dtype) -> torch.dtype:
    """A weight keeps its dtype, unless the base's has changed from `saved_on` to one that it can't hold."""
    return saved if saved_on == str(base) else torch.promote_types(saved, base)


def build(config: EngramConfig, layer_id: int, stated: Any, device: Any, saved_on: str, base: torch.dtype) -> Engram:
    """A new layer, in the `loaded_dtype`s. A load replaces its vocabulary map."""
    dtypes = {name: loaded_dtype(getattr(torch, each), saved_on, base) for name, each in stated["dtypes"].items()}
    token_map = range(config.vocab_size) if stated["has_token_map"] else None
    layer = Engram(config, layer_id, token_map=token_map, device=device, dtype=dtypes["projection.weight"])
    for name, weight in layer.named_parameters():
        weight.data = weight.data.to(dtypes.get(name, weight.dtype))
    return quantize_table(layer, stated["table_format"]) if stated["table_format"] else layer
