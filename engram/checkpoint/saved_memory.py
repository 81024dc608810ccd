"""Reading the memory of a folder from `engram.hf`, without transformers and without its base model.

A whole model has its `Record` in config.json, and the layers among its weights. So has an adapter, in its two files.
`save_engram` puts it in engram.json, which names a file of the layers by its checksum.
"""

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engram.checkpoint.files import Locate, SavedTensors, read_json
from engram.config import EngramConfig
from engram.functional.embedding import on_huge_pages
from engram.modules.layer import Engram
from engram.offload.host import to_host
from engram.offload.mapped import map_table
from engram.offload.quantizing import quantize_as_saved

INDEX, INDEX_VERSION = "engram.json", 2  # 2 adds packed tables. A folder that has none says 1.
MODEL_CONFIG, MODEL_TYPE, RECORD, RECORD_VERSION = "config.json", "engram_gate", "added_engram", 4
ADAPTER_CONFIG, ADAPTER_TYPE, ADAPTER_PART = "adapter_config.json", "ENGRAM_LORA", "lora_memory"
LAYER_KEY = re.compile(r"(?:^|\.)(\d+)\.engram\.(.+)")
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_REQUIRED = {"model_type": str, "blocks": int, "config": dict, "weights_bytes": int, "weights_sha256": str}


class Record(NamedTuple):
    """What a save states about the model. An earlier release's folder has the defaults for what it didn't state."""

    model_type: str = ""  # the base's
    blocks: int = 0
    base_vocab_size: int = 0  # which may have been resized since the memory was added
    base_dtype: str = ""
    base_name: str = ""
    base_class: str = ""
    trainable: list[str] = [""]  # noqa: RUF012 (a default)  # how the names of the memory's trained weights begin
    base_trainable: list[str] = [""]  # noqa: RUF012  # and those of all other trained weights
    has_tokenizer: bool = False
    fingerprint: dict[str, Any] = {}  # noqa: RUF012  # of a base that the folder doesn't hold


class Saved(NamedTuple):
    config: EngramConfig
    record: Record
    tensors: dict[str, Tensor]  # each layer's `state_dict`, under its id
    tables: dict[int, tuple[Path, str]]  # the file and key of each table that is neither packed nor quantised


def holds_memory(locate: Locate) -> bool:
    return RECORD in _model_fields(locate) or any(find(locate, name) for name in (INDEX, ADAPTER_CONFIG))


def holds_old_adapter(locate: Locate) -> bool:
    """Whether the adapter belongs with the engram.json beside it. Release 3 marked it; 2 had no fingerprint."""
    config, index = (read_json(path) if (path := find(locate, name)) else {} for name in (ADAPTER_CONFIG, INDEX))
    return bool(index) and "memory" not in config and ("engram_replaced" in config or "fingerprint" not in index)


def holds_model(locate: Locate, variant: str | None = None) -> bool:
    """A config is not enough: many scripts save one beside an adapter."""
    stem = "" if variant is None else f".{variant}"
    names = (
        f"model.safetensors.index{stem}.json",
        f"model{stem}.safetensors",
        "pytorch_model.bin.index.json",
        "pytorch_model.bin",
    )
    return find(locate, MODEL_CONFIG) is not None and any(find(locate, name) for name in names)


def find(locate: Locate, name: str) -> Path | None:
    try:
        return locate(name)
    except FileNotFoundError:
        return None


def base_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """The base's own config, from any model's config.json."""
    own = {key: value for key, value in fields.items() if key != RECORD}
    record = fields.get(RECORD) or {}
    if "base_model_type" in record and (fields.get("model_type") == MODEL_TYPE or "transformers_weights" in fields):
        own = {key: value for key, value in own.items() if key not in ("auto_map", "transformers_weights")}
        own |= {
            "model_type": record["base_model_type"],
            "architectures": [record["base_class"]] if "base_class" in record else None,
        }
        own |= {"auto_map": record["base_auto_map"]} if record.get("base_auto_map") else {}
    return own


