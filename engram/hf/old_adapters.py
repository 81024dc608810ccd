"""Opens the adapter folders of releases 2 and 3, which kept the memory in `save_engram`'s files beside peft's."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from engram.checkpoint.files import read_json
from engram.checkpoint.saved_memory import ADAPTER_CONFIG, INDEX, Saved, find, holds_old_adapter, read_indexed
from engram.hf import base_model, hooks, peft_config, weights

# Release 3 replaced two of the config's fields, so that peft refused it, and tied it to the memory by a checksum.
_REPLACED, _CHECKSUM = "engram_replaced", "engram_checksum"


class Old(NamedTuple):
    saved: Saved
    name: str
    subfolder: str
    fields: dict[str, Any]  # of the adapter's config, as peft wrote them


def find_old(folder: str, options: dict[str, Any], has_adapter: bool, chosen: str | None) -> Old | None:
    """By default the adapter that was active. One that a later save wrote at the folder's top stands alone."""
    locate = base_model.locate_in(folder, options)
    if not find(locate, INDEX) or (has_adapter and not holds_old_adapter(locate)):
        return None
    saved = read_indexed(locate)
    active = saved.record.fingerprint.get("adapters", {"default": None})
    for name in [chosen] if chosen else active if len(active) == 1 else ():
        for subfolder in (name, ""):
            found = read_json(path) if (path := find(locate, os.path.join(subfolder, ADAPTER_CONFIG))) else None
            if (
                found
                and (name in active or subfolder or name == "default")
                and found.get(_CHECKSUM) == active.get(name)
            ):
                left_out = ("peft_type", "modules_to_save") if _REPLACED in found else ()
                own = {key: value for key, value in found.items() if "engram" not in key and key not in left_out}
                return Old(saved, name, subfolder, own | found.get(_REPLACED, {}))
    if has_adapter or chosen:
        raise ValueError(f"{folder} doesn't hold the adapter {chosen or list(active)} as it was saved with its memory")
    return None


def load(base: Any, folder: str, old: Old, is_trainable: bool, options: dict[str, Any], add: Callable[..., Any]) -> Any:
    """A memory that trained was the adapter's, as it is now. Any other stays the base's."""
    peft_config.require_peft()
    from peft import PeftConfig, PeftModel, load_peft_weights

    config, record, place = PeftConfig.from_peft_type(**old.fields), old.saved.record, base_model.hub_options(options)
    place["subfolder"] = os.path.join(place.get("subfolder", ""), old.subfolder).rstrip("/") or None
    reaches_inside = any(".engram." in key for key in load_peft_weights(folder, "cpu", **place))
    is_lora = config.peft_type == "LORA"
    is_the_adapters = is_lora and bool(record.trainable) and not reaches_inside
    if not is_the_adapters:
        add(base, old.saved, folder, options)
        hooks.find_state(base).is_named = not is_lora  # only LoRA can carry it, so another's save is refused below
    model: Any = PeftModel.from_pretrained(base, folder, old.name, is_trainable, config, **place)
    if is_the_adapters:
        add(model, old.saved, folder, options)
    base_model.check(model, folder, record, options)
    weights.train_as_saved(model, record if is_trainable else record._replace(trainable=[]), "trainable")
    if not is_lora:
        hooks.find_state(base).is_named = False
        model.save_pretrained = functools.partial(_refuse_save, old.fields["peft_type"])
    return model


def _refuse_save(method: str, *args: Any, **kwargs: Any) -> None:
    raise ValueError(f"a save of {method} would lack the Engram memory. Call merge_and_unload, and save that.")
