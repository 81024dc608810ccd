"""From quantised rows that were gathered elsewhere to their values."""

import torch
from torch import Tensor

from engram.dispatch import routing
from engram.dispatch.routing import Route
from engram.dispatch.selection import find
from engram.kernels.lookup import launch
from engram.kernels.lookup.formats import Encoded, format_of


def decode_rows(stored: Encoded, dtype: torch.dtype) -> Tensor:
    """`[rows, width]`, in `dtype` or in one that loses nothing to it."""
    kind = format_of(*stored)
    assert kind is not None
    if routing.choose(*stored) is Route.EAGER:
        return launch.decode(find, stored, dtype)
    return kind.decode(stored).to(kind.decoded_dtype(dtype))
