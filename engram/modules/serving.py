"""`Engram.new_pool` and `Engram.step`.

A step is the pipeline's stages between the pool's ops. Where no part of the layer is watched, wrapped or elsewhere, all
of it is one bound list.
"""

import sys
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engram import torch_private, validation
from engram.dispatch import routing
from engram.dispatch.op import ROUTED, Planned
from engram.dispatch.routing import Route
from engram.functional import lookup
from engram.functional import pool as ops
from engram.functional.gate_mean import record_gate_mean
from engram.functional.projection import FEWEST_TOKENS, project
from engram.kernels.contract import compute_dtype
from engram.kernels.lookup.contract import NO_TOKEN
from engram.kernels.plan import Plan
from engram.kernels.pool import checks
from engram.kernels.pool.plan import Appended, Limits, Located, Requests, Step
from engram.modules import pipeline
from engram.modules.hasher import NgramHasher
from engram.modules.pool import EngramPool
from engram.modules.projection import KeyValueProjection
from engram.modules.table import NOT_STORED, Stored
from engram.torch_private import attributes, is_plain


class _Tensors(NamedTuple):
    """Beside its `Requests`."""

    hidden: Tensor
    drafted: Tensor
    values: Tensor


class _Weights(NamedTuple):
    """The mixer's. Without a convolution there are none."""

    weight_hidden: Any = None
    weight_embed: Any = None
    norm_weight: Any = None
    conv_weight: Any = None


class _Read(NamedTuple):
    """Those of the lookup's `Inputs` that the hasher gives."""

    multipliers: Tensor
    primes: Tensor
    offsets: Tensor
    token_map: Tensor | None
    table: Tensor
    scales: Tensor | None
    factor: Tensor | None


class _Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class _Options(NamedTuple):
    streams: tuple[int, int]  # H and D
    mixer: Any  # its `Options`, or `None` without a convolution
    track_gate: bool


_NO_WEIGHTS: pipeline.Weights = _Weights()


def new_pool(layer: Any, slots: int, max_draft: int) -> EngramPool:
    validation.check_count("slots", slots, sys.maxsize)
    validation.check_count("max_draft", max_draft, sys.maxsize, least=0)
    config, device, dtype = layer.config, layer.hasher.multipliers.device, layer.projection.weight.dtype
    context, reach, _ = _limits(config, commit=True)
    rows = reach + max_draft if reach else 0
    with torch.inference_mode(False):  # so that it can be written in any mode
        tensors = (
            torch.full((slots, context + max_draft), NO_TOKEN, dtype=torch.int64, device=device),
            torch.zeros(slots, dtype=torch.int64, device=device),
            torch.zeros(slots, rows, config.hidden_size, dtype=dtype, device=device),
            torch.zeros(slots, rows, config.hc_mult, dtype=compute_dtype(dtype), device=device),
        )
    if device.type != "cpu":
        for tensor in tensors:
            torch_private.mark_static_address(tensor)  # `reduce-overhead` captures no graph that writes other inputs
    pipeline.stored_in(layer.table, device)  # a host table pins itself, which a compiled step couldn't make it do
    return EngramPool(*tensors, max_draft, layer.layer_id)


