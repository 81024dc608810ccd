"""The n-gram hash of one layer, with its constants as persistent buffers."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from engram import torch_private
from engram.config import EngramConfig
from engram.dispatch import routing
from engram.functional.checked_tokens import check_multipliers, checked_tokens
from engram.functional.lookup import look_up
from engram.kernels.lookup import reference
from engram.kernels.lookup.arithmetic import check_hash_arithmetic
from engram.kernels.lookup.plan import Found
from engram.modules import saved_hash
from engram.modules.hash_constants import numpy_multipliers, primes_from, splitmix_multipliers
from engram.modules.initialization import SelfInitializing
from engram.modules.table import Stored


class NgramHasher(SelfInitializing):
    """Maps tokens to table rows. The constants are saved, because a table means nothing without them."""

    multipliers: Tensor  # [max_ngram]
    primes: Tensor  # [heads]
    offsets: Tensor  # [heads]
    token_map: Tensor | None  # [vocab_size]

    def __init__(
        self, config: EngramConfig, layer_id: int, token_map: Tensor | Sequence[int] | None, device: Any = None
    ) -> None:
        super().__init__()
        self.config = config
        # Kept apart from the buffers, which have no values on `meta`.
        self._constants = _constants(config, layer_id, token_map)
        self.rows = int(self._constants["primes"].sum())
        for name, values in self._constants.items():
            self.register_buffer(name, torch.empty(values.shape, dtype=torch.int64, device=device))
        if token_map is None:
            self.register_buffer("token_map", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, values in self._constants.items():
            self._buffer_in_int64(name).copy_(values)

    def keep_loaded(self) -> None:
        """After a loader has set the buffers by itself: check them, and let `reset_parameters` come back to them."""
        if not self.primes.is_meta:
            self.load_state_dict(self.state_dict())
            self._constants = {name: values.clone() for name, values in self._intact_constants().items()}

    def arguments(self, stored: Stored) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The lookup's `Inputs` from `multipliers` on, and its `Options`."""
        constants = torch_private.attributes(self, NgramHasher, "multipliers", "primes", "offsets", "token_map")
        config, (values, scales, sparse, factor, dtype) = self.config, stored
        options = config.vocab_size, config.pad_token_id, config.cut_at_pad, dtype, sparse
        return (*constants, values, scales, factor), options

    def look_up(self, ids: Tensor, mask: Any, seq_idx: Any, history: Any, previous: Any, stored: Stored) -> Found:
        """It has the rows' values if `stored` has a table, unless the kernel can't run."""
        others, options = self.arguments(stored)
        inputs = ids, mask, seq_idx, history, previous, *others
        route = routing.choose(*inputs)
        if route is not routing.Route.REFERENCE and torch_private.is_plain(self, NgramHasher):
            return look_up(route, inputs, options)
        return look_up_by_call(self, ids, mask, seq_idx, history, previous)

    def forward(self, tokens: Tensor, segment: Tensor | None) -> Tensor:
        """Rows `[B, S, heads]` of checked tokens `[B, max_ngram - 1 + S]`, whose history is in front.

        In tensor operations, for `torch.func`, portable exports, and hooks on this module.
        """
        config, multipliers = self.config, self.multipliers
        check_multipliers(multipliers)
        if routing.choose(tokens) is routing.Route.EAGER:
            check_hash_arithmetic(tokens.device)
        windows = reference.ngram_windows(tokens, segment, config.max_ngram, config.pad_token_id, config.cut_at_pad)
        if self.token_map is not None:
            windows = self.token_map[windows]
        return reference.hash_windows(windows, multipliers, self.primes, self.offsets)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "NgramHasher":
        """Follow the device only: `to_empty` and `type` would destroy the hash, and few checkpoints restore it."""
        for name, constant in self._constants.items():
            old = self.get_buffer(name)
            new = fn(old)
            if new is not old:
                setattr(self, name, (constant if old.is_meta else old).to(new.device, copy=True))
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any) -> None:
        """The hasher is a layer's first part, so a refusal here leaves the whole layer as it was."""
        is_mapped = f"{prefix}token_map" in state_dict
        if f"{prefix}multipliers" in state_dict and is_mapped != (self.token_map is not None):
            raise ValueError(
                f"{prefix}token_map is in the {'checkpoint' if is_mapped else 'layer'} alone, so n-grams would read "
                f"wrong rows. Build the layer {'with the saved' if is_mapped else 'without a'} token_map."
            )
        own = self._intact_constants()
        saved = {name: state_dict[prefix + name] for name in own if prefix + name in state_dict}
        # PyTorch reports the rest.
        given = {name: each for name, each in saved.items() if _has_values(each) and each.shape == own[name].shape}
        for name, values in saved_hash.restore({name: given[name].cpu() for name in given}, own, prefix).items():
            if given[name].dtype is not torch.int64 or not torch.equal(given[name].cpu(), values):
                state_dict[prefix + name] = values.to(given[name].device)
            self._buffer_in_int64(name)
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)

    def _intact_constants(self) -> saved_hash.Constants:
        """On the CPU: the buffers, which may hold a loaded hash, or failing those what the layer was built with."""
        buffers = {name: self.get_buffer(name) for name in self._constants}
        if not all(map(_has_values, buffers.values())):
            return self._constants
        buffers = {name: values.cpu() for name, values in buffers.items()}
        return self._constants if saved_hash.find_damage(buffers) else buffers

    def _buffer_in_int64(self, name: str) -> Tensor:
        """Undo a cast that went around `_apply`, before the buffer is written."""
        if self.get_buffer(name).dtype is not torch.int64:
            setattr(self, name, self.get_buffer(name).long())
        return self.get_buffer(name)

    def extra_repr(self) -> str:
        return f"max_ngram={self.config.max_ngram}, heads={self.config.heads}, mapped={self.token_map is not None}"


