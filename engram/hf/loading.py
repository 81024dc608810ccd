"""`from_pretrained` and `load_engram`."""

import functools
import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import AutoTokenizer

from engram.checkpoint.saved_memory import Record, Saved, build_layer, find, holds_model, read_memory
from engram.hf import adapters, base_model, hooks, model_class, weights
from engram.hf.adding import Model, vacant_decoder
from engram.hf.decoder import check_fit, embedding_weight, find_model, placement

_FOLDER_OPTIONS = ("revision", "subfolder")


def from_pretrained(folder_or_hub_id: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Load a model with its memory, from `save_pretrained`, a `Trainer` checkpoint or `save_engram`.

    If the folder doesn't hold the base, that is loaded by its recorded name, and must be what it was at the save.
    A folder with an adapter gives a `PeftModel`.

    Args:
        kwargs: for the base's `from_pretrained`, such as `dtype`. `revision` and `subfolder` choose the memory's
            folder, and `is_trainable` is peft's.
    """
    is_trainable, locate = kwargs.pop("is_trainable", False), adapters.locate_in(folder_or_hub_id, kwargs)
    name, saved = str(folder_or_hub_id), read_memory(folder_or_hub_id, locate, kwargs.get("variant"))
    record, place = saved.record, _hub_options(kwargs)
    has_base = holds_model(locate, kwargs.get("variant"))
    if has_base and not (record.fingerprint and find(locate, adapters.CONFIG)):
        config = kwargs.pop("config", None)
        fields = base_model.named_fields(name, **place) if config is None else base_model.base_fields(config.to_dict())
        return load_whole(name, saved, base_model.class_of(record), fields, kwargs)
    options = {key: value for key, value in kwargs.items() if key not in _FOLDER_OPTIONS}
    if has_base:
        raise ValueError(f"{name} holds both a whole model and an adapter. Save each to a folder of its own.")
    if not record.base_name:
        raise ValueError(f"{name} doesn't name its base. Load the base, and call load_engram(base, folder).")
    try:
        adapter = adapters.check_saved(locate, record)
        loaded = base_model.load_by_name(record, record.base_name, **options)
    except (ValueError, FileNotFoundError) as error:
        raise _another_base(name, record, error) from error
    model = base = add_saved(loaded[0] if isinstance(loaded, tuple) else loaded, saved, name, place)
    if adapter is not None:
        from peft import PeftModel

        subfolder = os.path.join(place.pop("subfolder", ""), adapter[1]).rstrip("/") or None
        model = PeftModel.from_pretrained(base, name, adapter[0], is_trainable, **place, subfolder=subfolder)
    if adapter is None or (is_trainable and record.fingerprint):
        weights.train_as_saved(model, record, "base_trainable")
    if record.fingerprint:
        _check_base(base, name, record, options)
    elif adapter is None and record.base_trainable:
        warnings.warn(
            f"{name} is from an earlier release, which kept no fingerprint, and other weights could train beside its "
            f"memory. They come from {record.base_name}, without that training.",
            stacklevel=2,
        )
    return (model, *loaded[1:]) if isinstance(loaded, tuple) else model


def load_whole(name: str, saved: Saved, kind: Any, fields: dict[str, Any], options: dict[str, Any]) -> Any:
    loaded = base_model.load(name, kind, base_model.build_config(fields, name, options), **options)
    model = add_saved(loaded[0] if isinstance(loaded, tuple) else loaded, saved, name, options)
    if saved.record.base_class in [each.__name__ for each in type(model).__mro__]:  # another head has other weights
        if saved.record.fingerprint:  # `save_engram` wrote here too
            adapters.check_saved(adapters.locate_in(name, options), saved.record)
            _check_base(model, name, saved.record._replace(base_name=name), options)
        weights.train_as_saved(model, saved.record, "base_trainable")
    return loaded


def load_engram(base: Model, folder: str | os.PathLike[str]) -> Model:
    """Add the saved layers to `base`, in place, and return it. On an error it is left as it was.

    `folder` is from `save_engram`, `save_pretrained` or a `Trainer`. Only the memory is taken from it, and any base of
    the same type and sizes will do.

    Weights keep their saved dtype, unless the base has another dtype than at the save and theirs can't hold it.
    """
    return add_saved(base, read_memory(folder, adapters.locate_in(folder, {})), folder, {})


def add_saved(model: Model, saved: Saved, folder: Any, options: Mapping[str, Any]) -> Model:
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
    layers, same_dtype = [], record.base_dtype == str(embedding_weight(decoder.model).dtype)
    for layer_id in saved.config.layer_ids:
        device, dtype = placement(decoder.blocks[layer_id])
        holds_both = functools.partial(_holding, None if same_dtype else dtype)
        layers.append(build_layer(saved, layer_id, device, holds_both))
    hooks.attach(decoder, layers, _tokenizer(model, folder, options) if record.has_tokenizer else None)
    model_class.adopt(decoder.model)
    return model


def _holding(other: torch.dtype | None, name: str, own: torch.dtype) -> torch.dtype:
    return torch.promote_types(own, other or own)


def _check_base(base: Any, name: str, record: Record, options: Mapping[str, Any]) -> None:
    found = base_model.differing(base, record)
    if found and options.keys() & {"dtype", "torch_dtype", "quantization_config"}:  # these lose the exact values
        hub = {key: options[key] for key in (*base_model.HUB_OPTIONS, "trust_remote_code") if key in options}
        if "quantization_config" in record.fingerprint["options"]:  # only the same quantisation gives the same codes
            found &= base_model.differing(base_model.load_by_name(record, record.base_name, **hub), record, True)
        else:
            found &= base_model.differing_in_files(record, record.base_name, **hub)
    if found:
        raise _another_base(name, record, f"{len(found)} weights differ, such as {min(found)}")


def _tokenizer(model: nn.Module, folder: Any, options: Mapping[str, Any]) -> Any:
    """Only so that the next save has it too. The memory doesn't need it, so a folder that has lost it still loads."""
    try:
        config, trust = find_model(model).config, bool(options.get("trust_remote_code"))
        if find(adapters.locate_in(folder, options), "tokenizer_config.json"):
            return AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=trust, **_hub_options(options)
            )
    except ValueError:  # it has code of its own
        pass
    return None


def _hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in (*base_model.HUB_OPTIONS, *_FOLDER_OPTIONS) if options.get(key)}


def _another_base(name: str, record: Record, cause: object) -> ValueError:
    return ValueError(
        f"{name} was saved from another base than {record.base_name} loads now: {cause}. Load the right base, "
        "or another on purpose, and call load_engram(base, folder)."
    )
