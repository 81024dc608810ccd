"""Compares a kernel with the reference on small inputs, before anything is trained on it."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from engram.functional import reference_kernels
from engram.kernels import contracts, launch_conv, launch_gate, launch_weights
from engram.kernels.backend import FindKernel, Kernel, KernelUnavailableError

# Relative L2 error. Both sides round, so these are wider than a kernel's error and far below a fault's.
_TOLERANCE = {torch.bfloat16: 6e-3, torch.float16: 1e-3, torch.float32: 1e-4, torch.float64: 1e-10}
_WORKERS = 2


def verify(spec: contracts.Spec, kernel: Kernel, device: torch.device) -> None:
    """Raise `KernelUnavailableError` unless `kernel` agrees with the reference."""
    many = _enough_tokens(spec)
    for tokens, offset in (1, 0), (many, 0), (many, 1):  # `offset` misaligns the tensors by that many elements
        with torch.no_grad():
            actual = list(_run(spec, lambda *_: kernel, _Inputs(device, offset), tokens))
            expected = list(_run(spec, reference_kernels.find, _Inputs(torch.device("cpu"), offset), tokens))
        for got, want in zip(actual, expected, strict=True):
            error, size = (got.cpu().double() - want.double()).norm(), want.double().norm()
            if not error <= _TOLERANCE[want.dtype] * size:
                raise KernelUnavailableError(
                    f"the {device.type} kernel for {spec} differs from the reference by {error / size:.1e} on "
                    f"{tokens} tokens. Please report this, with the output of `python -m engram check`."
                )


def _enough_tokens(spec: contracts.Spec) -> int:
    """Each worker must go round its buffers, and one buffer may hold up to 32 narrow tokens."""
    if isinstance(spec, contracts.GateForwardSpec | contracts.GateBackwardSpec):
        return max(9, min(200, 65_536 // (spec.hc_mult * spec.hidden_size)))
    return 9


class _Inputs:
    """The same random tensors each time, from a generator of their own."""

    def __init__(self, device: torch.device, offset: int) -> None:
        self.device = device
        self._offset = offset
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, dtype: torch.dtype, *shape: int, mean: float = 0.0) -> Tensor:
        flat = torch.empty(math.prod(shape) + self._offset, dtype=torch.float32, device="cpu")
        flat.uniform_(mean - 1, mean + 1, generator=self._generator)
        return flat.to(self.device, dtype)[self._offset :].view(shape)


def _run(spec: contracts.Spec, find: FindKernel, draw: _Inputs, tokens: int) -> Iterator[Tensor]:
    if isinstance(spec, contracts.GateForwardSpec | contracts.GateBackwardSpec):
        return _run_gate(spec, find, draw, tokens)
    if isinstance(spec, contracts.ConvForwardSpec | contracts.ConvBackwardSpec):
        return _run_conv(spec, find, draw, tokens)
    return _run_weights(spec, find, draw, tokens)


def _run_weights(spec: Any, find: FindKernel, draw: _Inputs, rows: int) -> Iterator[Tensor]:
    real = contracts.compute_dtype(spec.weight_dtype)
    shape = rows, 1000
    hidden, embed = draw(spec.weight_dtype, *shape), draw(spec.weight_dtype, *shape)
    if isinstance(spec, contracts.FusedWeightSpec):
        yield launch_weights.fuse(find, hidden, embed, rows > 1, real)
    else:
        into = (draw(real, *shape), draw(real, *shape)) if rows > 1 else None
        yield from launch_weights.reduce(find, draw(real, 3, *shape), hidden, embed, rows > 1, into)


def _run_gate(spec: Any, find: FindKernel, draw: _Inputs, tokens: int) -> Iterator[Tensor]:
    rows = spec.hc_mult, spec.hidden_size
    real = contracts.compute_dtype(spec.dtype, spec.kv_dtype)
    # Positive inputs keep every sum clear of cancellation, where two right answers could differ.
    x = draw(spec.dtype, tokens, *rows, mean=1.5)
    kv = draw(spec.kv_dtype, tokens, spec.hc_mult + 1, spec.hidden_size, mean=1.5)
    mask = torch.arange(tokens, device=draw.device) != 2 if tokens > 1 else None
    if isinstance(spec, contracts.GateForwardSpec):
        weight = draw(spec.weight_dtype or real, *rows, mean=1.5) / math.sqrt(spec.hidden_size)
        embed = draw(spec.weight_dtype, *rows, mean=1.5) if spec.weight_dtype else None
        out, stats = launch_gate.forward(
            find, x, kv, None, weight, embed, mask, 1e-6, 1e-6, spec.residual, False, _WORKERS
        )
        yield from (out, *stats)
    else:
        # Statistics of its own make each term of the gradients large enough to show.
        dot, gate, rstd_x, rstd_k = (draw(real, tokens, spec.hc_mult, mean=1.5) / 2 for _ in range(4))
        stats = dot * math.sqrt(spec.hidden_size), gate, rstd_x, rstd_k
        grad_out, weight = draw(spec.dtype, tokens, *rows, mean=1.5) / 16, draw(real, *rows)
        grads: Any = launch_gate.backward(
            find, grad_out, x, kv, None, weight, mask, stats, 1e-6, spec.residual, [True] * 4, _WORKERS
        )
        yield from (grads[0], grads[1][:, :-1], grads[1][:, -1], grads[3].sum(0))


def _run_conv(spec: Any, find: FindKernel, draw: _Inputs, tokens: int) -> Iterator[Tensor]:
    rows = spec.hc_mult, spec.hidden_size
    real = contracts.compute_dtype(spec.dtype)
    span = (spec.kernel_size - 1) * spec.dilation
    u, taps = draw(spec.dtype, 2, span + tokens, *rows), draw(real, spec.kernel_size, *rows)
    segment = (torch.arange(span + tokens, device=draw.device) > 2).expand(2, -1) if tokens > 1 else None
    if isinstance(spec, contracts.ConvForwardSpec):
        past = 0 if tokens > 1 else span
        x = draw(spec.dtype, 2, span + tokens - past, *rows) if spec.residual else None
        yield from launch_conv.forward(find, u, x, taps, segment, past, spec.dilation, 1e-6, _WORKERS)
    else:
        grad_out, rstd = draw(spec.dtype, *u.shape), draw(real, *u.shape[:3], mean=1.5)
        grad_u, partial = launch_conv.backward(find, grad_out, u, taps, segment, rstd, spec.dilation, _WORKERS)
        yield from (grad_u, partial.sum(0))