def look_up_by_call(hasher: Any, ids: Tensor, mask: Any, seq_idx: Any, history: Any, previous: Any) -> Found:
    """By a hasher's `forward`, so with no values."""
    config = hasher.config
    tokens = reference.after_history(checked_tokens(ids, mask, config.vocab_size), history, config.max_ngram)
    segment = None if seq_idx is None else reference.number_segments(seq_idx.long(), previous)
    return Found(rows=hasher(tokens, segment), values=None, joined=tokens, segment=segment)


def _has_values(tensor: Any) -> bool:
    return type(tensor) is Tensor and not tensor.is_meta


def _constants(config: EngramConfig, layer_id: int, token_map: Tensor | Sequence[int] | None) -> dict[str, Tensor]:
    mapped = None if token_map is None else _checked_token_map(token_map, config.vocab_size)
    vocab_size = config.vocab_size if mapped is None else int(mapped.max()) + 1
    position = config.layer_ids.index(layer_id)
    if config.multiplier_rule == "numpy":
        multipliers = numpy_multipliers(config.max_ngram, vocab_size, config.seed, layer_id)
    else:
        multipliers = splitmix_multipliers(config.max_ngram, vocab_size, config.seed, position)
    primes = primes_from(config.rows_per_head, config.heads, skip=position * config.heads)
    lists = {"multipliers": multipliers, "primes": primes, "offsets": [0, *itertools.accumulate(primes[:-1])]}
    constants = {name: torch.tensor(values, dtype=torch.int64, device="cpu") for name, values in lists.items()}
    return constants if mapped is None else constants | {"token_map": mapped}


def _checked_token_map(token_map: Tensor | Sequence[int], vocab_size: int) -> Tensor:
    if isinstance(token_map, Tensor) and token_map.is_meta:
        raise ValueError("token_map must hold values, but got a tensor on meta. Create it with device='cpu'.")
    if isinstance(token_map, Sequence):
        _check_map_shape([len(token_map)], vocab_size)  # before a long one is converted
    mapped = torch.as_tensor(token_map, device="cpu")
    if mapped.is_floating_point() or mapped.is_complex() or mapped.dtype == torch.bool:
        raise TypeError(f"token_map must hold integers, but got {mapped.dtype}")
    _check_map_shape(list(mapped.shape), vocab_size)
    mapped = mapped.to(torch.int64, copy=True)
    low, high = int(mapped.min()), int(mapped.max())
    if low < 0 or high >= vocab_size:
        raise ValueError(f"token_map must hold ids from 0 to {vocab_size - 1}, but got {low} to {high}")
    return mapped


def _check_map_shape(shape: list[int], vocab_size: int) -> None:
    if shape != [vocab_size]:
        raise ValueError(
            f"token_map must have shape [{vocab_size}], the config's vocab_size, but got {shape}. "
            "Set vocab_size to len(tokenizer)."
        )
