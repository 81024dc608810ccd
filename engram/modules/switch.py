"""Switches that last for a `with` block: `engram.disabled`, and eval mode."""

import collections
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_lock = threading.Lock()
_blocks: collections.Counter[nn.Module] = collections.Counter()  # which may overlap across threads


class Switchable(nn.Module):
    """A layer or a gate. While it is disabled it adds nothing."""

    residual: bool
    is_disabled = False

    def __getstate__(self) -> dict[str, Any]:
        """No block would end for a copy."""
        return {name: value for name, value in super().__getstate__().items() if name != "is_disabled"}

    def in_place_of(self, result: Any, hidden_states: Tensor) -> Any:
        """What a disabled call gives. It has run all the same, for its checks, its state and the other ranks."""
        kind: Any = torch.clone if self.residual else torch.zeros_like
        out = kind(hidden_states, memory_format=torch.contiguous_format)
        return (out, torch.zeros_like(result[1])) if isinstance(result, tuple) else out


def memories_in(model: nn.Module) -> dict[str, Any]:
    """Each `Engram`, and each `EngramGate` that is not part of one, by name."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    found = {name: module for name, module in model.named_modules() if isinstance(module, Switchable)}
    parts = {part for module in found.values() for part in module.modules() if part is not module}
    if not found:
        raise ValueError(f"model must have an Engram or an EngramGate, but this {type(model).__name__} has none")
    return {name: module for name, module in found.items() if module not in parts}


@contextlib.contextmanager
def disabled(model: nn.Module) -> Iterator[None]:
    """Inside the `with` block, each `Engram` and `EngramGate` of `model` adds nothing, on every thread.

    States and pools still follow the tokens, so a sequence may go on after the block.
    """
    memories = list(memories_in(model).values())
    _switch(memories, 1)
    try:
        yield
    finally:
        _switch(memories, -1)


def _switch(memories: list[Any], change: int) -> None:
    with _lock:
        for memory in memories:
            _blocks[memory] += change
            memory.is_disabled = _blocks[memory] > 0
            if not memory.is_disabled:
                del _blocks[memory], memory.is_disabled


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while. Each module gets its own mode back, which `model.train()` would not do."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        yield
