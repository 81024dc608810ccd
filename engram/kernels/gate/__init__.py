"""The gate, forward and backward."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from engram.kernels.declaration import Declaration, Sizes
from engram.kernels.gate import blocks, plan, reference
from engram.kernels.gate.contract import GateBackwardSpec, GateForwardSpec, GateSpec
from engram.kernels.samples import WORKERS, Samples

_ANY_WIDTH = {"D": "hidden_size"}


def _usual(*dense: str, **flags: int) -> dict[str, int | str]:
    """No mask, and tokens on one axis. The `dense` tensors share one offset, which saves scarce registers."""
    scalars: dict[str, int | str] = {"masked": 0, "keys_outer": 0, "keys_stream": "hidden_size", "value_outer": 0}
    for name in dense:
        scalars |= {f"{name}_outer": 0, f"{name}_inner": "token_size", f"{name}_stream": "hidden_size"}
    return scalars | flags


_USUAL_FORWARD = _usual("x", "out")
_USUAL_BACKWARD = _usual("x", "grad_out", want_x=1, want_keys=1, want_value=1, want_weight=1)


def _forward_specs(sizes: Sizes) -> Iterator[GateForwardSpec]:
    for residual in True, False:
        for weights in (*sizes.weight_dtypes(), None):
            yield GateForwardSpec(*sizes.streams(), residual, weights)


def _backward_specs(sizes: Sizes) -> Iterator[GateBackwardSpec]:
    for residual in True, False:
        yield GateBackwardSpec(*sizes.streams(), residual)


def _fused_weight_bytes(spec: GateForwardSpec) -> int:
    return spec.hc_mult * spec.hidden_size * spec.real.itemsize if spec.weight_dtype else 0


def _sample_forward(spec: GateForwardSpec, draw: Samples) -> Iterable[Tensor]:
    x, kv, mask = _draw_inputs(spec, draw)
    weight = draw.floats(spec.stored_weight_dtype, *x.shape[1:], mean=1.5, scale=spec.hidden_size**-0.5)
    embed = draw.floats(spec.weight_dtype, *x.shape[1:], mean=1.5) if spec.weight_dtype else None
    options = plan.Options(1e-6, 1e-6, spec.residual, False, WORKERS)
    return plan.forward(draw, plan.Inputs(x, kv, None, weight, embed, mask), options)


def _sample_backward(spec: GateBackwardSpec, draw: Samples) -> Iterable[Tensor]:
    x, kv, mask = _draw_inputs(spec, draw)
    # Statistics of its own make each term of the gradients large enough to show.
    dot, gate, rstd_x, rstd_k = (draw.floats(spec.real, *x.shape[:2], mean=1.5, scale=0.5) for _ in range(4))
    stats = plan.Statistics(dot * math.sqrt(spec.hidden_size), gate, rstd_x, rstd_k)
    grad_out = draw.strided(draw.floats(spec.dtype, *x.shape, mean=1.5, scale=1 / 16), axis=0)
    inputs = plan.BackwardInputs(grad_out, x, kv, None, draw.floats(spec.real, *x.shape[1:]), mask)
    options = plan.BackwardOptions(1e-6, spec.residual, [True] * 4, WORKERS)
    grad_x, grad_kv, _, partial = plan.backward(draw, inputs, stats, options)
    return grad_x, grad_kv[:, :-1], grad_kv[:, -1], partial.sum(0)


def _draw_inputs(spec: GateSpec, draw: Samples) -> tuple[Tensor, Tensor, Tensor | None]:
    # Each worker must go round its buffers, and one buffer may hold up to 32 narrow tokens.
    tokens = max(9, min(200, 65_536 // (spec.hc_mult * spec.hidden_size))) if draw.many else 1
    # Positive inputs keep every sum clear of cancellation, where two right answers could differ.
    x = draw.strided(draw.floats(spec.dtype, tokens, spec.hc_mult, spec.hidden_size, mean=1.5), axis=1)
    kv = draw.floats(spec.kv_dtype, tokens, spec.hc_mult + 1, spec.hidden_size, mean=1.5)
    return x, kv, torch.arange(tokens, device=draw.device) != 2 if draw.with_options else None


FORWARD = Declaration("gate_forward", GateForwardSpec, reference.forward_kernel, _sample_forward, _forward_specs)
FORWARD.cpu("forward:gate_forward", _ANY_WIDTH, _fused_weight_bytes)
FORWARD.cuda("forward:gate_forward", blocks.forward_blocks, blocks.aligned_lanes, _USUAL_FORWARD)
FORWARD.ascend("forward:gate_forward")

BACKWARD = Declaration("gate_backward", GateBackwardSpec, reference.backward_kernel, _sample_backward, _backward_specs)
BACKWARD.cpu("backward:gate_backward", _ANY_WIDTH)
BACKWARD.cuda("backward:gate_backward", blocks.backward_blocks, blocks.aligned_lanes, _USUAL_BACKWARD)
BACKWARD.ascend("backward:gate_backward")
