"""Engram's n-gram memory and its gate, on fused TileLang kernels."""

import importlib
from types import ModuleType

from engram.config import EngramConfig
from engram.dispatch.settings import set_num_cores
from engram.kernels.memory import empty_cache
from engram.modules.gate import EngramGate
from engram.modules.layer import Engram
from engram.modules.pool import EngramPool
from engram.modules.state import EngramState
from engram.modules.switch import disabled
from engram.vocabulary import compress_vocabulary

__all__ = [
    "Engram",
    "EngramConfig",
    "EngramGate",
    "EngramPool",
    "EngramState",
    "compress_vocabulary",
    "disabled",
    "empty_cache",
    "set_num_cores",
]
__version__ = "0.4.0"


def __getattr__(name: str) -> ModuleType:
    """Import these on first use: they bring in DTensor or transformers, which are slow to load."""
    if name in ("checkpoint", "distributed", "hf", "inspection", "offload", "optim", "sizing"):
        return importlib.import_module(f"engram.{name}")
    raise AttributeError(f"module 'engram' has no attribute {name!r}")
