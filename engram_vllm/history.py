"""What the layers remember of each token, by its slot in the KV cache.

So it is shared, rolled back and freed with the KV blocks, and nothing is kept by request.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import subclass_attention_backend

from engram import EngramConfig
from engram.functional.assertions import assert_on_device
from engram.kernels.lookup.contract import NO_TOKEN
from engram_vllm.startup import is_untried, unexpected

# Two slots after vLLM's: one that stays empty, and one for padding to write.
_BEFORE_START, _PADDING = -1, -2


class Step(NamedTuple):
    """A step looks up `M` n-grams: those of its `T` tokens, and then earlier ones that the convolution reads.

    An earlier token's value follows from the ids, so it is computed again. Its scales depend on its hidden state, and
    are kept.
    """

    ids: Tensor  # [M, 1]
    before: Tensor  # [M, max_ngram - 1]
    sources: Tensor  # [T, K]: the n-gram that each tap of the convolution reads. The last is the token's own.
    slots: Tensor  # [T, K]: where that one's scales are


class History:
    """A token's *window* is the tokens that its n-grams and its convolution read, ending in itself.

    `begin_step` leaves the `step` in memory that never moves, so a captured graph needs nothing else of a batch.
    """

    ids: Tensor  # [slots]
    scales: dict[int, Tensor]  # [slots, H] for each layer, as in `EngramPool`
    step: Step

    def __init__(self, config: EngramConfig, attention: list[Any], vllm_config: Any) -> None:
        self.config, self._compilation = config, vllm_config.compilation_config
        self.attention = max(attention, key=_window)  # its blocks are freed last
        taps = max(config.conv_kernel_size, 1)
        if (window := _window(self.attention)) < (span := taps * config.max_ngram):
            raise ValueError(
                f"the Engram memory reads {span} tokens, but vLLM keeps only the sliding window of {window}. Serve "
                "the model with `transformers serve --trust-remote-code`."
            )
        for layer in attention:  # all of them, so that they still share one builder
            layer.attn_backend = _passing_on_batches(layer.attn_backend)
        most = vllm_config.scheduler_config.max_num_batched_tokens
        shapes = (most * taps, 1), (most * taps, config.max_ngram - 1), (most, taps), (most, taps)
        self._room = [torch.zeros(shape, dtype=torch.int64) for shape in shapes]
        self._counting, self._lags = torch.arange(most * taps), torch.arange(1 - span, 1)
        self._taps = slice(config.max_ngram - 1, None, config.max_ngram)  # of a window
        self._has_new_ids = vllm_config.model_config.get_vocab_size() > config.vocab_size
        self.device = self._lags.device
        self._allocate(0)

    @eager_break_during_capture
    def begin_step(self, ids: Tensor, positions: Tensor) -> None:
        """Store the batch's ids, and only then read the windows: a request may hit blocks that this step fills."""
        if ids is None or ids.ndim != 1 or positions.shape != ids.shape:
            raise unexpected("it doesn't give the model one id and one position for each token")
        slots, starts = self._lags.new_full((len(ids), len(self._lags)), _PADDING), None
        if metadata := get_forward_context().attn_metadata:  # a run that only measures or captures may have none
            batch, block_size = metadata[self.attention.layer_name].engram_batch
            self._follow_cache(block_size)
            starts = batch.query_start_loc.long()
            request = torch.searchsorted(starts[1:-1], self._counting[: len(ids)], right=True)
            found = self._find_windows(positions, request, batch, block_size)
            slots[: len(found)] = found
        if self._has_new_ids:  # from `resize_token_embeddings`
            ids = ids.masked_fill(ids >= self.config.vocab_size, self.config.pad_token_id)
        self.ids[slots[:, -1]] = ids.long()
        windows, size = self.ids[slots], self.config.max_ngram
        if starts is not None and self._has_long_runs(len(ids), len(starts) - 1):
            earlier, sources = self._before_each_request(windows, starts[:-1], request)
        else:
            earlier, sources = self._before_each_token(windows)
        ngrams = torch.cat([windows[:, -size:], earlier.reshape(-1, size)])
        # Before a sequence's start there is no id. Any will do, since the scales there are zero.
        parts = ngrams[:, -1:].clamp(min=0), ngrams[:, :-1], sources, slots[:, self._taps]
        self.step = Step._make(room[: len(part)].copy_(part) for room, part in zip(self._room, parts, strict=True))

    def _has_long_runs(self, tokens: int, requests: int) -> bool:
        """Whether the batch has most values itself. A graph's shapes can't follow the number of requests, though."""
        is_captured = tokens <= (self._compilation.max_cudagraph_capture_size or 0)
        return self.config.conv_kernel_size > 1 and tokens > requests * self.config.max_ngram and not is_captured

    def _before_each_token(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """The earlier n-grams, and the `sources`."""
        count, size = len(windows), self.config.max_ngram
        past = windows.shape[1] // size - 1
        sources = self._counting[count : count * (past + 1)].view(count, past), self._counting[:count, None]
        return windows[:, :-size], torch.cat(sources, 1)

    def _before_each_request(self, windows: Tensor, starts: Tensor, request: Tensor) -> tuple[Tensor, Tensor]:
        count, starts = len(windows), starts.clamp(max=len(windows) - 1)  # a request may be padding
        earlier = windows[starts, :-1].unfold(1, self.config.max_ngram, 1)
        in_batch = self._counting[:count, None] + self._lags[self._taps]
        in_request = in_batch - starts[request, None]
        return earlier, in_batch.where(in_request >= 0, count + (request[:, None] + 1) * earlier.shape[1] + in_request)

    def _find_windows(self, positions: Tensor, request: Tensor, batch: Any, block_size: int) -> Tensor:
        own = batch.slot_mapping[: len(positions), None]  # negative for padding
        at = positions[: len(own), None] + self._lags
        blocks = batch.block_table_tensor[request[: len(own), None], at.clamp(min=0) // block_size]
        slots = (at % block_size).add_(blocks, alpha=block_size)
        slots.masked_fill_(at < 0, _BEFORE_START).masked_fill_(own < 0, _PADDING)
        if self._positions is not None:
            self._positions[own.masked_fill(own < 0, _PADDING)] = at[:, -1:]
            problem = unexpected("its KV cache holds tokens that the model didn't put there")
            assert_on_device((self._positions[slots] == at) | (slots < 0), str(problem))
        return slots

    def _follow_cache(self, block_size: int) -> None:
        cache = self.attention.kv_cache  # [blocks, heads, tokens, width], with no heads under MLA
        if cache.ndim < 3:  # vLLM has not sized it yet
            return
        if is_untried() and cache.shape[-2] != block_size:
            raise unexpected(f"its KV cache has the shape {list(cache.shape)}, for blocks of {block_size} tokens")
        if (slots := len(cache) * cache.shape[-2]) + 2 > len(self.ids):
            self._allocate(slots)

    def _allocate(self, slots: int) -> None:
        self.ids = torch.full((slots + 2,), NO_TOKEN, device=self.device)
        shape = slots + 2, self.config.hc_mult
        self.scales = {i: self.ids.new_zeros(shape, dtype=torch.float32) for i in self.config.layer_ids}
        self._positions = self.ids.clone() if is_untried() else None  # to see that vLLM moves no token


def _window(attention: Any) -> float:
    return getattr(attention, "sliding_window", None) or math.inf


@functools.cache
def _passing_on_batches(backend: Any) -> Any:
    """The back end, with the batch's block table in its metadata. Not all have one there: FlashInfer doesn't."""

    class Builder(backend.get_builder_cls()):  # type: ignore[misc]
        supports_update_block_table = False  # which would pass `build` by

        def build(self, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **kwargs: Any) -> Any:
            metadata = super().build(common_prefix_len, common_attn_metadata, *args, **kwargs)
            metadata.engram_batch = common_attn_metadata, self.kv_cache_spec.block_size
            return metadata

    return subclass_attention_backend("Engram", backend, Builder)