def read_memory(folder: object, locate: Locate, variant: str | None = None) -> Saved:
    """Large tensors are mapped, not read."""
    fields, index = _model_fields(locate), find(locate, INDEX)
    is_whole = RECORD in fields and (index is None or holds_model(locate, variant))
    if find(locate, ADAPTER_CONFIG) and not holds_model(locate, variant) and not holds_old_adapter(locate):
        saved = _read_adapter(folder, locate)
    # A model that was built from another's config has its record, and no memory.
    elif is_whole and ((saved := _read_whole(folder, locate, fields, variant)).tensors or index is None):
        if index is not None:
            beside = read_indexed(locate)
            keys = saved.tensors.keys()
            if keys != beside.tensors.keys() or not all(saved.tensors[key].equal(beside.tensors[key]) for key in keys):
                raise ValueError(
                    f"{folder} holds two different memories, from save_pretrained and from save_engram. "
                    f"Move {INDEX} and its weights to a folder of their own."
                )
            saved = saved._replace(record=saved.record._replace(fingerprint=beside.record.fingerprint))
    elif index is not None:
        saved = read_indexed(locate)
    elif fields:
        raise FileNotFoundError(
            f"{folder} holds a model with no Engram memory on record. For Qwen's own, pass table='disk' or 'host' to "
            "from_pretrained. If release 1 of engram-gate saved it, call add_engram as before, and load the weights "
            "with load_state_dict or resume_from_checkpoint."
        )
    else:
        raise FileNotFoundError(f"folder must be one that save_engram wrote, but there is no {folder}/{INDEX}")
    if problems := find_problems(saved.config, saved.tensors):
        raise ValueError(f"the config in {folder} doesn't describe the weights there: {problems}")
    return saved


def build_layer(
    saved: Saved, layer_id: int, device: Any, dtype_for: Callable[[str, Any], Any], on_disk: bool = False
) -> Engram:
    """`dtype_for` gives a weight's dtype from its name and its saved dtype."""
    prefix = f"{layer_id}."
    tensors = {key.removeprefix(prefix): each for key, each in saved.tensors.items() if key.startswith(prefix)}
    dtype = dtype_for("projection.weight", tensors["projection.weight"].dtype)
    layer = empty_layer(saved.config, layer_id, saved.tensors, dtype)
    if on_disk:
        if layer_id not in saved.tables:
            raise ValueError("table must be 'resident' or 'host', because this one was saved quantised or packed")
        map_table(layer, *saved.tables[layer_id])
        del tensors["table.weight"]
    for name, weight in layer.named_parameters():
        weight.data = weight.data.to(dtype_for(name, tensors[name].dtype))
        weight.requires_grad_(f"{prefix}{name}.".startswith(tuple(saved.record.trainable)))
    layer.to_empty(device=device).gate.reset_parameters()  # for its buffers
    for weight in layer.table.parameters():
        on_huge_pages(weight)
    layer.load_state_dict(tensors)
    return layer


def open_saved_layer(folder: object, locate: Locate, layer_id: int, table: str, device: Any, dtype: Any) -> Engram:
    """`open_layer` for such a folder."""
    saved, fields = read_memory(folder, locate), _model_fields(locate)
    if type(layer_id) is not int or layer_id not in saved.config.layer_ids:
        raise ValueError(
            f"layer_id must be one of {list(saved.config.layer_ids)}, the blocks of {folder} that have an Engram "
            f"layer, counted from 0, but got {layer_id!r}"
        )
    if layer_id + 1 in ((fields.get("text_config") or fields).get("ple_layer_ids") or ()):  # Qwen counts from 1
        raise ValueError(f"block {layer_id} of {folder} has two layers, Qwen's and an added one. Use from_pretrained.")
    for subfolder in ("", *saved.record.fingerprint.get("adapters", ())):
        path = find(locate, os.path.join(subfolder, "adapter_model.safetensors"))
        for key in SavedTensors.of_file(path) if path else ():
            if re.search(rf"\.engram\..*\b(?!{ADAPTER_PART})(lora|ia3)_", key):
                raise ValueError(f"{folder} has an adapter inside its layers, as {key}. Merge it, and save again.")

    def dtype_for(name: str, own: torch.dtype) -> torch.dtype:
        return own if dtype is None or name == "table.weight" else dtype

    layer = build_layer(saved, layer_id, "cpu" if table == "host" else device, dtype_for, on_disk=table == "disk")
    return to_host(layer).to(device) if table == "host" else layer


