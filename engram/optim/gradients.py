"""Reading a table's sparse gradient."""

from typing import Any

from torch import Tensor

from engram import torch_private
from engram.distributed import local_rows
from engram.functional.assertions import assert_on_device
from engram.functional.row_sums import counts_without_waiting, is_marked_summed, summed_parts


def row_gradient(table: Any) -> tuple[Tensor, Tensor]:
    """A table's sparse gradient, summed by row: `rows` `[N]` in int64 and `values` `[N, width]`, both contiguous.

    - An entry whose row equals that of the entry before it is *padding*, and its values are zero. Padding spares an
      accelerator the wait for a count. It may stand anywhere but first. Skip it, or add it: never assign it.
    - The other entries have distinct rows, in no promised order. `N` may be 0.
    - Rows are numbered in the whole table. A sharded table's are all this rank's.
    - `values` has the table's dtype, or fp32. Both tensors may be the gradient's own memory, so don't write to them.

    A lookup's gradient already has this form, and is not read here. Any other is summed, in at least fp32.
    """
    grad = table.grad
    if grad.sparse_dim() != 1:
        raise ValueError(f"a table's gradient must be sparse in its rows only, but got sparse_dim={grad.sparse_dim()}")
    indices, values = torch_private.sparse_parts(grad)
    if not len(local_rows(table)[0]):  # an empty shard has an entry only to tell of an overflow
        return indices[0, :0], values[:0]
    if indices.numel() and (counts_without_waiting(indices) or not is_marked_summed(indices, values)):
        _check_rows(table, indices)
    return summed_parts(grad)


def _check_rows(table: Tensor, rows: Tensor) -> None:
    local, first = local_rows(table)
    least, most = rows.aminmax()
    expected = f"a table's gradient must have rows from {first} to {first + len(local) - 1}"
    if not counts_without_waiting(rows):
        assert_on_device((least >= first) & (most < first + len(local)), expected)
    elif int(least) < first or int(most) >= first + len(local):
        raise ValueError(f"{expected}, but got rows from {int(least)} to {int(most)}")
