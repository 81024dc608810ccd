"""Running the layers. A call's tokens reach the blocks as plain tensors, so no module keeps anything."""

import contextlib
import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from engram import torch_private
from engram.hf.decoder import Decoder, embedding_weight, find_cache, find_model, positional_names
from engram.hf.history import History, HistoryState, cache_problem, check_cache, find_history, new_history
from engram.hf.sequences import Sequences, read_sequences, split_documents
from engram.modules.layer import Engram
from engram.modules.table import Table

_STATE, _NEW_HISTORIES = "engram_state", "engram_new_histories"
# The blocks' keywords are these, after "engram_". The ids are `None` in a call without the memory, and the others are
# left out where they don't apply. The last two come only with a cache, which a block without attention may not get.
_KEYWORDS = "ids", *Sequences._fields, "seq_idx", "past", "cache"
_SWITCHING = threading.Lock()

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclasses.dataclass
class MemoryState:
    """What a model knows of its memory beside the layers."""

    blocks: str  # their path in the module that holds this
    tokenizer: Any = None
    is_named: bool = False  # whether the model's `name_or_path` loads it with this memory
    disabled: int = 0  # by this many blocks, which may overlap across threads
    has_trained: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"disabled": 0}  # no block would end for a copy


def attach(decoder: Decoder, layers: list[Engram]) -> None:
    """Make each layer the attribute `engram` of its block. From now on, whatever has that name runs before it."""
    if problem := cache_problem(decoder.entry.config):
        warnings.warn(problem, stacklevel=4)
    for layer in layers:
        block = decoder.blocks[layer.layer_id]
        block.add_module("engram", layer.train(block.training))
    for block in decoder.blocks:
        block.register_forward_pre_hook(_before_block, with_kwargs=True)
    begin = functools.partial(_begin_call, positional_names(decoder.entry))
    decoder.entry.register_forward_pre_hook(begin, with_kwargs=True)
    decoder.entry.register_forward_hook(_end_call, with_kwargs=True)
    path = next(path for path, module in decoder.entry.named_modules() if module is decoder.blocks)
    vars(decoder.entry)[_STATE] = MemoryState(path)


def detach(model: nn.Module) -> None:
    """Undo `attach`."""
    entry = _find_entry(model)
    for block in [block for block in entry.modules() if "engram" in dict(block.named_children())]:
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


def is_watched(model: nn.Module) -> bool:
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


def _check_ids_match(input_ids: Tensor, inputs_embeds: Tensor) -> None:
    if input_ids.shape != inputs_embeds.shape[:2]:
        raise ValueError(
            f"input_ids must hold an id for each of inputs_embeds' {list(inputs_embeds.shape[:2])} tokens, "
            f"but got {list(input_ids.shape)}"
        )


def runs_its_layer(block: nn.Module) -> bool:
    """False for a block that was put in after `attach`, even if it was given the layer."""
    return any(_before_block in torch_private.hooks_before(module) for module in block.modules())


