"""The checkpoint layouts of the three published families, to and from an `Engram` layer."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from engram import validation
from engram.checkpoint import pieces
from engram.checkpoint.pieces import PLAIN_DTYPES
from engram.distributed import ShardedTable, local_rows
from engram.functional.lookup import decode_rows
from engram.kernels.lookup.formats import E4M3, E8M0, FORMATS, Encoded
from engram.modules.layer import Engram
from engram.modules.saved_hash import are_odd
from engram.offload.pinned import PinnableTable
from engram.offload.quantized import QuantizedTable

_MOST_SHARDS = 1 << 20
_TILE = FORMATS["fp8"].block
_OWN_KEYS = re.compile(
    r"hasher\.\w+|table\.(weight|codes|scales|factor)|projection\.(weight|bias)|gate\.weight_(hidden|embed)"
    r"|conv\.(norm_)?weight"
)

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
    config: dict[str, Any]  # what the tensors don't say, but mean nothing without
    conv: bool = True
    token_map: bool = True  # whether the family has one; no layout stores it
    tiled: str | None = None  # a module whose `weight` may be E4M3, with an E8M0 `scale` for each 32 × 32


_PAPER = {"bias": True, "zero_centered": False, "cut_at_pad": False, "multiplier_rule": "numpy"}
_DEEPSEEK_V41 = _PAPER | {"bias": False, "seed": 0, "min_heads": 0}
_QWEN = {"bias": False, "zero_centered": True, "cut_at_pad": True}  # its multipliers are saved
LAYOUTS = {
    "deepseek_v41": _Layout("embed.weight", _deepseek_v41_views, _DEEPSEEK_V41, conv=False, tiled="wkv"),
    "qwen": _Layout("ple_embedding.ngram_embedding.weight", _qwen_views, _QWEN, token_map=False),
    "paper": _Layout("multi_head_embedding.embedding.weight", _paper_views, _PAPER),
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
    return tensors if table is None else pieces.name_table(LAYOUTS[layout].table, table, shards) | tensors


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
    if LAYOUTS[layout].token_map and layer.hasher.token_map is None:
        raise ValueError(
            f"the {layout!r} layout doesn't hold its vocabulary map, and this layer has none, so every n-gram would "
            "read a wrong row. Build the layer with token_map=compress_vocabulary(tokenizer), or with "
            "token_map=range(vocab_size) if it was trained without a map."
        )
    table_key, tiled = LAYOUTS[layout].table, LAYOUTS[layout].tiled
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

    if isinstance(layer.table, PinnableTable):
        layer.table.finish_reads()
    if saved is not None and table is not None:
        _write_table(table, saved)
    for key, view in views.items():
        if scale and key == f"{tiled}.weight":
            _decode_tiles_into(view, tensors[key], tensors[scale])
        else:
            view.copy_(tensors[key])
    # A load is what makes a frozen gate refresh `weight_fused`.
    layer.load_state_dict(layer.gate.state_dict(prefix="gate."), strict=False)


def _own_table(layer: Engram) -> Tensor | Encoded | None:
    return layer.table.encoded if isinstance(layer.table, QuantizedTable) else layer.state_dict().get("table.weight")


def _find_table(layer: Engram, tensors: Mapping[str, Tensor], key: str) -> pieces.SavedTable:
    table = layer.table
    for name, each in tensors.items():
        if isinstance(each, DTensor) and pieces.is_of_table(name, key):
            has_same_mesh = isinstance(table.weight, DTensor) and table.weight.device_mesh == each.device_mesh
            if name != key or each.dtype not in PLAIN_DTYPES or not has_same_mesh:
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
    if name not in LAYOUTS:
        raise ValueError(f"layout must be one of {list(LAYOUTS)}, but got {name!r}")
    layout, config = LAYOUTS[name], layer.config
    for key, value in layout.config.items():
        if getattr(config, key) != value:
            raise ValueError(
                f"the {name!r} layout needs {key}={value!r}, but got {getattr(config, key)!r}. Build the layer with "
                "the family's config. A layer of your own design is saved by its state_dict."
            )
    if layout.conv != (config.conv_kernel_size > 0):
        needed = "above 0" if layout.conv else "of 0"
        raise ValueError(f"the {name!r} layout needs a conv_kernel_size {needed}, but got {config.conv_kernel_size}")
    if layer.hasher.token_map is not None and not layout.token_map:
        raise ValueError(f"the {name!r} layout has no token_map, but this layer has one")

    own = layer.state_dict()
    for key, tensor in own.items():
        if not _OWN_KEYS.fullmatch(key):
            raise ValueError(f"the {name!r} layout has no place for this layer's {key}. Merge or remove what added it.")
        if isinstance(tensor, DTensor) and not (key == "table.weight" and isinstance(layer.table, ShardedTable)):
            raise ValueError(f"{key} is a DTensor. Load the layer before fully_shard, and export an unsharded one.")
    return layout.views(own)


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
    if given.dtype != like.dtype and not (given.dtype in PLAIN_DTYPES and like.dtype in PLAIN_DTYPES):
        return f"must be {'floating-point' if like.dtype in PLAIN_DTYPES else like.dtype}, but got {given.dtype}"
    # Saved multipliers replace the layer's. Primes and offsets are the table's geometry, which the config fixes.
    if key.endswith(("offsets", "vocab_sizes")) and not torch.equal(given.cpu(), like.cpu()):
        return f"must be {like.tolist()}, but got {given.tolist()}: check rows_per_head, layer_ids and layer_id"
    if key.endswith("multipliers") and not are_odd(given).all():
        return f"must be odd, but got {given.tolist()}: a cast or an average has rounded them. Use the original ones."
    return None


def _decode_tiles_into(target: Tensor, values: Tensor, scales: Tensor) -> None:
    by_row = scales.view(torch.uint8).to(target.device).repeat_interleave(_TILE, dim=0)
    for run in pieces.slices(*target.shape):
        target[run] = decode_rows(
            Encoded(values[run].view(torch.uint8).to(target.device), by_row[run], None), target.dtype
        )
