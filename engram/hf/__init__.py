"""Engram in Hugging Face models. Importing it teaches transformers' Auto classes and peft our saves."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ImportError("engram.hf needs transformers: pip install transformers")

from engram.hf import auto, peft_config
from engram.hf.adding import add_engram, remove_engram
from engram.hf.hooks import disable_engram
from engram.hf.loading import from_pretrained, load_engram
from engram.hf.peft_config import EngramLoraConfig
from engram.hf.qwen import fuse
from engram.hf.saving import save_engram
from engram.hf.teaching import forget, taught, teach
from engram.hf.training import prepare_trainer

auto.register()
if peft_config.HAS_PEFT:
    from engram.hf import peft_method

    peft_method.register()

__all__ = [
    "EngramLoraConfig",
    "add_engram",
    "disable_engram",
    "forget",
    "from_pretrained",
    "fuse",
    "load_engram",
    "prepare_trainer",
    "remove_engram",
    "save_engram",
    "taught",
    "teach",
]
