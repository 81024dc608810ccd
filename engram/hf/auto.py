"""What transformers' Auto classes find in a whole save. A folder's own code imports these names."""

from typing import Any

import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from engram.checkpoint.saved_memory import MODEL_TYPE, base_fields, read_memory
from engram.hf import adapters, base_model
from engram.hf.loading import load_whole
from engram.hf.model_class import LOADERS


class _Installed:
    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """transformers would then copy this file into each save."""


class EngramModelConfig(_Installed, PreTrainedConfig):
    """A whole save's config.json: the base's fields, and the memory's under `added_engram`."""

    model_type = MODEL_TYPE

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        # It has dropped what it took for settings of `generate`, but a base may have a `top_k` or `use_cache` field.
        for key in kwargs.keys() & vars(GenerationConfig()).keys():
            vars(self).setdefault(key, kwargs[key])

    def base_config(self) -> PreTrainedConfig:
        return base_model.build_config(
            base_fields(self.to_dict()), str(self.name_or_path), {"trust_remote_code": False}
        )

    def get_text_config(self, *args: Any, **kwargs: Any) -> PreTrainedConfig:
        is_nested = isinstance(vars(self).get("text_config"), dict)
        return self.base_config().get_text_config(*args, **kwargs) if is_nested else self


class _Loader(_Installed):
    """Gives the base's own class, with its memory."""

    config_class = EngramModelConfig

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, config: Any = None, **kwargs: Any) -> Any:
        name = str(pretrained_model_name_or_path)
        options = {key: value for key, value in kwargs.items() if key != "_from_auto"}
        if not isinstance(config, PreTrainedConfig):
            hub = {key: kwargs[key] for key in (*base_model.HUB_OPTIONS, "revision", "subfolder") if key in kwargs}
            config = EngramModelConfig.from_pretrained(config or name, **hub)
        for key in ("attn_implementation", "experts_implementation"):  # `AutoConfig` took these, and saves neither
            if (chosen := getattr(config, f"_{key}", None)) is not None:
                options.setdefault(key, chosen)
        saved = read_memory(name, adapters.locate_in(name, options), options.get("variant"))
        auto = next(auto for auto, loader in LOADERS.items() if loader == cls.__name__)
        as_saved = config.architectures == [cls.__name__] and hasattr(transformers, saved.record.base_class)
        kind = getattr(transformers, saved.record.base_class if as_saved else auto)
        return load_whole(name, saved, kind, base_fields(config.to_dict()), options)

    @classmethod
    def _from_config(cls, config: Any, **kwargs: Any) -> Any:
        raise ValueError("from_config can't build a saved memory. Build config.base_config(), and call add_engram.")


class EngramModel(_Loader): ...


class EngramForCausalLM(_Loader): ...


class EngramForImageTextToText(_Loader): ...


class EngramForSequenceClassification(_Loader): ...


def register() -> None:
    AutoConfig.register(MODEL_TYPE, EngramModelConfig, exist_ok=True)
    for auto, name in LOADERS.items():
        getattr(transformers, auto).register(EngramModelConfig, globals()[name], exist_ok=True)
        # `transformers serve` looks `architectures` up in the package, of which a process has two module objects.
        setattr(type(transformers), name, globals()[name])
