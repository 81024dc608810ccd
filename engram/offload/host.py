"""A table in host memory, for a layer on an accelerator."""

from collections.abc import Callable

import torch
from torch import Tensor

from engram.functional.embedding import lookup
from engram.modules.layer import Engram, resident_table
from engram.modules.table import Stored, Table
from engram.offload.pinned import PinnableTable
from engram.offload.quantized import QuantizedTable, destination


def to_host(layer: Engram) -> Engram:
    """Keep the table in host memory, wherever the rest of the layer is or goes, and return the layer.

    The table stays a parameter under the same `state_dict` key. One on `meta` reaches the host with `to_empty`.
    A frozen one is pinned at its first use on an NVIDIA GPU, which then reads it directly.
    """
    is_quantized = type(getattr(layer, "table", None)) is QuantizedTable
    layer.table = on_host(layer.table if is_quantized else resident_table(layer))
    return layer


def on_host(table: Table) -> Table:
    if isinstance(table, QuantizedTable):
        return table.on_host()
    if not table.weight.is_meta:
        table.cpu()
    host = HostTable(table.num_embeddings, table.embedding_dim, sparse=table.sparse, device="meta")
    host.weight = table.weight
    return host.train(table.training)


class HostTable(PinnableTable):
    def parts(self) -> list[Tensor]:
        return [self.weight]

    def as_stored(self, parts: list[Tensor]) -> Stored:
        return Stored(parts[0])

    def read(self, rows: Tensor) -> list[Tensor]:
        return [lookup(self.weight, rows, self.sparse)]

    def needs_grad(self) -> bool:
        return self.weight.requires_grad and torch.is_grad_enabled()

    def still_holds(self, rows: Tensor, stored: list[Tensor]) -> bool:
        """Only the values can tell: a fused optimizer, `.data` and NumPy all write without moving a version counter."""
        (now,), (then,) = self.read(rows), stored
        return now.dtype == then.dtype and torch.equal(now, then)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "HostTable":
        """Follow changes of dtype, but not of device."""

        def on_host(tensor: Tensor) -> Tensor:
            goal = destination(fn, tensor.dtype, tensor.device)
            if goal.device == tensor.device:
                return fn(tensor)
            if tensor.is_meta:
                return torch.empty_like(tensor, dtype=goal.dtype, device="cpu")
            return tensor.to("cpu", goal.dtype)

        super()._apply(on_host, recurse)
        return self