def step(
    layer: Any,
    parts: list[Any],
    hidden: Tensor,
    ids: Tensor,
    pool: Any,
    slots: Tensor,
    bounds: Any,
    mask: Any,
    commit: bool,
) -> Tensor:
    config, (hasher, table, projection, gate, conv) = layer.config, parts
    try:
        _check_call(layer, hidden, gate, conv)
        requests, limits = _requests(layer, ids, pool, slots, bounds, mask, commit)
        stored, is_empty = pipeline.stored_in(table, ids.device), not (ids.numel() and slots.numel())
        (weight,) = attributes(projection, KeyValueProjection, "weight")
        weights, mixing = _NO_WEIGHTS, None
        if conv is not None:
            weights, mixing = pipeline.mixer_arguments(gate, conv, hidden, weight, layer.residual)
        tensors, streams = (hidden, pool.drafted, pool.values), (config.hc_mult, config.hidden_size)
        options = streams, mixing, conv is not None and gate.track_gate
        is_whole = stored.values is not None and not is_empty and not torch_private.has_global_hooks()
        if is_whole and is_plain(hasher, NgramHasher) and is_plain(projection, KeyValueProjection):
            hashed, hashing = hasher.arguments(stored)
            row = *requests, *tensors, *weights, *hashed, *attributes(projection, KeyValueProjection, "weight", "bias")
            if routing.choose(*row) is Route.EAGER:
                return _whole_step.run(row, (*limits, *hashing, *options), gate)
        _check_hidden(hidden, Requests(*requests), Limits(*limits), streams)
        located, found = (None, None) if is_empty else _look_up(hasher, stored, Requests(*requests), limits)
        if is_empty and slots.is_cpu and routing.choose(*requests) is Route.EAGER:
            checks.check_request_values(slots, bounds, 0, len(pool.tokens), 0)
    except (TypeError, ValueError):
        pipeline.abandon_lookup(table)
        raise
    if located is None or found is None:
        if stored.values is None:  # the other ranks of a sharded table wait for this one
            table(torch.empty(0, 1, config.heads, dtype=torch.int64, device=ids.device))
        return hidden.clone() if layer.residual else torch.zeros_like(hidden)
    kv = pipeline.as_dtype(pipeline.project(table, projection, found, None), weight.dtype)
    ending = _Tensors(*tensors), _Weights(*weights), Requests(*requests), _Options(*options)
    return _finish(ROUTED, gate, kv, located, found.joined, commit, *ending)


def rows_of_step(layer: Any, ids: Tensor, pool: Any, slots: Any, bounds: Tensor | None, mask: Tensor | None) -> Tensor:
    """The table rows that a step with these arguments reads."""
    requests, limits = _requests(layer, ids, pool, slots, bounds, mask, True)
    if ids.numel() and slots.numel():
        _, found = _look_up(layer.hasher, NOT_STORED, Requests(*requests), limits)
        return found.rows
    checks.check_requests(Requests(*requests), Limits(*limits))
    return torch.empty(0, 1, layer.config.heads, dtype=torch.int64, device=ids.device)  # other ranks may wait for it


def _look_up(hasher: Any, stored: Stored, r: Requests, limits: tuple[Any, ...]) -> tuple[Located, Any]:
    """And the `Found`. Each token is a sequence of its own, with its own history."""
    located = ops.locate(tuple(r), limits)
    return located, hasher.look_up(r.ids.unsqueeze(1), located.live, None, located.history, None, stored)


def _plan_whole_step(
    p: Plan,
    r: Requests,
    t: _Tensors,
    weights: _Weights,
    read: _Read,
    projection: _Projection,
    limits: Limits,
    hashing: lookup.Options,
    o: _Options,
) -> Tensor:
    _check_hidden(t.hidden, r, limits, o.streams)
    located, ids = ops.locate.plan(p, r, limits), p.convert(Tensor.unsqueeze, r.ids, 1)
    inputs = lookup.Inputs(ids, located.live, seq_idx=None, history=located.history, previous=None, **read._asdict())
    found = lookup.op.apply(p, inputs, hashing)
    product = (*found.values.shape[:2], len(projection.weight)), projection.weight.dtype
    linear = project if len(ids) >= FEWEST_TOKENS and ids.is_cpu else F.linear
    kv = p.call(_project_in_own_dtype, linear, found.values, *projection, gives=[product])
    return _finish(p, p.owner, kv, located, found.joined, limits.commit, t, weights, r, o)


