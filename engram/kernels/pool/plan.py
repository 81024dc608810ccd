"""The launches of a serving step and of a pool's methods."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from engram.kernels.mixer import plan as mixer
from engram.kernels.plan import Plan
from engram.kernels.pool import contract
from engram.kernels.pool.contract import Move


class Slots(NamedTuple):
    """The tensors of an `EngramPool`."""

    tokens: Tensor
    drafted: Tensor
    values: Tensor
    scales: Tensor


class Requests(NamedTuple):
    """For this and the next two, see `contract.LocateSpec`."""

    ids: Tensor
    mask: Tensor | None
    slots: Tensor
    boundaries: Tensor | None
    tokens: Tensor
    scales: Tensor


class Located(NamedTuple):
    history: Tensor
    live: Tensor
    positions: Tensor
    spans: Tensor
    past_scales: Tensor


class Limits(NamedTuple):
    context: int
    reach: int
    commit: bool


class Appended(NamedTuple):
    """See `contract.AppendSpec`."""

    spans: Any
    joined: Any
    tokens: Any
    drafted: Any


class Step(NamedTuple):
    """See `contract.PoolMixSpec`. Without `scales` and what follows, the tokens are a batch with a slot each."""

    x: Tensor
    kv: Tensor  # [T, 1, (H+1)·D], as the lookup has it, or [B, S, (H+1)·D]
    weight_hidden: Tensor
    weight_embed: Tensor
    norm_weight: Tensor
    conv_weight: Tensor
    mask: Tensor | None
    values: Tensor
    past_scales: Tensor
    scales: Any = None
    positions: Any = None
    spans: Any = None
    joined: Any = None
    tokens: Any = None
    drafted: Any = None

    def for_mixer(self) -> mixer.Inputs:
        weights = {name: getattr(self, name) for name in mixer.WEIGHTS}
        return mixer.Inputs(self.x, self.kv, value=None, mask=self.mask, **weights)


def longest(t: Requests, limits: Limits) -> int:
    return t.ids.shape[0] if limits.commit else t.tokens.shape[1] - limits.context


def locate(p: Plan, t: Requests, limits: Limits, asserts: bool) -> Located:
    spec, (count,), (requests,) = contract.LocateSpec(), t.ids.shape, t.slots.shape
    located = Located(
        p.empty((count, limits.context), torch.int64),
        p.empty((count, 1), torch.bool),
        p.empty((count,), torch.int64),
        p.empty((requests, 3), torch.int64),
        p.empty((requests, limits.reach, t.scales.shape[2]), t.scales.dtype),
    )
    if p.needs(t.ids, spec):
        past_size = limits.reach * t.scales.shape[2] * t.scales.itemsize // 4
        given = t._asdict() | located._asdict() | ({} if past_size else {"scales": None, "past_scales": None})
        given |= {"mask": p.flags(t.mask), "total": count, "requests": requests, "slot_count": t.tokens.shape[0]}
        given |= {"longest": longest(t, limits), "context": limits.context, "past_size": past_size}
        p.launch(spec, asserts=asserts, **given)
    return located


def append(p: Plan, t: Appended, commit: bool) -> None:
    if p.needs(t.spans, spec := contract.AppendSpec()):
        p.launch(spec, **_appended(p, t, commit))


def _appended(p: Plan, t: Appended | Step, commit: bool) -> dict[str, Any]:
    given = {"spans": p.dense(t.spans), "joined": p.dense(t.joined), "tokens": t.tokens, "drafted": t.drafted}
    return given | {"requests": t.spans.shape[0], "context": t.joined.shape[-1] - 1, "commit": commit}


def mix(p: Plan, t: Step, o: mixer.Options, commit: bool) -> tuple[Tensor, ...]:
    """The mixer's `score`, then `mix`. Gives the output and the gate, and for a batch its scale and next history."""
    inputs, is_batch = t.for_mixer(), t.spans is None
    first = mixer.score_spec(inputs)
    second = contract.PoolMixSpec(*mixer.sizes_of(first), first.kernel_size, o.dilation, o.residual)
    out, saved = p.like(t.x), mixer.new_saved(p, first, inputs)
    values, scales = (p.like(t.values), p.like(t.past_scales)) if is_batch else (t.values, t.scales)
    if p.needs(t.x, first, second):
        (batch, length, _), width, kv = t.kv.shape, first.hidden_size, p.dense(t.kv)
        if is_batch:
            x, token_stride, stream_stride, past_values = p.dense(t.x), first.token_size, width, p.dense(t.values)
            given = dict.fromkeys(Appended._fields) | {"length": length, "requests": batch, "context": 0, "commit": 1}
        else:
            x, past_values = p.rows(t.x), t.values
            token_stride, stream_stride = x.stride(0), x.stride(1) if x.ndim == 3 else width
            given = _appended(p, t, commit) | {"length": 0}
        scored = mixer.scored_rows(
            p, first, inputs._replace(kv=kv), (x, length * token_stride, token_stride, stream_stride)
        )
        mixer.score(p, first, inputs, o, scored, saved)
        past = {"past_values": past_values, "past_scales": p.dense(t.past_scales), "values": values, "scales": scales}
        given |= past if second.reach else dict.fromkeys(past)
        given |= {"kv": kv, "gate": saved.gate, "scale": saved.scale, "taps": saved.taps, "out": out}
        given["x"] = (x, token_stride, stream_stride) if o.residual else None
        p.launch(second, positions=t.positions, total=batch * length, **given)
    return (out, saved.gate, saved.scale, values, scales) if is_batch else (out, saved.gate)


def move(p: Plan, slots: Tensor, others: Any, pool: Slots, kind: int, max_draft: int, asserts: bool) -> None:
    """`Move.GATHER` stands for a whole copy, from the slots `others`."""
    if not p.needs(slots, spec := contract.MoveSpec()):
        return
    given = {"slots": slots, "others": others, "requests": len(slots), "slot_count": len(pool.tokens)}
    given |= {"context": pool.tokens.shape[1] - max_draft, "reach": max(pool.values.shape[1] - max_draft, 0)}
    given |= {"values_width": 0, "scales_width": 0, "max_draft": max_draft, "asserts": asserts}
    own: list[Any] = [pool.tokens, pool.drafted, None, None]
    if pool.values.numel():
        own = list(pool)
        given["values_width"] = pool.values.shape[2] * pool.values.itemsize // 2
        given["scales_width"] = pool.scales.shape[2] * pool.scales.itemsize // 4
    stages = [(kind, own, own)]
    if kind == Move.GATHER:
        spare = [None if each is None else p.empty((len(slots), *each.shape[1:]), each.dtype) for each in own]
        stages = [(kind, own, spare), (Move.SCATTER, spare, own)]
    for stage, source, target in stages:
        read = {f"from_{name}": each for name, each in zip(Slots._fields, source, strict=True)}
        p.launch(spec, move=int(stage), **read, **Slots(*target)._asdict(), **given)
