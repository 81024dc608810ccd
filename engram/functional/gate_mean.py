"""Records each stream's mean gate for the training log."""

from typing import Any

import torch
from torch import Tensor

from engram.dispatch import routing
from engram.dispatch.routing import Route


def _record(gate_mean: Tensor, gate: Tensor, token_mask: Tensor | None) -> None:
    if not torch.compiler.is_compiling() and routing.is_recomputing():
        return
    rows = gate.reshape(-1, len(gate_mean))
    tokens = max(len(rows), 1) if token_mask is None else token_mask.bool().sum().clamp_min(1)
    gate_mean.copy_(rows.sum(0) / tokens)


# An op, so that a compiled graph asks on every run whether it is being recomputed.
_record_op = torch.library.custom_op("engram::record_gate_mean", _record, mutates_args=("gate_mean",))


def record_gate_mean(gate_mean: Tensor, gate: Tensor, token_mask: Tensor | None) -> None:
    route = routing.choose(gate_mean, gate, token_mask)
    if route is Route.EAGER or routing.is_portable():
        _record(gate_mean, gate, token_mask)
    elif route is Route.OP:
        _record_op(*_local_shards(gate_mean, gate, token_mask))


def _local_shards(gate_mean: Any, gate: Any, token_mask: Any) -> list[Any]:
    """With DTensors, the mean is over this rank's tokens."""
    if routing.is_dtensor(gate) and token_mask is not None:
        token_mask = token_mask.redistribute(placements=gate.placements)
    return [each.to_local() if routing.is_dtensor(each) else each for each in (gate_mean, gate, token_mask)]
