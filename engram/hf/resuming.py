"""`Trainer` resumes by loading a checkpoint's weights loosely, and reads nothing of the memory that it states."""

import dataclasses
from pathlib import Path
from typing import Any

from engram.checkpoint.files import SavedTensors, locator_for, read_json
from engram.checkpoint.saved_memory import ADAPTER_CONFIG, INDEX, LAYER_KEY, MODEL_CONFIG, RECORD, holds_model
from engram.config import EngramConfig
from engram.hf import hooks, peft_config, weights
from engram.hf.decoder import find_model


def train(trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`Trainer.train`, which refuses a checkpoint of another memory, or of none."""
    from transformers.trainer_utils import get_last_checkpoint

    last = resume_from_checkpoint is True
    folder = get_last_checkpoint(trainer.args.output_dir) if last else resume_from_checkpoint
    if folder and hooks.is_watched(trainer.model) and (layers := weights.find_layers(trainer.model)):
        _check(trainer.model, layers[0].config, Path(folder))
    return type(trainer).train(trainer, resume_from_checkpoint, *args, **kwargs)


def _check(model: Any, own: EngramConfig, folder: Path) -> None:
    active = getattr(model, "active_adapter", None)
    if isinstance(active, str) and not isinstance(model.peft_config[active], peft_config.EngramLoraConfig):
        return  # the memory is that of the base, which no checkpoint holds
    place = folder / active if isinstance(active, str) and (folder / active).is_dir() else folder
    whole, adapter, index = (
        read_json(path) if path.is_file() else {}
        for path in (folder / MODEL_CONFIG, place / ADAPTER_CONFIG, folder / INDEX)
    )
    if not (stated := adapter.get("memory") or index.get("config") or whole.get(RECORD, {}).get("config")):
        # A sharded checkpoint states nothing, and one of release 1 has only the weights.
        keys = SavedTensors.at(folder) if holds_model(locator_for(folder)) else ()
        if (whole or adapter) and not any(map(LAYER_KEY.search, keys)):
            raise ValueError(f"resume_from_checkpoint must hold the model's Engram memory, but {folder} has none")
        return
    saved = dataclasses.asdict(dataclasses.replace(EngramConfig.from_dict(stated), sparse=own.sparse))
    for field, value in dataclasses.asdict(own).items():
        if saved[field] != value:
            raise ValueError(
                f"resume_from_checkpoint must hold the model's Engram memory, with {field}={value!r}, but {folder} has "
                f"{saved[field]!r}. Build the {type(find_model(model)).__name__} as before, or load that checkpoint."
            )
