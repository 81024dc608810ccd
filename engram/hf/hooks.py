"""Running the layers. A call's tokens reach the blocks as a keyword argument, so no module keeps anything."""

import contextlib
import dataclasses
import functools
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from engram import torch_private
from engram.hf.decoder import Decoder, embedding_weight, find_cache, find_model, positional_names
from engram.hf.history import History, HistoryState, cache_problem, check_cache, find_history, new_history
from engram.hf.sequences import read_sequences, split_documents
from engram.modules.layer import Engram
from engram.modules.table import Table

_KEYWORD, _STATE = "engram_call", "engram_state"
_SWITCHING = threading.Lock()

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclasses.dataclass
class MemoryState:
    """What a model knows of its memory beside the layers."""

    tokenizer: Any
    disabled: int = 0  # by this many blocks, which may overlap across threads
    reference: dict[int, Engram] = dataclasses.field(default_factory=dict)  # TRL's, in a `PeftModel`
    runs_reference: bool = False
    has_trained: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"disabled": 0}  # no block would end for a copy


def attach(decoder: Decoder, layers: list[Engram], tokenizer: Any = None) -> None:
    """Make each layer the attribute `engram` of its block, and run it before the block."""
    if problem := cache_problem(decoder.entry.config):
        warnings.warn(problem, stacklevel=3)
    for layer in layers:
        block = decoder.blocks[layer.layer_id]
        block.add_module("engram", layer.train(block.training))
    for block in decoder.blocks:
        block.register_forward_pre_hook(_before_block, with_kwargs=True)
    begin = functools.partial(_begin_call, positional_names(decoder.entry))
    decoder.entry.register_forward_pre_hook(begin, with_kwargs=True)
    decoder.entry.register_forward_hook(_end_call, with_kwargs=True)
    vars(decoder.entry)[_STATE] = MemoryState(tokenizer)


def detach(model: nn.Module) -> None:
    """Undo `attach`."""
    entry = _find_entry(model)
    blocks = [block for block in entry.modules() if "engram" in dict(block.named_children())]
    if not all(isinstance(block.engram, Engram) for block in blocks):
        raise ValueError("model's Engram layers are in peft's modules_to_save. Call its unload first.")
    for block in blocks:
        del block.engram
    for module in entry.modules():
        torch_private.remove_hooks(
            module, lambda hook: getattr(hook, "func", hook) in (_before_block, _begin_call, _end_call)
        )
    del vars(entry)[_STATE]


@contextlib.contextmanager
def disable_engram(model: nn.Module) -> Iterator[None]:
    """Inside the `with` block the model skips its memory, and gives the base's logits."""
    state = find_state(model)
    with _SWITCHING:
        state.disabled += 1
    try:
        yield
    finally:
        with _SWITCHING:
            state.disabled -= 1


def has_memory(model: nn.Module) -> bool:
    """Whether `attach` ran on a part of `model`. Layers that a model has of its own don't count."""
    return any(_STATE in vars(module) for module in model.modules())


def find_state(model: nn.Module) -> MemoryState:
    return vars(_find_entry(model))[_STATE]


def _find_entry(model: nn.Module) -> nn.Module:
    """The module that hands the tokens to the layers."""
    entry = next((module for module in find_model(model).modules() if _STATE in vars(module)), None)
    if entry is None:
        raise ValueError("model must have layers from add_engram, but has none")
    return entry


def check_ids_match(input_ids: Tensor, inputs_embeds: Tensor) -> None:
    if input_ids.shape != inputs_embeds.shape[:2]:
        raise ValueError(
            f"input_ids must hold an id for each of inputs_embeds' {list(inputs_embeds.shape[:2])} tokens, "
            f"but got {list(input_ids.shape)}"
        )


def runs_its_layer(block: nn.Module) -> bool:
    """False for a block that was put in after `attach`, even if it was given the layer."""
    return any(_before_block in torch_private.hooks_before(module) for module in block.modules())


