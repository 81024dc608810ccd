"""What the layers remember of each token, by its slot in the KV cache.

So it is shared, rolled back and freed with the KV blocks, and nothing is kept by request.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import subclass_attention_backend

from engram import EngramConfig

# Two slots after vLLM's: one that stays empty, and one for padding to write.
_BEFORE_START, _PADDING = -1, -2


class History:
    """A token's *window* is the tokens that its n-grams and its convolution read, ending in itself.

    `begin_step` leaves the windows in tensors that never move, so a captured graph needs nothing else of a batch.
    """

    ids: Tensor  # [slots]
    scales: dict[int, Tensor]  # [slots, H] for each layer, as in `EngramPool`

    def __init__(self, config: EngramConfig, attention: list[Any], vllm_config: Any) -> None:
        self.config, self.attention = config, attention[0]
        span = max(config.conv_kernel_size, 1) * config.max_ngram
        if (self.attention.sliding_window or span) < span:
            raise ValueError(
                f"the Engram memory reads {span} tokens, but vLLM keeps only the sliding window of "
                f"{self.attention.sliding_window}. Serve the model with `transformers serve --trust-remote-code`."
            )
        for layer in attention:  # all of them, so that they still share one builder
            layer.attn_backend = _passing_on_batches(layer.attn_backend)
        most = vllm_config.scheduler_config.max_num_batched_tokens
        self.window_slots = torch.full((most, span), _PADDING)
        self.window_ids = torch.zeros_like(self.window_slots)
        self.device = self.window_slots.device
        self._counting, self._lags = torch.arange(most, dtype=torch.int32), torch.arange(1 - span, 1)
        self._has_new_ids = vllm_config.model_config.get_vocab_size() > config.vocab_size
        self._allocate(0)

    @eager_break_during_capture
    def begin_step(self, ids: Tensor, positions: Tensor) -> None:
        """Store the batch's ids, and only then read the windows: a request may hit blocks that this step fills."""
        cache = self.attention.kv_cache  # [blocks, heads, tokens, width], once vLLM has sized it
        if cache.ndim == 4 and len(cache) * cache.shape[2] + 2 > len(self.ids):
            self._allocate(len(cache) * cache.shape[2])
        slots = self.window_slots[: len(ids)].fill_(_PADDING)
        if metadata := get_forward_context().attn_metadata:  # a run that only measures or captures may have none
            found = self._find_windows(positions, *metadata[self.attention.layer_name].engram_batch)
            slots[: len(found)] = found
        if self._has_new_ids:  # from `resize_token_embeddings`
            ids = ids.masked_fill(ids >= self.config.vocab_size, self.config.pad_token_id)
        self.ids[slots[:, -1]] = ids.long()
        self.window_ids[: len(ids)] = self.ids[slots]

    def _find_windows(self, positions: Tensor, batch: Any, block_size: int) -> Tensor:
        own = batch.slot_mapping[: len(positions), None]  # negative for padding
        request = torch.searchsorted(batch.query_start_loc[1:-1], self._counting[: len(own)], right=True)
        at = positions[: len(own), None] + self._lags
        blocks = batch.block_table_tensor[request[:, None], at.clamp(min=0) // block_size]
        slots = (at % block_size).add_(blocks, alpha=block_size)
        return slots.masked_fill_(at < 0, _BEFORE_START).masked_fill_(own < 0, _PADDING)

    def _allocate(self, slots: int) -> None:
        self.ids = torch.full((slots + 2,), -1, device=self.device)
        shape = slots + 2, self.config.hc_mult
        self.scales = {i: self.ids.new_zeros(shape, dtype=torch.float32) for i in self.config.layer_ids}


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
