"""A serving step in plain PyTorch, and the same behind the kernels' contracts, which define the terms.

No shape and no branch depends on a value, so a graph can capture all of it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engram import torch_private
from engram.kernels.lookup.contract import NO_TOKEN
from engram.kernels.mixer.plan import Options
from engram.kernels.mixer.reference import Formula, taps_of
from engram.kernels.pool import contract as c
from engram.kernels.pool.contract import PADDING, Move
from engram.kernels.pool.plan import Located, Slots, Step
from engram.kernels.shared.reference import select


def _count_to(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def _are_in_pool(slots: Tensor, slot_count: int) -> Tensor:
    return (slots >= PADDING) & (slots < slot_count)


def _are_sound(slots: Tensor, slot_count: int) -> Tensor:
    return _are_in_pool(slots, slot_count) & (((slots.unsqueeze(1) == slots).sum(1) == 1) | (slots == PADDING))


def _edges(slots: Tensor, boundaries: Tensor | None) -> tuple[Tensor, Tensor]:
    edges = _count_to(slots.shape[0] + 1, slots) if boundaries is None else boundaries.long()
    return edges[:-1], edges[1:]


def requests_are_sound(slots: Tensor, boundaries: Tensor | None, count: int, slot_count: int, longest: int) -> Tensor:
    start, end = _edges(slots, boundaries)
    fits = (start >= 0) & (start <= end) & (end <= count) & ((end - start <= longest) | (slots == PADDING))
    return (_are_sound(slots, slot_count) & fits).all()


def _owners(spans: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each token's request, which is 0 for padding, and its position."""
    _, start, length = spans.unbind(1)
    ahead = _count_to(count, spans).unsqueeze(1) - start
    owns = (ahead >= 0) & (ahead < length)
    return (owns * _count_to(spans.shape[0], spans)).sum(1), (owns * (ahead + 1)).sum(1) - 1


def _looked_back(past: Tensor, new: Tensor, request: Tensor, position: Tensor, lag: int) -> Tensor:
    """What lies `lag` before each token: in `new`, `[T, *]`, or else in its request's `past`, `[R, size, *]`."""
    if lag == 0:
        return new
    row = (past.shape[1] + position - lag).clamp(0, past.shape[1] - 1)
    return select(position >= lag, new[(_count_to(new.shape[0], new) - lag).clamp(min=0)], past[request, row])


def _held(tensor: Tensor, slots: Tensor) -> Tensor:
    return tensor[slots.clamp(min=0)]


