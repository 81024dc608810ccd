"""The kernels of a serving step, which continues the sequences in a pool's slots, and of the pool's own methods.

A step is `locate`, the lookup, the mixer's `score` and `mix`. Without a convolution it is `locate`, the lookup, the
gate and `append`. `locate` gives each of the T tokens its own history, so the lookup sees T sequences of one token.

A slot holds `context` ids, and `reach` values and scales, oldest first. After each come those of the draft. Slots lie
`*_slot` apart, and each is contiguous. Of the R requests, one that is padding or empty has the *span* (-1, 0, 0), and
any other its slot, its first token and its number of tokens. With `commit`, a step shifts a request's tokens into its
slot's past. Otherwise it writes them as the draft.

Index tensors are int32 or int64, read as one or two words as in the lookup. Whatever they hold, nothing is touched out
of bounds: a request that doesn't fit counts as padding. With `asserts`, it also fails a device-side assert.
"""

import enum
from dataclasses import dataclass
from typing import Any

import torch

from engram.kernels.contract import INT, STRIDE, UPDATE, WRITE, Grid, Operand, Spec
from engram.kernels.gate.contract import StreamsSpec

PADDING = -1  # in place of a slot, or of a token's position
# What a device says when it stops.
BAD_REQUEST = "slots holds a slot twice or one outside the pool, cu_seqlens is out of order, or a draft is too long"
BAD_MOVE = "a slot is given twice or is outside the pool, or more tokens are accepted than were drafted"

# Finding a token's request takes about as long as moving this many elements.
_COST_OF_A_SEARCH = 32
_SLOT = ("slot",)


def _indices(name: str) -> Operand:
    return Operand(torch.int32, strides=("step",), flag=f"{name}_words")


class LocateSpec(Spec):
    """Finds each token's request, and what came before it. It only reads the pool."""

    ids = _indices("ids")  # [T]
    mask = Operand(torch.bool, strides=("step",), flag="has_mask")  # [T]
    slots = _indices("slots")  # [R]
    boundaries = _indices("boundaries")  # [R + 1]; without it, request r has token r
    tokens = Operand(torch.int64, strides=_SLOT)
    scales = Operand(torch.int32, strides=_SLOT)  # floats, moved as words
    history = Operand(torch.int64, WRITE)  # [T, context]: the ids before each token
    live = Operand(torch.bool, WRITE)  # [T, 1]: neither masked nor padding
    positions = Operand(torch.int64, WRITE)  # [T]: within the request, or `PADDING`
    spans = Operand(torch.int64, WRITE)  # [R, 3]
    # [R, reach, H], zero without a slot. A copy, because all of `mix`'s blocks read it while one writes the pool.
    past_scales = Operand(torch.int32, WRITE)
    past_size = INT  # the words in one request's `past_scales`; 0: there are none
    total = requests = INT  # T and R
    longest = INT  # the most tokens that a request may have
    slot_count = context = asserts = INT

    def grid(self, s: Any) -> Grid:
        return Grid(max(s.total, s.requests), _COST_OF_A_SEARCH)


class _Appending:
    spans = Operand(torch.int64)
    joined = Operand(torch.int64)  # [T, context + 1], from the lookup: its last column has the checked ids
    tokens = drafted = Operand(torch.int64, UPDATE, strides=_SLOT)
    requests = context = commit = INT


class AppendSpec(Spec, _Appending):
    """Stores a step's ids."""

    def grid(self, s: Any) -> Grid:
        return Grid(s.requests, s.context)


@dataclass(frozen=True)
class PoolMixSpec(StreamsSpec, _Appending):
    """The mixer's output, with each request's past read from its slot. It then stores the step, as `append` does.

    Only a request's first `reach` tokens, its *head*, read the slot. So whoever computes some columns of the head can
    go on to overwrite those columns, with no barrier and no launch in between. Padding's output has the bits of `x`.
    """

    kernel_size: int
    dilation: int
    residual: bool

    x = Operand("dtype", vectors=True, strides=("token", "stream"))  # [T, H, D], given with the residual
    kv = Operand("kv_dtype", vectors=True)  # [T, (H+1)·D]
    gate = scale = Operand("real")  # these and `taps` come from `score`
    taps = Operand("real", vectors=True)
    out = Operand("dtype", WRITE, vectors=True)
    # These four are absent when `reach` is 0.
    past_values = Operand("kv_dtype", vectors=True)  # by slot; may be `values` itself
    past_scales = Operand("real")  # by request
    values = Operand("kv_dtype", UPDATE, vectors=True, strides=_SLOT)
    scales = Operand("real", UPDATE, strides=_SLOT)
    positions = Operand(torch.int64)
    total = INT
    # Unless 0, request r has slot r and this many tokens, as in a batch with an `EngramState`. Then `positions` and the
    # tensors of `append` are absent.
    length = INT

    @property
    def lags(self) -> list[int]:
        """How far back each tap looks."""
        return list(range(self.reach, -1, -self.dilation))

    @property
    def reach(self) -> int:
        return (self.kernel_size - 1) * self.dilation

    def grid(self, s: Any) -> Grid:
        return Grid(max(s.total, s.requests), self.token_size)


class Move(enum.IntEnum):
    """A copy is a `GATHER` into a spare pool of R slots and a `SCATTER` from it, so sources may also be targets."""

    COMMIT = 0  # `others` holds how many of the draft's tokens to shift into the past
    RESET = 1
    GATHER = 2  # `others` holds the sources, for this and the next
    SCATTER = 3


class MoveSpec(Spec):
    """A copy takes whole slots. The other moves write only the past, and leave no draft."""

    slots, others = _indices("slots"), _indices("others")  # [R]
    # The pool that is read, and the one that is written, which may be the same. Floats are moved as their bits.
    from_tokens = from_drafted = Operand(torch.int64, strides=_SLOT)
    from_values = Operand(torch.int16, vectors=True, strides=_SLOT)
    from_scales = Operand(torch.int32, strides=_SLOT)
    tokens = drafted = Operand(torch.int64, UPDATE, strides=_SLOT)
    values = Operand(torch.int16, UPDATE, vectors=True, strides=_SLOT)
    scales = Operand(torch.int32, UPDATE, strides=_SLOT)
    values_width, scales_width = STRIDE, INT  # in their operands' elements
    reach = INT  # 0: no values and no scales
    move = requests = slot_count = context = max_draft = asserts = INT

    def grid(self, s: Any) -> Grid:
        return Grid(s.requests, s.context + s.reach * s.values_width)
