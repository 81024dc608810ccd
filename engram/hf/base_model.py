"""The base of a save: its fingerprint, loading it by name, and telling whether that gave the same one."""

import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module, resolve_trust_remote_code
from transformers.utils import cached_file, extract_commit_hash

from engram.checkpoint.files import Locate, locator_for
from engram.checkpoint.saved_memory import DTYPES, LAYER_KEY, MODEL_CONFIG, Record, base_fields, find
from engram.hf import qwen_table, tables, weights
from engram.hf.decoder import find_model

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token")
_NOT_THE_MODELS = ("transformers_version", "dtype", "use_cache", "distributed_config")  # `Trainer` sets `use_cache`
_PIECE = 1 << 17  # values, so that a cast stays in the cache


def hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that choose a folder's files."""
    return {key: options[key] for key in (*HUB_OPTIONS, "revision", "subfolder") if options.get(key)}


def locate_in(name: Any, options: Mapping[str, Any]) -> Locate:
    """The files of a folder or a Hub id."""
    chosen = hub_options(options)
    subfolder, locate = chosen.pop("subfolder", ""), locator_for(name, **chosen)
    return lambda file: locate(os.path.normpath(os.path.join(subfolder, file)))


def fields_in(name: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Of its config.json."""
    return PreTrainedConfig.get_config_dict(name, **hub_options(options))[0]


def tokenizer_in(name: Any, config: PreTrainedConfig, options: Mapping[str, Any]) -> Any:
    """Only so that the next save has it too. The memory doesn't need it, so a folder that has lost it still loads."""
    try:
        if find(locate_in(name, options), "tokenizer_config.json"):
            trust = bool(options.get("trust_remote_code"))
            return AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=trust, **hub_options(options))
    except ValueError:  # it has code of its own
        pass
    return None


def identify(base: PreTrainedModel, name: str) -> dict[str, Any]:
    """How to load the base as it is now, from `name`."""
    config = {
        key: value for key, value in base_fields(base.config.to_diff_dict()).items() if key not in _NOT_THE_MODELS
    }
    options = {"attn_implementation": "eager"} if base.config._attn_implementation == "eager" else {}
    if place := qwen_table.place_of_tables(base):
        options["table"] = place
    try:
        named = named_fields(name, local_files_only=True)
        if commit := extract_commit_hash(cached_file(name, MODEL_CONFIG, local_files_only=True), None):
            options["revision"] = commit
    except (OSError, ValueError):
        named = {}
    if config.get("quantization_config") and not named.get("quantization_config"):
        options["quantization_config"] = config.pop("quantization_config")
    return {"options": options, "config": config, "named_config": _of_config(named)}


def fingerprint(model: nn.Module, name: str) -> dict[str, Any]:
    """`identify`, with a checksum of each weight, and the names of any adapters. All ranks must call it."""
    base = find_model(model)
    state = base.state_dict(keep_vars=True)
    # ZeRO-3 gathers no frozen weight.
    keys, known = {name: key for name, key in weights.base_keys(state).items() if state[key].numel()}, {}
    for key in keys.values():
        if state[key] not in known:  # tied weights are read once
            known[state[key]] = checksum(weights.whole(state[key], base, key))
    checksums = {name: known[state[key]] for name, key in keys.items()}
    adapters = dict.fromkeys(getattr(base, "peft_config", ()), "")
    return identify(base, name) | {"weights": checksums, "adapters": adapters}


def checksum(tensor: Tensor, dtype: torch.dtype | None = None) -> str:
    """Of the values in `dtype`. CRC-32 finds an accident as well as a cryptographic hash does, and faster."""
    values, crc = tensor if type(tensor) is Tensor else tensor.dequantize(), 0  # torchao's are subclasses
    for piece in values.flatten().split(_PIECE):
        crc = zlib.crc32(piece.to(dtype or piece.dtype).view(torch.uint8).numpy().data, crc)
    return f"{str(dtype or tensor.dtype).removeprefix('torch.')} {crc:08x}"


def named_fields(name: str, **options: Any) -> dict[str, Any]:
    """The config of the base that `name` holds."""
    fields = base_fields(fields_in(name, options))
    fields.pop("_commit_hash", None)  # which some versions of transformers add
    return fields


def build_config(fields: dict[str, Any], name: str, options: Mapping[str, Any]) -> PreTrainedConfig:
    has_code = "AutoConfig" in fields.get("auto_map", {})
    if fields.get("model_type") in CONFIG_MAPPING and not (has_code and options.get("trust_remote_code")):
        return CONFIG_MAPPING[fields["model_type"]].from_dict(json.loads(json.dumps(fields)))
    if not has_code:
        raise ValueError(f"{name} is of model_type {fields.get('model_type')!r}, which this transformers doesn't know")
    resolve_trust_remote_code(options.get("trust_remote_code"), name, False, True)
    kind: Any = get_class_from_dynamic_module(fields["auto_map"]["AutoConfig"], name, **options)
    kind.register_for_auto_class()
    return kind.from_dict(fields)


def with_options(config: PreTrainedConfig, options: dict[str, Any]) -> PreTrainedConfig:
    """Move those that name a field into it. transformers does this only to a config that it reads itself."""
    for key in [key for key in options if hasattr(config, key) and "dtype" not in key and "quantization" not in key]:
        setattr(config, key, options.pop(key))
    return config


