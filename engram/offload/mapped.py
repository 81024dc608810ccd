"""A read-only table, memory-mapped from safetensors files."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engram import migrations
from engram.checkpoint.files import INDEX, SavedTensors
from engram.checkpoint.pieces import find_table
from engram.checkpoint.published import check_config
from engram.modules.layer import Engram, resident_table
from engram.offload.pages import MappedRows, RowReader
from engram.offload.prefetch import OffloadedTable
from engram.offload.quantized import destination

_WARM_READS = 32  # in a row


def map_table(layer: Engram, path: str | os.PathLike[str], key: str) -> Engram:
    """Serve the table from tensor `key`, or its shards, and return the layer.

    `path` is a safetensors file, a model's folder, or its index. Only the rows in use are read and decoded. The table
    is then no parameter and not in the `state_dict`. Don't change a file while it is mapped.
    """
    table = layer.table if isinstance(getattr(layer, "table", None), MappedTable) else resident_table(layer)
    if not isinstance(key, str):
        raise TypeError(f"key must be a str, but got {type(key).__name__}")
    path = Path(path).absolute()
    config = (path if path.is_dir() else path.parent) / "config.json"
    if config.is_file() and (path.is_dir() or config.with_name(INDEX).is_file() or path.name == "model.safetensors"):
        check_config(config)
    mapped = MappedTable(path, key, table.num_embeddings, table.embedding_dim, layer.projection.weight.dtype)
    layer.table = mapped.train(table.training)
    return layer


class MappedTable(OffloadedTable):
    """`dtype` is what a quantised table is decoded to."""

    def __init__(self, path: Path, key: str, rows: int, width: int, dtype: torch.dtype) -> None:
        super().__init__(rows, width, device="meta")
        self.register_parameter("weight", None)
        self.path, self.key, self.dtype = path, key, dtype
        self._open()

    def reset_parameters(self) -> None:
        """The files' values stay."""

    def read(self, rows: Tensor) -> list[Tensor]:
        parts = [torch.from_numpy(each) for each in self._reader.read(rows.long().numpy())]
        # An empty array has strides that `view` refuses.
        parts = parts if len(rows) else [each.new_empty(each.shape) for each in parts]
        return [each.view(dtype) for each, dtype in zip(parts, self._saved.dtypes, strict=True)]

    def announce(self, rows: Tensor) -> None:
        """Have the system fetch their pages. For a few rows that costs far less than a prefetch's thread."""
        self._reader.announce(rows.flatten().long().cpu().numpy())

    def seems_cached(self) -> bool:
        return self._reader.warm_reads >= _WARM_READS

    def decode(self, stored: list[Tensor]) -> Tensor:
        return self._saved.decode(stored, self.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self._saved.name} in {self.path}"

    def _open(self) -> None:
        self._saved = find_table(SavedTensors.at(self.path), self.key, self.num_embeddings, self.embedding_dim)
        self._reader = RowReader([MappedRows(list(each.pieces.values())) for each in self._saved.matrices])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MappedTable":
        self.dtype = destination(fn, self.dtype, torch.device("cpu")).dtype
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A copy maps the files again."""
        return {name: value for name, value in super().__getstate__().items() if name not in ("_saved", "_reader")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.upgrade_mapped_table(state))
        self._open()


def _MappedRows(path: Path, key: str, *_: Any) -> tuple[Path, str]:
    """Release 1's pickles call this."""
    return path, key
