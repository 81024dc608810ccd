"""The checkpoint layouts of the three published families, to and from an `Engram` layer."""

import os
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from engram import validation
from engram.distributed import ShardedTable, local_rows
from engram.functional.decoding import decode_rows
from engram.functional.lookup import on_huge_pages
from engram.kernels.lookup.formats import E4M3, E8M0, FORMATS, Encoded
from engram.modules.layer import Engram
from engram.modules.saved_hash import are_odd
from engram.modules.table import Table
from engram.offload import files, pieces, to_host
from engram.offload.mapped import MappedTable
from engram.offload.quantized import QuantizedTable
from engram.published import read_model

__all__ = ["export_layer", "load_layer", "open_layer"]

_PLACES = "resident", "host", "disk"
_MOST_SHARDS = 1 << 20
_TILE = FORMATS["fp8"].block
# What may stand before `layers.N` in a released model. Its draft model's layers are under `mtp`.
_DECODER = r"((model|language_model)\.)*"

# Each function maps a layout's keys to views of a layer's `state_dict`. Export reads the views and load writes them.
_Tensors = dict[str, Tensor]


def _deepseek_v41_views(own: _Tensors) -> _Tensors:
    return {
        "wkv.weight": own["projection.weight"],
        "q_weight": own["gate.weight_hidden"],
        "k_weight": own["gate.weight_embed"],
    }


def _qwen_views(own: _Tensors) -> _Tensors:
    keys = own["gate.weight_embed"].numel()
    return {
        "ple_embedding.layer_multipliers": own["hasher.multipliers"],
        "ple_embedding.ngram_heads_vocab_sizes": own["hasher.primes"],
        "ple_embedding.ngram_heads_offsets": own["hasher.offsets"],
        "key_proj.weight": own["projection.weight"][:keys],
        "value_proj.weight": own["projection.weight"][keys:],
        "norm_key.weight": own["gate.weight_embed"].view(-1),
        "norm_query.weight": own["gate.weight_hidden"].view(-1),
        "norm_conv.weight": own["conv.norm_weight"].view(-1),
        "conv1d.weight": own["conv.weight"],
    }


def _paper_views(own: _Tensors) -> _Tensors:
    streams, width = own["gate.weight_embed"].shape
    views = {"multi_head_embedding.offsets": own["hasher.offsets"], "short_conv.conv.weight": own["conv.weight"]}
    for kind in ("weight", "bias"):
        *keys, views[f"value_proj.{kind}"] = own[f"projection.{kind}"].split(width)
        views |= {f"key_projs.{h}.{kind}": key for h, key in enumerate(keys)}
    for h in range(streams):
        views[f"norm1.{h}.weight"] = own["gate.weight_embed"][h]
        views[f"norm2.{h}.weight"] = own["gate.weight_hidden"][h]
        views[f"short_conv.norms.{h}.weight"] = own["conv.norm_weight"][h]
    return views


class _Layout(NamedTuple):
    table: str
    views: Callable[[_Tensors], _Tensors]
    bias: bool = False
    zero_centered: bool = False
    conv: bool = True
    token_map: bool = True  # whether the family has one; no layout stores it
    cut_at_pad: bool = False
    tiled: str | None = None  # a module whose `weight` may be E4M3, with an E8M0 `scale` for each 32 × 32


_LAYOUTS = {
    "deepseek_v41": _Layout("embed.weight", _deepseek_v41_views, conv=False, tiled="wkv"),
    "qwen": _Layout(
        "ple_embedding.ngram_embedding.weight", _qwen_views, zero_centered=True, token_map=False, cut_at_pad=True
    ),
    "paper": _Layout("multi_head_embedding.embedding.weight", _paper_views, bias=True),
}


def export_layer(layer: Engram, layout: str, *, shards: int | None = None) -> dict[str, Tensor]:
    """The layer's tensors in `layout`: "deepseek_v41", "qwen" or "paper". Keys are relative to the layer.

    The table is the layer's own memory in its own format, and a memory-mapped one is left out. The rest are copies.
    `shards` cuts the table by row into that many tensors `….shard_N.weight`.
    """
    tensors, table = {key: view.clone() for key, view in _views(layer, layout).items()}, _own_table(layer)
    if shards is not None:
        validation.check_count("shards", shards, _MOST_SHARDS)
        if table is None or isinstance(table, DTensor):
            raise ValueError("shards needs a table that the layer holds whole, but got a mapped or a sharded one")
    return tensors if table is None else pieces.name_table(_LAYOUTS[layout].table, table, shards) | tensors


