"""What a layer remembers of the sequences that a server is working on."""

import dataclasses

import torch
from torch import Tensor

from engram import validation
from engram.functional.pool import move
from engram.kernels.pool.contract import Move


@dataclasses.dataclass(frozen=True, eq=False)
class EngramPool:
    """The last few tokens of one sequence in each slot, for `Engram.step`. `Engram.new_pool` makes one.

    The tensors are written in place and never move. An engine may pass its own, in which only each slot has to be
    contiguous, and must `reset` a slot before its first use. In a slot the oldest token comes first, and the draft
    follows the past. `reach` is `(conv_kernel_size - 1) · max_ngram`; without one, `values` and `scales` have no rows.

    The methods take `[R]` tensors of int32 or int64 on the pool's device, and pass over an entry whose slot is -1.
    """

    tokens: Tensor  # [slots, max_ngram - 1 + max_draft], int64: the ids, or -1 where masked or before the start
    drafted: Tensor  # [slots], int64: the length of the draft that awaits `commit`
    values: Tensor  # [slots, reach + max_draft, D], in the layer's dtype: each token's value
    scales: Tensor  # [slots, reach + max_draft, H], fp32 or fp64: what makes it each stream's normalised, gated value
    max_draft: int = 0
    layer_id: int | None = None  # if given, other layers refuse the pool

    def commit(self, slots: Tensor, accepted: Tensor) -> None:
        """After a step with `commit=False`, keep the first `accepted` tokens of each slot's draft. Drop the rest."""
        validation.check_tensor("accepted", accepted)
        self._move(Move.COMMIT, "slots", slots, accepted)

    def reset(self, slots: Tensor) -> None:
        """Let these slots start new sequences."""
        self._move(Move.RESET, "slots", slots, None)

    def copy(self, source_slots: Tensor, target_slots: Tensor) -> None:
        """Give each target its source's sequence and draft. Sources may repeat, and are all read before any write."""
        validation.check_tensor("source_slots", source_slots)
        self._move(Move.GATHER, "target_slots", target_slots, source_slots)

    def _move(self, kind: Move, name: str, slots: Tensor, others: Tensor | None) -> None:
        validation.check_tensor(name, slots)
        move((slots, others, self.tokens, self.drafted, self.values, self.scales), (kind.value, self.max_draft))


torch.export.register_dataclass(EngramPool, serialized_type_name="engram.EngramPool")
torch.serialization.add_safe_globals([EngramPool])  # a saved program holds its example inputs