def find_problems(config: EngramConfig, tensors: dict[str, Tensor]) -> str:
    """What keeps layers of `config` from taking `tensors`."""
    expected: dict[str, Tensor] = {}
    for layer_id in config.layer_ids:
        expected |= empty_layer(config, layer_id, tensors).state_dict(prefix=f"{layer_id}.")
    problems = [f"{key} is not expected" for key in tensors if key not in expected]
    for key, like in expected.items():
        if key not in tensors:
            problems.append(f"{key} is missing")
        elif tensors[key].shape != like.shape:
            problems.append(f"{key} must have shape {list(like.shape)}, but got {list(tensors[key].shape)}")
        elif like.is_floating_point() and tensors[key].dtype not in DTYPES:
            problems.append(f"{key} must be a float of 16 bits or more, but got {tensors[key].dtype}")
    return "; ".join(problems)


def weights_name(checksum: str) -> str:
    return f"engram-{checksum[:16]}.safetensors"


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


def unpack(tensors: dict[str, Tensor], config: EngramConfig) -> dict[str, Tensor]:
    """A table that is mostly zeros, as a table-only memory's is, is saved as the `rows` that are not, with `values`."""
    whole = dict(tensors)
    for layer_id in config.layer_ids:
        if f"{layer_id}.table.rows" in whole and f"{layer_id}.table.values" in whole:
            rows, values = whole.pop(f"{layer_id}.table.rows"), whole.pop(f"{layer_id}.table.values")
            count, width = Engram(config, layer_id, device="meta").table.weight.shape
            fits = rows.dtype == torch.int64 and rows.ndim == 1 and values.shape == (len(rows), width)
            if not (fits and ((rows >= 0) & (rows < count)).all()):
                raise ValueError(f"the rows saved for layer {layer_id} don't fit its table, [{count}, {width}]")
            whole[f"{layer_id}.table.weight"] = values.new_zeros(count, width).index_copy_(0, rows, values)
    return whole


def empty_layer(config: EngramConfig, layer_id: int, tensors: dict[str, Tensor], dtype: Any = None) -> Engram:
    token_map = tensors.get(f"{layer_id}.hasher.token_map")
    layer = Engram(config, layer_id, token_map=token_map, device="meta", dtype=dtype)
    return quantize_as_saved(layer, tensors, f"{layer_id}.")


def _model_fields(locate: Locate) -> dict[str, Any]:
    return read_json(path) if (path := find(locate, MODEL_CONFIG)) else {}


def check_record(record: dict[str, Any], folder: object) -> None:
    try:
        _check_version(record.get("format_version", 2), RECORD_VERSION)
        _parse(record)
    except ValueError as error:
        raise ValueError(f"{folder}/{MODEL_CONFIG}: {error}") from None


def whole_record(fields: dict[str, Any]) -> tuple[EngramConfig, Record]:
    """From a config.json that `check_record` has passed."""
    text = fields.get("text_config") or fields
    in_release_2 = {
        "model_type": base_fields(fields).get("model_type", ""),
        "blocks": text.get("num_hidden_layers") or text.get("n_layer") or 0,
        "base_dtype": f"torch.{fields.get('dtype')}",
    } | ({"base_vocab_size": text["vocab_size"]} if "vocab_size" in text else {})
    return _parse(in_release_2 | fields[RECORD])


def _read_adapter(folder: object, locate: Locate) -> Saved:
    fields = read_json(locate(ADAPTER_CONFIG))
    if fields.get("peft_type") != ADAPTER_TYPE:
        raise FileNotFoundError(f"{folder} holds an adapter with no Engram memory. Its base may have one.")
    config, stated = EngramConfig.from_dict(fields.get("memory", {})), fields.get("memory_record", {})
    trainable = [f"{i}.table." for i in config.layer_ids] if stated.get("table_only") else [""]
    path, keys = locate("adapter_model.safetensors"), {}
    # A base's own weight comes first, so that its copy in `modules_to_save` replaces it.
    for key in sorted(SavedTensors.of_file(path), key=lambda key: ".original_module." not in key):
        name = re.sub(rf"\b({ADAPTER_PART}|original_module|base_layer)\.", "", key)
        if (match := LAYER_KEY.search(name)) and "lora_" not in name:
            keys[".".join(match.groups())] = key
    tensors = {name: _mapped(path, [key])[key] for name, key in keys.items()}
    tables = {i: (path, keys[f"{i}.table.weight"]) for i in config.layer_ids if f"{i}.table.weight" in keys}
    return Saved(config, parse_record(stated.get("base", {}))._replace(trainable=trainable), tensors, tables)


