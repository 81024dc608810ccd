"""What the mixer's kernels are tried on before their first use: a whole step, with the reference for the others."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from engram.kernels.contract import WRITE, Spec
from engram.kernels.mixer import contract, plan
from engram.kernels.samples import WORKERS, Samples


def run(spec: Spec, draw: Samples) -> Iterable[Tensor]:
    """All that the kernel for `spec` writes. What the spec leaves open is chosen here."""
    inputs, options = _draw_inputs(vars(spec), draw)
    saved = plan.Saved._make(plan.forward(draw, inputs, options)[1:])
    if spec.Tensors not in draw.launched:
        grad_out = draw.strided(draw.floats(inputs.x.dtype, *inputs.x.shape, mean=1.5, scale=1 / 64), axis=0)
        unrounded = isinstance(spec, contract.ReduceSpec) and spec.grad_dtype is not spec.weight_dtype
        plan.backward(draw, grad_out, None, saved, inputs, True, options, unrounded)
    written = [name for name, operand in spec.operands().items() if operand.access is WRITE]
    return [piece for name in written for piece in _apart(name, getattr(draw.launched[spec.Tensors], name))]


def _apart(name: str, tensor: Tensor) -> Iterable[Tensor]:
    """In pieces that can be compared, and of which no large one hides a fault in a small one."""
    if name == "partial":
        return [tensor.sum(0)]
    return tensor.unbind() if name in ("statistics", "sums") else [tensor]


def _draw_inputs(given: dict[str, Any], draw: Samples) -> tuple[plan.Inputs, plan.Options]:
    weight_dtype = given.get("weight_dtype", torch.float32)
    dtype = given.get("dtype", torch.float64 if weight_dtype is torch.float64 else torch.float32)
    kv_dtype, real = given.get("kv_dtype", dtype), torch.promote_types(dtype, torch.float32)
    hc_mult, width = given.get("hc_mult", 2), given.get("hidden_size", 500)
    kernel_size, dilation = given.get("kernel_size", 2), given.get("dilation", 1)
    # Each worker must go round its buffers, and a sequence must outlast the taps' reach by a GPU's group of steps.
    past = (kernel_size - 1) * dilation
    length = past + max(5, max(kernel_size, 4) * dilation, min(70, 32_768 // (hc_mult * width))) if draw.many else 1

    # Positive inputs keep every sum clear of cancellation, where two right answers could differ.
    x = draw.strided(draw.floats(dtype, 2, length, hc_mult, width, mean=1.5), axis=2)
    kv = draw.floats(kv_dtype, 2, length, (hc_mult + 1) * width, mean=1.5)
    hidden = draw.floats(weight_dtype, hc_mult, width, mean=1.5, scale=width**-0.5)
    embed, norm = (draw.floats(weight_dtype, hc_mult, width, mean=1.5) for _ in range(2))
    conv = draw.floats(weight_dtype, hc_mult * width, 1, kernel_size, mean=1.5, scale=0.5 / kernel_size)
    history: Any = (
        draw.floats(kv_dtype, 2, past, width, mean=1.5),
        draw.floats(real, 2, past, hc_mult, mean=1.5, scale=0.5),
    )
    mask = segment = None
    if draw.many and not draw.with_options:
        history = None, None
    if draw.with_options:
        mask = (torch.arange(length, device=draw.device) != 1).expand(2, -1)
        segment = (torch.arange(past + length, device=draw.device) > past + 2).expand(2, -1)
    inputs = plan.Inputs._make((x, kv, None, hidden, embed, norm, conv, *history, mask, segment))
    # A large `conv_eps` makes its term of the gate's gradient show.
    return inputs, plan.Options(1e-6, 1e-6, 1.0, dilation, given.get("residual", True), False, WORKERS)