def load(name: str, kind: Any, config: PreTrainedConfig, **options: Any) -> Any:
    """The base alone, with no report of a memory's tensors, if the folder has any."""
    place = options.pop("table", None)
    with_options(config, options)
    has_code = options.get("trust_remote_code") and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if issubclass(kind, PreTrainedModel) and (has_code or not type(config).__module__.startswith("transformers.")):
        kind = transformers.AutoModelForCausalLM  # what is on record is only the parent of its class
    if not issubclass(kind, PreTrainedModel):
        return tables.load(kind, name, locate_in(name, options), config, place, **options)
    ignored = [*(kind._keys_to_ignore_on_load_unexpected or ()), LAYER_KEY.pattern]
    quiet: Any = type(kind.__name__, (kind,), {"__module__": kind.__module__})
    quiet._keys_to_ignore_on_load_unexpected = ignored
    loaded = tables.load(quiet, name, locate_in(name, options), config, place, **options)
    if type(model := loaded[0] if isinstance(loaded, tuple) else loaded) is quiet:
        model.__class__ = kind
    return loaded


def class_of(record: Record) -> Any:
    return getattr(transformers, record.base_class, transformers.AutoModelForCausalLM)


def load_by_name(record: Record, name: str, **options: Any) -> Any:
    """As it was loaded for the save, but for `options`."""
    stated = record.fingerprint
    if stated:
        as_saved = {"dtype": getattr(torch, record.base_dtype.removeprefix("torch."))} | stated["options"]
        options = as_saved | {"dtype" if key == "torch_dtype" else key: value for key, value in options.items()}
    fields = named_fields(name, **{key: options[key] for key in (*HUB_OPTIONS, "revision") if key in options})
    if not fields:
        raise FileNotFoundError(f"{name} holds no model")
    as_version_3 = fields | {"_commit_hash": stated.get("options", {}).get("revision")}  # it kept that in the checksum
    if stated.get("named_config") not in (None, _of_config(fields), _of_config(as_version_3)):
        raise ValueError(f"its {MODEL_CONFIG} has changed")
    if stated:  # the fingerprint then names such weights, or an adapter holds them
        options["ignore_mismatched_sizes"] = True
    config = options.pop("config", None) or build_config(stated.get("config", fields), name, options)
    return load(name, class_of(record), config, **options)


def check(model: nn.Module, folder: str, record: Record, options: Mapping[str, Any]) -> None:
    """Refuse a base that was loaded with `options`, unless it has the fingerprint's weights, or there is none."""
    found = differing(find_model(model), record) if record.fingerprint else set()
    if found and options.keys() & {"dtype", "torch_dtype", "quantization_config"}:  # these lose the exact values
        hub = {key: options[key] for key in (*HUB_OPTIONS, "trust_remote_code") if key in options}
        if "quantization_config" in record.fingerprint["options"]:  # only the same quantisation gives the same codes
            found &= differing(load_by_name(record, record.base_name, **hub), record, True)
        else:
            found &= differing_in_files(record, record.base_name, **hub)
    if found:
        raise another_base(folder, record, f"{len(found)} weights differ, such as {min(found)}")


def another_base(folder: str, record: Record, cause: object) -> ValueError:
    return ValueError(
        f"{folder} was saved from another base than {record.base_name} loads now: {cause}. Load the right base, "
        "or another on purpose, and call load_engram(base, folder)."
    )


def differing(base: PreTrainedModel, record: Record, only_shared: bool = False) -> set[str]:
    """The names of the weights that are not the fingerprint's, once they are rounded to its dtypes."""
    stated, state = record.fingerprint["weights"], base.state_dict(keep_vars=True)
    keys, matched = weights.base_keys(state), set()
    found = set() if only_shared or not stated else stated.keys() ^ keys.keys()
    for name in stated.keys() & keys.keys():
        tensor, dtype = state[keys[name]], getattr(torch, stated[name].split()[0])
        is_float = dtype in DTYPES and tensor.dtype in DTYPES
        if (id(tensor), stated[name]) in matched or (only_shared and (dtype in DTYPES) != (tensor.dtype in DTYPES)):
            continue
        if checksum(weights.whole(tensor, base, keys[name]), dtype if is_float else None) == stated[name]:
            matched.add((id(tensor), stated[name]))
        else:
            found.add(name)
    return found


def differing_in_files(record: Record, name: str, **options: Any) -> set[str]:
    """The same for what `name` loads when it is not quantised. In the files' own dtype it is only mapped."""
    only_shared = bool(record.fingerprint["adapters"]) or "quantization_config" in record.fingerprint["options"]
    options |= {"quantization_config": None} | ({"table": "disk"} if "table" in record.fingerprint["options"] else {})
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):  # weights that the files lack are drawn
        base = load_by_name(record, name, **options, dtype="auto")
        found = differing(base, record, only_shared)
        if found and str(base.dtype) != record.base_dtype:  # files of several dtypes were rounded to one
            found &= differing(load_by_name(record, name, **options), record, only_shared)
    return found


def _of_config(fields: dict[str, Any]) -> str | None:
    text = json.dumps({key: value for key, value in fields.items() if key not in _NOT_THE_MODELS}, sort_keys=True)
    return f"{zlib.crc32(text.encode()):08x}" if fields else None