# Not a dataclass or a tuple: FSDP2 and accelerate pass on copies of those.
class _Call:
    """One forward pass of the model."""

    def __init__(self, given: dict[str, Any], entry: nn.Module) -> None:
        self.input_ids: Tensor = given["input_ids"]
        if self.input_ids.ndim != 2:
            raise ValueError(f"input_ids must have the shape [batch, tokens], but got {list(self.input_ids.shape)}")
        if given.get("inputs_embeds") is not None:
            check_ids_match(self.input_ids, given["inputs_embeds"])
        self.vocab_size = _vocab_size(entry)
        self.given, state = given, getattr(entry, _STATE)
        self.reference = state.reference if state.runs_reference else None
        if entry.training and torch.is_grad_enabled() and not (torch.compiler.is_compiling() or state.has_trained):
            state.has_trained = True  # looking at a weight waits for its device, so it is done once
            _warn_if_useless(entry)
        cache = given.get("cache", given.get("past_key_values"))
        self.cache = cache = find_cache((), given) if cache is None else cache
        self.past: Tensor | int = 0
        if cache is not None:
            check_cache(cache)
            if (problem := cache_problem(entry.config)) and any(isinstance(each, History) for each in cache.layers):
                raise ValueError(problem)
            past = cache.get_seq_length()
            self.past = past.clone() if isinstance(past, Tensor) else past  # the first block counts on in place
        self.sequences = read_sequences(given, entry.config, cache, self.past)
        self.new_histories: list[tuple[Cache, History]] = []

    def run(self, layer: Engram, hidden_states: Tensor, cache: Cache | None) -> Tensor:
        if self.reference is not None:
            layer = self.reference[layer.layer_id]
        # In a model that spans devices, a block's inputs are moved only after this hook. Weights may be offloaded.
        device = layer.hasher.primes.device
        if device.type == "meta" and not hidden_states.is_meta:
            raise ValueError("Engram needs its hash's buffers in memory. Offload the model with offload_buffers=False.")
        ids, sequences = self.input_ids.to(device), self.sequences.to(device)
        if self.vocab_size > (known := layer.config.vocab_size):
            # Ids from `resize_token_embeddings`. A hash for the larger vocabulary would move every row.
            ids = ids.masked_fill((ids >= known) & (ids < self.vocab_size), layer.config.pad_token_id)
        state = None
        cache = self.cache if cache is None else cache  # a block without attention may not be given it
        if cache is not None:
            state = HistoryState(self._history(cache, layer), layer, len(hidden_states), self.past, sequences)
        if layer._context is not None:
            seq_idx = split_documents(self.given, layer._context.mesh, layer._context.layout, device)
        else:
            seq_idx = None if sequences.starts is None else sequences.starts.cumsum(1)
        return layer(hidden_states.to(device), ids, token_mask=sequences.real, seq_idx=seq_idx, state=state)

    def _history(self, cache: Cache, layer: Engram) -> History:
        check_cache(cache)
        history = find_history([*cache.layers, *(new for _, new in self.new_histories)], layer.layer_id)
        if history is None:
            history = new_history(cache, layer)
            self.new_histories.append((cache, history))
        return history


class _Skip:
    """A forward pass without the memory."""

    new_histories = ()


def _warn_if_useless(entry: nn.Module) -> None:
    """peft freezes what it doesn't know."""
    for layer in (getattr(module, "engram", None) for module in entry.modules()):
        if not isinstance(layer, Engram) or (weight := layer.projection.weight).requires_grad:
            continue
        if weight.is_meta or type(weight) is not nn.Parameter:  # offloaded or sharded
            continue
        table = layer.table
        is_empty = type(table) is Table and not (table.weight.requires_grad or table.weight.any())
        if is_empty or not weight[-layer.config.hidden_size :].any():
            warnings.warn(
                f"Engram is frozen and untrained, so its table stays {'empty' if is_empty else 'random'}. Did peft "
                "freeze it? Call add_engram after adding the adapter, or give its config modules_to_save=['engram'].",
                stacklevel=1,
            )
            return


def _vocab_size(entry: nn.Module) -> int:
    try:
        return embedding_weight(entry).shape[0]
    except (AttributeError, NotImplementedError):  # only the model around it knows where its embeddings are
        return getattr(entry.config, "vocab_size", 0)


def _begin_call(names: tuple[str, ...], entry: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
    given = dict(zip(names, args, strict=False)) | kwargs
    if getattr(entry, _STATE).disabled:
        if given.get("inputs_embeds") is not None:
            given["input_ids"] = None
        return (), given | {_KEYWORD: _Skip()}
    if given.get("input_ids") is None:
        raise ValueError("Engram looks tokens up by their ids: pass input_ids, also beside inputs_embeds")
    call = _Call(given, entry)
    if given.get("inputs_embeds") is not None:
        given["input_ids"] = None  # the model itself takes only one of the two
    return (), given | {_KEYWORD: call}


def _end_call(entry: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    # Only now: a cache may grow its own layers during the call, and finds them by position.
    for cache, history in kwargs[_KEYWORD].new_histories:
        cache.layers.append(history)


def _before_block(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
    kwargs = dict(kwargs)
    call = kwargs.pop(_KEYWORD, None)
    layer = getattr(block, "engram", None)
    if layer is None or isinstance(call, _Skip):
        return args, kwargs
    if call is None:
        raise RuntimeError(
            "a block with Engram was called without its model's input_ids. Call the model itself, not its blocks or "
            "its forward method."
        )
    cache = find_cache(args, kwargs)
    if args:
        return (call.run(layer, args[0], cache), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": call.run(layer, kwargs["hidden_states"], cache)}
