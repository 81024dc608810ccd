"""Warnings for a layer that peft doesn't know of, and so freezes and leaves out of its checkpoints."""

import warnings
from typing import Any

import torch
from torch import nn

from engram.modules.layer import Engram

_CURE = "Call add_engram first, and give peft's config modules_to_save=['engram']"


def warn_if_frozen_at_zero(layer: nn.Module) -> None:
    if torch.compiler.is_compiling() or not (isinstance(layer, Engram) and layer.training and torch.is_grad_enabled()):
        return
    weight = layer.projection.weight
    if not weight.requires_grad and not weight[layer.projection.value_start :].any():
        warnings.warn(f"Engram is frozen and untrained, so it does nothing. Did peft freeze it? {_CURE}.", stacklevel=1)


def warn_if_left_out(block: nn.Module, prefix: str, keep_vars: Any) -> None:
    """Runs before a block's `state_dict`, whose keys have this prefix inside a `PeftModel`."""
    layer = block.engram
    if "base_model.model." in prefix and isinstance(layer, Engram) and layer.projection.weight.requires_grad:
        warnings.warn(
            f"peft's save_pretrained, and so Trainer's checkpoints, leave Engram out. {_CURE}, or use save_engram.",
            stacklevel=1,
        )
