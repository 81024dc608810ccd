"""The checks of the ids and the multipliers in tensor operations, for a hash that runs without its kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engram import validation
from engram.dispatch import routing
from engram.dispatch.routing import Route
from engram.functional.assertions import assert_on_device
from engram.kernels.lookup.contract import ROUNDED
from engram.kernels.lookup.reference import are_odd, given_and_safe

# An op, so that compiled and vmapped code checks the ids as eager code does.
torch.library.define("engram::checked_tokens", "(Tensor input_ids, Tensor? token_mask, int vocab_size) -> Tensor")


def _bad_id(vocab_size: int) -> str:
    return f"input_ids holds an id outside the vocabulary (0 to {vocab_size - 1}) at a token that is not masked"


def _checked_portably(input_ids: Tensor, token_mask: Tensor | None, vocab_size: int) -> Tensor:
    ids, safe = given_and_safe(input_ids, token_mask, vocab_size)
    assert_on_device(ids == safe, _bad_id(vocab_size))
    # ONNX has no assert, but it does refuse to read the second row of a table that has one.
    return safe + F.embedding((ids != safe).long(), safe.new_zeros(1, 1)).squeeze(-1)


def _checked_tokens(input_ids: Tensor, token_mask: Tensor | None, vocab_size: int) -> Tensor:
    validation.check_mask_values(token_mask)
    ids, safe = given_and_safe(input_ids, token_mask, vocab_size)
    problem = _bad_id(vocab_size)
    if not ids.is_cpu:
        assert_on_device(ids == safe, problem)
    elif not torch.equal(ids, safe):
        where = (ids != safe).nonzero()[0].tolist()
        raise ValueError(f"{problem}: {int(ids[tuple(where)])} at {where}. Mask such tokens with token_mask.")
    return safe.contiguous()


torch.library.impl("engram::checked_tokens", "default", _checked_tokens)


@torch.library.register_fake("engram::checked_tokens")
def _(input_ids: Tensor, token_mask: Tensor | None, vocab_size: int) -> Tensor:
    return input_ids.new_empty(input_ids.shape, dtype=torch.int64)


@torch.library.register_vmap("engram::checked_tokens")
def _(info: Any, dims: Any, input_ids: Tensor, token_mask: Tensor | None, vocab_size: int) -> tuple[Tensor, int]:
    def batch_first(tensor: Tensor, dim: int | None) -> Tensor:
        return tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

    mask = None if token_mask is None else batch_first(token_mask, dims[1])
    return checked_tokens(batch_first(input_ids, dims[0]), mask, vocab_size), 0


def checked_tokens(input_ids: Tensor, token_mask: Tensor | None, vocab_size: int) -> Tensor:
    """The ids in int64, with `NO_TOKEN` where the mask is False. Any other id must be in the vocabulary."""
    if routing.choose(input_ids, token_mask) is Route.EAGER:
        return _checked_tokens(input_ids, token_mask, vocab_size)
    if routing.is_portable():
        return _checked_portably(input_ids, token_mask, vocab_size)
    return torch.ops.engram.checked_tokens.default(input_ids, token_mask, vocab_size)


def check_multipliers(multipliers: Tensor) -> None:
    """At every call, because a write through `.data` leaves no other trace. What rounds one buffer rounds this one."""
    if multipliers.dtype is not torch.int64:
        raise ValueError(ROUNDED)
    if multipliers.is_cpu and routing.choose(multipliers) is Route.EAGER:
        if not are_odd(multipliers).all():
            raise ValueError(ROUNDED)
    elif not routing.is_transformed():  # an assert can't be batched
        assert_on_device(are_odd(multipliers), ROUNDED)