def _read_whole(folder: object, locate: Locate, fields: dict[str, Any], variant: str | None) -> Saved:
    check_record(fields[RECORD], folder)
    config, record = whole_record(fields)
    files = SavedTensors.of_weights(folder, locate, variant)
    keys = {".".join(match.groups()): match.string for match in map(LAYER_KEY.search, files) if match}
    tensors = {name: _mapped(files[key].path, [key])[key] for name, key in keys.items()}
    tables = {i: (files.path, keys[f"{i}.table.weight"]) for i in config.layer_ids if f"{i}.table.weight" in keys}
    return Saved(config, record, tensors, tables)


def read_indexed(locate: Locate) -> Saved:
    """Takes no lock, since the folder may be read-only. If a save removes the weights meanwhile, it starts again."""
    index = locate(INDEX)
    while True:
        with index.open("rb") as file:  # while it is open, no later index can get its inode
            try:
                return _read_save(index, locate)
            except (OSError, RuntimeError):  # the second is torch's, for a file that it can't map
                if os.path.samestat(os.fstat(file.fileno()), index.stat()):
                    raise


def _read_save(index: Path, locate: Locate) -> Saved:
    fields = read_json(index)
    try:
        _check_version(fields.get("format_version"), INDEX_VERSION)
        _check_types(fields, _REQUIRED)
        if not re.fullmatch("[0-9a-f]{64}", fields["weights_sha256"]):
            raise ValueError(f"weights_sha256 must be 64 hex digits, but got {fields['weights_sha256']!r}")
        config, record = _parse(fields)
    except ValueError as error:
        raise ValueError(f"{index}: {error}") from None
    weights = locate(weights_name(fields["weights_sha256"]))
    if (size := weights.stat().st_size) < fields["weights_bytes"]:
        raise ValueError(f"{weights} is truncated: it has {size} of {fields['weights_bytes']} bytes")
    if sha256(weights) != fields["weights_sha256"]:
        raise ValueError(f"{weights} is damaged: its checksum is not the one in {INDEX}")
    tensors = _mapped(weights)
    tables = {i: (weights, f"{i}.table.weight") for i in config.layer_ids if f"{i}.table.weight" in tensors}
    return Saved(config, record, unpack(tensors, config), tables)


def _mapped(path: Path, keys: list[str] | None = None) -> dict[str, Tensor]:
    from safetensors import safe_open  # only an extra brings it

    with safe_open(path, "pt") as file:
        return {key: file.get_tensor(key) for key in keys or file.keys()}


def _parse(fields: dict[str, Any]) -> tuple[EngramConfig, Record]:
    config = EngramConfig.from_dict(fields.get("config", {}))
    record = Record(base_vocab_size=config.vocab_size)
    # Release 2's three flags.
    if fields.get("base_frozen"):
        record = record._replace(base_trainable=[])
    if fields.get("table_only") or fields.get("memory_frozen"):
        record = record._replace(trainable=[f"{i}.table." for i in config.layer_ids if fields.get("table_only")])
    return config, parse_record(fields, record)


def parse_record(fields: dict[str, Any], defaults: Record = Record()) -> Record:  # noqa: B008
    stated = {key: fields[key] for key in Record._fields if key in fields}
    _check_types(stated, {key: type(getattr(defaults, key)) for key in stated})
    return defaults._replace(**stated)


def _check_version(version: Any, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"format_version must be a positive int, but got {version!r}")
    if version > newest:
        raise ValueError(f"format_version {version} is newer than this release's {newest}. Upgrade engram-gate.")


def _check_types(fields: dict[str, Any], types: dict[str, type]) -> None:
    for key, kind in types.items():
        if type(fields.get(key)) is not kind:
            raise ValueError(f"{key} must be of type {kind.__name__}, but got {fields.get(key)!r}")
