"""A model with a memory, and its config, become subclasses of what they were, which save as a kind of their own.

The subclasses keep their parents' names and modules, by which transformers, peft and TRL look up how to treat a model.
"""

import copy
import functools
import inspect
import json
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from engram.checkpoint.saved_memory import LAYER_KEY, MODEL_CONFIG, MODEL_TYPE, RECORD, RECORD_VERSION
from engram.dispatch.routing import is_dtensor
from engram.hf import adapters, hooks, references, saving, weights

# As in AutoModelForCausalLM, with the names of the classes that it loads.
HEADS: dict[str, Any] = {
    "ForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "ForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "ForSequenceClassification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "": modeling_auto.MODEL_MAPPING_NAMES,
}
LOADERS = {f"AutoModel{head}": f"Engram{head or 'Model'}" for head in HEADS}

# transformers finds no import inside a `try`, and so doesn't advise `pip install engram`.
_CODE = '''"""This model has an Engram memory. The package engram-gate loads it."""

try:
    from engram.hf.auto import *  # noqa: F403
except ImportError as error:
    raise ImportError(
        "This model needs engram-gate 0.3 or later. That is not on PyPI, where `engram` is another project. "
        "In a clone of engram-gate's repository, run: pip install '.[hf]'"
    ) from error
'''
_KIND = {
    "model_type": MODEL_TYPE,
    "auto_map": {
        key: f"modeling_engram.{name}" for key, name in ({"AutoConfig": "EngramModelConfig"} | LOADERS).items()
    },
    # The base's own class would load the weights without the memory. It takes this for a file's name, and shows it.
    "transformers_weights": "this model has an Engram memory: load it with an Auto class or engram.hf.from_pretrained",
}

_OWNERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # the model, by its config's id


def adopt(model: Any) -> None:
    release(model)
    model.__class__ = _subclass(WithMemory, model.__class__)
    model.config.__class__ = _subclass(_ConfigWithMemory, model.config.__class__)
    _OWNERS[id(model.config)] = model


def release(model: PreTrainedModel) -> None:
    """Undo `adopt`. The model gets a config of its own, because all that were built from one share it."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for attributes in map(vars, model.modules()):
        for name, value in attributes.items():
            if isinstance(value, PreTrainedConfig):
                attributes[name] = copies.get(id(value), value)
    for each in (model, model.config):
        each.__class__ = vars(type(each)).get("_without_memory", type(each))


class _Pickled:
    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        return _new, type(self).__bases__, *object.__reduce_ex__(self, 2)[2:]


class WithMemory(_Pickled):
    """An instance that was built from the class has no memory, and acts as its parent does."""

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        _OWNERS[id(self.config)] = self

    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        save = super().save_pretrained  # type: ignore[misc]
        given = inspect.signature(save).bind(save_directory, *args, **kwargs).arguments
        state_dict, is_main_process = given.get("state_dict"), given.get("is_main_process", True)
        if not hooks.has_memory(self):
            release(self)
        elif getattr(self, "_hf_peft_config_loaded", False):  # transformers then saves the active adapter alone
            if given.get("push_to_hub"):
                raise ValueError("push_to_hub=True would upload the adapter alone. Call model.push_to_hub instead.")
            writes = getattr(self, "should_save_on_this_rank", bool)(is_main_process)
            record = saving.save_beside_adapter(self, Path(save_directory), state_dict, writes)
            save(save_directory, *args, **kwargs)
            return adapters.mark(Path(save_directory), self.active_adapters()[0], record) if writes else None
        else:
            _check_whole(self, state_dict, given.get("distributed_checkpoint", False))
            if not isinstance(self.config, _ConfigWithMemory):  # someone has replaced it
                self.config.__class__ = _subclass(_ConfigWithMemory, self.config.__class__)
            _OWNERS[id(self.config)] = self
        return save(save_directory, *args, **kwargs)

    def load_adapter(self: Any, peft_model_id: Any = None, adapter_name: Any = None, *args: Any, **kwargs: Any) -> Any:
        options = kwargs | (kwargs.get("adapter_kwargs") or {})
        config, locate = adapters.find_saved(self, peft_model_id, options)
        if not args and kwargs.get("peft_config") is None:
            kwargs["peft_config"] = config
        with adapters.loading_memory(self, peft_model_id, locate, adapter_name or "default", config):
            return super().load_adapter(peft_model_id, adapter_name, *args, **kwargs)  # type: ignore[misc]

    def load_state_dict(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """`Trainer` resumes with `strict=False`, which would pass over another memory."""
        if stray := sorted(set(filter(LAYER_KEY.search, state_dict)) - self.state_dict().keys()):
            raise RuntimeError(f"state_dict holds another Engram memory than the model's, which has no {stray[0]}")
        return super().load_state_dict(state_dict, *args, **kwargs)  # type: ignore[misc]

    def add_model_tags(self: Any, tags: Any) -> None:
        super().add_model_tags(tags)  # type: ignore[misc]
        if hooks.has_memory(self):
            references.complete_reference(self)


class _ConfigWithMemory(_Pickled):
    """It states the memory, so that a folder is whole whoever writes the weights: accelerate's `save_model`, too."""

    def to_json_file(self: Any, json_file_path: Any, use_diff: bool = True) -> None:
        path, model = Path(json_file_path), _OWNERS.get(id(self))
        fields = json.loads(self.to_json_string(use_diff))
        if model is not None and model.config is self and hooks.has_memory(model):
            record = _whole_record(model) | {
                "base_model_type": self.model_type,
                "base_auto_map": fields.get("auto_map"),
            }
            heads = (head for head, names in HEADS.items() if record["base_class"] in names.values())
            fields |= _KIND | {"architectures": [LOADERS[f"AutoModel{next(heads, 'ForCausalLM')}"]], RECORD: record}
            if path.name == MODEL_CONFIG:
                path.with_name("modeling_engram.py").write_text(_CODE, encoding="utf-8")
                if record["has_tokenizer"]:
                    hooks.find_state(model).tokenizer.save_pretrained(path.parent)
        path.write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _whole_record(model: PreTrainedModel) -> dict[str, Any]:
    stated = saving.describe(model)._asdict()
    own = {key: value for key, value in stated.items() if key not in ("model_type", "base_name", "fingerprint")}
    return {"format_version": RECORD_VERSION, "config": weights.find_layers(model)[0].config.to_dict(), **own}


