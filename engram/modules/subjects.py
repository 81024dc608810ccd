"""Finds whole subjects in a text, exactly. It takes the hasher's place in a layer of a `SubjectsConfig`."""

import itertools
import random
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engram.config import LONGEST_SUBJECT, SubjectsConfig
from engram.functional.checked_tokens import check_multipliers
from engram.kernels.lookup.contract import NO_TOKEN
from engram.kernels.lookup.plan import Found
from engram.kernels.lookup.reference import are_odd, ngram_windows
from engram.modules.hasher import look_up_by_call
from engram.modules.initialization import SelfInitializing
from engram.modules.table import Stored

_ROOT = -1
NO_SUM = 2**53  # above every node's, which fp64 therefore holds


class SubjectMatcher(SelfInitializing):
    """Maps each token to the row of the longest spelling that ends there, or else to row 0.

    The spellings form a tree that is read backwards, with a node for each run of last tokens. A weighted sum of a run's
    tokens finds the only node that could be its own, for all lengths at once. Then every token is compared.
    """

    multipliers: Tensor  # [max_ngram]
    sums: Tensor  # [nodes], ascending
    nodes: Tensor  # [nodes, 3]: the parent, the token, and the row if a spelling begins there
    token_map = None

    def __init__(self, config: SubjectsConfig, device: Any = None) -> None:
        super().__init__()
        self.config, self.rows = config, len(config.subjects) + 1
        shapes = {"multipliers": (config.max_ngram,), "sums": (config.nodes,), "nodes": (config.nodes, 3)}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.empty(shape, dtype=torch.int64, device=device))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Nothing matches."""
        self.multipliers.fill_(1)
        self.sums.fill_(NO_SUM)
        self.nodes.zero_()

    def keep_loaded(self) -> None:
        """After a loader has set the buffers by itself."""
        _check_exact(self.multipliers, "hasher.")

    def look_up(self, ids: Tensor, mask: Any, seq_idx: Any, history: Any, previous: Any, stored: Stored) -> Found:
        return look_up_by_call(self, ids, mask, seq_idx, history, previous)

    def forward(self, tokens: Tensor, segment: Tensor | None) -> Tensor:
        """Rows `[B, S, 1]` of checked tokens `[B, max_ngram - 1 + S]`, whose history is in front."""
        check_multipliers(self.multipliers)
        windows = ngram_windows(tokens, segment, self.config.max_ngram, NO_TOKEN, cut_at_pad=False)
        found = torch.searchsorted(self.sums, ((windows + 1) * self.multipliers).cumsum(-1))
        parent, token, row = F.embedding(found, self.nodes).unbind(-1)
        differs = (token != windows) | (parent != F.pad(found[..., :-1], (1, 0), value=_ROOT))
        row = row.masked_fill(differs.cumsum(-1).bool(), 0)
        return row.gather(-1, row.bool().cumsum(-1).argmax(-1, keepdim=True))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "SubjectMatcher":
        """Follow the device only: `to_empty` and `type` would destroy the tree."""
        was_meta = self.sums.is_meta
        for name, old in list(self.named_buffers()):
            new = fn(old)
            setattr(self, name, new.long() if was_meta else old.to(new.device))
        if was_meta:
            self.reset_parameters()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any) -> None:
        """The hasher is a layer's first part, so a refusal here leaves the whole layer as it was."""
        _check_exact(state_dict.get(f"{prefix}multipliers", self.multipliers), prefix)
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)

    def extra_repr(self) -> str:
        return f"subjects={self.rows - 1}"


def _check_exact(multipliers: Tensor, prefix: str) -> None:
    """They are odd, and too long for fp32. What has rounded them has rounded the sums."""
    if multipliers.dtype is not torch.int64 or not (multipliers.is_meta or are_odd(multipliers).all()):
        raise ValueError(
            f"{prefix}multipliers must hold exact integers, but got values that were cast or averaged. "
            f"Copy the keys {prefix}* unchanged from the original checkpoint."
        )


def tree_of(spellings: Mapping[tuple[int, ...], int], vocab_size: int) -> dict[str, Tensor]:
    """A matcher's `state_dict`, from each spelling's tokens and its row."""
    runs = {each[::-1][:length]: 0 for each in spellings for length in range(1, len(each) + 1)}
    runs |= {each[::-1]: row for each, row in spellings.items()}
    for seed in itertools.count():  # until no two runs have one sum
        draw, sums = random.Random(seed), {tuple[int, ...](): 0}
        multipliers = [draw.randrange(1, NO_SUM // vocab_size // LONGEST_SUBJECT, 2) for _ in range(LONGEST_SUBJECT)]
        for run in runs:
            sums[run] = sums[run[:-1]] + (run[-1] + 1) * multipliers[len(run) - 1]
        if len(set(sums.values())) == len(sums):
            break
    place = {run: i for i, run in enumerate(sorted(runs, key=sums.__getitem__))}
    lists = {
        "multipliers": multipliers,
        "sums": [*map(sums.get, place), NO_SUM],
        "nodes": [*((place.get(run[:-1], _ROOT), run[-1], runs[run]) for run in place), (0, 0, 0)],
    }
    return {name: torch.tensor(values, dtype=torch.int64, device="cpu") for name, values in lists.items()}
