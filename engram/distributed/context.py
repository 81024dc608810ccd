"""Context parallelism: each rank runs the layer on its own part of the sequences."""

import dataclasses
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from engram import validation
from engram.distributed.halo import Halo
from engram.modules import pipeline
from engram.modules.layer import Engram
from engram.modules.outputs import reshaped
from engram.modules.state import EngramState
from engram.modules.table import NOT_STORED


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
        x, chunks, mask, seq_idx = map(self._in_chunks, (hidden, ids, mask, seq_idx))
        stored = pipeline.stored_in(layer.table, ids.device)
        halo, start = self._exchange_ids(layer, chunks, mask, seq_idx)
        found = pipeline.look_up(layer.hasher, stored, chunks, mask, seq_idx, start)
        kv = pipeline.project(layer.table, layer.projection, found, mask)
        out, g, _, _ = pipeline.mix(layer, layer.gate, layer.conv, x, kv, mask, found.segment, return_gate, halo=halo)
        out = reshaped(out, hidden.shape)
        return (out, g.reshape(*ids.shape, layer.config.hc_mult)) if return_gate else out

    @torch.compiler.disable
    def hash(self, layer: Engram, ids: Tensor, mask: Any, seq_idx: Any, state: Any) -> Tensor:
        self._check(layer, ids, mask, seq_idx, state)
        chunks, mask, seq_idx = map(self._in_chunks, (ids, mask, seq_idx))
        _, start = self._exchange_ids(layer, chunks, mask, seq_idx)
        rows = pipeline.look_up(layer.hasher, NOT_STORED, chunks, mask, seq_idx, start).rows
        return rows.view(*ids.shape, layer.config.heads)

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
