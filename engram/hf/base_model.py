"""The base of a save: its fingerprint, loading it by name, and telling whether that gave the same one."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module, resolve_trust_remote_code
from transformers.utils import cached_file, extract_commit_hash

from engram.checkpoint.saved_memory import DTYPES, LAYER_KEY, MODEL_CONFIG, Record, base_fields
from engram.hf import weights
from engram.hf.decoder import find_model

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token")
_NOT_THE_MODELS = ("transformers_version", "dtype", "use_cache", "distributed_config")  # `Trainer` sets `use_cache`


def fingerprint(model: nn.Module, name: str, state_dict: Mapping[str, Tensor] | None) -> dict[str, Any]:
    """Of the base as it is now, and how to load it so. Without a gathered `state_dict`, all ranks must call it."""
    base = find_model(model)
    config = {key: value for key, value in base.config.to_diff_dict().items() if key not in _NOT_THE_MODELS}
    options = {"attn_implementation": "eager"} if base.config._attn_implementation == "eager" else {}
    try:
        named = named_fields(name, local_files_only=True)
        if commit := extract_commit_hash(cached_file(name, MODEL_CONFIG, local_files_only=True), None):
            options["revision"] = commit
    except (OSError, ValueError):
        named = {}
    if config.get("quantization_config") and not named.get("quantization_config"):
        options["quantization_config"] = config.pop("quantization_config")
    state = weights.state_of(base, model, state_dict)
    checksums = {
        name: checksum(weights.whole(state[key], base, key))
        for name, key in weights.base_keys(state).items()
        if state[key].numel()  # ZeRO-3 gathers no frozen weight
    }
    return {"options": options, "config": config, "named_config": _of_config(named), "weights": checksums}


def checksum(tensor: Tensor) -> str:
    """CRC-32 finds an accident as surely as a cryptographic hash, at several times its speed."""
    values = tensor if type(tensor) is Tensor else tensor.dequantize().contiguous()  # as torchao's are not
    kind = str(tensor.dtype).removeprefix("torch.")
    return f"{kind} {zlib.crc32(values.flatten().view(torch.uint8).numpy().data):08x}"


def named_fields(name: str, **options: Any) -> dict[str, Any]:
    """The config of the base that `name` holds."""
    return base_fields(PreTrainedConfig.get_config_dict(name, **options)[0])


def build_config(fields: dict[str, Any], name: str, options: Mapping[str, Any]) -> PreTrainedConfig:
    if fields.get("model_type") in CONFIG_MAPPING:
        return CONFIG_MAPPING[fields["model_type"]].from_dict(json.loads(json.dumps(fields)))
    if "AutoConfig" not in fields.get("auto_map", {}):
        raise ValueError(f"{name} is of model_type {fields.get('model_type')!r}, which this transformers doesn't know")
    resolve_trust_remote_code(options.get("trust_remote_code"), name, False, True)
    kind: Any = get_class_from_dynamic_module(fields["auto_map"]["AutoConfig"], name, **options)
    kind.register_for_auto_class()
    return kind.from_dict(fields)


def load(name: str, kind: Any, config: PreTrainedConfig, **options: Any) -> Any:
    """What `kind.from_pretrained` gives, with no report of a memory's tensors, if the folder has any."""
    for key in [key for key in options if hasattr(config, key) and "dtype" not in key and "quantization" not in key]:
        setattr(config, key, options.pop(key))  # transformers does this only to a config that it reads itself
    if not issubclass(kind, PreTrainedModel):
        return kind.from_pretrained(name, config=config, **options)
    ignored = [*(kind._keys_to_ignore_on_load_unexpected or ()), LAYER_KEY.pattern]
    quiet: Any = type(kind.__name__, (kind,), {"__module__": kind.__module__})
    quiet._keys_to_ignore_on_load_unexpected = ignored
    loaded = quiet.from_pretrained(name, config=config, **options)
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
    if stated.get("named_config") not in (None, _of_config(fields)):
        raise ValueError(f"its {MODEL_CONFIG} has changed")
    if stated:  # the fingerprint then names such weights
        options["ignore_mismatched_sizes"] = True
    return load(name, class_of(record), build_config(stated.get("config", fields), name, options), **options)


def differing(base: PreTrainedModel, record: Record, only_shared: bool = False) -> set[str]:
    """The names of the weights that are not the fingerprint's, once they are rounded to its dtypes."""
    stated, state = record.fingerprint["weights"], base.state_dict()
    keys = weights.base_keys(state)
    found = set() if only_shared or not stated else stated.keys() ^ keys.keys()
    for name in stated.keys() & keys.keys():
        tensor, dtype = weights.whole(state[keys[name]], base, keys[name]), getattr(torch, stated[name].split()[0])
        is_float = dtype in DTYPES and tensor.dtype in DTYPES
        if (is_float or not only_shared) and checksum(tensor.to(dtype) if is_float else tensor) != stated[name]:
            found.add(name)
    return found


def differing_in_files(record: Record, name: str, **options: Any) -> set[str]:
    """The same for what `name` loads when it is not quantised. In the files' own dtype it is only mapped."""
    only_shared = bool(record.fingerprint["adapters"]) or "quantization_config" in record.fingerprint["options"]
    options |= {"quantization_config": None}
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):  # weights that the files lack are drawn
        base = load_by_name(record, name, **options, dtype="auto")
        found = differing(base, record, only_shared)
        if found and str(base.dtype) != record.base_dtype:  # files of several dtypes were rounded to one
            found &= differing(load_by_name(record, name, **options), record, only_shared)
    return found


def _of_config(fields: dict[str, Any]) -> str | None:
    text = json.dumps({key: value for key, value in fields.items() if key not in _NOT_THE_MODELS}, sort_keys=True)
    return f"{zlib.crc32(text.encode()):08x}" if fields else None
