"""`add_engram` and `remove_engram`."""

import dataclasses
import gc
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from engram import validation
from engram.checkpoint.saved_memory import DTYPES
from engram.config import EngramConfig
from engram.hf import hooks, model_class
from engram.hf.decoder import Decoder, check_fit, find_decoder, find_model, placement
from engram.modules.layer import Engram
from engram.vocabulary import compress_vocabulary

Model = TypeVar("Model", bound=nn.Module)


def add_engram(
    model: Model,
    config: EngramConfig,
    tokenizer: Any = None,
    freeze_base: bool = False,
    *,
    dtype: torch.dtype | None = None,
    table_only: bool = False,
) -> Model:
    """Put an `Engram` layer before each decoder block in `config.layer_ids`, in place, and return the model.

    The layers start as the identity, whatever `config.zero_init` says. On an error the model is left as it was.

    Args:
        model: a transformers decoder, or a `PeftModel` around one. Distribute or compile it afterwards.
        config: its `vocab_size` is the model's or, with a tokenizer, may be the tokenizer's.
        tokenizer: turns the vocabulary map on, and goes into every save.
        freeze_base: train only what is added. peft's adapters are left as they are.
        dtype: of what is added. By default fp32, also on a 16-bit base, and fp64 on an fp64 one.
        table_only: for teaching facts. The tables start at zero, behind a random projection, and nothing else trains,
            as with `freeze_base`. An n-gram that training never saw then reads zeros, and a save leaves those out.
    """
    if not isinstance(config, EngramConfig):
        raise TypeError(f"config must be an EngramConfig, but got {type(config).__name__}")
    validation.check_flags(freeze_base=freeze_base, table_only=table_only)
    if dtype is not None and dtype not in DTYPES:
        raise TypeError(f"dtype must be None or one of {', '.join(map(str, DTYPES))}, but got {dtype!r}")
    decoder = vacant_decoder(model)
    token_map = None
    if tokenizer is not None:
        token_map = _token_map(tokenizer, config, decoder.vocab_size)
        config = dataclasses.replace(config, vocab_size=decoder.vocab_size)
    check_fit(decoder, config, config.vocab_size)
    config, layers = dataclasses.replace(config, zero_init=True), []
    for layer_id in config.layer_ids:
        device, block_dtype = placement(decoder.blocks[layer_id])
        # In fp16 Adam's moments underflow, and in bf16 a small update rounds away.
        chosen = dtype or torch.promote_types(block_dtype, torch.float32)
        layers.append(Engram(config, layer_id, token_map=token_map, device=device, dtype=chosen))
    for layer in layers if table_only else ():
        _start_from_empty_table(layer)
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    if (freeze_base or table_only) and not hasattr(decoder.model, "peft_config"):
        decoder.model.requires_grad_(False)
    hooks.attach(decoder, layers, tokenizer)
    model_class.adopt(decoder.model)
    return model


def remove_engram(model: Model) -> Model:
    """Take the memory out, in place, and return the model. Weights that `add_engram` froze stay frozen."""
    hooks.detach(model)
    model_class.release(find_model(model))
    return model


def vacant_decoder(model: nn.Module) -> Decoder:
    if any(isinstance(module, Engram) for module in find_model(model).modules()):
        raise ValueError("model already has Engram layers. Start again from the base model, or call remove_engram.")
    _refuse_part(find_model(model))
    return find_decoder(model)


def _refuse_part(model: PreTrainedModel) -> None:
    """The whole model would save as its bare base. A module doesn't know its parent, so only a search can tell."""
    for other in gc.get_objects() if model.base_model is model else ():
        if issubclass(type(other), PreTrainedModel) and other is not model and model in other.modules():
            raise ValueError(f"model must be the whole {type(other).__name__}, but got its {type(model).__name__}")


def _start_from_empty_table(layer: Engram) -> None:
    layer.requires_grad_(False).table.requires_grad_(True)
    projection = layer.projection
    nn.init.zeros_(layer.table.weight)
    nn.init.normal_(projection.weight, std=projection.in_features**-0.5)
    if projection.bias is not None:
        nn.init.zeros_(projection.bias)


def _token_map(tokenizer: Any, config: EngramConfig, vocab_size: int) -> Tensor:
    """The map for every id that the model takes. Embeddings often have spare rows, which read as the pad token."""
    token_map = compress_vocabulary(tokenizer)
    # A tokenizer's `vocab_size` leaves out added tokens, which some models have no rows for.
    if getattr(tokenizer, "vocab_size", len(token_map)) > vocab_size:
        raise ValueError(f"tokenizer has {len(token_map)} tokens, but the model's vocabulary has only {vocab_size}")
    if config.vocab_size not in (len(token_map), vocab_size):
        raise ValueError(
            f"vocab_size must be the tokenizer's {len(token_map)} or the model's {vocab_size}, "
            f"but got {config.vocab_size}"
        )
    spare = int(token_map[min(config.pad_token_id, len(token_map) - 1)])
    return F.pad(token_map, (0, vocab_size - len(token_map)), value=spare)