def keeping_prompt_ids(original: Callable[..., Any]) -> Callable[..., Any]:
    """`generate` withholds the prompt's ids from the model when it is also given `inputs_embeds`. Engram needs both."""

    @functools.wraps(original)  # `generate` checks its arguments against the signature
    def prepare(self: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> dict[str, Any]:
        inputs = original(self, input_ids, *args, **kwargs)
        embeds = inputs.get("inputs_embeds")
        if embeds is not None and inputs.get("input_ids") is None and input_ids.numel() and is_watched(self):
            _check_ids_match(input_ids, kwargs.get("inputs_embeds", embeds))
            inputs["input_ids"] = input_ids[:, -embeds.shape[1] :]  # a filled cache holds the rest
        return inputs

    return prepare


def _running_layer(block: nn.Module) -> Any:
    site: Any = getattr(block, "engram", None)
    return site.running() if hasattr(type(site), "running") else site


def _begin_call(names: tuple[str, ...], entry: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
    given, state, layer = dict(zip(names, args, strict=False)) | kwargs, getattr(entry, _STATE), None
    for block in () if state.disabled else entry.get_submodule(state.blocks).children():
        if (layer := _running_layer(block)) is not None:
            break
    call = {} if layer is None else _read_call(given, entry, layer)
    if given.get("inputs_embeds") is not None:
        given["input_ids"] = None  # the model itself takes only one of the two
    return (), given | {"engram_ids": None} | {f"engram_{key}": each for key, each in call.items() if each is not None}


def _read_call(given: dict[str, Any], entry: Any, layer: Engram) -> dict[str, Any]:
    if (ids := given.get("input_ids")) is None:
        raise ValueError("Engram looks tokens up by their ids: pass input_ids, also beside inputs_embeds")
    if ids.ndim != 2:
        raise ValueError(f"input_ids must have the shape [batch, tokens], but got {list(ids.shape)}")
    if given.get("inputs_embeds") is not None:
        _check_ids_match(ids, given["inputs_embeds"])
    state = getattr(entry, _STATE)
    if entry.training and torch.is_grad_enabled() and not (torch.compiler.is_compiling() or state.has_trained):
        _refuse_useless(entry)
        state.has_trained = True  # looking at a weight waits for its device, so it is done once
    cache = given.get("cache", given.get("past_key_values"))
    cache, past = find_cache((), given) if cache is None else cache, None
    if cache is not None:
        check_cache(cache)
        if (problem := cache_problem(entry.config)) and any(isinstance(each, History) for each in cache.layers):
            raise ValueError(problem)
        past = cache.get_seq_length()
        past = past.clone() if isinstance(past, Tensor) else past  # the first block counts on in place
        setattr(cache, _NEW_HISTORIES, [])
    sequences = read_sequences(given, entry.config, cache, 0 if past is None else past)
    if (vocab_size := _vocab_size(entry)) > (known := layer.config.vocab_size):
        # Ids from `resize_token_embeddings`. A hash for the larger vocabulary would move every row.
        ids = ids.masked_fill((ids >= known) & (ids < vocab_size), layer.config.pad_token_id)
    if layer._context is not None:
        seq_idx = split_documents(given, layer._context.mesh, layer._context.layout, ids.device)
    else:
        seq_idx = None if sequences.starts is None else sequences.starts.cumsum(1)
    return dict(zip(_KEYWORDS, (ids, *sequences, seq_idx, past, cache), strict=True))


def _before_block(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
    layer, is_from_model, kwargs = _running_layer(block), "engram_ids" in kwargs, dict(kwargs)
    call = {key: kwargs.pop(f"engram_{key}", None) for key in _KEYWORDS}
    if layer is not None and not is_from_model:
        raise RuntimeError(
            "a block with Engram was called without its model's input_ids. Call the model itself, not its blocks or "
            "its forward method."
        )
    if layer is None or call["ids"] is None:
        return args, kwargs
    if (cache := find_cache(args, kwargs)) is not None:
        call["cache"] = cache
    if args:
        return (_run(layer, args[0], call), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": _run(layer, kwargs["hidden_states"], call)}


def _run(layer: Engram, hidden_states: Tensor, call: dict[str, Any]) -> Tensor:
    # In a model that spans devices, a block's inputs are moved only after this hook. Weights may be offloaded.
    device = layer.hasher.multipliers.device
    if device.type == "meta" and not hidden_states.is_meta:
        raise ValueError("Engram needs its hash's buffers in memory. Offload the model with offload_buffers=False.")
    sequences, state = Sequences(*(call[key] for key in Sequences._fields)).to(device), None
    if (cache := call["cache"]) is not None:
        past = 0 if call["past"] is None else call["past"]
        state = HistoryState(_history(cache, layer), layer, len(hidden_states), past, sequences)
    ids, seq_idx = call["ids"].to(device), None if call["seq_idx"] is None else call["seq_idx"].to(device)
    return layer(hidden_states.to(device), ids, token_mask=sequences.real, seq_idx=seq_idx, state=state)


def _history(cache: Cache, layer: Engram) -> History:
    check_cache(cache)
    new = getattr(cache, _NEW_HISTORIES, [])
    if (history := find_history([*cache.layers, *new], layer.layer_id)) is None:
        setattr(cache, _NEW_HISTORIES, [*new, history := new_history(cache, layer)])
    return history


def _end_call(entry: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    """New histories join the cache only now: it may grow its own layers during the call, and finds them by position."""
    if (cache := kwargs.get("engram_cache")) is None:
        cache = find_cache(tuple(output.values()) if isinstance(output, dict) else output, {})
    if cache is not None and (new := getattr(cache, _NEW_HISTORIES, None)):
        cache.layers.extend(new)
        setattr(cache, _NEW_HISTORIES, [])


def _refuse_useless(entry: nn.Module) -> None:
    """peft freezes what it doesn't know."""
    if not any(hasattr(module, "adapter_layer_names") for module in entry.modules()):
        return
    for layer in (getattr(module, "engram", None) for module in entry.modules()):
        if not isinstance(layer, Engram) or (weight := layer.projection.weight).requires_grad:
            continue
        if weight.is_meta or type(weight) is not nn.Parameter:  # offloaded or sharded
            continue
        table = layer.table
        is_empty = type(table) is Table and not (table.weight.requires_grad or table.weight.any())
        if is_empty or not weight[-layer.config.hidden_size :].any():
            raise ValueError(
                "the Engram memory is frozen and untrained, so this run would train none of it. Call add_engram after "
                "adding the adapter, or give the adapter's config modules_to_save=['engram']."
            )


def _vocab_size(entry: nn.Module) -> int:
    try:
        return embedding_weight(entry).shape[0]
    except (AttributeError, NotImplementedError):  # only the model around it knows where its embeddings are
        return getattr(entry.config, "vocab_size", 0)
