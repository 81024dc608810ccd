"""The published families' checkpoints, to and from an `Engram` layer."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engram.checkpoint.layouts import export_layer, load_layer
    from engram.checkpoint.opening import open_layer

__all__ = ["export_layer", "load_layer", "open_layer"]


def __getattr__(name: str) -> Any:
    """Import these on first use: they need `engram.offload`, which reads its tables with this package's other files."""
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.{'opening' if name == 'open_layer' else 'layouts'}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
