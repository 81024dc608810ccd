"""Reading table rows, so that each row's gradient is summed in at least fp32 and rounded once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engram import torch_private
from engram.dispatch import routing
from engram.dispatch.routing import Route
from engram.functional.row_sums import counts_without_waiting, padded_unique, table_gradient
from engram.kernels import memory


def on_huge_pages(table: Tensor) -> Tensor:
    """Call before a table's first write. On small pages, each scattered row also misses the CPU's address cache."""
    return memory.advise_huge_pages(table) if routing.choose(table) is Route.EAGER else table


class ReadFrom(torch.autograd.Function):
    """Ties values that have been read to their table."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, read: tuple[Tensor, Tensor, Tensor | None], sparse: bool) -> Tensor:
        """`read` is the rows, their values and any token mask. As arguments, each would cost autograd time."""
        rows, values, mask = read
        save_rows(ctx, table, rows, mask, sparse)
        return values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return gradient_of_saved_rows(ctx, grad), None, None


def save_rows(ctx: Any, table: Tensor, rows: Tensor, mask: Tensor | None, sparse: bool) -> None:
    ctx.save_for_backward(rows, mask if sparse else None)
    ctx.table_shape, ctx.sparse = table.shape, sparse


def gradient_of_saved_rows(ctx: Any, grad: Tensor) -> Tensor:
    (rows, mask), (table_rows, width) = ctx.saved_tensors, ctx.table_shape
    if mask is not None:
        rows, grad = (rows[:0], grad[:0]) if is_all_masked(mask) else (hide_masked(rows, mask), grad)
    return table_gradient(rows, grad, table_rows, width, ctx.sparse)


def hide_masked(rows: Tensor, mask: Tensor) -> Tensor:
    """`rows` `[B, S, heads]`, in which the masked tokens name a row that an unmasked one reads, or else row 0.

    A masked token's gradient is zero, but an optimizer moves each row that a sparse gradient names. Leaving those
    tokens out would wait for the device.
    """
    live = mask.bool().unsqueeze(-1)
    return torch.where(live, rows, (rows * live).max()) if rows.numel() else rows


def is_all_masked(mask: Tensor) -> bool:
    """False where asking would wait for the device, or break a graph."""
    return routing.choose(mask) is Route.EAGER and counts_without_waiting(mask) and not mask.any()


def lookup(weight: Tensor, rows: Tensor, sparse: bool) -> Tensor:
    """`weight[rows]`, with a dense or a sparse gradient."""
    # An exported graph may be trained, whatever the grad mode was at export.
    learns = weight.requires_grad and (torch.is_grad_enabled() or torch_private.is_exporting())
    if learns and routing.choose(weight, rows) is Route.EAGER:
        return ReadFrom.apply(weight, (rows, F.embedding(rows, weight.detach()), None), sparse)
    if learns and weight.dtype.itemsize < 4:
        # Backward sums in the outer lookup, in fp32. To those sums the inner one only adds zeros.
        distinct, position = padded_unique(rows)
        return F.embedding(position, F.embedding(distinct, weight, sparse=sparse).float()).to(weight.dtype)
    return F.embedding(rows, weight, sparse=sparse)
