"""Runs a model with vectors added before some blocks, as its memory will. The model itself doesn't change."""

import contextlib
import copy
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from engram.hf.decoder import embedding_weight, find_cache, find_model
from engram.hf.history import cache_problem
from engram.hf.teaching.text import Tokens, common_start

_PADDING = -1


class Begun(NamedTuple):
    """Texts that end together. What they begin with in common comes first, and then the padding."""

    ids: Tensor
    rows: Tensor  # that each token reads
    cache: Any  # of the tokens before the first that reads a row
    cached: int


class Pupil:
    def __init__(self, model: Any, blocks: Sequence[nn.Module]) -> None:
        base = find_model(model)
        self._model, self._blocks, self.device = model, blocks, embedding_weight(base).device
        self._keyword = "cache" if "cache" in inspect.signature(base.forward).parameters else "past_key_values"
        self._decodes = not cache_problem(base.config)
        with torch.no_grad():
            layers = getattr(self._run(self.pad([(1, 1)]), 0, None)[1], "layers", [None])
        # A step would write a recurrent state in place, and padding in a text's middle would use up a window.
        self._may_cache = all(type(each) in (DynamicLayer, DynamicSlidingWindowLayer) for each in layers)
        self._window = min(getattr(each, "sliding_window", math.inf) for each in layers)

    @torch.no_grad()
    def begin(self, texts: Sequence[Tokens], rows: Sequence[Tokens], following: int = 0, kept: int = 1) -> Begun:
        """Run what no vector can change, but for the last `kept` tokens. `following` more may be appended."""
        unread = [next((i for i, row in enumerate(each) if row), len(each) - 1) for each in rows]
        longest = max(map(len, texts))
        may_share = self._may_cache and longest + following <= self._window
        shared = min(len(common_start(texts)), *unread, longest - kept) if may_share else 0
        ids, read = (
            self.pad([(*each[:shared], *[fill] * (longest - len(each)), *each[shared:]) for each in values])
            for values, fill in ((texts, _PADDING), (rows, 0))
        )
        first = min(longest - kept, *(longest - len(text) + count for text, count in zip(texts, unread, strict=True)))
        if not self._may_cache or not first:
            return Begun(ids, read, None, 0)
        cache = None
        if shared:
            cache = self._run(ids[:1, :shared], 0, None)[1]
            cache.batch_repeat_interleave(len(texts))
        return Begun(ids, read, self._run(ids[:, :first], shared, cache)[1] if first > shared else cache, first)

    def logits(self, begun: Begun, count: int, added: Callable[[int, Tensor], Tensor]) -> Tensor:
        """Of the last `count` tokens. `added` gives the vectors `[B, S, D]`, from a block's number and its input."""

        def add(number: int, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            hidden = args[0] if args else kwargs["hidden_states"]
            vectors = added(number, hidden.detach()).to(hidden.device)
            hidden = (hidden + vectors.view(*vectors.shape[:2], *[1] * (hidden.ndim - 3), -1)).to(hidden.dtype)
            return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})

        with contextlib.ExitStack() as hooks:
            for number, block in enumerate(self._blocks):
                hooks.enter_context(block.register_forward_pre_hook(functools.partial(add, number), with_kwargs=True))
            return self._run(begun.ids, begun.cached, begun.cache, count, begun.cache is not None)[0]

    @torch.no_grad()
    def reply(self, begun: Begun, count: int) -> tuple[Tensor, Tensor]:
        """The base's greedy tokens `[B, count]`, and its logits for each."""
        ids, cache, cached, found = begun.ids, copy.deepcopy(begun.cache), begun.cached, []
        for _ in range(count):
            logits, cache = self._run(ids, cached, cache)
            ids, cached = torch.cat([ids, logits.argmax(2)], 1), 0 if cache is None else ids.shape[1]
            found.append(logits)
        return ids[:, -count:], torch.cat(found, 1)

    def pad(self, values: Sequence[Tokens], fill: int = _PADDING) -> Tensor:
        return pad_sequence([torch.tensor(each, device=self.device) for each in values], True, fill, "left")

    def _run(self, ids: Tensor, cached: int, cache: Any, count: int = 1, caches: bool = True) -> tuple[Tensor, Any]:
        mask = (ids != _PADDING).long()
        output = self._model(
            input_ids=ids[:, cached:].clamp(min=0),
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, cached:],
            use_cache=caches and self._decodes,
            # A count would give the head a strided input, which is far slower.
            logits_to_keep=torch.arange(-count, 0, device=self.device),
            **{self._keyword: cache},
        )
        logits = output.logits[:, -count:].to(self.device, torch.promote_types(output.logits.dtype, torch.float32))
        return logits, find_cache((), output) if self._decodes else None
