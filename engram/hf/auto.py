"""What transformers' Auto classes find in a whole save. A folder's own code imports these names."""

from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from engram.checkpoint.saved_memory import MODEL_TYPE, RECORD, base_fields, check_record
from engram.hf import base_model, tables
from engram.hf.model_class import config_with_memory, own_part, read_config, with_memory
from engram.hf.model_config import LOADERS, as_live, states_memory


class _Installed:
    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """transformers would then copy this file into each save."""


class EngramModelConfig(_Installed, PreTrainedConfig):
    """Gives the base's own config, with its memory. It stands in for one with code that is not yet trusted."""

    model_type = MODEL_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        fields = as_live(config_dict)
        if fields.get("model_type") not in CONFIG_MAPPING or "auto_map" in fields:
            return super().from_dict(config_dict, **kwargs)
        check_record(fields.get(RECORD, {}), kwargs.get("name_or_path"))
        return config_with_memory(CONFIG_MAPPING[fields["model_type"]]).from_dict(fields, **kwargs)

    def base_config(self) -> PreTrainedConfig:
        fields = base_fields(self.to_dict())
        return base_model.build_config(fields, str(self.name_or_path), {"trust_remote_code": False})


class _Loader(_Installed):
    """What a save's `architectures` and `auto_map` name. It gives a subclass of the base's own class."""

    config_class = EngramModelConfig

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
        return load_whole(pretrained_model_name_or_path, kwargs, cls.__name__)

    @classmethod
    def _from_config(cls, config: Any, **kwargs: Any) -> Any:
        name, options = str(config.name_or_path), {"trust_remote_code": None}
        config = read_config(config.to_dict(), name, options)
        return _model_class(config, name, options, cls.__name__)._from_config(config, **kwargs)


class EngramModel(_Loader): ...


class EngramForCausalLM(_Loader): ...


class EngramForImageTextToText(_Loader): ...


class EngramForSequenceClassification(_Loader): ...


def load_whole(name: Any, options: dict[str, Any], loader: str | None = None) -> Any:
    """With the head of `loader`. By default, and if that is the saved one, with the very class that was saved."""
    config, place = options.pop("config", None), options.pop("table", None)
    if not isinstance(config, PreTrainedConfig):
        config = read_config(base_model.fields_in(config or name, options), str(name), options)
    elif isinstance(config, EngramModelConfig):
        for key in ("attn_implementation", "experts_implementation"):  # `AutoConfig` took these, and saves neither
            if (chosen := getattr(config, f"_{key}", None)) is not None:
                options.setdefault(key, chosen)
        config = read_config(config.to_dict(), str(name), options)
    if place is not None and not states_memory(config):
        tables.check_qwen(config.model_type, name)
    kind = _model_class(config, str(name), options, loader)
    if place is None:
        return kind.from_pretrained(name, config=own_part(kind, config), **options)
    return tables.load(kind, name, base_model.locate_in(name, options), own_part(kind, config), place, **options)


def _model_class(config: Any, name: str, options: dict[str, Any], loader: str | None) -> Any:
    fields = config.to_dict()
    (saved, *_), parent = fields.get("architectures") or [None], vars(type(config)).get("without_memory", type(config))
    auto = next((auto for auto, each in LOADERS.items() if each == (loader or saved)), "AutoModelForCausalLM")
    code = getattr(config, "auto_map", {}).get(auto)
    if code and (options.get("trust_remote_code") or config._auto_class):
        hub = {key: options[key] for key in (*base_model.HUB_OPTIONS, "revision") if key in options}
        kind: Any = get_class_from_dynamic_module(code, name, **hub)
        kind.register_for_auto_class(auto)
    else:
        kind = getattr(transformers, fields.get(RECORD, {}).get("base_class", ""), None)
        if loader not in (None, saved) or getattr(kind, "config_class", None) is not parent:
            kind = getattr(transformers, auto)._model_mapping[parent]
    return with_memory(kind) if states_memory(config) else kind


def register() -> None:
    AutoConfig.register(MODEL_TYPE, EngramModelConfig, exist_ok=True)
    for auto, name in LOADERS.items():
        getattr(transformers, auto).register(EngramModelConfig, globals()[name], exist_ok=True)
        # `transformers serve` looks `architectures` up in the package, of which a process has two module objects.
        setattr(type(transformers), name, globals()[name])
