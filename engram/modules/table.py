"""The n-gram table. `engram.distributed` and `engram.offload` replace it with tables that live elsewhere."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engram import torch_private
from engram.functional.accumulation import accumulate_by_row
from engram.functional.embedding import hide_masked, is_all_masked, lookup, on_huge_pages
from engram.modules.ddp import watch_ddp
from engram.modules.initialization import SelfInitializing

INIT_STD = 0.02
# Enough for a few batches in flight. Older prefetches are dropped, so unused ones can't pile up.
MOST_PREFETCHES = 4


class Stored(NamedTuple):
    """A table's memory, for the lookup kernel to read in place of a call of the table."""

    values: Tensor | None = None  # `None`: the table must be called
    scales: Tensor | None = None
    sparse: bool = False  # the layout of the gradient
    # With `scales` or `factor`, `values` holds a quantised table's codes, which are decoded to `dtype`.
    factor: Tensor | None = None
    dtype: torch.dtype = torch.bfloat16


NOT_STORED = Stored()


def _fixed_option(name: str, value: Any) -> Any:
    """An option of `nn.Embedding` that no lookup of ours would follow."""

    def refuse_others(table: "Table", new: Any) -> None:
        if new != value:
            raise ValueError(f"an Engram table doesn't support {name}: it must be {value}, but got {new!r}")

    return property(lambda table: value, refuse_others)


class Table(SelfInitializing, nn.Embedding):
    """Maps rows `[*]` to their values `[*, head_dim]`. DDP expects sparse gradients only of an `nn.Embedding`."""

    padding_idx = _fixed_option("padding_idx", None)
    max_norm = _fixed_option("max_norm", None)
    scale_grad_by_freq = _fixed_option("scale_grad_by_freq", False)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._watch_weight()

    def reset_parameters(self) -> None:
        nn.init.normal_(on_huge_pages(self.weight), std=INIT_STD)

    def forward(self, rows: Tensor) -> Tensor:
        self._watch_weight()
        return lookup(self.weight, rows, self.sparse)

    def stored(self, device: torch.device) -> Stored:
        # An exported graph keeps PyTorch's own lookup, for the tools that shard or quantise it.
        if not torch_private.is_plain(self, Table) or torch_private.is_exporting():
            return NOT_STORED
        (weight,) = torch_private.attributes(self, Table, "weight")
        if type(weight) not in (nn.Parameter, Tensor) or weight.itemsize < 2 or not weight.is_contiguous():
            return NOT_STORED
        self._watch_weight()
        return Stored(weight, None, self.sparse)

    def prefetch(self, rows: Tensor) -> None:
        """Start to fetch `rows` for a later call. A table on the layer's own device has nothing to do."""

    def abandon_lookup(self) -> None:
        """Called in place of a lookup whose input was refused, in case other ranks are waiting for it."""

    def _watch_weight(self) -> None:
        """A compiled `forward` can't do this, so it is also done wherever the weight may be replaced."""
        if self.sparse and not torch.compiler.is_compiling() and self.weight is not None:
            accumulate_by_row(self.weight)
            watch_ddp(Table)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Table":
        super()._apply(fn, recurse)
        self._watch_weight()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._watch_weight()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._watch_weight()


def innermost(table: nn.Module) -> Table | None:
    """The table inside any wrappers, such as LoRA's."""
    for module in table.modules():
        if isinstance(module, Table):
            return module
    return None


def rows_to_read(table: nn.Module, rows: Tensor, mask: Tensor | None) -> Tensor:
    """What `table` is called with for a layer's `rows`, `[B, S, heads]`: a masked token is in no sparse gradient."""
    inner = None if mask is None else innermost(table)
    if mask is None or inner is None or not inner.sparse or not any(each.requires_grad for each in table.parameters()):
        return rows
    return rows[:0] if is_all_masked(mask) else hide_masked(rows, mask)


def call_table(table: nn.Module, rows: Tensor, mask: Tensor | None) -> Tensor:
    """The memory, `[B, S, heads · head_dim]`."""
    memory = table(rows_to_read(table, rows, mask)).flatten(2)
    return memory if len(memory) == len(rows) else F.pad(memory, (0, 0, 0, 0, 0, len(rows)))
