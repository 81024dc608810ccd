"""A model's config states its memory in an ordinary field. As a file, it also has a `model_type` of its own."""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto

from engram.checkpoint.saved_memory import MODEL_CONFIG, MODEL_TYPE, RECORD, base_fields

# As in AutoModelForCausalLM, with the names of the classes that it loads.
_HEADS: dict[str, Any] = {
    "ForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "ForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "ForSequenceClassification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "": modeling_auto.MODEL_MAPPING_NAMES,
}
LOADERS = {f"AutoModel{head}": f"Engram{head or 'Model'}" for head in _HEADS}
_AUTO_MAP = {key: f"modeling_engram.{name}" for key, name in ({"AutoConfig": "EngramModelConfig"} | LOADERS).items()}
# The base's own class would load the weights without the memory. It takes this for a file's name, and shows it.
_GUARD = "this model has an Engram memory: use engram.hf.from_pretrained, or an Auto class with trust_remote_code=True"

# transformers finds no import inside a `try`, and so doesn't advise `pip install engram`.
_CODE = '''"""This model has an Engram memory. The package engram-gate loads it."""

try:
    from engram.hf.auto import *  # noqa: F403
except ImportError as error:
    raise ImportError(
        "This model needs engram-gate 0.4 or later. That is not on PyPI, where `engram` is another project. "
        "In a clone of engram-gate's repository, run: pip install '.[hf]'"
    ) from error
'''


class StatesMemory:
    """Mixed into the base's config. In memory the `model_type` stays the base's, by which others choose what to do."""

    transformers_weights: Any = _GUARD

    def to_dict(self: Any) -> dict[str, Any]:
        fields = super().to_dict()  # type: ignore[misc]
        if not (record := fields.get(RECORD)):
            return fields
        (named, *_), own_code = fields.get("architectures") or [None], record.get("has_own_code")
        if any(named in names.values() for names in _HEADS.values()):
            record["base_class"] = named
        head = next((head for head, names in _HEADS.items() if record.get("base_class") in names.values()), None)
        record |= {"base_model_type": self.model_type, "base_auto_map": fields.get("auto_map") if own_code else None}
        loader = LOADERS[f"AutoModel{'ForCausalLM' if head is None else head}"]
        return fields | {"architectures": [loader], "auto_map": dict(_AUTO_MAP), "transformers_weights": _GUARD}

    def to_diff_dict(self: Any) -> dict[str, Any]:
        return _as_written(super().to_diff_dict())  # type: ignore[misc]

    def to_json_string(self: Any, use_diff: bool = True) -> str:
        fields = json.loads(super().to_json_string(use_diff))  # type: ignore[misc]
        return json.dumps(_as_written(fields), indent=2, sort_keys=True) + "\n"

    def to_json_file(self: Any, json_file_path: Any, use_diff: bool = True) -> None:
        if states_memory(self) and Path(json_file_path).name == MODEL_CONFIG:
            Path(json_file_path).with_name("modeling_engram.py").write_text(_CODE, encoding="utf-8")
        super().to_json_file(json_file_path, use_diff)  # type: ignore[misc]

    @classmethod
    def get_config_dict(cls, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        fields, unused = super().get_config_dict(*args, **kwargs)  # type: ignore[misc]
        return as_live(fields), unused

    def base_config(self: Any) -> PreTrainedConfig:
        """A config that builds the model without its memory."""
        return self.without_memory.from_dict(base_fields(self.to_dict()))


def states_memory(config: Any) -> bool:
    return bool(vars(config).get(RECORD))


def as_live(fields: dict[str, Any]) -> dict[str, Any]:
    """The base's fields and the memory's. `architectures` stays ours, because tools load the class that it names."""
    own = base_fields(fields)
    return own | {key: fields[key] for key in (RECORD, "architectures") if key in fields}


def _as_written(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"model_type": MODEL_TYPE} if fields.get(RECORD) else fields
