"""The projection's matrix product: `F.linear`, but for two costs that it has on a CPU.

Its large results get fresh memory in each call. And where oneDNN has no bf16 or fp16 product, as with AVX2, PyTorch's
own is 7 to 45 times slower than fp32's. There the factors are widened, which also sums in fp32 and rounds once.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engram import torch_private
from engram.dispatch import routing
from engram.dispatch.routing import Route
from engram.kernels import memory

# With fewer, reading the weight is the whole cost.
FEWEST_TOKENS = 8
# Of the weight, widened at a time, so that the copies stay small.
_ROWS_PER_BLOCK = 1024


@torch_private.constant_when_compiling
def is_slow(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16) and not _has_fast_products(dtype)


_has_fast_products = functools.cache(torch_private.has_fast_cpu_products)


def project(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear(rows, weight, bias)`, autocast included."""
    if not rows.is_cpu or type(weight) not in (Tensor, nn.Parameter):
        return F.linear(rows, weight, bias)
    autocast = torch.is_autocast_enabled("cpu") and weight.dtype is not torch.float64
    dtype = torch.get_autocast_dtype("cpu") if autocast else weight.dtype
    (width, depth), slow = weight.shape, is_slow(dtype)
    if not slow and (torch.compiler.is_compiling() or not _has_large_result(rows.numel(), width, depth, dtype)):
        return F.linear(rows, weight, bias)
    eager = routing.choose(rows, weight, bias) is Route.EAGER
    if not (eager or slow) or torch_private.is_exporting() or rows.numel() < FEWEST_TOKENS * depth:
        return F.linear(rows, weight, bias)

    bias = None if bias is None else bias.to(dtype)
    with torch.autocast("cpu", enabled=False):
        if eager:
            return _Projection.apply(_cast(rows, dtype), _cast(weight, dtype), bias)
        rows, weight = rows.to(dtype).float(), weight.to(dtype).float()
        return F.linear(rows, weight, None if bias is None else bias.float()).to(dtype)


def _has_large_result(elements: int, width: int, depth: int, dtype: torch.dtype) -> bool:
    """Among the product and both gradients, for rows of this many elements."""
    return memory.is_large(max(elements // depth * width, elements, width * depth) * dtype.itemsize)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else _Cast.apply(tensor, dtype)


class _Cast(torch.autograd.Function):
    """`Tensor.to`, into reused memory."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = tensor.dtype
        return memory.dense(tensor, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        is_eager = routing.choose_backward(grad) is Route.EAGER
        return memory.dense(grad, ctx.dtype) if is_eager else grad.to(ctx.dtype), None


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        result = memory.empty((*rows.shape[:-1], len(weight)), rows.dtype, rows.device)
        rows, out = rows.flatten(0, -2), result.flatten(0, -2)
        if is_slow(rows.dtype):
            rows = _wide(rows)
            for block in _blocks(weight):
                out[:, block] = _product(rows, _wide(weight[block]).t(), None if bias is None else bias[block].float())
        else:
            _product(rows, weight.t(), bias, out)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        need_rows, _, need_bias = ctx.needs_input_grad
        flat = grad.reshape(-1, len(weight))
        rows = None if rows is None else rows.flatten(0, -2)
        with torch.autocast("cpu", enabled=False):
            if routing.choose_backward(grad) is not Route.EAGER:
                grad_rows, grad_weight = flat @ weight if need_rows else None, None if rows is None else flat.t() @ rows
            else:
                products = _widened_gradients if is_slow(grad.dtype) else _gradients
                grad_rows, grad_weight = products(flat, weight, rows, need_rows)
        if grad_rows is not None:
            grad_rows = grad_rows.view(*grad.shape[:-1], -1)
        return grad_rows, grad_weight, flat.sum(0) if need_bias else None


def _gradients(grad: Tensor, weight: Tensor, rows: Tensor | None, need_rows: bool) -> tuple[Tensor | None, ...]:
    """Those of `rows`, if needed, and of `weight`, if `rows` is given."""
    return _product(grad, weight) if need_rows else None, None if rows is None else _product(grad.t(), rows)


def _widened_gradients(grad: Tensor, weight: Tensor, rows: Tensor | None, need_rows: bool) -> tuple[Tensor | None, ...]:
    grad_rows = memory.empty((len(grad), weight.shape[1]), torch.float32, grad.device).zero_() if need_rows else None
    grad_weight, rows = (
        (None, None) if rows is None else (memory.empty(weight.shape, weight.dtype, weight.device), _wide(rows))
    )
    for block in _blocks(weight):
        wide = _wide(grad[:, block])
        if grad_rows is not None:
            grad_rows.addmm_(wide, _wide(weight[block]))
        if grad_weight is not None and rows is not None:
            grad_weight[block] = _product(wide.t(), rows)
    return None if grad_rows is None else memory.dense(grad_rows, grad.dtype), grad_weight


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    out = memory.empty((len(left), right.shape[1]), left.dtype, left.device) if out is None else out
    return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)


def _wide(tensor: Tensor) -> Tensor:
    return memory.dense(tensor, torch.float32)


def _blocks(weight: Tensor) -> list[slice]:
    return [slice(start, start + _ROWS_PER_BLOCK) for start in range(0, len(weight), _ROWS_PER_BLOCK)]