@torch.no_grad()
def load_layer(layer: Engram, tensors: Mapping[str, Tensor], layout: str) -> None:
    """Copy `tensors`, which are in `layout`, into the layer. Nothing is written unless everything fits.

    The table may come in shards, and in any format. It is decoded, unless the layer's own is quantised to that format.
    A sharded table takes its own rows. For a memory-mapped table, leave the table's tensors out.
    """
    views, table = _views(layer, layout), _own_table(layer)
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a mapping from keys to tensors, but got {type(tensors).__name__}")
    if any(tensor.is_meta for tensor in layer.state_dict().values()):
        raise ValueError("layer is on meta, which can't hold values. Call layer.to_empty(device=...) first.")
    table_key, tiled = _LAYOUTS[layout].table, _LAYOUTS[layout].tiled
    saved, problems = None, []
    others = {key: each for key, each in tensors.items() if not pieces.is_unused(key)}
    if table is not None:
        try:
            saved = _find_table(layer, tensors, table_key)
        except ValueError as error:
            problems.append(str(error).replace("\n", "\n  "))
        others = {key: each for key, each in others.items() if not pieces.is_of_table(key, table_key)}
    scale = None
    if tiled and getattr(others.get(f"{tiled}.weight"), "dtype", None) is E4M3:
        scale = next((key for name in pieces.SCALE_NAMES if (key := f"{tiled}.{name}") in others), f"{tiled}.scale")
    if problems := problems + _find_problems(views, others, tiled, scale):
        raise ValueError(f"the tensors don't fit this layer in the {layout!r} layout:\n  " + "\n  ".join(problems))
    _warn_of_another_hash(layer, layout)

    if saved is not None and table is not None:
        _write_table(table, saved)
    for key, view in views.items():
        if scale and key == f"{tiled}.weight":
            _decode_tiles_into(view, tensors[key], tensors[scale])
        else:
            view.copy_(tensors[key])
    # A load is what makes a frozen gate refresh its fused weight.
    layer.load_state_dict(layer.gate.state_dict(prefix="gate."), strict=False)


@torch.no_grad()
def open_layer(
    folder: str | os.PathLike[str],
    layer_id: int,
    *,
    table: str = "resident",
    device: Any = None,
    dtype: torch.dtype | None = None,
) -> Engram:
    """The Engram layer of block `layer_id`, counted from 0, of a Qwen or DeepSeek-V4.1 model. It adds the residual.

    Args:
        folder: the model's folder or Hub id. Only the files that hold this layer are opened or fetched.
        table: "resident" on `device`, "host" as with `to_host`, or "disk" as with `map_table`. It keeps its stored
            format in each.
        dtype: of the other weights. By default, that in which they were saved.
    """
    if table not in _PLACES:
        raise ValueError(f"table must be one of {list(_PLACES)}, but got {table!r}")
    if dtype is not None:
        validation.check_float_dtype("dtype", dtype)
    device = torch.empty(0, device=device).device
    if device.type == "meta":
        raise ValueError("device must be able to hold values, but got meta")
    locate = files.locator_for(folder)
    model = read_model(locate)
    if type(layer_id) is not int or layer_id not in model.config.layer_ids:
        raise ValueError(
            f"layer_id must be one of {list(model.config.layer_ids)}, the blocks of {folder} that have an Engram "
            f"layer, counted from 0, but got {layer_id!r}"
        )
    tensors = files.SavedTensors.of_model(folder, locate)
    prefix = _find_prefix(tensors, f"layers.{layer_id}.{model.module}.", folder)
    own = {key.removeprefix(prefix): key for key in tensors if key.startswith(prefix) and not pieces.is_unused(key)}
    table_key = _LAYOUTS[model.layout].table
    others = {name: tensors[key].read() for name, key in own.items() if not pieces.is_of_table(name, table_key)}

    dtype = dtype or _saved_dtype(others)
    layer = Engram(model.config, layer_id, token_map=model.token_map, device="meta", dtype=dtype)
    rows, width = layer.table.weight.shape
    if model.rows is not None and model.rows[layer_id] != rows:
        raise ValueError(
            f"config.json of {folder} gives this layer {model.rows[layer_id]!r} rows in engram_num_embeddings, but its "
            f"other fields give it {rows}"
        )
    layer.table = nn.Module()  # type: ignore[assignment]  # no memory and no download for it until the rest fits
    layer.to_empty(device=device).gate.reset_parameters()
    load_layer(layer, others, model.layout)

    saved = pieces.find_table(tensors, prefix + table_key, rows, width)
    if table == "disk":
        layer.table = MappedTable(tensors.path, prefix + table_key, rows, width, dtype)
    else:
        layer.table = _read_table(saved, rows, width, dtype, torch.device("cpu") if table == "host" else device)
    return to_host(layer) if table == "host" else layer


