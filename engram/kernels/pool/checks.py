"""What a step and a pool's methods take: first the metadata, which fake calls share, and then the values."""

from typing import Any

import torch
from torch import Tensor

from engram import validation
from engram.kernels.contract import compute_dtype
from engram.kernels.mixer.plan import Options
from engram.kernels.pool.contract import PADDING, Move
from engram.kernels.pool.plan import Appended, Limits, Requests, Slots, Step

# What each move's arguments `slots` and `others` are to the user.
_NAMES: dict[int, tuple[str, str]] = {
    Move.COMMIT: ("slots", "accepted"),
    Move.RESET: ("slots", ""),
    Move.GATHER: ("target_slots", "source_slots"),
}


def check_indices(name: str, tensor: Any, device: torch.device, length: int | None = None) -> None:
    validation.check_tensor(name, tensor, device)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, but got {tensor.dtype}")
    if tensor.ndim != 1:
        raise ValueError(f"{name} must have one axis, but got the shape {list(tensor.shape)}")
    if length is not None:
        validation.check_shape(name, tensor, (length,))


def _check_slots_of(name: str, tensor: Tensor, like: Tensor, dtype: torch.dtype, *slot: int) -> None:
    """A tensor of the pool. Its slots may lie apart, as they do in an engine's pages."""
    validation.check_exactly(f"pool.{name}", tensor, like.device, dtype, (like.shape[0], *slot))
    size, is_dense = 1, True
    for length, stride in zip(slot[::-1], tensor.stride()[::-1], strict=False):
        size, is_dense = size * length, is_dense and (length == 1 or stride == size)
    if size and not (is_dense and (tensor.shape[0] == 1 or tensor.stride(0) >= size)):
        raise ValueError(
            f"pool.{name} must have contiguous slots that don't overlap, but got the shape {list(tensor.shape)} with "
            f"strides {list(tensor.stride())}"
        )


def _check_axes(pool: Any, **axes: int) -> None:
    for name, count in axes.items():
        validation.check_tensor(f"pool.{name}", tensor := getattr(pool, name))
        if tensor.ndim != count or tensor.shape[0] == 0:
            raise ValueError(f"pool.{name} must have {count} axes and a slot, but got the shape {list(tensor.shape)}")


def _check_past(pool: Any, context: int, reach: int) -> int:
    """Of the pool's `tokens` and `scales`. Return the rows in a slot of `scales`."""
    _check_axes(pool, tokens=2, scales=3)
    max_draft = max(pool.tokens.shape[1] - context, 0)
    rows = reach + max_draft if reach else 0
    _check_slots_of("tokens", pool.tokens, pool.tokens, torch.int64, context + max_draft)
    _check_slots_of("scales", pool.scales, pool.tokens, compute_dtype(pool.scales.dtype), rows, pool.scales.shape[2])
    return rows


def check_requests(requests: Requests, limits: Limits) -> None:
    _check_past(requests, limits.context, limits.reach)
    ids, mask, slots, boundaries, tokens, _ = requests
    check_indices("input_ids", ids, tokens.device)
    if mask is not None:
        validation.check_tensor("token_mask", mask, tokens.device)
        validation.check_shape("token_mask", mask, ids.shape)
    check_indices("slots", slots, tokens.device, ids.shape[0] if boundaries is None else None)
    if boundaries is not None:
        check_indices("cu_seqlens", boundaries, tokens.device, slots.shape[0] + 1)
    if not limits.commit and tokens.shape[1] == limits.context:
        raise ValueError("commit=False needs a pool with room for a draft, but this one has max_draft=0")


def check_append(appended: Appended, commit: bool) -> None:
    spans, joined, tokens, drafted = appended
    validation.check_exactly("spans", spans, tokens.device, torch.int64, (spans.shape[0], 3))
    validation.check_exactly("joined", joined, tokens.device, torch.int64, (joined.shape[0], joined.shape[-1]))
    _check_slots_of("drafted", drafted, tokens, torch.int64)


