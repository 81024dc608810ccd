"""Adding up the gradients of table rows. In bf16, a frequent n-gram's would stop growing at 256 times one token's.

Rows and values are *summed* when they have the format that `engram.optim.gradients.row_gradient` describes.
"""

import weakref

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from engram import torch_private
from engram.dispatch import routing
from engram.dispatch.op import Op, at_once
from engram.dispatch.routing import Route
from engram.kernels.backends import devices
from engram.kernels.contract import compute_dtype
from engram.kernels.plan import Plan
from engram.kernels.row_sums import plan

# By the rows' storage: autograd rebuilds a sparse gradient round the same memory, and drops its flags.
_summed = WeakIdKeyDictionary()


def table_gradient(rows: Tensor, grad: Tensor, table_rows: int, width: int, sparse: bool) -> Tensor:
    """The gradient `[table_rows, width]` of a table, from the gradient of its lookup at `rows`, in any shape.

    For a backward pass, on any route and device. Each row is summed in at least fp32, and rounded once.
    """
    route = routing.choose_backward(grad, rows)
    if route is Route.REFERENCE:
        grad, (distinct, position) = grad.reshape((*rows.shape, width)), padded_unique(rows)
        sums = torch.ops.aten.embedding_dense_backward(at_least_fp32(grad), position, distinct.shape[0], -1, False)
        return torch.ops.aten.embedding_backward(sums.to(grad.dtype), distinct, table_rows, -1, False, sparse)
    rows, grad = rows.flatten().long(), grad.reshape(-1, width)
    if not sparse:
        return _dense_sums((rows, grad), (table_rows, grad.dtype), route=route)
    if route is Route.EAGER:
        return sparse_gradient(*sum_by_row(rows, grad, grad.dtype), table_rows)
    rows, sums = padded_sums((rows, grad), (grad.dtype,), route=route)
    # The one way to a sparse tensor that compilers can trace.
    return torch.ops.aten.embedding_backward(sums, rows, table_rows, -1, False, True)


def summed_parts(grad: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and values of a sparse gradient, summed. If that is still to do, the sums are left unrounded."""
    indices, values = torch_private.sparse_parts(grad)
    rows, values = indices[0].contiguous(), values.resolve_neg().contiguous()
    if grad.is_coalesced() or is_marked_summed(rows, values):
        return rows, values
    if routing.choose(rows, values) is Route.EAGER:
        return sum_by_row(rows, values, compute_dtype(values.dtype))
    return padded_sums((rows, values), (compute_dtype(values.dtype),))


def sum_by_row(rows: Tensor, values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`rows` `[N]` and `values` `[N, width]`, summed and sorted. Padded, unless a count costs no wait."""
    if not counts_without_waiting(rows):
        return padded_sums.run((rows, values), (dtype,))
    sorted_rows, order = rows.sort(stable=True)
    distinct, slots = sorted_rows.unique_consecutive(return_inverse=True)
    p = at_once(values.device)
    plan.sum_runs(p, values, sorted_rows, order, slots, sums := p.empty((len(distinct), values.shape[1]), dtype))
    return mark_summed(distinct, sums)


def counts_without_waiting(tensor: Tensor) -> bool:
    return not devices.traits(tensor.device).has_queue


def dense_sums(rows: Tensor, values: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """`[size, width]`: each row's sum, and zeros in the rows that have none."""
    return _dense_sums((rows, values), (size, dtype))


def sparse_gradient(rows: Tensor, sums: Tensor, table_rows: int) -> Tensor:
    """A sparse `[table_rows, width]`, which shares its arguments' memory."""
    return torch.sparse_coo_tensor(rows[None], sums, (table_rows, sums.shape[1]), check_invariants=False)


def mark_summed(rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Spare later readers the sum. Scaling the values in place, as clipping does, leaves them summed."""
    _summed[rows.untyped_storage()] = weakref.ref(values.untyped_storage()), _extent(rows, values)
    return rows, values


def is_marked_summed(rows: Tensor, values: Tensor) -> bool:
    storage, extent = _summed.get(rows.untyped_storage(), (None, None))
    return extent == _extent(rows, values) and storage() is values.untyped_storage()


def _extent(rows: Tensor, values: Tensor) -> tuple[object, ...]:
    return rows.storage_offset(), values.storage_offset(), values.shape


def at_least_fp32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def padded_unique(rows: Tensor) -> tuple[Tensor, Tensor]:
    """`rows.unique(return_inverse=True)`, flat, and padded with repeats to a size that doesn't depend on the values.

    So it can be traced, and doesn't wait for the device. No position points at the padding.
    """
    sorted_rows, order = rows.flatten().sort()
    rank = (sorted_rows.roll(1) < sorted_rows).long().cumsum(0)
    return sorted_rows.scatter(0, rank, sorted_rows), rank.scatter(0, order, rank).view(rows.shape)


def _plan_padded(p: Plan, rows: Tensor, values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    summed = plan.padded_sums(p, rows, values, dtype)
    p.call(mark_summed, *summed)
    return summed


padded_sums = Op(
    "padded_row_sums(Tensor rows, Tensor values, ScalarType dtype) -> (Tensor, Tensor)", _plan_padded, plan.check
)
_dense_sums = Op(
    "dense_row_sums(Tensor rows, Tensor values, SymInt size, ScalarType dtype) -> Tensor", plan.dense_sums, plan.check
)
