"""`save_engram`, and what every kind of save checks and states."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from engram.checkpoint.saved_memory import Record, find_problems, holds_model
from engram.config import EngramConfig
from engram.hf import adapters, base_model, hooks, weights
from engram.hf.decoder import embedding_weight, find_blocks, find_model
from engram.hf.folder import write_folder
from engram.offload.mapped import MappedTable


def save_engram(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write what `add_engram` added, and a fingerprint of the base. An interrupted save leaves the last one whole.

    It warns if the base is no longer what its name loads. If the model is sharded, call it on every rank.
    """
    if not hooks.has_memory(find_model(model)):
        raise ValueError("model must have layers from add_engram, but has none. A fused model uses save_pretrained.")
    check_layers(model, None)
    record = save_without_base(model, Path(folder), None, True)
    if record.base_name and not (dist.is_initialized() and dist.get_rank()):
        trust = type(find_model(model)).is_remote_code()  # it is running already
        try:
            adapters.check_saved(Path(folder), record)
            if record.fingerprint["config"].get("quantization_config"):  # such files load only onto a device
                return
            found = base_model.differing_in_files(
                record, record.base_name, local_files_only=True, trust_remote_code=trust
            )
            problem = f"{len(found)} weights differ, such as {min(found)}" if found else ""
        except Exception as error:  # whatever keeps it from loading; the save itself is done
            problem = str(error)
        if problem:
            warnings.warn(
                f"the base is not what {record.base_name} loads ({problem}), so from_pretrained will refuse {folder}. "
                "To keep the base as it is now, call model.save_pretrained.",
                stacklevel=2,
            )


def save_beside_adapter(model: nn.Module, folder: Path, state_dict: Any, is_main_process: bool) -> Record:
    """Adapters that peft put inside the layers are peft's to save."""
    check_layers(model, state_dict, allow_adapters=True)
    return save_without_base(model, folder, state_dict, is_main_process)


def save_without_base(model: nn.Module, folder: Path, state_dict: Any, is_main_process: bool) -> Record:
    layers, record, tensors = weights.find_layers(model), describe(model), {}
    if folder.is_dir() and holds_model(
        adapters.locate_in(folder, {})
    ):  # transformers would take the base from here too
        record = record._replace(base_name=str(folder.absolute()))
    for layer in layers:
        state = weights.state_of(layer, model, state_dict)
        for name, key in weights.own_keys(state).items():
            tensors[f"{layer.layer_id}.{name}"] = weights.whole(state[key], layer, key)
    stated = base_model.fingerprint(model, record.base_name, state_dict)
    record = record._replace(fingerprint=stated | {"adapters": adapters.checksums(model, state_dict)})
    if is_main_process:
        write_folder(folder, layers[0].config, record, tensors, hooks.find_state(model).tokenizer)
    return record


def describe(model: nn.Module) -> Record:
    base = find_model(model)
    name, embeddings = str(base.name_or_path or ""), embedding_weight(base)
    classes = (each.__name__ for each in type(base).__mro__ if each.__module__.startswith("transformers.models."))
    return Record(
        model_type=base.config.model_type,
        blocks=len(find_blocks(base)[1]),
        base_vocab_size=len(embeddings) if embeddings.ndim == 2 else base.config.get_text_config().vocab_size,
        base_dtype=str(embeddings.dtype),
        base_name=os.path.abspath(name) if os.path.isdir(name) else name,
        base_class=next(classes, type(base).__name__),
        has_tokenizer=hooks.find_state(model).tokenizer is not None,
        **weights.what_trains(model),
    )


def check_layers(model: nn.Module, state_dict: Mapping[str, Tensor] | None, allow_adapters: bool = False) -> None:
    """Refuse layers that a load could not rebuild."""
    layers = weights.find_layers(model)
    tensors: dict[str, Tensor] = {}
    _check_blocks(find_blocks(find_model(model))[1], layers[0].config if layers else None)
    for layer in layers:
        if isinstance(layer.table, MappedTable):
            raise ValueError(
                f"layer {layer.layer_id}'s table is mapped from {layer.table.path}, so a save would lack it. "
                "Save the model before map_table."
            )
        state = weights.state_of(layer, model, state_dict)
        keys = weights.own_keys(state) if allow_adapters else {key: key for key in state}
        tensors |= {f"{layer.layer_id}.{name}": state[key] for name, key in keys.items()}
    # The layers were built with their maps, whose values may be out of reach here.
    maps = {key: each.new_zeros(each.shape, device="cpu") for key, each in tensors.items() if "token_map" in key}
    if problems := find_problems(layers[0].config, tensors | maps):
        raise ValueError(f"the Engram layers were changed, and load_engram could not rebuild them: {problems}")


def _check_blocks(blocks: nn.ModuleList, config: EngramConfig | None) -> None:
    """A load puts each layer before the block of its id, so that must be where it runs now."""
    places = {
        position: weights.running_layer(block.engram)
        for position, block in enumerate(blocks)
        if hasattr(block, "engram") and hooks.runs_its_layer(block)
    }
    found = {position: layer.layer_id for position, layer in places.items()}
    if config is None or found != {layer_id: layer_id for layer_id in config.layer_ids}:
        running = ", ".join(f"layer {layer_id} before block {position}" for position, layer_id in found.items())
        raise ValueError(
            f"the model's blocks were moved, removed or replaced after add_engram, so load_engram could not rebuild "
            f"it: it runs {running or 'no layer'}. Edit the blocks first."
        )
    if any(layer.config != config or not layer.residual for layer in places.values()):
        raise ValueError("the Engram layers must share one config and keep residual=True, as add_engram made them")