def _put(tensor: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Padding repeats a real request's write. Where there is none, it writes slot 0 back as it is."""
    real = slots >= 0
    request = torch.where(real, _count_to(slots.shape[0], slots), real.int().argmax())
    tensor.index_put_((slots[request].clamp(min=0),), select(real[request], rows[request], tensor[:1]))


def locate(
    ids: Tensor,
    mask: Tensor | None,
    slots: Tensor,
    boundaries: Tensor | None,
    past: tuple[Tensor, Tensor],
    sound: Tensor,
) -> Located:
    """`past` has the pool's tokens and scales, without the drafts. Unless all is `sound`, all is padding."""
    (start, end), (tokens, scales) = _edges(slots, boundaries), past
    kept = sound & (slots >= 0) & (end > start)
    slots = torch.where(kept, slots.long(), PADDING)
    spans = torch.stack([slots, start * kept, (end - start) * kept], 1)
    request, position = _owners(spans, ids.shape[0])
    real, given, held = position >= 0, select(mask, ids.long(), NO_TOKEN), _held(tokens, slots)
    history = [_looked_back(held, given, request, position, lag) for lag in range(tokens.shape[1], 0, -1)]
    live = real if mask is None else real & mask.bool()
    past_scales = select(kept, _held(scales, slots), 0)
    return Located(select(real, torch.stack(history, 1), NO_TOKEN), live.unsqueeze(1), position, spans, past_scales)


def mix(
    x: Tensor | None,
    new: tuple[Tensor, Tensor, Tensor],
    past: tuple[Any, Any],
    taps: Tensor,
    spans: Tensor,
    dilation: int,
) -> Tensor:
    """`[T, H, D]` in the compute dtype. `new` is `v`, `g` and `c`; `past` the values by slot and scales by request."""
    (v, g, scale), (values, past_scales) = new, past
    request, position = _owners(spans, v.shape[0])
    past_values = _held(values[:, : past_scales.shape[1]], spans[:, 0]) if taps.shape[0] > 1 else values
    y: Any = 0
    for j in range(taps.shape[0]):
        lag = (taps.shape[0] - 1 - j) * dilation
        factor = _looked_back(past_scales, scale, request, position, lag)
        row = _looked_back(past_values, v, request, position, lag).to(taps.dtype).unsqueeze(1)
        row = select(factor != 0, row, 0)
        y = y + taps[j] * (factor.unsqueeze(2) * row)
    out = g.unsqueeze(2) * row + F.silu(y)
    return select(position >= 0, out, 0) if x is None else select(position >= 0, x + out, x.to(out.dtype))


def store(tensor: Tensor, past: int, new: Tensor, spans: Tensor, commit: bool) -> None:
    """Write `new`, `[T, *]`, to one of the pool's tensors, whose slots have `past` rows before the draft."""
    slots, (_, start, length) = spans[:, 0], spans.unsqueeze(2).unbind(1)
    held, row = _held(tensor, slots), _count_to(tensor.shape[1], spans).expand(spans.shape[0], -1)
    source = row + length if commit else row  # in the past followed by the request's tokens
    older = held[_count_to(spans.shape[0], spans).unsqueeze(1), source.clamp(max=tensor.shape[1] - 1)]
    rows = select(source < past, older, new[(start + source - past).clamp(0, new.shape[0] - 1)])
    _put(tensor, slots, select(row < past if commit else row < past + length, rows, held))


def append(spans: Tensor, joined: Tensor, tokens: Tensor, drafted: Tensor, commit: bool) -> None:
    store(tokens, joined.shape[-1] - 1, joined[..., -1].flatten(), spans, commit)
    _put(drafted, spans[:, 0], spans[:, 2] * int(not commit))


def end_step(step: Step, options: Options, commit: bool) -> tuple[Tensor, Tensor]:
    """What `plan.mix` does with a pool."""
    x, shape, reach = step.x, step.weight_hidden.shape, step.past_scales.shape[1]
    _, gate, scale = Formula(step.for_mixer()._replace(x=x.unsqueeze(1)), options).forward()
    v, g, c = step.kv[:, 0, -shape[1] :], gate[:, 0], scale[:, 0]
    taps = taps_of(step.norm_weight, step.conv_weight, options.zero_centered, c.dtype)
    residual = x.reshape(-1, *shape) if options.residual else None
    out = mix(residual, (v, g, c), (step.values, step.past_scales), taps, step.spans, options.dilation)
    if reach:
        store(step.values, reach, v, step.spans, commit)
        store(step.scales, reach, c, step.spans, commit)
    append(step.spans, step.joined, step.tokens, step.drafted, commit)
    return out.reshape(x.shape).to(x.dtype), gate


def move_is_sound(move: int, slots: Tensor, others: Any, drafted: Tensor, max_draft: int) -> Tensor:
    sound = _are_sound(slots, drafted.shape[0])
    if move == Move.COMMIT:
        most = drafted[slots.clamp(0, drafted.shape[0] - 1)].clamp(max=max_draft)
        sound = sound & ((slots == PADDING) | ((others >= 0) & (others <= most)))
    elif move != Move.RESET:
        sound = sound & _are_in_pool(others, drafted.shape[0])
    return sound.all()


def move(kind: int, slots: Tensor, others: Any, source: Any, target: Any, max_draft: int, sound: Tensor) -> None:
    """Between two `Slots`, which may be the same. Here a `GATHER` and a `SCATTER` each do just their half."""
    is_copy, request = kind in (Move.GATHER, Move.SCATTER), _count_to(slots.shape[0], slots)
    kept = sound & (slots >= 0) & (others >= 0) if is_copy else sound & (slots >= 0)
    to = torch.where(kept, request if kind == Move.GATHER else slots.long(), PADDING)
    origin = torch.where(kept, others if kind == Move.GATHER else request if kind == Move.SCATTER else slots, 0)
    for name, read, written in zip(Slots._fields, source, target, strict=True):
        if written is None or written.numel() == 0:
            continue
        rows = read[origin]
        if is_copy:
            _put(written, to, rows)
        elif name == "drafted":
            _put(written, to, torch.zeros_like(rows))
        else:
            row, past = _count_to(rows.shape[1], slots).expand(slots.shape[0], -1), rows.shape[1] - max_draft
            if kind == Move.COMMIT:
                moved = rows[request.unsqueeze(1), (row + others.unsqueeze(1)).clamp(0, rows.shape[1] - 1)]
            else:
                moved = torch.full_like(rows, NO_TOKEN if name == "tokens" else 0)
            _put(written, to, select(row < past, moved, rows))


def locate_kernel(spec: c.LocateSpec, t: Any, s: Any) -> None:
    sound = requests_are_sound(t.slots, t.boundaries, s.total, s.slot_count, s.longest)
    if s.asserts:
        torch_private.assert_async(sound, c.BAD_REQUEST)
    scales = t.tokens[:, :0] if t.past_scales is None else t.scales[:, : t.past_scales.shape[1]]
    located = locate(t.ids, t.mask, t.slots, t.boundaries, (t.tokens[:, : s.context], scales), sound)
    for name, result in zip(Located._fields, located, strict=True):
        if (target := getattr(t, name)) is not None:
            target.copy_(result)


def append_kernel(spec: c.AppendSpec, t: Any, s: Any) -> None:
    append(t.spans, t.joined, t.tokens, t.drafted, bool(s.commit))


def mix_kernel(spec: c.PoolMixSpec, t: Any, s: Any) -> None:
    streams, width, spans = spec.hc_mult, spec.hidden_size, t.spans
    if s.length:
        request = _count_to(s.requests, t.kv)
        spans = torch.stack([request, request * s.length, torch.full_like(request, s.length)], 1)
    x = None if t.x is None else t.x.reshape(s.total, streams, width)
    v, g, scale = t.kv.view(s.total, -1)[:, -width:], t.gate.view(s.total, -1), t.scale.view(s.total, -1)
    past = t.past_values, t.past_scales
    t.out.copy_(mix(x, (v, g, scale), past, t.taps, spans, spec.dilation).view(t.out.shape))
    if spec.reach:
        if s.length:
            t.values.copy_(t.past_values)
            t.scales.copy_(t.past_scales)
        store(t.values, spec.reach, v, spans, bool(s.commit))
        store(t.scales, spec.reach, scale, spans, bool(s.commit))
    if not s.length:
        append(t.spans, t.joined, t.tokens, t.drafted, bool(s.commit))


def move_kernel(spec: c.MoveSpec, t: Any, s: Any) -> None:
    source, target = ([getattr(t, prefix + name) for name in Slots._fields] for prefix in ("from_", ""))
    drafted = t.drafted if s.move == Move.SCATTER else t.from_drafted
    sound = move_is_sound(s.move, t.slots, t.others, drafted, s.max_draft)
    if s.asserts:
        torch_private.assert_async(sound, c.BAD_MOVE)
    move(s.move, t.slots, t.others, source, target, s.max_draft, sound)
