"""`from_pretrained` and `load_engram`."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from engram.checkpoint import saved_memory
from engram.checkpoint.files import Locate, SavedTensors, read_json
from engram.checkpoint.saved_memory import ADAPTER_CONFIG, INDEX, RECORD, Record, Saved, find, holds_model, read_memory
from engram.hf import auto, base_model, hooks, layout, old_adapters, peft_config, tables, weights
from engram.hf.adding import Model, give, vacant_decoder
from engram.hf.decoder import check_fit, embedding_weight, find_model, placement
from engram.hf.model_config import LOADERS

_FOLDER_OPTIONS = ("revision", "subfolder")
_MULTIMODAL = "AutoModelForImageTextToText"
_HEADS = {"SEQ_CLS": "AutoModelForSequenceClassification", "TOKEN_CLS": "AutoModelForTokenClassification"}


def from_pretrained(folder_or_hub_id: str | os.PathLike[str], *, table: str | None = None, **kwargs: Any) -> Any:
    """Load a model with its memory, from `save_pretrained`, a `Trainer` checkpoint or `save_engram`.

    If the folder doesn't hold the base, that is loaded by its recorded name. A folder with an adapter gives a
    `PeftModel`. Otherwise the weights that trained at the save train again, and no others.

    Args:
        table: "disk" maps the tables from their files, and "host" keeps them in host memory, in their saved format.
            For a released Qwen, which then loads as transformers' own model, for its adapters, and for whole saves.
        kwargs: for the base's `from_pretrained`, such as `dtype`. `revision` and `subfolder` choose the memory's
            folder, and `is_trainable` and `adapter_name` are peft's.
    """
    if table is not None and table not in tables.PLACES:
        raise ValueError(f"table must be None or one of {list(tables.PLACES)}, but got {table!r}")
    kwargs |= {} if table is None else {"table": table}
    name, is_trainable = str(folder_or_hub_id), kwargs.pop("is_trainable", False)
    adapter_name = kwargs.pop("adapter_name", None)
    wants_report, locate = kwargs.get("output_loading_info"), base_model.locate_in(name, kwargs)
    options, has_base = kwargs | {"output_loading_info": True}, holds_model(locate, kwargs.get("variant"))
    adapter = read_json(path) if (path := find(locate, ADAPTER_CONFIG)) else None
    if has_base and adapter:
        raise ValueError(f"{name} holds both a whole model and an adapter. Save each to a folder of its own.")
    if has_base:
        model, report = _load_whole(name, locate, options)
    elif old := old_adapters.find_old(name, options, adapter is not None, adapter_name):
        base, report = _load_base(name, old.saved.record, options)
        model = old_adapters.load(base, name, old, is_trainable, options, _add_saved)
    elif adapter:
        model, report = _load_adapter(name, adapter, adapter_name or "default", is_trainable, options)
    else:
        saved = read_memory(name, locate)
        base, report = _load_base(name, saved.record, options)
        model = _add_saved(base, saved, name, options)
        _check_alone(model, name, saved.record, options)
        weights.train_as_saved(model, saved.record, "base_trainable")
        if saved.record.base_trainable and not saved.record.fingerprint:
            warnings.warn(
                f"{name} is from an earlier release, which kept no fingerprint, and other weights could train beside "
                f"its memory. They come from {saved.record.base_name}, without that training.",
                stacklevel=2,
            )
    return (model, report) if wants_report else model


def load_engram(base: Model, folder: str | os.PathLike[str]) -> Model:
    """Add the saved layers to `base`, in place, and return it. On an error it is left as it was.

    `folder` is from `save_engram`, `save_pretrained` or a `Trainer`. Only the memory is taken from it, and any base of
    the same type and sizes will do. As with `add_engram`, it becomes part of any active adapter.

    Weights keep their saved dtype, unless the base has another dtype than at the save and theirs can't hold it.
    """
    return _add_saved(base, read_memory(folder, base_model.locate_in(folder, {})), folder, {})


def _load_whole(name: str, locate: Locate, options: dict[str, Any]) -> Any:
    fields = base_model.fields_in(name, options)
    if "table" in options and RECORD not in fields and not find(locate, INDEX):
        return auto.load_whole(name, dict(options), LOADERS[_MULTIMODAL] if "vision_config" in fields else None)
    beside = read_memory(name, locate, options.get("variant")) if RECORD not in fields or find(locate, INDEX) else None
    if RECORD in fields or beside is None:
        model, report = auto.load_whole(name, dict(options))
        record = saved_memory.whole_record(fields)[1]
    else:  # `save_engram` wrote into a base's folder
        config, record = base_model.build_config(fields, name, options), beside.record
        base, report = base_model.load(name, base_model.class_of(record), config, **options)
        model = _add_saved(base, beside, name, options)
    if beside is not None and beside.record.fingerprint:
        _check_alone(model, name, beside.record._replace(base_name=name), options)
    is_saved_head = record.base_class in ("", *(each.__name__ for each in type(model).__mro__))
    for field in ("trainable", "base_trainable") if is_saved_head else ():
        weights.train_as_saved(model, record, field)
    return model, report


def _load_adapter(name: str, fields: dict[str, Any], adapter: str, is_trainable: bool, options: dict[str, Any]) -> Any:
    peft_config.require_peft()
    from peft import PeftModel

    stated, base_name = fields.get("memory_record", {}).get("base"), fields.get("base_model_name_or_path") or ""
    if stated:
        record = saved_memory.parse_record(stated)._replace(base_name=base_name)
        base, report = _load_base(name, record, options)
    elif not base_name:
        raise ValueError(f"{name} doesn't name its base. Load the base, and call PeftModel.from_pretrained.")
    else:  # a plain adapter, whose base has any memory
        own = _for_base(options) | {"revision": fields.get("revision") or "main"}
        base, report = _load_named(
            base_name, _HEADS.get(fields.get("task_type") or ""), base_model.locate_in(name, options), own
        )
    model = PeftModel.from_pretrained(base, name, adapter, is_trainable, **base_model.hub_options(options))
    if stated and stated.get("has_tokenizer"):
        hooks.find_state(model).tokenizer = base_model.tokenizer_in(name, base.config, options)
    return model, report


def _load_named(name: str, head: str | None, adapter: Locate, options: dict[str, Any]) -> Any:
    """The base of a plain adapter, whose keys tell a multimodal model from its text head."""
    if head and "table" not in options:
        return getattr(transformers, head).from_pretrained(name, **options)
    if head and head not in LOADERS:
        raise ValueError(f"table can't be used with {head}. Leave it out.")
    keys = SavedTensors.of_file(path) if (path := find(adapter, "adapter_model.safetensors")) else ()
    if any(".language_model." in key for key in keys) and RECORD not in base_model.fields_in(name, options):
        head = _MULTIMODAL
    return auto.load_whole(name, options, head and LOADERS[head])


def _load_base(name: str, record: Record, options: dict[str, Any]) -> Any:
    if not record.base_name:
        raise ValueError(f"{name} doesn't name its base. Load the base, and call load_engram(base, folder).")
    if "table" in options:
        tables.check_qwen(record.model_type, name)
    try:
        return base_model.load_by_name(record, record.base_name, **_for_base(options))
    except (ValueError, FileNotFoundError) as error:
        raise base_model.another_base(name, record, error) from error


def _for_base(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in _FOLDER_OPTIONS}


def _check_alone(model: Any, name: str, record: Record, options: Mapping[str, Any]) -> None:
    if adapters := record.fingerprint.get("adapters"):
        raise base_model.another_base(name, record, f"it had the adapter {min(adapters)!r}, which the folder lacks")
    base_model.check(model, name, record, options)


def _add_saved(model: Model, saved: Saved, folder: Any, options: Mapping[str, Any]) -> Model:
    decoder, record = vacant_decoder(model), saved.record
    try:
        check_fit(decoder, saved.config, record.base_vocab_size)
    except ValueError as error:
        raise ValueError(f"{folder} was saved from another base: {error}") from None
    model_type, blocks = decoder.model.config.model_type, len(decoder.blocks)
    if (model_type, blocks) != (record.model_type, record.blocks or blocks):
        raise ValueError(
            f"{folder} was saved from another base: {record.model_type!r} with {record.blocks} blocks, "
            f"but got {model_type!r} with {blocks}"
        )
    base = embedding_weight(decoder.model).dtype

    def dtype_for(name: str, own: torch.dtype) -> torch.dtype:
        return layout.loaded_dtype(own, record.base_dtype, base)

    devices = {each: placement(decoder.blocks[each])[0] for each in saved.config.layer_ids}
    layers = [saved_memory.build_layer(saved, each, device, dtype_for) for each, device in devices.items()]
    tokenizer = base_model.tokenizer_in(folder, find_model(model).config, options) if record.has_tokenizer else None
    give(model, decoder, layers, tokenizer)
    return model