def _find_prefix(tensors: Mapping[str, Any], module: str, folder: object) -> str:
    pattern = re.compile(_DECODER + re.escape(module))
    found = sorted({match[0] for match in map(pattern.match, tensors) if match})
    if len(found) != 1:
        raise ValueError(f"{folder} must have the tensors of one {module[:-1]}, but has {found or 'none'}")
    return found[0]


def _saved_dtype(tensors: _Tensors) -> torch.dtype:
    """That of the largest weight. An FP8 one decodes to bf16."""
    largest = max(tensors.values(), key=Tensor.numel, default=None)
    return largest.dtype if largest is not None and _is_plain_float(largest.dtype) else torch.bfloat16


def _read_table(saved: pieces.SavedTable, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Table:
    if saved.format is None:
        weight = on_huge_pages(torch.empty(rows, width, dtype=saved.dtypes[0], device=device))
        saved.decode_into(weight)
        return Table(rows, width, _weight=weight)
    table = QuantizedTable(saved.format, rows, width, dtype, device)
    saved.copy_into(table.encoded)
    return table


def _own_table(layer: Engram) -> Tensor | Encoded | None:
    return layer.table.encoded if isinstance(layer.table, QuantizedTable) else layer.state_dict().get("table.weight")


def _find_table(layer: Engram, tensors: Mapping[str, Tensor], key: str) -> pieces.SavedTable:
    table = layer.table
    for name, each in tensors.items():
        if isinstance(each, DTensor) and pieces.is_of_table(name, key):
            has_same_mesh = isinstance(table.weight, DTensor) and table.weight.device_mesh == each.device_mesh
            if name != key or not _is_plain_float(each.dtype) or not has_same_mesh:
                raise ValueError(f"{name} is a DTensor, which fits only a table that is sharded over the same mesh")
    saved = pieces.find_table(tensors, key, table.num_embeddings, table.embedding_dim)
    if isinstance(table, QuantizedTable) and saved.name != table.format:
        raise ValueError(f"{key} must be in {table.format} like the layer's table, but is in {saved.name}")
    return saved


def _write_table(table: Tensor | Encoded, saved: pieces.SavedTable) -> None:
    if isinstance(table, Encoded):
        saved.copy_into(table)
    elif isinstance(whole := next(iter(saved.matrices[0].pieces.values())), DTensor):
        table.copy_(whole)
    else:
        saved.decode_into(*local_rows(table))


def _views(layer: Engram, name: str) -> _Tensors:
    """All but the table."""
    if not isinstance(layer, Engram):
        raise TypeError(f"layer must be an Engram, but got {type(layer).__name__}")
    if name not in _LAYOUTS:
        raise ValueError(f"layout must be one of {list(_LAYOUTS)}, but got {name!r}")
    layout, config = _LAYOUTS[name], layer.config
    for key in ("bias", "zero_centered"):
        if getattr(config, key) != getattr(layout, key):
            raise ValueError(f"the {name!r} layout needs {key}={getattr(layout, key)}, but got {getattr(config, key)}")
    if layout.conv != (config.conv_kernel_size > 0):
        needed = "above 0" if layout.conv else "of 0"
        raise ValueError(f"the {name!r} layout needs a conv_kernel_size {needed}, but got {config.conv_kernel_size}")
    if layer.hasher.token_map is not None and not layout.token_map:
        raise ValueError(f"the {name!r} layout has no token_map, but this layer has one")

    own = layer.state_dict()
    for key, tensor in own.items():
        if isinstance(tensor, DTensor) and not (key == "table.weight" and isinstance(layer.table, ShardedTable)):
            raise ValueError(f"{key} is a DTensor. Load the layer before fully_shard, and export an unsharded one.")
    return layout.views(own)


def _warn_of_another_hash(layer: Engram, name: str) -> None:
    """The parts of a family's hash that its checkpoints leave to the layer."""
    layout, cures = _LAYOUTS[name], []
    if layout.token_map and layer.hasher.token_map is None:
        cures.append(
            "token_map=compress_vocabulary(tokenizer), or token_map=range(vocab_size) if it was trained without a map"
        )
    if layout.token_map and layer.config.multiplier_rule != "numpy":
        cures.append("a config with multiplier_rule='numpy'")
    if layer.config.cut_at_pad != layout.cut_at_pad:
        cures.append(f"a config with cut_at_pad={layout.cut_at_pad}")
    for cure in cures:
        warnings.warn(
            f"this layer hashes otherwise than the {name!r} family, whose checkpoints don't hold the whole hash, so "
            f"n-grams will read wrong rows. Build the layer with {cure}.",
            stacklevel=4,  # past `no_grad`
        )


def _find_problems(views: _Tensors, tensors: Mapping[str, Tensor], tiled: str | None, scale: str | None) -> list[str]:
    """`scale` is the key of the tiled module's scales, if its weight needs them."""
    expected = dict(views)
    if scale is not None:
        shape, is_bytes = views[f"{tiled}.weight"].shape, getattr(tensors.get(scale), "dtype", None) is torch.uint8
        tiles = [-(-size // _TILE) for size in shape]
        expected[f"{tiled}.weight"] = torch.empty(shape, dtype=E4M3, device="meta")
        expected[scale] = torch.empty(tiles, dtype=torch.uint8 if is_bytes else E8M0, device="meta")

    problems = [f"{key} is missing" for key in expected if key not in tensors]
    problems += [f"{key} is not expected" for key in tensors if key not in expected]
    for key, like in expected.items():
        if key in tensors and (problem := _compare(key, tensors[key], like)):
            problems.append(f"{key} {problem}")
    return problems


def _compare(key: str, given: Any, like: Tensor) -> str | None:
    """What keeps `given` from taking the place of `like`."""
    if problem := pieces.lacks_values(given):
        return problem
    if given.shape != like.shape:
        return f"must have shape {list(like.shape)}, but got {list(given.shape)}"
    if isinstance(given, DTensor):
        return "is a DTensor, which fits only a table that is sharded over the same mesh"
    if given.dtype != like.dtype and not (_is_plain_float(given.dtype) and _is_plain_float(like.dtype)):
        return f"must be {'floating-point' if _is_plain_float(like.dtype) else like.dtype}, but got {given.dtype}"
    # Saved multipliers replace the layer's. Primes and offsets are the table's geometry, which the config fixes.
    if key.endswith(("offsets", "vocab_sizes")) and not torch.equal(given.cpu(), like.cpu()):
        return f"must be {like.tolist()}, but got {given.tolist()}: check rows_per_head, layer_ids and layer_id"
    if key.endswith("multipliers") and not are_odd(given).all():
        return f"must be odd, but got {given.tolist()}: a cast or an average has rounded them. Use the original ones."
    return None


def _is_plain_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _decode_tiles_into(target: Tensor, values: Tensor, scales: Tensor) -> None:
    by_row = scales.view(torch.uint8).to(target.device).repeat_interleave(_TILE, dim=0)
    for run in pieces.slices(*target.shape):
        target[run] = decode_rows(
            Encoded(values[run].view(torch.uint8).to(target.device), by_row[run], None), target.dtype
        )
