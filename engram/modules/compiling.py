"""Letting a model's layers share their compiled graphs.

Layers differ in their id and in their table's number of rows. Dynamo takes a module's ints and its parameters' sizes as
constants, so it would compile each layer anew, and give up after eight graphs.
"""

from typing import Any

from torch import nn

from engram import torch_private


def let_differences_vary(layer: Any) -> None:
    """Call while Dynamo traces, before it has read these: it settles how to treat a value at the first reading.

    Each stays a constant until one function is compiled with a second value, as the sizes of an input do.
    """
    torch_private.let_module_values_vary()
    weight = getattr(layer.table, "weight", None)
    _ = weight.ndim if isinstance(weight, nn.Parameter) else 0
    _ = 0 if layer.layer_id >= 0 else 1  # from torch 2.14 on, only a branch makes Dynamo read an int
    for name in "codes", "scales":  # a quantised table's
        _ = getattr(getattr(layer.table, name, None), "ndim", 0)
    torch_private.restore_dynamo_settings()
