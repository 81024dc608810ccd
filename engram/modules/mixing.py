"""Runs a layer's gate and convolution: in one op, or one after the other where someone watches them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engram.dispatch import routing
from engram.functional.gate.tracking import record_gate_mean
from engram.functional.gate.workers import count_workers
from engram.functional.mixer.function import Inputs, Options, mixer
from engram.functional.pool.step import Step, mix_batch
from engram.kernels.backends import devices
from engram.kernels.contract import compute_dtype
from engram.modules.conv import Gated, ShortConv
from engram.modules.gate import EngramGate
from engram.modules.outputs import unviewed
from engram.modules.watching import is_plain

# Tokens for each sequence. With more, the mixer's own kernel saves more than joining the history costs.
_MOST_DECODED = 16


def can_fuse(gate: EngramGate, conv: ShortConv, history: Gated | None) -> bool:
    """A hook on either module expects the gated value, which the mixer never forms. It may also have changed it."""
    if not (is_plain(gate, EngramGate) and is_plain(conv, ShortConv)):
        return False
    return history is None or history.value.shape[2] == gate.hidden_size


def weights_and_options(
    gate: EngramGate, conv: ShortConv, x: Tensor, kv: Tensor, residual: bool
) -> tuple[tuple[Tensor, Tensor, Tensor, Tensor], Options]:
    weights = gate.weight_hidden, gate.weight_embed, conv.norm_weight, conv.weight
    workers = count_workers(x, kv, weights[0])
    return weights, Options(gate.eps, gate.clamp_value, conv.eps, conv.dilation, residual, gate.zero_centered, workers)


def mix(
    gate: EngramGate,
    conv: ShortConv,
    x: Tensor,
    kv: Tensor,
    mask: Tensor | None,
    segment: Tensor | None,
    history: Gated | None,
    residual: bool,
) -> tuple[Tensor, Tensor, Tensor, Gated | None]:
    """Return the output, the gate, the scale and perhaps the next history. The history is in segment 0."""
    weights, options = weights_and_options(gate, conv, x, kv, residual)
    past: tuple[Any, ...] = None, None
    if history is not None:
        past = _as(history.value, kv.dtype), _as(history.scale, compute_dtype(x.dtype, kv.dtype))
    if history is not None and segment is None and _is_decoding(x, kv, *weights, mask, *past):
        out, g, scale, *after = mix_batch(Step(x, kv, *weights, mask, *past), options)
        history = Gated(*after)
    else:
        inputs = Inputs._make((x, kv, None, *weights, *past, mask, _with_history(segment, history)))
        (out, g, scale), history = mixer(inputs, options), None
    if gate.track_gate:
        record_gate_mean(gate.gate_mean, g, mask)
    return unviewed(out), g, scale, history


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _is_decoding(x: Tensor, *others: Tensor | None) -> bool:
    """Whether the serving step's kernel should run, which also writes the next history. An NPU has none."""
    if routing.choose(x, *others) is not routing.Route.EAGER or routing.needs_grad(x, *others):
        return False
    return devices.type_of(x.device) != "npu" and x.numel() > 0 and x.shape[1] <= _MOST_DECODED


def mix_apart(
    conv: ShortConv, u: Tensor, x: Tensor | None, segment: Tensor | None, history: Gated | None
) -> tuple[Tensor, Gated]:
    """From the gate's output `u`, `[B, S, H, D]`. Return the output, and what the convolution read of these tokens."""
    return conv(u, x, _with_history(segment, history), history), conv.in_factors(u)


def _with_history(segment: Tensor | None, history: Gated | None) -> Tensor | None:
    return segment if segment is None or history is None else F.pad(segment, (history.value.shape[1], 0))
