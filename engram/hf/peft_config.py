"""An adapter's config states the memory that its save holds. This file loads without peft."""

import copy
import dataclasses
import enum
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from engram.checkpoint.saved_memory import ADAPTER_TYPE
from engram.config import EngramConfig
from engram.hf import hooks, saving
from engram.hf.model_config import states_memory

OLDEST_PEFT = "0.21.0"  # which first lets a method choose what its saves hold


def _has_peft() -> bool:
    found = importlib.util.find_spec("peft")  # a plain folder of that name has no origin
    return bool(found and found.origin) and Version(__import__("peft").__version__) >= Version(OLDEST_PEFT)


HAS_PEFT = _has_peft()

if TYPE_CHECKING or HAS_PEFT:
    from peft import LoraConfig
else:

    class LoraConfig:
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            require_peft()


class Method(str, enum.Enum):
    ENGRAM_LORA = ADAPTER_TYPE


@dataclasses.dataclass
class EngramLoraConfig(LoraConfig):
    """LoRA and a new memory as one adapter, for `get_peft_model` and TRL's `peft_config`. Other options are LoRA's."""

    memory: Any = None  # an `EngramConfig`
    # The package fills this in: `layout`, `table_only`, `is_the_bases`, and a `Record` of the base.
    memory_record: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type: Any = Method.ENGRAM_LORA
        if isinstance(self.memory, dict):
            self.memory = EngramConfig.from_dict(self.memory)
        if not isinstance(self.memory, EngramConfig):
            raise TypeError(f"memory must be an EngramConfig, but got {type(self.memory).__name__}")

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"memory": self.memory.to_dict()}

    def save_pretrained(self, save_directory: str, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, **kwargs)
        saving.save_tokenizer(vars(self).get("tokenizer"), Path(save_directory))


def require_peft() -> None:
    if not HAS_PEFT:
        raise ImportError(f"an Engram memory beside an adapter needs peft {OLDEST_PEFT} or later: pip install -U peft")


def owns_memory(config: Any) -> bool:
    return isinstance(config, EngramLoraConfig) and not config.memory_record.get("is_the_bases")


def check_lora(config: Any) -> None:
    require_peft()
    if config.peft_type not in ("LORA", ADAPTER_TYPE):
        raise ValueError(
            f"an adapter with an Engram memory must be LoRA, but got {config.peft_type.value}. For another method, "
            "call add_engram on the base, save_pretrained, and put the adapter on the model that this folder loads."
        )


def with_memory(config: Any, memory: EngramConfig, **record: Any) -> Any:
    """A copy of a LoRA's config, whose original stays the user's."""
    check_lora(config)
    made = copy.copy(config)
    made.__class__, made.peft_type, made.memory, made.memory_record = (
        EngramLoraConfig,
        Method.ENGRAM_LORA,
        memory,
        record,
    )
    return made


def without_memory(config: Any) -> Any:
    from peft import PeftType

    made = copy.copy(config)
    del made.memory, made.memory_record
    made.__class__, made.peft_type = LoraConfig, PeftType.LORA
    return made


def carry_memory(model: Any, configs: dict[str, Any]) -> None:
    """An adapter names its base. If that name doesn't load the model's own memory, the adapter's saves must hold it."""
    if states_memory(model.config) and not hooks.find_state(model).is_named:
        memory = EngramConfig.from_dict(model.config.added_engram["config"])
        for name, config in configs.items():
            if not isinstance(config, EngramLoraConfig):
                configs[name] = with_memory(config, memory, is_the_bases=True)
