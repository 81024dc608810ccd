"""Adds a sparse table's gradients up over micro-batches, in place of autograd.

Autograd's `grad += new` copies all that has accumulated each time, and sums in the table's dtype.
"""

import functools
import threading

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from engram import torch_private
from engram.dispatch import routing
from engram.dispatch.op import at_once
from engram.functional.row_sums import mark_summed, sparse_gradient, summed_parts
from engram.functional.unstepped import note_gradient
from engram.kernels import memory
from engram.kernels.row_sums.plan import add_rows
from engram.kernels.shared.reference import starts_run

SKIPPED = "engram_skipped"  # marks an empty `.grad` that stands for none, where DDP needs one
# By `.grad` tensor, so that `zero_grad` frees them.
_totals = WeakIdKeyDictionary()
_lock = threading.Lock()  # autograd's own doesn't cover hooks


def accumulate_by_row(weight: Tensor) -> None:
    """Take over this parameter's accumulation, from now on. Other tensors are left alone."""
    learns = (type(weight) is nn.Parameter or routing.is_dtensor(weight)) and weight.is_leaf and weight.requires_grad
    if learns and _on_gradient not in torch_private.gradient_hooks(weight):
        weight.register_hook(_on_gradient)


def _on_gradient(grad: Tensor) -> None:
    """Do the work of the node that adds to `.grad`, which `torch.autograd.grad` never runs.

    That node lasts only as long as one graph, and a compiled forward pass can't put a hook on it.
    """
    weight = torch_private.accumulated_leaf(node := torch_private.running_node())
    if weight is not None and __name__ not in node.metadata:
        node.metadata[__name__] = node.register_prehook(functools.partial(_accumulate, weight))


def _accumulate(weight: Tensor, incoming: tuple[Tensor | None]) -> tuple[Tensor] | None:
    grad, (new,) = weight.grad, incoming
    if new is not None:
        note_gradient(weight, new)
        if getattr(grad, SKIPPED, False):
            grad = weight.grad = None
    if grad is None or new is None or torch.is_grad_enabled() or not (_holds_rows(grad) and _holds_rows(new)):
        return None
    with _lock:
        totals = _totals.get(grad)
        if totals is None or not totals.owns_memory_of(grad):
            totals = _totals[grad] = _Totals(grad)
        totals.add(new)
        grad.data = totals.gradient()
    # Nothing is left to add, but the node must run, for the hooks after it.
    indices, values = torch_private.sparse_parts(new)
    return (sparse_gradient(indices[0, :0], values[:0], len(new)),)


def _holds_rows(grad: Tensor) -> bool:
    if not grad.is_sparse or grad.sparse_dim() != 1 or grad.requires_grad:
        return False
    return grad.is_floating_point() and len(torch_private.sparse_parts(grad)[1]) > 0


class _Totals:
    """One slot for each row that has had a gradient, in buffers that double when they are full.

    Each `add` waits for the device once, to count the new rows. Without the count, the gradient would grow by a whole
    micro-batch each time, however few rows it brought.
    """

    def __init__(self, first: Tensor) -> None:
        rows, sums = summed_parts(first)
        self._table_rows, self._count = len(first), 0
        self._most_slots = len(first) + len(rows)  # the first micro-batch's padding is kept, which spares a wait
        self._rows, self._values = rows.new_empty(0), sums.new_empty(0, sums.shape[1], dtype=first.dtype)
        self._unrounded = self._values.float() if first.itemsize < 4 else None
        # Finds a row's slot: runs of sorted rows with their slots, each over twice as long as the next.
        self._index: list[tuple[Tensor, Tensor]] = []
        self._add_to(self._append(rows), sums, filled=0)

    def gradient(self) -> Tensor:
        return sparse_gradient(*mark_summed(self._rows[: self._count], self._values[: self._count]), self._table_rows)

    def owns_memory_of(self, grad: Tensor) -> bool:
        """Whether `grad` is still a view of these buffers. DDP, for one, gives it new ones."""
        indices, values = torch_private.sparse_parts(grad)
        theirs = indices.data_ptr(), values.data_ptr(), len(values)
        return theirs == (self._rows.data_ptr(), self._values.data_ptr(), self._count)

    def add(self, grad: Tensor) -> None:
        rows, sums = summed_parts(grad)
        filled, is_padding = self._count, ~starts_run(rows)
        slots = self._find(rows).masked_fill_(is_padding, -1)
        (new,) = ((slots < 0) & ~is_padding).nonzero(as_tuple=True)
        if len(new):
            slots.index_copy_(0, new, self._append(rows.index_select(0, new)))
        self._add_to(slots, sums, filled)

    def _add_to(self, slots: Tensor, sums: Tensor, filled: int) -> None:
        add_rows(at_once(sums.device), sums, slots, self._values, self._unrounded, filled)

    def _find(self, rows: Tensor) -> Tensor:
        """Each row's slot, or -1."""
        slots = torch.full_like(rows, -1)
        for known, known_slots in self._index:
            at = torch.searchsorted(known, rows).clamp_(max=len(known) - 1)
            slots = torch.where(known.index_select(0, at) == rows, known_slots.index_select(0, at), slots)
        return slots

    def _append(self, rows: Tensor) -> Tensor:
        """Give each of `rows` a slot, whose values are uninitialised."""
        start, self._count = self._count, self._count + len(rows)
        if self._count > len(self._rows):
            size = max(self._count, min(2 * self._count, self._most_slots))
            self._rows, self._values = _grown(self._rows, start, size), _grown(self._values, start, size)
            self._unrounded = None if self._unrounded is None else _grown(self._unrounded, start, size)
        self._rows[start : self._count] = rows

        slots = added = torch.arange(start, self._count, device=rows.device)
        while self._index and len(self._index[-1][0]) <= 2 * len(rows):
            older, older_slots = self._index.pop()
            rows, slots = torch.cat([older, rows]), torch.cat([older_slots, slots])
        rows, order = rows.sort(stable=True)  # so a search finds a row before its padding
        self._index.append((rows, slots.index_select(0, order)))
        return added


def _grown(buffer: Tensor, filled: int, size: int) -> Tensor:
    larger = memory.empty((size, *buffer.shape[1:]), buffer.dtype, buffer.device)
    larger[:filled] = buffer[:filled]
    return larger
