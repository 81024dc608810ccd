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


def build(config: EngramConfig, layer_id: int, stated: dict[str, Any], device: Any, holds: Any = None) -> Engram:
    """A new layer, whose weights also hold any value of the dtype `holds`. A load replaces its vocabulary map."""
    dtypes = {name: getattr(torch, each) for name, each in stated["dtypes"].items()}
    dtypes = {name: torch.promote_types(each, holds or each) for name, each in dtypes.items()}
    token_map = range(config.vocab_size) if stated["has_token_map"] else None
    layer = Engram(config, layer_id, token_map=token_map, device=device, dtype=dtypes["projection.weight"])
    for name, weight in layer.named_parameters():
        weight.data = weight.data.to(dtypes.get(name, weight.dtype))
    return quantize_table(layer, stated["table_format"]) if stated["table_format"] else layer
