"""`add_engram` and `remove_engram`."""

import dataclasses
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast

from engram import validation
from engram.checkpoint.saved_memory import DTYPES
from engram.config import EngramConfig
from engram.hf import hooks, layout, model_class, peft_config, weights
from engram.hf.decoder import Decoder, check_fit, find_decoder, find_model, placement
from engram.hf.model_config import states_memory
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
        model: a transformers decoder, which then owns the memory. If it has an adapter, the active one does.
            Distribute or compile it afterwards.
        config: its `vocab_size` is the model's or, with a tokenizer, may be the tokenizer's.
        tokenizer: turns the vocabulary map on, and goes into every save.
        freeze_base: train only what is added. peft's adapters are left as they are.
        dtype: of what is added. By default fp32, also on a 16-bit base, and fp64 on an fp64 one.
        table_only: the tables start at zero, behind a random projection, and nothing else trains, as with
            `freeze_base`. An n-gram that training never saw then reads zeros, and a save leaves those out.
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
        chosen = dtype or layout.new_dtype(block_dtype)
        layers.append(Engram(config, layer_id, token_map=token_map, device=device, dtype=chosen))
    for layer in layers if table_only else ():
        _start_from_empty_table(layer)
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    if (freeze_base or table_only) and not hasattr(decoder.model, "peft_config"):
        decoder.model.requires_grad_(False)
    give(model, decoder, layers, tokenizer)
    return model


def remove_engram(model: Model) -> Model:
    """Take the memory out, in place, and return the model. Weights that `add_engram` froze stay frozen."""
    base = find_model(model)
    if not hooks.is_watched(base) or not weights.find_layers(model):
        raise ValueError("model must have layers from add_engram, but has none")
    _check_removable(model)
    if hasattr(base, "peft_config"):
        _adapters().remove_from_adapters(model)
    if not any(map(peft_config.owns_memory, getattr(base, "peft_config", {}).values())):
        hooks.detach(base)
        model_class.release(base)
    return model


def give(model: nn.Module, decoder: Decoder, layers: list[Engram], tokenizer: Any) -> None:
    """To the active adapter, or else to the model. Which of the two owns a memory never changes."""
    if hasattr(decoder.model, "peft_config"):
        _adapters().add_to_adapter(model, decoder, layers)
    else:
        hooks.attach(decoder, layers)
    if tokenizer is not None:
        hooks.find_state(model).tokenizer = tokenizer
    if not hasattr(decoder.model, "peft_config"):
        model_class.adopt(decoder.model)


def decoder_to_replace_in(model: nn.Module) -> Decoder:
    """Raise whatever `replace` would, before the work of making its layers."""
    _check_removable(model)
    if hasattr(base := find_model(model), "peft_config"):
        _adapters().check_takes_memory(model)
    return find_decoder(base) if _active(model) else vacant_decoder(model)


def replace(model: nn.Module, decoder: Decoder, layers: list[Engram], tokenizer: Any) -> None:
    """`give`, in the place of any memory, whose owner stays. With none, it freezes the base as `add_engram` does."""
    has_adapter, is_the_bases = hasattr(decoder.model, "peft_config"), states_memory(decoder.model.config)
    if _active(model):
        remove_engram(model)
    elif not has_adapter:
        decoder.model.requires_grad_(False)
    if has_adapter and is_the_bases:
        _adapters().add_to_base(model, decoder, layers)
        hooks.find_state(model).tokenizer = tokenizer
    else:
        give(model, decoder, layers, tokenizer)


def vacant_decoder(model: nn.Module) -> Decoder:
    base = find_model(model)
    owned = {layer for each in base.modules() for layer in getattr(each, "lora_memory", {}).values()}
    if any(isinstance(each, Engram) and each not in owned for each in base.modules()) or owned & {*_active(model)}:
        raise ValueError("model already has Engram layers. Start again from the base model, or call remove_engram.")
    return find_decoder(model)


def _check_removable(model: nn.Module) -> None:
    if any(hasattr(site, "modules_to_save") for site in weights.sites_of(model).values()):
        raise ValueError("model's Engram layers are in peft's modules_to_save. Call its unload first.")


def _active(model: nn.Module) -> list[Engram]:
    return weights.find_layers(model) if hooks.is_watched(model) else []


def _adapters() -> Any:
    peft_config.require_peft()
    from engram.hf import adapters

    return adapters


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
