"""Refuses a sparse table that nothing steps. `param_groups` leaves it out, and the loss would fall all the same."""

import dataclasses
import functools

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from engram import torch_private
from engram.dispatch import routing

# Steps of other weights. `GradScaler` may skip the table's first sixteen.
PATIENCE = 40
_SAMPLED_ROWS = 64

_steps = 0  # of any optimizer
_watched = WeakIdKeyDictionary()  # each table's `_Still`, or `None` once it has moved


@dataclasses.dataclass
class _Still:
    version: int | None
    last_step: int
    rounds: int = 0  # backward passes that followed a step
    sample: tuple[Tensor, Tensor] | None = None  # some rows that had a gradient, and their values


@functools.cache
def _count_steps() -> None:
    def count(*_: object) -> None:
        global _steps
        if not torch.compiler.is_compiling():  # a compiled step would be built anew for each count
            _steps += 1

    register_optimizer_step_post_hook(count)


def note_gradient(weight: Tensor, grad: Tensor) -> None:
    """Call as `grad` is added to the table's. Once that has been written, this is one look-up."""
    if (still := _watched.get(weight, ...)) is None:
        return
    own = weight.detach()
    own, version = (own, torch_private.version(weight)) if not routing.is_dtensor(own) else _shard_of(weight)
    if still is ...:
        _count_steps()
        _watched[weight] = _Still(version, _steps)
    elif version != still.version:
        _watched[weight] = None
    elif still.last_step != _steps and len(own):
        still.last_step, still.rounds = _steps, still.rounds + 1
        _check(weight, own, grad, still)


def _check(weight: Tensor, own: Tensor, grad: Tensor, still: _Still) -> None:
    """A write through `.data` leaves no trace but the values. Only a table that seems still waits to compare them."""
    if still.sample is None and still.rounds >= PATIENCE // 2 and grad.is_sparse:
        rows = torch_private.sparse_parts(grad)[0][0]
        rows = rows[:: len(rows) // _SAMPLED_ROWS + 1] % len(own)  # a shard's gradient has the whole table's numbers
        still.sample = (rows, own[rows]) if len(rows) else None
    if still.sample is None or still.rounds < PATIENCE:
        return
    if not torch.equal(own[still.sample[0]], still.sample[1]):
        _watched[weight] = None
        return
    still.rounds, still.sample = 0, None
    raise RuntimeError(
        f"a sparse Engram table has had gradients for {PATIENCE} steps, but no optimizer steps it: param_groups leaves "
        "it out. Train with engram.optim.create_optimizer(model, lr), or freeze the table with requires_grad_(False)."
    )


def _shard_of(weight: Tensor) -> tuple[Tensor, int | None]:
    with torch.no_grad():
        own = weight.to_local()  # type: ignore[attr-defined]
    return own.detach(), (torch_private.version(own) or 0) + (torch_private.version(weight) or 0)
