"""A model's Engram layers, run on the steps of `History`."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from engram import Engram, EngramConfig
from engram.checkpoint.saved_memory import empty_layer
from engram.config import Subject, SubjectsConfig
from engram.functional.projection import project
from engram.modules import pipeline
from engram.modules.subjects import NO_SUM
from engram_vllm.history import History
from engram_vllm.mixing import mix

# A graph reads a taught memory at one address, so that starts with room for a reload that has more subjects.
_SPARE_SUBJECTS, _NODES_PER_SUBJECT = 1000, 64


class Memory:
    def __init__(self, config: EngramConfig, history: History, dtype: torch.dtype) -> None:
        self.config: EngramConfig = dataclasses.replace(config, sparse=False)
        self.history, self.dtype = history, dtype
        if isinstance(self.config, SubjectsConfig):
            self.config = _enlarged(self.config)
        self.layers: dict[str, Engram] = {}
        self.first_calls: list[int] | None = []  # the layers that have run, until the first step is over

    def load(self, tensors: dict[str, Tensor]) -> None:
        """`tensors` are named `LAYER_ID.KEY`. A later call updates some of them in place, where graphs read them."""
        if isinstance(self.config, SubjectsConfig):
            tensors = _with_room(tensors, self.config)
        if self.layers:
            shapes = {name: each.shape for name, each in nn.ModuleDict(self.layers).state_dict().items()}
            if unfit := [name for name, each in tensors.items() if each.shape != shapes.get(name)]:
                raise ValueError(f"the served Engram memory has no place for {unfit}. Start vLLM again for this one.")
            nn.ModuleDict(self.layers).load_state_dict(tensors, strict=False)
            return
        layers = {str(i): self._empty_layer(i, tensors) for i in self.config.layer_ids}
        try:
            nn.ModuleDict(layers).eval().requires_grad_(False).load_state_dict(tensors, assign=True)
        except RuntimeError as error:
            raise ValueError(f"the checkpoint doesn't hold the Engram memory of its config.json: {error}") from None
        for layer in layers.values():  # as in transformers, an fp32 memory stays fp32 on a 16-bit base
            dtype = torch.promote_types(layer.projection.weight.dtype, self.dtype)
            for part in filter(None, (layer.projection, layer.gate, layer.conv)):
                part.to(dtype)
        self.layers = layers

    def _empty_layer(self, layer_id: int, tensors: dict[str, Tensor]) -> Engram:
        if (weight := tensors.get(f"{layer_id}.projection.weight")) is None:
            raise ValueError(
                f"config.json records Engram layer {layer_id}, but the checkpoint doesn't hold it. If the model has no "
                "memory, delete `added_engram` there."
            )
        return empty_layer(self.config, layer_id, tensors, weight.dtype)

    def add(self, layer_id: int, stream: Tensor) -> Tensor:
        """`stream`, `[1, T, H·D]`, after the layer. Each token is a sequence of one, with a history of its own."""
        if self.first_calls is not None:
            self.first_calls.append(layer_id)
        layer, step = self.layers[str(layer_id)], self.history.step
        table, projection, count = layer.table, layer.projection, len(step.slots)
        found = layer.hasher.look_up(step.ids, None, None, step.before, None, pipeline.stored_in(table, stream.device))
        if layer.conv is None:
            x = stream.reshape(count, 1, self.config.hc_mult, -1)
            return layer.gate(x, pipeline.project(table, projection, found, None)).view(stream.shape)
        rows = pipeline.as_dtype(found.values, projection.weight.dtype)
        of_keys, of_value = slice(projection.value_start), slice(projection.value_start, None)
        keys, values = _project(rows[:count], projection, of_keys), _project(rows, projection, of_value)
        x = stream.reshape(count, 1, -1)
        weights, options = pipeline.mixer_arguments(layer.gate, layer.conv, x, keys, True)
        kept = values, step.sources, self.history.scales[layer_id], step.slots
        return mix((x, keys, values[:count], *weights, *kept), options).view(stream.shape)


def _project(rows: Tensor, projection: Any, part: slice) -> Tensor:
    return project(rows, projection.weight[part], None if projection.bias is None else projection.bias[part])


def _enlarged(config: SubjectsConfig) -> SubjectsConfig:
    subjects = (Subject("", (), ()),) * (len(config.subjects) + _SPARE_SUBJECTS)
    return dataclasses.replace(config, subjects=subjects, nodes=config.nodes + _SPARE_SUBJECTS * _NODES_PER_SUBJECT)


def _with_room(tensors: dict[str, Tensor], config: SubjectsConfig) -> dict[str, Tensor]:
    """Filled up to `config`'s sizes with rows and nodes that no text reaches."""
    rows, filled = len(config.subjects) + 1, dict(tensors)
    sizes = {"hasher.sums": config.nodes, "hasher.nodes": config.nodes}
    sizes |= {f"table.{name}": rows for name in ("weight", "codes", "scales")}
    for key, each in tensors.items():
        if (spare := sizes.get(key.partition(".")[2], 0) - len(each)) > 0:
            filled[key] = torch.cat([each, each.new_full((spare, *each.shape[1:]), NO_SUM * key.endswith("sums"))])
    return filled
