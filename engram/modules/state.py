"""What a layer remembers between the calls that decode one batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engram import torch_private
from engram.dispatch import routing
from engram.kernels.backends import devices
from engram.kernels.lookup.contract import NO_TOKEN
from engram.modules.conv import Gated


# Not a dataclass: FSDP2 passes on copies of those, and the caller's state would never advance.
class EngramState:
    """The last few tokens of each sequence, made by `Engram.new_state`.

    Its tensors are replaced and never written, so `copy.copy(state)` is a snapshot to go back to.
    """

    def __init__(self, tokens: Tensor, gated: Gated | None, layer_id: int | None = None) -> None:
        self.layer_id = layer_id  # of the layer that made it
        self.tokens = tokens  # [B, max_ngram - 1], before the vocabulary map
        # The convolution's last `reach` tokens; None without one. A state that release 1 saved has the gated value
        # itself, [B, reach, H, D], until its layer sees it.
        self.gated: Any = gated
        self.seq_idx: Tensor | None = None  # [B, 1], the last one given

    @property
    def batch_size(self) -> int:
        return self.tokens.shape[0]

    def reorder(self, indices: Tensor | Sequence[int]) -> None:
        """Let sequence `i` continue what was sequence `indices[i]`. Sequences may be repeated or dropped."""
        index = torch.as_tensor(indices, device=self.tokens.device)
        if index.ndim != 1 or index.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"indices must be one axis of int32 or int64, but got {list(index.shape)} of {index.dtype}"
            )
        if index.device.type == "cpu" and ((index < 0) | (index >= self.batch_size)).any():
            raise ValueError(f"indices must be from 0 to {self.batch_size - 1}, but got {index.tolist()}")
        self._replace_tensors(lambda tensor: _kept(tensor.index_select(0, index)))

    def detach(self) -> None:
        """Stop gradients here. Otherwise they flow back into earlier calls, as they would in one long call."""
        self._replace_tensors(Tensor.detach)

    def _replace_tensors(self, change: Callable[[Tensor], Tensor]) -> None:
        self.tokens = change(self.tokens)
        if self.gated is not None:
            self.gated = change(self.gated) if isinstance(self.gated, Tensor) else Gated(*map(change, self.gated))
        self.seq_idx = None if self.seq_idx is None else change(self.seq_idx)

    def _advance(
        self, tokens: Tensor, gated: Gated | None, past: Gated | None, seq_idx: Tensor | None, segment: Tensor | None
    ) -> None:
        """Take in the new tokens. `tokens` has this state's history in front, and `gated` has not.

        `past` is the convolution's next history, where a kernel has written it already.
        """
        self.tokens = _kept(_last(tokens, self.tokens.shape[1], segment, NO_TOKEN))
        if past is not None:
            self.gated = past
        elif self.gated is not None and gated is not None:
            reach = self.gated.scale.shape[1]
            value, scale = self.gated.then(gated)
            self.gated = Gated(_kept(_last(value, reach, segment, 0)), _kept(_last(scale, reach, segment, 0)))
        if seq_idx is not None:
            self.seq_idx = _kept(seq_idx[:, -1:].to(torch.int64, copy=True))


def _last(values: Tensor, count: int, segment: Tensor | None, blank: int) -> Tensor:
    """A copy of the last `count` tokens, blank before the last boundary, so that the history is all one segment."""
    last = values[:, values.shape[1] - count :]
    if segment is None:
        return last.clone(memory_format=torch.contiguous_format)
    current = F.pad(segment, (count, 0))[:, segment.shape[1] :] == segment[:, -1:]
    return torch.where(current.view(*current.shape, *[1] * (values.ndim - 2)), last, blank)


def refuse_capture(tensor: Tensor) -> None:
    """Raise if the device of `tensor`, which belongs to a state, is recording a graph."""
    if not torch.compiler.is_compiling() and devices.is_capturing(tensor.device):
        raise RuntimeError(
            "state can't be used while a graph is being captured: each call replaces its tensors, and a replay would "
            "go on reading the old ones. Use step() with a pool, or call this layer outside the captured graph."
        )


def _kept(tensor: Tensor) -> Tensor:
    """`tensor`, in memory that a state can keep until a later call."""
    if torch.compiler.is_compiling() and not (torch_private.is_exporting() or routing.is_transformed()):
        return _copy_out_of_graph(tensor)
    refuse_capture(tensor)
    return tensor


# A CUDA graph's next replay overwrites its outputs. The tag makes `mode="reduce-overhead"` run this between its graphs.
@torch.library.custom_op("engram::copy_out_of_graph", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _copy_out_of_graph(tensor: Tensor) -> Tensor:
    refuse_capture(tensor)
    return tensor.clone(memory_format=torch.contiguous_format)


_copy_out_of_graph.register_fake(lambda tensor: tensor.new_empty(tensor.shape))
_copy_out_of_graph.register_autograd(lambda ctx, grad: grad)
