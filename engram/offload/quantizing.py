"""Quantises a table that was trained in floats."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from engram.checkpoint.pieces import slices
from engram.kernels.lookup.formats import FORMATS, Encoded, Format, format_of
from engram.modules.layer import Engram, resident_table
from engram.offload.host import HostTable
from engram.offload.quantized import QuantizedTable


@torch.no_grad()
def quantize_table(layer: Engram, format: str) -> Engram:
    """Store the table in `format`, where it is now, and return the layer.

    The usual formats are "fp8", "scalar_fp8", "nvfp4", "mxfp4" and "int8". The table is then frozen. A table on `meta`
    stays there: that makes the layer into which a quantised one's `state_dict` loads.
    """
    on_host = isinstance(getattr(layer, "table", None), HostTable)
    table = layer.table if on_host else resident_table(layer)
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"format must be one of {list(FORMATS)}, but got {format!r}")
    kind, weight = FORMATS[format], table.weight
    quantized = QuantizedTable(kind, weight.shape[0], weight.shape[1], layer.projection.weight.dtype, weight.device)
    if not weight.is_meta:
        _encode_into(quantized.encoded, kind, weight)
    layer.table = (quantized.on_host() if on_host else quantized).train(table.training)
    if layer.stated is not None:
        layer.stated["table_format"] = format
    return layer


def quantize_as_saved(layer: Engram, tensors: Mapping[str, Any], prefix: str) -> Engram:
    """Give the table the format that it has in `tensors`, a `state_dict` with the layer under `prefix`."""
    name = saved_format(tensors, prefix)
    return layer if name is None else quantize_table(layer, name)


def saved_format(tensors: Mapping[str, Any], prefix: str) -> str | None:
    kind = format_of(*(tensors.get(f"{prefix}table.{name}") for name in Encoded._fields))
    return None if kind is None else kind.name


def _encode_into(target: Encoded, kind: Format, weight: Tensor) -> None:
    largest = torch.stack([weight[run].abs().max() for run in slices(*weight.shape)]).max().float().view(1)
    if not largest.isfinite():
        raise ValueError(f"layer.table must hold finite values to be quantised, but holds {largest.item()}")
    factor = kind.factor_for(largest)
    for run in slices(*weight.shape):
        target.codes[run], scales, _ = kind.encode(weight[run].float(), factor)
        if target.scales is not None and scales is not None:
            target.scales[run] = scales
    if target.factor is not None and factor is not None:
        target.factor.copy_(factor)
