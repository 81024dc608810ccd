"""Context parallelism: each rank runs the layer on its own part of the sequences."""

import dataclasses
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh

from engram import validation
from engram.distributed.halo import Halo
from engram.functional.mixer.function import Inputs, mixer
from engram.modules import mixing
from engram.modules.conv import Gated
from engram.modules.layer import Engram
from engram.modules.outputs import reshaped
from engram.modules.state import EngramState
from engram.modules.table import NOT_STORED, Table, call_table


def context_parallel(
    layer: Engram, mesh: DeviceMesh, *, layout: Literal["contiguous", "zigzag"] = "contiguous"
) -> Engram:
    """Let each rank of `mesh` pass only its own tokens, and get what one whole call would give them. Returns the layer.

    From here on, all ranks must call the layer, and its backward, together and with as many sequences. A rank's weight
    gradients are its share of the whole call's: they add up to it.

    Args:
        layout: in "contiguous", rank `r` holds part `r` of each sequence, of any length. In "zigzag", rank `r` of `n`
            holds chunks `r` and `2n-1-r` of `2n`, which are equally long, one after the other.
    """
    if not isinstance(layer, Engram):
        raise TypeError(f"layer must be an Engram, but got {type(layer).__name__}")
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, but got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(
            f"mesh must have one dimension, over the ranks that share a sequence, but got shape {mesh.shape}. "
            'Pass that dimension alone, as in mesh["cp"].'
        )
    if layout not in ("contiguous", "zigzag"):
        raise ValueError(f"layout must be 'contiguous' or 'zigzag', but got {layout!r}")
    layer._context = SplitContext(mesh, layout)
    return layer


@dataclasses.dataclass(frozen=True)
class SplitContext:
    """Takes over a layer's `forward` and `hash`. A chunk is run as a sequence of its own, with its halo as history."""

    mesh: DeviceMesh
    layout: str

    @torch.compiler.disable
    def forward(
        self, layer: Engram, hidden: Tensor, ids: Tensor, mask: Any, seq_idx: Any, state: Any, return_gate: bool
    ) -> Any:
        self._check(layer, ids, mask, seq_idx, state)
        layer._check_hidden_states(hidden, ids)
        validation.check_flags(return_gate=return_gate)
        x, *tokens = map(self._in_chunks, (hidden, ids, mask, seq_idx))
        table, projection = layer.table, layer.projection
        stored = table.stored(ids.device) if isinstance(table, Table) else NOT_STORED
        halo, start = self._exchange_ids(layer, *tokens)
        rows, memory, _, segment = layer.hasher.look_up(tokens[0], tokens[1], tokens[2], start, stored)
        memory = call_table(table, rows, tokens[1]) if memory is None else memory
        kv = projection(memory.to(projection.weight.dtype))
        out, g = _mix(layer, x, kv, None if mask is None else tokens[1].bool(), segment, halo)
        out = reshaped(out, hidden.shape)
        return (out, g.reshape(*ids.shape, layer.config.hc_mult)) if return_gate else out

    @torch.compiler.disable
    def hash(self, layer: Engram, ids: Tensor, mask: Any, seq_idx: Any, state: Any) -> Tensor:
        self._check(layer, ids, mask, seq_idx, state)
        chunks, mask, seq_idx = map(self._in_chunks, (ids, mask, seq_idx))
        _, start = self._exchange_ids(layer, chunks, mask, seq_idx)
        return layer.hasher.look_up(chunks, mask, seq_idx, start, NOT_STORED).rows.view(*ids.shape, layer.config.heads)

    def _check(self, layer: Engram, ids: Tensor, mask: Any, seq_idx: Any, state: Any) -> None:
        if state is not None:
            raise ValueError(
                "state must be None under context_parallel, whose calls start their sequences. To decode, load the "
                "state_dict into a layer without it."
            )
        layer._check_tokens(ids, mask, seq_idx, None)
        if self.layout == "zigzag" and ids.shape[1] % 2:
            raise ValueError(
                f"input_ids must hold two equal chunks in the zigzag layout, but has {ids.shape[1]} tokens"
            )

    def _in_chunks(self, tensor: Any) -> Any:
        if tensor is None or self.layout == "contiguous":
            return tensor
        return tensor.reshape(2 * tensor.shape[0], tensor.shape[1] // 2, *tensor.shape[2:])

    def _exchange_ids(self, layer: Engram, ids: Tensor, mask: Any, seq_idx: Any) -> tuple[Halo, EngramState]:
        """The halo, and the state that the hash starts from."""
        ranks, context = self.mesh.size(), layer.config.max_ngram - 1
        places = [(rank, 2 * ranks - 1 - rank) if self.layout == "zigzag" else (rank,) for rank in range(ranks)]
        size = max(context, 0 if layer.conv is None else layer.conv.reach)
        halo = Halo(self.mesh.get_group(), places, size, ids, mask, seq_idx)
        start = EngramState(halo.tokens[:, -context:].contiguous(), None)
        start.seq_idx = halo.seq_idx
        return halo, start


def _mix(
    layer: Engram, x: Tensor, kv: Tensor, mask: Tensor | None, segment: Tensor | None, halo: Halo
) -> tuple[Tensor, Tensor]:
    """The output and the gate."""
    gate, conv, config, history = layer.gate, layer.conv, layer.config, None
    if conv is not None and mixing.can_fuse(gate, conv, None):
        if conv.reach:
            # The ends are scored first, on their own. Otherwise each rank would wait for the one before it to finish.
            (x, x_end), (kv, kv_end) = _WithEnd.apply(x, conv.reach), _WithEnd.apply(kv, conv.reach)
            weights, options = mixing.weights_and_options(gate, conv, x_end, kv_end, layer.residual)
            mask_end = None if mask is None else mask[:, -conv.reach :].contiguous()
            _, _, scale = mixer(Inputs._make((x_end, kv_end, None, *weights, None, None, mask_end, None)), options)
            history = halo.history(Gated(kv_end[..., -config.hidden_size :], scale))
        return mixing.mix(gate, conv, x, kv, mask, segment, history, layer.residual)[:2]
    x = x.reshape(*x.shape[:2], config.hc_mult, config.hidden_size)
    out, g = gate(x, kv, mask, return_gate=True)
    if conv is not None:
        history = halo.history(conv.in_factors(out[:, -conv.reach :])) if conv.reach else None
        out, _ = mixing.mix_apart(conv, out, x if layer.residual else None, segment, history)
    return out, g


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
