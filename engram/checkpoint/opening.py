"""From a model's folder or Hub id to one of its layers."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from engram import validation
from engram.checkpoint import files, pieces, saved_memory
from engram.checkpoint.layouts import LAYOUTS, load_layer
from engram.checkpoint.published import read_model
from engram.functional.embedding import on_huge_pages
from engram.modules.layer import Engram
from engram.modules.table import Table
from engram.offload.host import on_host
from engram.offload.locking import unlock_unused
from engram.offload.mapped import MappedTable
from engram.offload.quantized import QuantizedTable

_PLACES = "resident", "host", "disk"
# What may stand before `layers.N` in a released model. Its draft model's layers are under `mtp`.
_DECODER = r"((model|language_model)\.)*"


@torch.no_grad()
def open_layer(
    folder: str | os.PathLike[str],
    layer_id: int,
    *,
    table: str = "resident",
    device: Any = None,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
) -> Engram:
    """The Engram layer of block `layer_id`, counted from 0, of a Qwen or DeepSeek-V4.1 model, or an `engram.hf` save.

    Args:
        folder: the model's folder or Hub id. Only the files that hold this layer are opened or fetched.
        table: "resident" on `device`, "host" as with `to_host`, or "disk" as with `map_table`. It keeps its stored
            format in each.
        dtype: of the other weights. By default, that in which they were saved.
        revision: of a Hub id: a branch, a tag or a commit.
    """
    if table not in _PLACES:
        raise ValueError(f"table must be one of {list(_PLACES)}, but got {table!r}")
    if dtype is not None:
        validation.check_float_dtype("dtype", dtype)
    device = torch.empty(0, device=device).device
    if device.type == "meta":
        raise ValueError("device must be able to hold values, but got meta")
    locate = files.locator_for(folder, revision)
    if revision is not None and not isinstance(revision, str):
        raise TypeError(f"revision must be a str, but got {type(revision).__name__}")
    if revision is not None and Path(folder).is_dir():
        raise ValueError(f"revision is for a Hub id, but {folder} is a folder")
    if saved_memory.holds_memory(locate):
        return saved_memory.open_saved_layer(folder, locate, layer_id, table, device, dtype)
    model = read_model(locate)
    if type(layer_id) is not int or layer_id not in model.config.layer_ids:
        raise ValueError(
            f"layer_id must be one of {list(model.config.layer_ids)}, the blocks of {folder} that have an Engram "
            f"layer, counted from 0, but got {layer_id!r}"
        )
    tensors = files.SavedTensors.of_model(folder, locate)
    prefix = find_prefix(tensors, f"layers.{layer_id}.{model.module}.", folder)
    starts = prefix, f"{prefix[:-1]}_"  # the second is no layout's, so `load_layer` will name it
    own = {key.removeprefix(prefix): key for key in tensors if key.startswith(starts) and not pieces.is_unused(key)}
    table_key = LAYOUTS[model.layout].table
    others = {name: tensors[key].read() for name, key in own.items() if not pieces.is_of_table(name, table_key)}

    dtype = dtype or _saved_dtype(others)
    layer = Engram(model.config, layer_id, token_map=model.token_map, device="meta", dtype=dtype)
    rows, width = layer.table.weight.shape
    if model.rows is not None:
        if type(stated := model.rows[layer_id]) is not int or stated < rows:
            raise ValueError(
                f"config.json of {folder} gives this layer {stated!r} rows in engram_num_embeddings, but its other "
                f"fields need at least {rows}"
            )
        if stated > rows:  # spare rows, which no hash reaches
            config, rows = dataclasses.replace(model.config, rows_multiple=stated), stated
            layer = Engram(config, layer_id, token_map=model.token_map, device="meta", dtype=dtype)
    layer.table = nn.Module()  # type: ignore[assignment]  # no memory and no download for it until the rest fits
    layer.to_empty(device=device).gate.reset_parameters()
    load_layer(layer, others, model.layout)
    layer.table = open_table(tensors, prefix + table_key, rows, width, table, dtype, device)
    return layer


def open_table(
    tensors: files.SavedTensors, key: str, rows: int, width: int, place: str, dtype: torch.dtype, device: Any = "cpu"
) -> Table:
    """In its stored format. `dtype` is what a quantised one is decoded to."""
    saved = pieces.find_table(tensors, key, rows, width)  # which also fetches its files
    if place == "disk":
        return MappedTable(tensors.path, key, rows, width, dtype)
    if place == "host":
        unlock_unused()  # there may be no room for two
        return on_host(_read_table(saved, rows, width, dtype, torch.device("cpu")))
    return _read_table(saved, rows, width, dtype, device)


def find_prefix(tensors: Mapping[str, Any], module: str, folder: object) -> str:
    pattern = re.compile(_DECODER + re.escape(module))
    found = sorted({match[0] for match in map(pattern.match, tensors) if match})
    if len(found) != 1:
        raise ValueError(f"{folder} must have the tensors of one {module[:-1]}, but has {found or 'none'}")
    return found[0]


def _saved_dtype(tensors: dict[str, Tensor]) -> torch.dtype:
    """That of the largest weight. An FP8 one decodes to bf16."""
    largest = max(tensors.values(), key=Tensor.numel, default=None)
    return largest.dtype if largest is not None and largest.dtype in pieces.PLAIN_DTYPES else torch.bfloat16


def _read_table(saved: pieces.SavedTable, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Table:
    if saved.format is None:
        weight = on_huge_pages(torch.empty(rows, width, dtype=saved.dtypes[0], device=device))
        saved.decode_into(weight)
        return Table(rows, width, _weight=weight)
    table = QuantizedTable(saved.format, rows, width, dtype, device)
    saved.copy_into(table.encoded)
    return table