def _check_whole(model: Any, state_dict: dict[str, Tensor] | None, is_distributed: bool) -> None:
    if hasattr(model, "peft_config"):
        raise ValueError("the model holds peft's layers, so it could not be loaded. Save the PeftModel, or merge it.")
    if state_dict == {}:  # `Trainer`'s stand-in, under DeepSpeed
        return
    saving.check_layers(model, state_dict)
    state = {key: tensor for key, tensor in (state_dict or model.state_dict()).items() if LAYER_KEY.search(key)}
    if len(state) < sum(len(layer.state_dict()) for layer in weights.find_layers(model)):
        raise ValueError("state_dict must hold all of the Engram memory, or the folder could not be loaded")
    gathers = getattr(model.config, "distributed_config", None) is not None
    if is_distributed or (any(map(is_dtensor, state.values())) and not gathers):
        raise ValueError("a sharded Engram memory can't be saved so. Pass a gathered state_dict, or call save_engram.")


@functools.cache
def _subclass(mixin: type, parent: Any) -> type:
    members = {"__module__": parent.__module__, "__init__": parent.__init__, "_without_memory": parent}
    if hasattr(parent, "prepare_inputs_for_generation"):
        members["prepare_inputs_for_generation"] = _keeping_prompt_ids(parent.prepare_inputs_for_generation)
    return type(parent.__name__, (mixin, parent), members)


def _new(mixin: type, parent: type) -> Any:
    return object.__new__(_subclass(mixin, parent))


def _keeping_prompt_ids(original: Callable[..., Any]) -> Callable[..., Any]:
    """`generate` withholds the prompt's ids from the model when it is also given `inputs_embeds`. Engram needs both."""

    @functools.wraps(original)  # `generate` checks its arguments against the signature
    def prepare(self: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> dict[str, Any]:
        inputs = original(self, input_ids, *args, **kwargs)
        embeds = inputs.get("inputs_embeds")
        if embeds is not None and inputs.get("input_ids") is None and input_ids.numel() and hooks.has_memory(self):
            hooks.check_ids_match(input_ids, kwargs.get("inputs_embeds", embeds))
            inputs["input_ids"] = input_ids[:, -embeds.shape[1] :]  # a filled cache holds the rest
        return inputs

    return prepare
