"""Reading padding and packing from the arguments of a model's call, so that Engram looks back as attention does."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from engram.hf.checks import require

# Masks written by hand hide a token with anything from -1e4 to -inf.
_HIDDEN_BELOW = -1e3

SKIP_PROBLEM = (
    "Engram can't follow an attention_mask in which a token skips the real token before it, as in a tree, a shared "
    "prefix, or a cache rolled back by masking"
)


class Sequences(NamedTuple):
    """Each is bool `[B, S]`."""

    real: Tensor | None = None  # not padding; without it, every token is real
    starts: Tensor | None = None  # begins a new sequence
    skips: Tensor | None = None  # continues a sequence but doesn't see the token before it, which must be padding

    def to(self, device: torch.device) -> "Sequences":
        return Sequences(*(each if each is None or each.device == device else each.to(device) for each in self))


def read_sequences(given: dict[str, Any], config: Any, cache: Cache | None, past: Tensor | int) -> Sequences:
    """`given` holds the call's arguments by name, and `past` tokens came before it."""
    ids, mask, layer_idx = given["input_ids"], given.get("attention_mask"), 0
    if isinstance(mask, dict):
        mask, layer_idx = _widest_mask(mask, config.get_text_config().layer_types)
    if mask is None:
        found = Sequences(starts=_position_jumps(given.get("position_ids")))
    elif isinstance(mask, Tensor) and mask.ndim == 2:
        found = _read_padding(mask, past, ids.shape[1])
    elif isinstance(mask, Tensor) and mask.ndim == 4:
        dropped = 0 if cache is None else cache.get_mask_sizes(ids.shape[1], layer_idx)[1]
        found = _read_matrix(mask[:, 0], _own_columns(mask, past - dropped, ids.shape[1]))
    else:
        came = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(f"Engram needs an attention_mask that is a tensor with 2 or 4 axes, but got {came}")

    if (declared := _declared_starts(given, ids)) is not None:
        require(past == 0, "Engram can't continue a filled cache with seq_idx or cu_seq_lens_q")
        found = Sequences(found.real, declared if found.starts is None else declared | found.starts, found.skips)
    return Sequences(*(each if each is None or each.shape == ids.shape else each.expand(ids.shape) for each in found))


@torch.compiler.disable
def split_documents(given: dict[str, Any], mesh: Any, layout: str, device: torch.device) -> Tensor | None:
    """`seq_idx` under `context_parallel`, where all ranks must give a document the same number."""
    shape, mask, positions = given["input_ids"].shape, given.get("attention_mask"), given.get("position_ids")
    if (seq_idx := given.get("seq_idx")) is not None:
        return seq_idx.to(device).expand(shape)
    is_padding = isinstance(mask, Tensor) and mask.ndim == 2
    if given.get("cu_seq_lens_q") is not None or not (mask is None or is_padding):
        raise ValueError("under context_parallel, Engram needs seq_idx, numbered before the split, to find documents")
    if is_padding or (positions := _counting_positions(positions)) is None:
        return None
    rank, index = mesh.get_local_rank(), torch.arange(shape[1], device=device)
    if layout == "zigzag":
        half = shape[1] // 2
        index += torch.where(index < half, rank, 2 * mesh.size() - 2 - rank) * half
    else:
        lengths = index.new_empty(mesh.size())
        dist.all_gather(list(lengths.split(1)), index.new_full((1,), shape[1]), mesh.get_group())
        index += lengths[:rank].sum()
    return (index - positions.to(device)).expand(shape)  # where each token's document begins


def _widest_mask(masks: dict[str, Any], layer_types: list[str]) -> tuple[Any, int]:
    for kind in ("full_attention", "sliding_attention"):
        if kind in masks and kind in layer_types:
            return masks[kind], layer_types.index(kind)
    raise ValueError(f"Engram can't read padding from an attention_mask for {list(masks)}. Use a dynamic cache.")


def _own_columns(mask: Tensor, first: Tensor | int, count: int) -> Tensor:
    """Where the call's tokens stand among the mask's keys."""
    require(first + count <= mask.shape[-1], "attention_mask must cover the cached tokens and the new ones")
    return torch.arange(count, device=mask.device) + first


def _read_padding(mask: Tensor, past: Tensor | int, count: int) -> Sequences:
    if not torch.compiler.is_compiling() and isinstance(past, int) and past > 0 and past + count == mask.shape[1]:
        mask = mask.bool()  # the usual decoding step, in fewer calls
        return Sequences(real := mask[:, past:], None, real > mask[:, past - 1 : -1])
    mask, own = mask.bool(), _own_columns(mask, past, count)
    real = mask[:, own]
    return Sequences(real, None, real & ~mask[:, (own - 1).clamp(min=0)])


def _read_matrix(mask: Tensor, own: Tensor) -> Sequences:
    """`mask` is `[B, S, keys]`."""
    sees = mask > _HIDDEN_BELOW if mask.is_floating_point() else mask.bool()
    rows = torch.arange(len(own), device=mask.device)
    real = sees[:, rows, own]
    starts = real & (sees.to(torch.uint8).argmax(-1) == own)
    skips = real & ~starts & ~sees[:, rows, (own - 1).clamp(min=0)]
    require(~(skips[:, 1:] & real[:, :-1]), SKIP_PROBLEM)
    return Sequences(real, starts, skips)


def _counting_positions(position_ids: Tensor | None) -> Tensor | None:
    """Multimodal rotary positions jump inside a sequence. Where there are four rows, the first counts tokens."""
    if position_ids is not None and position_ids.ndim == 3:
        return position_ids[0] if len(position_ids) == 4 else None
    return position_ids


def _position_jumps(position_ids: Tensor | None) -> Tensor | None:
    if (position_ids := _counting_positions(position_ids)) is None or position_ids.shape[-1] == 1:
        return None
    return F.pad(position_ids.diff() != 1, (1, 0))


def _declared_starts(given: dict[str, Any], ids: Tensor) -> Tensor | None:
    if (seq_idx := given.get("seq_idx")) is not None:
        return F.pad(seq_idx.diff() != 0, (1, 0))
    if (ends := given.get("cu_seq_lens_q")) is not None:
        return torch.isin(torch.arange(ids.numel(), device=ends.device), ends).view(ids.shape)
    return None
