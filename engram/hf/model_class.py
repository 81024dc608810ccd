"""A model that owns a memory is of a subclass that builds it from the config. transformers then saves and loads it.

The subclasses keep their parents' names, by which transformers, peft and TRL look up how to treat a model.
"""

import copy
import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from engram.checkpoint import saved_memory
from engram.checkpoint.saved_memory import LAYER_KEY, RECORD, RECORD_VERSION
from engram.config import EngramConfig
from engram.hf import base_model, hooks, layout, peft_config, references, saving, weights
from engram.hf.decoder import check_fit, embedding_weight, stated_decoder
from engram.hf.model_config import StatesMemory, as_live, states_memory

_cached: Any = functools.cache  # by class, which mypy takes for unhashable


class WithMemory:
    """Built from a config that states no memory, it acts as its parent does."""

    def post_init(self: Any) -> None:
        """The end of every model's `__init__`: its blocks are built, and nothing is drawn or loaded yet."""
        if states_memory(self.config) and not hooks.is_watched(self):  # a head may have built its decoder by AutoModel
            _build_layers(self)
        super().post_init()  # type: ignore[misc]
        # transformers' quantisers leave these alone.
        self._keep_in_fp32_modules = {*(self._keep_in_fp32_modules or ()), "engram.projection"}

    def _get_dtype_plan(self: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        plan = super()._get_dtype_plan(*args, **kwargs)  # type: ignore[misc]
        return {name: dtype for name, dtype in plan.items() if name != "engram.projection"}  # the config states its own

    @classmethod
    def _from_config(cls: Any, config: Any, **kwargs: Any) -> Any:
        return super()._from_config(own_part(cls, config), **kwargs)  # type: ignore[misc]

    @classmethod
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        name, config = pretrained_model_name_or_path, kwargs.pop("config", None)
        if not isinstance(config, PreTrainedConfig):
            config = read_config(base_model.fields_in(config or name, kwargs), str(name), kwargs)
        config = copy.deepcopy(own_part(cls, config))
        config.transformers_weights = None
        if states_memory(config) and "layout" not in (record := getattr(config, RECORD)):  # releases 2 and 3
            saved = saved_memory.read_memory(name, base_model.locate_in(name, kwargs), kwargs.get("variant"))
            record |= {"layout": layout.layout_of(saved.config, saved.tensors), "base_dtype": saved.record.base_dtype}
        load = super().from_pretrained  # type: ignore[misc]
        model, report = load(name, *args, config=config, **kwargs | {"output_loading_info": True})
        del model.config.transformers_weights
        if states_memory(config):
            _finish_loading(model, name, kwargs, report)
        return (model, report) if kwargs.get("output_loading_info") else model

    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        save = super().save_pretrained  # type: ignore[misc]
        given = inspect.signature(save).bind(save_directory, *args, **kwargs).arguments
        if not hooks.is_watched(self) or getattr(self, "_hf_peft_config_loaded", False):  # the second saves an adapter
            return save(save_directory, *args, **kwargs)
        if given.get("state_dict") != {}:  # `Trainer`'s stand-in, under DeepSpeed
            state(self, saving.check_whole(self, given.get("state_dict"), given.get("distributed_checkpoint", False)))
        writes = getattr(self, "should_save_on_this_rank", bool)(given.get("is_main_process", True))
        if writes and not os.path.isfile(save_directory):
            pushing = {key: given[key] for key in ("push_to_hub", "token") if key in given} | given.get("kwargs", {})
            saving.save_tokenizer(hooks.find_state(self).tokenizer, Path(save_directory), **pushing)
        return save(save_directory, *args, **kwargs)

    def load_state_dict(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """`Trainer` resumes with `strict=False`, which would pass over another memory."""
        given, own = (
            {key[0] for key in map(LAYER_KEY.search, each) if key} for each in (state_dict, self.state_dict())
        )
        if stray := sorted(key.strip(".") for key in given - own):
            raise RuntimeError(f"state_dict holds another Engram memory than the model's, which has no {stray[0]}")
        return super().load_state_dict(state_dict, *args, **kwargs)  # type: ignore[misc]

    def add_model_tags(self: Any, tags: Any) -> None:
        super().add_model_tags(tags)  # type: ignore[misc]
        if hooks.is_watched(self):
            references.complete_reference(self)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name == "peft_config":  # how peft tells a model of its adapters
            peft_config.carry_memory(self, value)
        super().__setattr__(name, value)


def adopt(model: Any) -> None:
    """Make the layers that `model` runs its own."""
    # All that were built from one config share it. A bare decoder may lie under a head, whose saves must state it too.
    if model.base_model is not model:
        _copy_config(model)
    model.__class__ = with_memory(type(model))
    state(model, saving.tensors_of(model, None, weights.find_layers(model)))


def release(model: PreTrainedModel) -> None:
    """Undo `adopt`."""
    if model.base_model is not model:
        _copy_config(model)
    vars(model.config).pop(RECORD, None)
    if isinstance(model.config, StatesMemory) and "Engram" in str(model.config.architectures):
        model.config.architectures = [type(model).__name__]
    for each in (*model.modules(), model.config):
        each.__class__ = vars(type(each)).get("without_memory", type(each))


def state(model: Any, tensors: dict[str, torch.Tensor]) -> None:
    """Write into the config what builds the memory as it is now."""
    layers = weights.find_layers(model)
    described = saving.describe(model, layers)._asdict()
    record = {key: value for key, value in described.items() if key not in ("model_type", "base_name", "fingerprint")}
    record |= {"format_version": RECORD_VERSION, "config": layers[0].config.to_dict()}
    record |= {
        "layout": layout.layout_of(layers[0].config, tensors),
        "entry": hooks.find_state(model).blocks.count("."),
    }
    model.config.__class__ = config_with_memory(type(model.config))
    setattr(model.config, RECORD, record | {"has_own_code": model.is_remote_code()})
    layout.follow(layers, record["layout"])


def read_config(fields: dict[str, Any], name: str, options: dict[str, Any]) -> PreTrainedConfig:
    """From a config.json. Those of `options` that name a field move into it."""
    config = base_model.build_config(as_live(fields), name, options)
    if states_memory(config):
        saved_memory.check_record(fields[RECORD], name)
        config.__class__ = config_with_memory(type(config))
    return base_model.with_options(config, options)


def _build_layers(model: Any) -> None:
    record = getattr(model.config, RECORD)
    config, decoder = EngramConfig.from_dict(record["config"]), stated_decoder(model, record.get("entry"))
    check_fit(decoder, config, decoder.vocab_size)
    if missing := [each for each in config.layer_ids if str(each) not in record.get("layout", ())]:
        raise ValueError(
            f"the config doesn't state how to build the Engram layers {missing}. If an earlier release saved it, "
            "load the model with from_pretrained, and take its config."
        )
    dtypes = record["base_dtype"], embedding_weight(model).dtype
    layers = [layout.build(config, each, record["layout"][str(each)], None, *dtypes) for each in config.layer_ids]
    hooks.attach(decoder, layers)
    layout.follow(layers, record["layout"])


def _finish_loading(model: Any, name: Any, options: dict[str, Any], report: dict[str, Any]) -> None:
    """transformers only reports a weight that it lacks, and it sets the hash's constants without their checks."""
    unmatched = {
        f"{key} is {fault}"
        for fault in ("missing", "unexpected", "mismatched")
        for key, *_ in (each if isinstance(each, tuple) else (each,) for each in report[f"{fault}_keys"])
        if LAYER_KEY.search(key)
    }
    is_named = name is not None and (not unmatched or RECORD in base_model.fields_in(name, options))
    if unmatched and is_named:
        raise ValueError(f"the config in {name} doesn't describe the weights there: {'; '.join(sorted(unmatched))}")
    for layer in weights.find_layers(model):
        layer.hasher.keep_loaded()
    found = hooks.find_state(model)
    found.is_named = is_named
    if is_named and getattr(model.config, RECORD).get("has_tokenizer"):
        found.tokenizer = base_model.tokenizer_in(name, model.config, options)


def own_part(kind: Any, config: Any) -> Any:
    """A multimodal model's text head takes only the text's config, which must then state any memory."""
    text = config.get_text_config()
    if text is config or not isinstance(text, getattr(kind.config_class, "without_memory", kind.config_class or ())):
        return config
    text = copy.deepcopy(text)
    if states_memory(config):
        text.__class__ = config_with_memory(type(text))
    vars(text).update({key: vars(config)[key] for key in (RECORD, "quantization_config") if key in vars(config)})
    return text


def _copy_config(model: PreTrainedModel) -> None:
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for attributes in map(vars, model.modules()):
        for name, value in attributes.items():
            if isinstance(value, PreTrainedConfig):
                attributes[name] = copies.get(id(value), value)


@_cached
def with_memory(parent: Any) -> Any:
    if issubclass(parent, WithMemory):
        return parent
    members = {"__module__": parent.__module__, "__init__": parent.__init__}
    if parent.config_class is not None:
        members["config_class"] = _config_subclass(parent.config_class)
    if hasattr(parent, "prepare_inputs_for_generation"):
        members["prepare_inputs_for_generation"] = hooks.keeping_prompt_ids(parent.prepare_inputs_for_generation)
    return _subclass(WithMemory, parent, members, with_memory)


@_cached
def config_with_memory(parent: Any) -> Any:
    """Each Auto class that knows the parent then knows it too."""
    kind = _config_subclass(parent)
    for name, auto in vars(modeling_auto).items():
        if name.startswith("AutoModel") and (base := auto._model_mapping.get(kind.without_memory, None)):
            ours = tuple(map(with_memory, base)) if isinstance(base, tuple) else with_memory(base)
            auto._model_mapping.register(kind, ours, exist_ok=True)
    return kind


@_cached
def _config_subclass(parent: Any) -> Any:
    if issubclass(parent, StatesMemory):
        return parent

    @functools.wraps(parent.__init__)
    def initialize(self: Any, *args: Any, **fields: Any) -> None:
        parent.__init__(self, *args, **as_live(fields))

    # transformers copies a remote class's module into each save, and registers no class of its own modules.
    module = __name__ if parent.__module__.startswith("transformers.") else parent.__module__
    return _subclass(StatesMemory, parent, {"__module__": module, "__init__": initialize}, config_with_memory)


def _subclass(mixin: type, parent: Any, members: dict[str, Any], make: Callable[[Any], Any]) -> Any:
    def reduce(self: Any, protocol: Any) -> tuple[Any, ...]:
        return _new, (make, parent), *object.__reduce_ex__(self, 2)[2:]

    return type(parent.__name__, (mixin, parent), members | {"without_memory": parent, "__reduce_ex__": reduce})


def _new(make: Callable[[Any], Any], parent: type) -> Any:
    return object.__new__(make(parent))
