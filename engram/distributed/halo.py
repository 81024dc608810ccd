"""A chunk's halo: the few tokens before it in its sequence, which other ranks hold.

Every rank gathers the end of every chunk. So the messages have one size, and nothing waits for the device, even where
chunks are short or empty and a halo spans several. A rank's chunks lie along the batch axis: `[B · chunks, L]`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from engram.kernels.lookup.contract import NO_TOKEN
from engram.modules.conv import Gated


class Halo:
    """Exchanges the ids at once, and the convolution's history when asked.

    Args:
        places: for each rank, where its chunks stand in the sequence.
        size: the number of tokens in a halo.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        places: Sequence[Sequence[int]],
        size: int,
        ids: Tensor,
        mask: Tensor | None,
        seq_idx: Tensor | None,
    ) -> None:
        self._group, self._size, self._chunks = group, size, len(places[0])
        tokens = ids[:, -size:].long()
        if mask is not None:
            tokens = torch.where(mask[:, -size:].bool(), tokens, NO_TOKEN)
        documents = torch.zeros_like(tokens) if seq_idx is None else seq_idx[:, -size:].long()
        # The last column tells a token from the padding in front of a short chunk's.
        ends = self._gather(torch.stack([tokens, documents, torch.ones_like(tokens)], -1))
        self._slots, exists = _slots_before(ends[:1, :, 2].sum(0), places, group.rank(), size)
        tokens, documents, _ = self._select(ends).unbind(-1)
        # A history is all of one document, so what precedes its last boundary is left out.
        self._live = (documents != documents[:, -1:]).flip(1).cumsum(1).flip(1) == 0
        self._live &= exists.repeat(len(ends), 1)
        self.tokens = torch.where(self._live, tokens, NO_TOKEN)  # [B · chunks, size]
        self.seq_idx = None if seq_idx is None else documents[:, -1:].contiguous()

    def history(self, end: Gated) -> Gated:
        """From that of each chunk's last `size` tokens, or all that it has. Gradients flow back to their ranks."""
        both = self._select(self._gather(torch.cat([end.value.to(end.scale.dtype), end.scale], -1)))
        value, scale = torch.where(self._live[..., None], both, 0).split([each.shape[2] for each in end], -1)
        return Gated(value.to(end.value.dtype).contiguous(), scale.contiguous())

    def with_end(self, tensor: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return _WithEnd.apply(tensor, count)

    def _gather(self, end: Tensor) -> Tensor:
        """From `[B · chunks, up to size, W]` to `[B, slots, W]`, with `size` slots for each chunk, by rank."""
        end = F.pad(end, (0, 0, self._size - end.shape[1], 0))
        ends = _AllGather.apply(end.unflatten(0, (len(end) // self._chunks, self._chunks)), self._group)
        return ends.transpose(0, 1).flatten(1, 3)

    def _select(self, ends: Tensor) -> Tensor:
        # A chunk at a time: the backward pass then adds to no slot twice, so its result is the same at each run.
        return torch.stack([ends.index_select(1, slots) for slots in self._slots], 1).flatten(0, 1)


def _slots_before(filled: Tensor, places: Sequence[Sequence[int]], rank: int, size: int) -> tuple[Tensor, Tensor]:
    """The slots of the `size` tokens before each of this rank's chunks, and whether the sequence has them.

    `filled` is 1 for each slot with a token, and 0 for the others.
    """
    flat = [place for chunks in places for place in chunks]
    slots = torch.arange(len(filled), device=filled.device).view(-1, size).unbind()
    in_order = torch.cat([slots[chunk] for chunk in sorted(range(len(flat)), key=flat.__getitem__)])
    counted = F.pad(filled[in_order].cumsum(0), (1, 0))  # the tokens in front of each slot
    before = torch.stack([counted[place * size] for place in places[rank]])
    numbers = before[:, None] + torch.arange(1 - size, 1, device=filled.device)  # the first token is number 1
    return in_order[torch.searchsorted(counted[1:], numbers)], numbers > 0


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        gathered = own.new_empty(group.size(), *own.shape)
        dist.all_gather(list(gathered.unbind()), own.contiguous(), group)
        return gathered

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        from_each = grad.new_empty(grad.shape)
        dist.all_to_all_single(from_each, grad.contiguous(), group=ctx.group)
        return from_each.sum(0), None


class _WithEnd(torch.autograd.Function):
    """A tensor for the mixer alone, and its last tokens. A slice's backward pass would fill and add a whole tensor."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, count: int) -> tuple[Tensor, Tensor]:
        ctx.count = count
        return whole.view_as(whole), whole[:, -count:].clone(memory_format=torch.contiguous_format)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_end: Tensor) -> tuple[Tensor, None]:
        grad[:, -ctx.count :] += grad_end  # the mixer has just made it, so nobody else holds it
        return grad, None
