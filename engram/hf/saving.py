"""`save_engram`, and what every kind of save checks and states."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from engram.checkpoint.saved_memory import ADAPTER_CONFIG, LAYER_KEY, Record, find_problems, holds_model
from engram.dispatch.routing import is_dtensor
from engram.hf import base_model, hooks, weights
from engram.hf.decoder import embedding_weight, find_blocks, find_model
from engram.hf.folder import has_tokenizer, write_folder
from engram.modules.layer import Engram
from engram.offload.mapped import MappedTable

State = Mapping[str, Tensor] | None  # a model's `state_dict`, if someone has gathered it


def save_engram(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write what `add_engram` added, and a fingerprint of the base. An interrupted save leaves the last one whole.

    It warns if the base is no longer what its name loads. If the model is sharded, call it on every rank.
    """
    path, layers = Path(folder), weights.find_layers(model)
    if not hooks.is_watched(find_model(model)) or not layers:
        raise ValueError("model must have layers from add_engram, but has none. A fused model uses save_pretrained.")
    if (path / ADAPTER_CONFIG).exists():
        raise ValueError(f"folder must hold no adapter, which a load would take instead, but {folder} does")
    check_layers(model, None, layers, allow_adapters=False)
    record, tensors = describe(model, layers), dict[str, Tensor]()
    if path.is_dir() and holds_model(base_model.locate_in(path, {})):  # transformers would take the base from here too
        record = record._replace(base_name=str(path.absolute()))
    for layer in layers:
        tensors |= {
            f"{layer.layer_id}.{key}": weights.whole(each, layer, key) for key, each in layer.state_dict().items()
        }
    record = record._replace(fingerprint=base_model.fingerprint(model, record.base_name))
    write_folder(path, layers[0].config, record, tensors, hooks.find_state(model).tokenizer)
    if (
        record.base_name
        and not (dist.is_initialized() and dist.get_rank())
        and (problem := _base_problem(model, record))
    ):
        warnings.warn(
            f"the base is not what {record.base_name} loads ({problem}), so from_pretrained will refuse {folder}. "
            "To keep the base as it is now, call model.save_pretrained.",
            stacklevel=2,
        )


def _base_problem(model: nn.Module, record: Record) -> str:
    if adapters := record.fingerprint["adapters"]:
        return f"it has the adapter {min(adapters)!r}"
    if record.fingerprint["config"].get("quantization_config"):  # such files load only onto a device
        return ""
    try:
        trust = type(find_model(model)).is_remote_code()  # it is running already
        found = base_model.differing_in_files(record, record.base_name, local_files_only=True, trust_remote_code=trust)
    except Exception as error:  # whatever keeps it from loading; the save itself is done
        return str(error)
    return f"{len(found)} weights differ, such as {min(found)}" if found else ""


def save_tokenizer(tokenizer: Any, folder: Path, **options: Any) -> None:
    if tokenizer is not None and not has_tokenizer(folder):
        tokenizer.save_pretrained(os.fspath(folder), **options)


def describe(model: nn.Module, layers: list[Engram]) -> Record:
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
        **weights.what_trains(model, layers),
    )


def tensors_of(model: nn.Module, state_dict: State, layers: list[Engram], own_only: bool = True) -> dict[str, Tensor]:
    """Each layer's `state_dict`, under its id. `own_only` leaves out what an adapter has put inside."""
    tensors: dict[str, Tensor] = {}
    for layer in layers:
        state = weights.state_of(layer, model, state_dict)
        keys = weights.own_keys(state) if own_only else {key: key for key in state}
        tensors |= {f"{layer.layer_id}.{name}": state[key] for name, key in keys.items()}
    return tensors


def check_whole(model: Any, state_dict: State, is_distributed: bool) -> dict[str, Tensor]:
    """`check_layers`, for a model's own save."""
    if hasattr(model, "peft_config"):
        raise ValueError("the model holds peft's layers, so it could not be loaded. Save the PeftModel, or merge it.")
    tensors = check_layers(model, state_dict, weights.find_layers(model), allow_adapters=False)
    if state_dict is not None and sum(map(bool, map(LAYER_KEY.search, state_dict))) < len(tensors):
        raise ValueError("state_dict must hold all of the Engram memory, or the folder could not be loaded")
    gathers = getattr(model.config, "distributed_config", None) is not None
    if is_distributed or (any(map(is_dtensor, tensors.values())) and not gathers):
        raise ValueError("a sharded Engram memory can't be saved so. Pass a gathered state_dict, or call save_engram.")
    return tensors


def check_layers(model: nn.Module, state_dict: State, layers: list[Engram], allow_adapters: bool = True) -> Any:
    """Refuse layers that a load could not rebuild. Returns their `tensors_of`."""
    _check_blocks(find_blocks(find_model(model))[1], layers)
    for layer in layers:
        if isinstance(layer.table, MappedTable):
            raise ValueError(
                f"layer {layer.layer_id}'s table is mapped from {layer.table.path}, so a save would lack it. "
                "Save the model before map_table, or open it with table='host'."
            )
    tensors = tensors_of(model, state_dict, layers, allow_adapters)
    # The layers were built with their maps, whose values may be out of reach here.
    maps = {key: each.new_zeros(each.shape, device="cpu") for key, each in tensors.items() if "token_map" in key}
    if problems := find_problems(layers[0].config, tensors | maps):
        raise ValueError(f"the Engram layers were changed, and load_engram could not rebuild them: {problems}")
    return tensors


def _check_blocks(blocks: nn.ModuleList, layers: list[Engram]) -> None:
    """A load puts each layer before the block of its id, so that must be where it runs now."""
    found = {
        position: layer.layer_id
        for position, block in enumerate(blocks)
        if hasattr(block, "engram") and hooks.runs_its_layer(block)
        for layer in block.get_submodule("engram").modules()
        if layer in layers
    }
    if not layers or found != {layer_id: layer_id for layer_id in layers[0].config.layer_ids}:
        running = ", ".join(f"layer {layer_id} before block {position}" for position, layer_id in found.items())
        raise ValueError(
            f"the model's blocks were moved, removed or replaced after add_engram, so load_engram could not rebuild "
            f"it: it runs {running or 'no layer'}. Edit the blocks first."
        )
    if any(layer.config != layers[0].config or not layer.residual for layer in layers):
        raise ValueError("the Engram layers must share one config and keep residual=True, as add_engram made them")
