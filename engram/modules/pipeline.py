"""A layer's three stages: look up, project, mix. A call, a serving step and context parallelism all go through them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engram import torch_private
from engram.dispatch import routing
from engram.functional import pool
from engram.functional.gate import count_workers
from engram.functional.gate_mean import record_gate_mean
from engram.functional.mixer import Inputs, mixer
from engram.kernels.backends import devices
from engram.kernels.contract import compute_dtype
from engram.kernels.lookup.plan import Found
from engram.kernels.pool.plan import Step
from engram.modules.conv import Gated, ShortConv
from engram.modules.gate import EngramGate
from engram.modules.outputs import reshaped, unviewed
from engram.modules.projection import KeyValueProjection
from engram.modules.state import EngramState
from engram.modules.table import NOT_STORED, Stored, Table, call_table, innermost
from engram.torch_private import attributes, is_plain

# Tokens for each sequence. With more, the mixer's own kernel saves more than joining the history costs.
_MOST_DECODED = 16

Weights = tuple[Any, Any, Any, Any]  # the mixer's


def let_differences_vary(layer: Any) -> None:
    """Let a model's layers, which differ in their id and in their table's number of rows, share their compiled graphs.

    Dynamo takes a module's ints and its parameters' sizes as constants, and would give up after eight layers. It
    settles that at the first reading, so call this first. Each then stays a constant until a function meets a second.
    """
    torch_private.let_module_values_vary()
    weight = getattr(layer.table, "weight", None)
    _ = weight.ndim if isinstance(weight, nn.Parameter) else 0
    _ = 0 if layer.layer_id >= 0 else 1  # from torch 2.14 on, only a branch makes Dynamo read an int
    for name in "codes", "scales":  # a quantised table's
        _ = getattr(getattr(layer.table, name, None), "ndim", 0)
    torch_private.restore_dynamo_settings()


def stored_in(table: nn.Module, device: torch.device) -> Stored:
    return table.stored(device) if isinstance(table, Table) else NOT_STORED


def abandon_lookup(table: nn.Module) -> None:
    """Call when the input is refused before the table has been called."""
    if (inner := innermost(table)) is not None:
        inner.abandon_lookup()


def look_up(hasher: Any, stored: Stored, ids: Tensor, mask: Any, seq_idx: Any, state: EngramState | None) -> Found:
    history, previous = (None, None) if state is None else (state.tokens, state.seq_idx)
    return hasher.look_up(ids, mask, seq_idx, history, previous, stored)


def project(table: nn.Module, projection: nn.Module, found: Found, mask: Tensor | None) -> Tensor:
    """The keys and the value, `[B, S, (H+1)·D]`."""
    memory = call_table(table, found.rows, mask) if found.values is None else found.values
    (weight,) = attributes(projection, KeyValueProjection, "weight")
    return projection(memory if memory.dtype is weight.dtype else memory.to(weight.dtype))


def can_fuse(gate: EngramGate, conv: ShortConv, history: Gated | None) -> bool:
    """A hook on either module expects the gated value, which the mixer never forms. It may also have changed it."""
    if not (is_plain(gate, EngramGate) and is_plain(conv, ShortConv)):
        return False
    return history is None or history.value.shape[2] == gate.hidden_size


def mixer_arguments(gate: EngramGate, conv: ShortConv, x: Tensor, kv: Tensor, residual: bool) -> tuple[Weights, Any]:
    """The mixer's four weights, and its `Options`."""
    hidden, embed = attributes(gate, EngramGate, "weight_hidden", "weight_embed")
    norm, taps = attributes(conv, ShortConv, "norm_weight", "weight")
    workers = count_workers(x, kv, hidden)
    options = gate.eps, gate.clamp_value, conv.eps, conv.dilation, residual, gate.zero_centered, workers
    return (hidden, embed, norm, taps), options


def mix(
    layer: Any,
    gate: EngramGate,
    conv: ShortConv | None,
    x: Tensor,
    kv: Tensor,
    mask: Tensor | None,
    segment: Tensor | None,
    return_gate: bool,
    history: Gated | None = None,
    halo: Any = None,
) -> tuple[Tensor, Any, Gated | None, Gated | None]:
    """The gate and the convolution: in one op, or one after the other where someone watches them.

    The convolution starts from `history`, which is in segment 0, or from what a `distributed.halo.Halo` brings.

    Returns:
        The output; the gate, if asked for; and with a `history`, what the convolution read of these tokens, and the
        whole next history where a kernel has written it.
    """
    config = layer.config
    mask, halo = None if mask is None else mask.bool(), None if conv is None or not conv.reach else halo
    if conv is None or not can_fuse(gate, conv, history):
        streams = x.unflatten(2, (config.hc_mult, config.hidden_size)) if x.ndim == 3 else x
        result = gate(streams, kv, mask, return_gate=return_gate)
        (out, g), gated = result if return_gate else (result, None), None
        if conv is not None:
            history = history if halo is None else halo.history(conv.in_factors(out[:, -conv.reach :]))
            gated = None if history is None or halo is not None else conv.in_factors(out)
            out = conv(out, streams if layer.residual else None, _with_history(segment, history), history)
        return reshaped(out, x.shape) if x.ndim == 3 else out, g, gated, None

    weights, options = mixer_arguments(gate, conv, x, kv, layer.residual)
    if halo is not None:
        # The ends are scored first, on their own. Otherwise each rank would wait for the one before it to finish.
        (x, x_end), (kv, kv_end) = halo.with_end(x, conv.reach), halo.with_end(kv, conv.reach)
        mask_end = None if mask is None else mask[:, -conv.reach :].contiguous()
        _, _, scale = mixer(Inputs(x_end, kv_end, None, *weights, mask=mask_end), options)
        history = halo.history(Gated(kv_end[..., -config.hidden_size :], scale))
    past: tuple[Any, Any] = None, None
    if history is not None:
        past = as_dtype(history.value, kv.dtype), as_dtype(history.scale, compute_dtype(x.dtype, kv.dtype))
    following = None
    if history is not None and segment is None and _is_decoding(x, kv, *weights, mask, *past):
        out, g, scale, values, scales = pool.mix_batch.run(Step(x, kv, *weights, mask, *past), (*options, True))
        following = Gated(values, scales)
    else:
        segment = segment if history is None else _with_history(segment, history)
        out, g, scale = mixer((x, kv, None, *weights, *past, mask, segment), options)
    gated = None if history is None else Gated(kv[..., -config.hidden_size :], scale)
    if gate.track_gate:
        record_gate_mean(gate.gate_mean, g, mask)
    return unviewed(out), g, gated, following


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` is slow even where it does nothing."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _is_decoding(x: Tensor, *others: Tensor | None) -> bool:
    """Whether the serving step's kernel should run, which also writes the next history. An NPU has none."""
    if routing.choose(x, *others) is not routing.Route.EAGER or routing.needs_grad(x, *others):
        return False
    return devices.traits(x.device).backend != "ascend" and x.numel() > 0 and x.shape[1] <= _MOST_DECODED


def _with_history(segment: Tensor | None, history: Gated | None) -> Tensor | None:
    return segment if segment is None or history is None else F.pad(segment, (history.value.shape[1], 0))