def check_step(step: Step, options: Options, commit: bool) -> None:
    """What `locate` has not seen: the layer's weights, its activations, and the pool's other tensors."""
    x, kv, device = step.x, step.kv, step.x.device
    validation.check_weights(step.weight_hidden, step.weight_embed, device)
    (streams, width), tokens = step.weight_hidden.shape, kv.shape[: 2 if step.spans is None else 1]
    validation.check_conv_weights(step.norm_weight, step.conv_weight, (streams, width), device)
    validation.check_floats("hidden", x)
    validation.check_shape("hidden", x, (*tokens, streams, width), (*tokens, streams * width))
    validation.check_floats("kv", kv, device)
    validation.check_shape("kv", kv, (*kv.shape[:2], (streams + 1) * width))
    real, reach = compute_dtype(x.dtype, kv.dtype), (step.conv_weight.shape[2] - 1) * options.dilation
    if step.spans is None:
        validation.check_exactly("state", step.values, device, kv.dtype, (tokens[0], reach, width))
        validation.check_exactly("state", step.past_scales, device, real, (tokens[0], reach, streams))
        return
    rows = _check_past(step, options.dilation - 1, reach)
    _check_slots_of("values", step.values, step.tokens, kv.dtype, rows, width)
    _check_slots_of("scales", step.scales, step.tokens, real, rows, streams)
    check_append(Appended._make(step[-4:]), commit)


def check_move(slots: Tensor, others: Tensor | None, pool: Slots, move: int, max_draft: int) -> None:
    _check_axes(pool, tokens=2, values=3, scales=3)
    validation.check_count("pool.max_draft", max_draft, pool.tokens.shape[1] - 1, least=0)
    rows = _check_past(pool, pool.tokens.shape[1] - max_draft, max(pool.scales.shape[1] - max_draft, 0))
    validation.check_floats("pool.values", pool.values)
    _check_slots_of("values", pool.values, pool.tokens, pool.values.dtype, rows, pool.values.shape[2])
    _check_slots_of("drafted", pool.drafted, pool.tokens, torch.int64)
    check_indices(_NAMES[move][0], slots, pool.tokens.device)
    if move != Move.RESET:
        check_indices(_NAMES[move][1], others, pool.tokens.device, slots.shape[0])


def _check_slot_values(name: str, slots: list[int], slot_count: int, may_repeat: bool = False) -> None:
    seen = set()
    for slot in slots:
        if not PADDING <= slot < slot_count:
            raise ValueError(f"{name} must be from 0 to {slot_count - 1}, or -1 for padding, but holds {slot}")
        if slot in seen and slot != PADDING and not may_repeat:
            raise ValueError(f"{name} must name each slot at most once, but holds {slot} twice")
        seen.add(slot)


def check_request_values(slots: Tensor, boundaries: Tensor | None, count: int, slot_count: int, longest: int) -> None:
    """On the CPU."""
    listed = slots.tolist()
    _check_slot_values("slots", listed, slot_count)
    if boundaries is None:
        return
    edges = boundaries.tolist()
    for r, (slot, start, end) in enumerate(zip(listed, edges, edges[1:], strict=False)):
        if not 0 <= start <= end <= count:
            raise ValueError(
                f"cu_seqlens must never decrease, and stay from 0 to the {count} tokens, but gives request {r} the "
                f"tokens from {start} to {end}"
            )
        if end - start > longest and slot != PADDING:
            raise ValueError(
                f"with commit=False a request may have the pool's max_draft={longest} tokens, but cu_seqlens gives "
                f"request {r} {end - start}"
            )


def check_move_values(move: int, slots: Tensor, others: Any, drafted: Tensor, max_draft: int) -> None:
    """On the CPU."""
    listed = slots.tolist()
    _check_slot_values(_NAMES[move][0], listed, len(drafted))
    if move == Move.GATHER:
        _check_slot_values(_NAMES[move][1], others.tolist(), len(drafted), may_repeat=True)
    elif move == Move.COMMIT:
        for slot, accepted, most in zip(listed, others.tolist(), drafted[slots].tolist(), strict=True):
            if slot != PADDING and not 0 <= accepted <= most:
                raise ValueError(
                    f"accepted must be from 0 to the {most} tokens of slot {slot}'s draft, but got {accepted}"
                )
