"""A table in host memory, for a layer on an accelerator."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from engram.functional.lookup import lookup
from engram.modules.layer import Engram, resident_table
from engram.offload.prefetch import OffloadedTable


def to_host(layer: Engram) -> Engram:
    """Keep the table in host memory, wherever the rest of the layer is or goes, and return the layer.

    The table stays a parameter under the same `state_dict` key. One on `meta` reaches the host with `to_empty`.
    """
    table = resident_table(layer)
    if not table.weight.is_meta:
        table.cpu()
    host = HostTable(table.num_embeddings, table.embedding_dim, sparse=table.sparse, device="meta")
    host.weight = table.weight
    layer.table = host.train(table.training)
    return layer


class HostTable(OffloadedTable):
    def read(self, rows: Tensor) -> list[Tensor]:
        return [lookup(self.weight, rows, self.sparse)]

    def version(self) -> Hashable:
        weight = self.weight
        return weight.data_ptr(), weight.dtype, None if weight.is_inference() else weight._version

    def is_learning(self) -> bool:
        return self.weight.grad is not None or (self.weight.requires_grad and torch.is_grad_enabled())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "HostTable":
        """Follow changes of dtype, but not of device."""

        def on_host(tensor: Tensor) -> Tensor:
            # An empty tensor shows where `fn` leads, without sending the table there.
            goal = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            if goal.device == tensor.device:
                return fn(tensor)
            if tensor.is_meta:
                return torch.empty_like(tensor, dtype=goal.dtype, device="cpu")
            return tensor.to("cpu", goal.dtype)

        self._pending = ()
        return super()._apply(on_host, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        # An inference tensor has no version counter to show the write.
        self._pending = ()
        super()._load_from_state_dict(*args, **kwargs)