def _finish(
    p: Plan,
    gate: Any,
    kv: Tensor,
    located: Located,
    joined: Tensor,
    commit: bool,
    t: _Tensors,
    weights: _Weights,
    r: Requests,
    o: _Options,
) -> Tensor:
    """Mix, and write the pool."""
    live, appended = located.live, {"spans": located.spans, "joined": joined, "tokens": r.tokens, "drafted": t.drafted}
    if o.mixer is None:
        out = p.call(_gate_alone, gate, t.hidden, o.streams, kv, live, gives=[(t.hidden.shape, t.hidden.dtype)])
        ops.append.within(p, Appended(**appended), (commit,))
        return out
    past = {"values": t.values, "past_scales": located.past_scales, "scales": r.scales}
    named = {**dict(zip(_Weights._fields, weights, strict=True)), **past, **appended}
    step = Step(x=t.hidden, kv=kv, mask=live, positions=located.positions, **named)
    out, g = ops.mix.within(p, step, (*o.mixer, commit))
    if o.track_gate:
        p.call(_track, gate, g, live)
    return out


def _project_in_own_dtype(linear: Any, memory: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Under autocast the product is narrower than the layer and its pool."""
    return pipeline.as_dtype(linear(pipeline.as_dtype(memory, weight.dtype), weight, bias), weight.dtype).contiguous()


def _gate_alone(gate: Any, hidden: Tensor, streams: tuple[int, int], kv: Tensor, live: Tensor) -> Tensor:
    return gate(hidden.reshape(hidden.shape[0], 1, *streams), kv, live).view(hidden.shape)


def _track(gate: Any, g: Tensor, live: Tensor) -> None:
    record_gate_mean(gate.gate_mean, g, live)


_whole_step = Planned(_plan_whole_step)


def _check_call(layer: Any, hidden: Tensor, gate: Any, conv: Any) -> None:
    if type(hidden) is not Tensor:
        validation.check_tensor("hidden", hidden)
    if torch.is_grad_enabled() and routing.needs_grad(hidden, *layer.parameters()):
        raise RuntimeError(
            "step is for inference, but hidden or a parameter needs a gradient. Call it under torch.no_grad(), or "
            "call the layer itself with a state."
        )
    if conv is not None and not pipeline.can_fuse(gate, conv, None):
        raise RuntimeError("step runs the gate and the convolution as one, so neither may be hooked or replaced")


def _check_hidden(hidden: Tensor, r: Requests, limits: Limits, streams: tuple[int, int]) -> None:
    checks.check_requests(r, limits)
    validation.check_floats("hidden", hidden, r.ids.device)
    validation.check_shape("hidden", hidden, (r.ids.shape[0], *streams), (r.ids.shape[0], streams[0] * streams[1]))


def _limits(config: Any, commit: bool) -> tuple[int, int, bool]:
    return config.max_ngram - 1, max(config.conv_kernel_size - 1, 0) * config.max_ngram, commit


def _requests(layer: Any, ids: Any, pool: Any, slots: Any, bounds: Any, mask: Any, commit: bool) -> tuple[Any, Any]:
    """The `Requests` and `Limits`, as plain tuples."""
    if not isinstance(pool, EngramPool):
        raise TypeError(f"pool must come from this layer's new_pool(), but got {type(pool).__name__}")
    if pool.layer_id is not None and pool.layer_id != layer.layer_id:
        raise ValueError(f"pool must be this layer's own, but layer {layer.layer_id} got layer {pool.layer_id}'s")
    if type(commit) is not bool:
        validation.check_flags(commit=commit)
    requests, limits = (ids, mask, slots, bounds, pool.tokens, pool.scales), _limits(layer.config, commit)
    if not (isinstance(ids, Tensor) and isinstance(slots, Tensor) and isinstance(pool.tokens, Tensor)):
        checks.check_requests(Requests(*requests), Limits(*limits))
    if pool.tokens.shape[-1] != (columns := layer.config.max_ngram - 1 + pool.max_draft):
        raise ValueError(
            f"pool.tokens must have max_ngram - 1 + max_draft = {columns} columns, but got the shape "
            f"{list(pool.tokens.shape)}"
        )
    return requests, limits
