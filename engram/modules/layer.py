"""`Engram`: from token ids to the residual stream."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from engram import migrations, torch_private, validation
from engram.config import EngramConfig, SubjectsConfig
from engram.dispatch import routing
from engram.kernels.contract import compute_dtype
from engram.kernels.lookup.contract import NO_TOKEN
from engram.kernels.lookup.plan import check_tokens
from engram.modules import pipeline, serving
from engram.modules.conv import Gated, ShortConv
from engram.modules.gate import EngramGate
from engram.modules.hasher import NgramHasher
from engram.modules.initialization import SelfInitializing
from engram.modules.pool import EngramPool
from engram.modules.projection import projection_for
from engram.modules.state import EngramState, refuse_capture
from engram.modules.subjects import SubjectMatcher
from engram.modules.switch import Switchable
from engram.modules.table import NOT_STORED, Table, innermost, rows_to_read

_PARTS = "hasher", "table", "projection", "gate", "conv"


class Engram(SelfInitializing, Switchable):
    """One layer of n-gram memory: hash, table, projection, gate and short convolution.

    Args:
        config: shared by all the model's Engram layers.
        layer_id: which of `config.layer_ids` this is.
        token_map: `[vocab_size]`, from `compress_vocabulary`. Without it, ids are hashed as they are.
        residual: False returns only what would be added to the hidden states.
        track_gate: keep each stream's mean gate over the last batch in `gate_mean`.

    >>> layer = Engram(EngramConfig(hidden_size=64, vocab_size=256, rows_per_head=1000), layer_id=1)
    >>> layer(torch.randn(2, 10, 64), torch.randint(256, (2, 10))).shape
    torch.Size([2, 10, 64])
    """

    _context: Any = None  # from `engram.distributed.context_parallel`
    stated: dict[str, Any] | None = None  # its entry in the config of a model or an adapter, from `engram.hf`

    def __init__(
        self,
        config: EngramConfig,
        layer_id: int,
        *,
        token_map: Tensor | Sequence[int] | None = None,
        residual: bool = True,
        track_gate: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(config, EngramConfig):
            raise TypeError(f"config must be an EngramConfig, but got {type(config).__name__}")
        if not isinstance(layer_id, int) or layer_id not in config.layer_ids:
            raise ValueError(f"layer_id must be one of the config's layer_ids {config.layer_ids}, but got {layer_id!r}")
        validation.check_flags(residual=residual, track_gate=track_gate)
        self.config = config
        self.layer_id = layer_id
        self.residual = residual
        self.hasher: Any = (
            SubjectMatcher(config, device)
            if isinstance(config, SubjectsConfig)
            else NgramHasher(config, layer_id, token_map, device)
        )
        rows = self.hasher.rows + -self.hasher.rows % config.rows_multiple
        self.table = Table(rows, config.head_dim, sparse=config.sparse, device=device, dtype=dtype)
        self.projection = projection_for(config, device, dtype)
        self.gate = EngramGate(
            config.hidden_size,
            config.hc_mult,
            eps=config.eps,
            clamp_value=config.clamp_value,
            residual=residual and not config.conv_kernel_size,  # otherwise the convolution adds it
            zero_centered=config.zero_centered,
            track_gate=track_gate,
            device=device,
            dtype=dtype,
        )
        self.conv = ShortConv(config, device, dtype) if config.conv_kernel_size else None
        self._mark_if_not_drawn()

    @property
    def track_gate(self) -> bool:
        return self.gate.track_gate

    @track_gate.setter
    def track_gate(self, track_gate: bool) -> None:
        validation.check_flags(track_gate=track_gate)
        self.gate.track_gate = track_gate

    @property
    def gate_mean(self) -> Tensor:
        """`[H]`, in fp32. It is written only while `track_gate` is set."""
        return self.gate.gate_mean

    def reset_parameters(self) -> None:
        for part in (self.hasher, self.table, self.projection, self.gate, self.conv):
            if part is not None:
                part.reset_parameters()

    def forward(
        self,
        hidden_states: Tensor,
        input_ids: Tensor,
        *,
        token_mask: Tensor | None = None,
        seq_idx: Tensor | None = None,
        state: EngramState | None = None,
        return_gate: bool = False,
    ) -> Any:
        """Add the memory to `hidden_states`, `[B, S, H, D]` or `[B, S, H·D]`. The result has their shape and dtype.

        Args:
            input_ids: `[B, S]`.
            token_mask: `[B, S]`, bool or 0/1. A token with False reads no memory, and cuts the n-grams after it.
            seq_idx: `[B, S]`, for packed sequences. Nothing looks back across a change in it.
            state: from `new_state`. The tokens continue the state's sequences, and the state advances.
            return_gate: also return the gate values, `[B, S, H]`, detached.
        """
        if self._context is not None:
            result = self._context.forward(self, hidden_states, input_ids, token_mask, seq_idx, state, return_gate)
            return self.in_place_of(result, hidden_states) if self.is_disabled else result
        if torch.compiler.is_dynamo_compiling() and not torch_private.is_exporting():
            pipeline.let_differences_vary(self)
        hasher, table, projection, gate, conv = torch_private.attributes(self, Engram, *_PARTS)
        try:
            self._check_tokens(input_ids, token_mask, seq_idx, state)
            self._check_hidden_states(hidden_states, input_ids)
            if type(return_gate) is not bool:
                validation.check_flags(return_gate=return_gate)
            if state is not None:
                _refuse_recomputation()
            stored = pipeline.stored_in(table, input_ids.device)
            found = pipeline.look_up(hasher, stored, input_ids, token_mask, seq_idx, state)
        except (TypeError, ValueError):
            pipeline.abandon_lookup(table)
            raise
        kv, tokens, segment = pipeline.project(table, projection, found, token_mask), found.joined, found.segment
        history = None if state is None else state.gated
        mixed = pipeline.mix(self, gate, conv, hidden_states, kv, token_mask, segment, return_gate, history)
        out, g, gated, following = mixed
        if state is not None and tokens is not None and input_ids.shape[1] > 0:
            state._advance(tokens, gated, following, seq_idx, segment)
        result = (out, g) if return_gate else out
        return self.in_place_of(result, hidden_states) if self.is_disabled else result

    def hash(
        self,
        input_ids: Tensor,
        *,
        token_mask: Tensor | None = None,
        seq_idx: Tensor | None = None,
        state: EngramState | None = None,
    ) -> Tensor:
        """The table rows that a call with these arguments reads: int64 `[B, S, heads]`. The state doesn't advance."""
        if self._context is not None:
            return self._context.hash(self, input_ids, token_mask, seq_idx, state)
        self._check_tokens(input_ids, token_mask, seq_idx, state)
        if state is not None:
            refuse_capture(state.tokens)
        return pipeline.look_up(self.hasher, NOT_STORED, input_ids, token_mask, seq_idx, state).rows

    def prefetch(
        self,
        input_ids: Tensor,
        *,
        token_mask: Tensor | None = None,
        seq_idx: Tensor | None = None,
        state: EngramState | None = None,
        pool: EngramPool | None = None,
        slots: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> None:
        """Let an offloaded or sharded table start to fetch the rows that a call or a `step` like this will read."""
        table = innermost(self.table)
        try:
            if pool is None and slots is None and cu_seqlens is None:
                rows = self.hash(input_ids, token_mask=token_mask, seq_idx=seq_idx, state=state)
                rows = rows_to_read(self.table, rows, token_mask)
            elif seq_idx is None and state is None:
                rows = serving.rows_of_step(self, input_ids, pool, slots, cu_seqlens, token_mask)
            else:
                raise ValueError("prefetch takes a call's seq_idx and state, or a step's pool and slots, but got both")
        except (TypeError, ValueError):
            if table is not None and self._context is None:  # otherwise the other ranks may be waiting for a halo
                table.abandon_lookup()
            raise
        if table is not None:
            table.prefetch(rows)

    def new_state(self, batch_size: int) -> EngramState:
        """The state of `batch_size` sequences that have not started."""
        validation.check_count("batch_size", batch_size, sys.maxsize, least=0)
        device, gated = self.hasher.multipliers.device, None
        if self.conv is not None:
            dtype, past = self.projection.weight.dtype, (batch_size, self.conv.reach)
            value = torch.zeros(*past, self.config.hidden_size, dtype=dtype, device=device)
            gated = Gated(value, value.new_zeros(*past, self.config.hc_mult, dtype=compute_dtype(dtype)))
        tokens = torch.full((batch_size, self.config.max_ngram - 1), NO_TOKEN, device=device)
        return EngramState(tokens, gated, self.layer_id)

    def new_pool(self, slots: int, *, max_draft: int = 0) -> EngramPool:
        """Room for `slots` sequences that have not started, each with a draft of up to `max_draft` tokens."""
        return serving.new_pool(self, slots, max_draft)

    def step(
        self,
        hidden: Tensor,
        input_ids: Tensor,
        pool: EngramPool,
        slots: Tensor,
        cu_seqlens: Tensor | None = None,
        *,
        token_mask: Tensor | None = None,
        commit: bool = True,
    ) -> Tensor:
        """Continue sequences of `pool` by a flat batch, `[T, H, D]` or `[T, H·D]`. For inference only.

        Args:
            input_ids: `[T]`.
            slots: `[R]`, the slot of each request. With -1 a request is padding, and its tokens pass unchanged.
            cu_seqlens: `[R + 1]`. Request `r` has the tokens from `cu_seqlens[r]` up to `cu_seqlens[r + 1]`, and any
                others are padding. Without it, each request has one token.
            token_mask: `[T]`, as in `forward`.
            commit: False makes the tokens a draft: the sequences stay where they were until `pool.commit`.
        """
        if torch.compiler.is_dynamo_compiling() and not torch_private.is_exporting():
            pipeline.let_differences_vary(self)
        parts = torch_private.attributes(self, Engram, *_PARTS)
        out = serving.step(self, parts, hidden, input_ids, pool, slots, cu_seqlens, token_mask, commit)
        return self.in_place_of(out, hidden) if self.is_disabled else out

    def extra_repr(self) -> str:
        return f"layer_id={self.layer_id}, residual={self.residual}"

    def _fits(self, gated: Any) -> bool:
        """Whether a state's convolution history is this layer's."""
        if self.conv is None or not isinstance(gated, Gated):
            return self.conv is None and gated is None
        streams, width = self.config.hc_mult, self.config.hidden_size
        return gated.scale.shape[1:] == (self.conv.reach, streams) and gated.value.shape[2] in (width, streams * width)

    def _check_tokens(
        self, input_ids: Tensor, token_mask: Tensor | None, seq_idx: Tensor | None, state: EngramState | None
    ) -> None:
        if type(input_ids) is not Tensor or token_mask is not None or seq_idx is not None:
            _refuse_dtensors(input_ids=input_ids, token_mask=token_mask, seq_idx=seq_idx)
        check_tokens(input_ids, token_mask, seq_idx, self.hasher.multipliers.device)
        if state is not None:
            self._check_state(state, input_ids.shape[0])

    def _check_hidden_states(self, hidden_states: Tensor, input_ids: Tensor) -> None:
        tokens, streams, width = input_ids.shape, self.config.hc_mult, self.config.hidden_size
        if type(hidden_states) is not Tensor:
            _refuse_dtensors(hidden_states=hidden_states)
        validation.check_floats("hidden_states", hidden_states, input_ids.device)
        validation.check_shape("hidden_states", hidden_states, (*tokens, streams, width), (*tokens, streams * width))

    def _check_state(self, state: EngramState, batch_size: int) -> None:
        if not isinstance(state, EngramState):
            raise TypeError(f"state must come from this layer's new_state(), but got {type(state).__name__}")
        if state.layer_id is not None and state.layer_id != self.layer_id:
            raise ValueError(f"state must be this layer's own, but layer {self.layer_id} got layer {state.layer_id}'s")
        if state.batch_size != batch_size:
            raise ValueError(f"state holds {state.batch_size} sequences, but input_ids has {batch_size}")
        migrations.upgrade_state(state, self.conv)
        if state.tokens.shape[1] != self.config.max_ngram - 1 or not self._fits(state.gated):
            raise ValueError(
                "state must come from this layer's new_state(), but got one of a layer with another config"
            )
        validation.check_tensor("state", state.tokens, self.hasher.multipliers.device)


def resident_table(layer: Engram) -> Table:
    """The layer's table, for a function that is about to move it elsewhere."""
    if not isinstance(layer, Engram):
        raise TypeError(f"layer must be an Engram, but got {type(layer).__name__}")
    if type(layer.table) is not Table or routing.is_dtensor(layer.table.weight):
        raise ValueError(
            "layer must have an ordinary table, but got one that is already sharded or offloaded, or quantised"
        )
    return layer.table


def _refuse_dtensors(**tensors: Any) -> None:
    for name, tensor in tensors.items():
        if type(tensor) is not Tensor and tensor is not None and routing.is_dtensor(tensor):
            raise TypeError(
                f"{name} must be a plain tensor, but got a DTensor with {tensor.placements}. Pass its to_local(), and "
                "wrap the result with DTensor.from_local. If the sequence is split, first call "
                "engram.distributed.context_parallel(layer, mesh). If the width is, gather it first."
            )


def _refuse_recomputation() -> None:
    if not torch.compiler.is_compiling() and routing.is_recomputing():
        raise RuntimeError(
            "state can't be passed into activation checkpointing: the recomputation would start from the state that "
            "the first pass left. Create or copy the state inside the checkpointed function."
        )
