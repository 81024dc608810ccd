"""The projection's matrix product: `F.linear`, but for two costs that it has on a CPU.

Its large results are faulted in 4 KB at a time. And where oneDNN has no bf16 or fp16 product, as with AVX2, PyTorch's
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
# Of the weight, widened at a time: the copies stay small, and the allocator reuses them.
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

    rows, weight, bias = rows.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    with torch.autocast("cpu", enabled=False):
        if eager:
            return _Projection.apply(rows, weight, bias)
        return F.linear(rows.float(), weight.float(), None if bias is None else bias.float()).to(dtype)


def _has_large_result(elements: int, width: int, depth: int, dtype: torch.dtype) -> bool:
    """Among the product and both gradients, for rows of this many elements."""
    return memory.is_large(max(elements // depth * width, elements, width * depth) * dtype.itemsize)


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        result = memory.empty(rows, (*rows.shape[:-1], len(weight)), rows.dtype)
        rows, out = rows.flatten(0, -2), result.flatten(0, -2)
        if is_slow(rows.dtype):
            rows = rows.float()
            for block in _blocks(weight):
                out[:, block] = F.linear(rows, weight[block].float(), None if bias is None else bias[block].float())
        elif bias is None:
            torch.mm(rows, weight.t(), out=out)
        else:
            torch.addmm(bias, rows, weight.t(), out=out)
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

    def product(left: Tensor, right: Tensor) -> Tensor:
        return torch.mm(left, right, out=memory.empty(grad, (len(left), right.shape[1]), grad.dtype))

    return product(grad, weight) if need_rows else None, None if rows is None else product(grad.t(), rows)


def _widened_gradients(grad: Tensor, weight: Tensor, rows: Tensor | None, need_rows: bool) -> tuple[Tensor | None, ...]:
    grad_rows = memory.empty(grad, (len(grad), weight.shape[1]), torch.float32).zero_() if need_rows else None
    grad_weight, rows = (
        (None, None) if rows is None else (memory.empty(weight, weight.shape, weight.dtype), rows.float())
    )
    for block in _blocks(weight):
        wide = grad[:, block].float()
        if grad_rows is not None:
            grad_rows.addmm_(wide, weight[block].float())
        if grad_weight is not None and rows is not None:
            grad_weight[block] = wide.t() @ rows
    return None if grad_rows is None else grad_rows.to(grad.dtype), grad_weight


def _blocks(weight: Tensor) -> list[slice]:
    return [slice(start, start + _ROWS_PER_BLOCK) for start in range(0, len(weight), _ROWS_PER_BLOCK)]
