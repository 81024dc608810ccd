"""The one matrix product that turns table rows into the gate's keys and value."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engram import torch_private
from engram.config import EngramConfig, SubjectsConfig
from engram.dispatch import routing
from engram.functional.projection import project
from engram.modules.initialization import SelfInitializing, was_not_drawn


class KeyValueProjection(SelfInitializing, nn.Linear):
    """`[*, heads·head_dim]` to `[*, (H+1)·D]`: the keys, then the value."""

    def __init__(self, config: EngramConfig, device: Any = None, dtype: Any = None) -> None:
        self.value_start = config.hc_mult * config.hidden_size
        self.zero_init = config.zero_init
        width = self.value_start + config.hidden_size
        super().__init__(config.heads * config.head_dim, width, config.bias, device, dtype)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.zero_init:
            # The value only: keys that start at zero are inside the gate's clamp, and never learn.
            for parameter in self.parameters():
                if not was_not_drawn(parameter):
                    _zero_from_row(parameter, self.value_start)

    def forward(self, rows: Tensor) -> Tensor:
        return project(rows, *torch_private.attributes(self, KeyValueProjection, "weight", "bias"))


class QuorumProjection(KeyValueProjection):
    """For `min_heads`. In a table of mostly zeros, a stray n-gram meets a written row in one head, but not in most."""

    def __init__(self, config: EngramConfig, device: Any = None, dtype: Any = None) -> None:
        super().__init__(config, device, dtype)
        self.min_heads = config.min_heads
        self.by_ngram = config.max_ngram - 1, config.heads_per_ngram, config.head_dim

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows.unflatten(-1, self.by_ngram)
        found = (rows != 0).any(-1, keepdim=True).sum(-2, keepdim=True)
        return super().forward(rows.masked_fill(found < self.min_heads, 0).flatten(-3))


class ValueProjection(SelfInitializing):
    """For a `SubjectsConfig`, whose rows are the values themselves. Keys of zero hold the gate at one half."""

    bias = None

    def __init__(self, config: EngramConfig, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        self.value_start = config.hc_mult * config.hidden_size
        self.weight = nn.Parameter(torch.zeros(config.hidden_size, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, rows: Tensor) -> Tensor:
        # The row that all other text reads is zero, and so it gets no gradient.
        return F.pad(rows * self.weight * rows.any(-1, keepdim=True), (self.value_start, 0))


def projection_for(config: EngramConfig, device: Any, dtype: Any) -> Any:
    if isinstance(config, SubjectsConfig):
        return ValueProjection(config, device, dtype)
    return (QuorumProjection if config.min_heads else KeyValueProjection)(config, device, dtype)


@torch.no_grad()
def _zero_from_row(parameter: Any, start: int) -> None:
    """`parameter[start:] = 0`, also under FSDP2, where that slice would be a gathered copy."""
    keep = torch.arange(len(parameter), device=parameter.device) < start
    if routing.is_dtensor(parameter):
        keep = type(parameter).from_local(keep, parameter.device_mesh)
    parameter.copy_(torch.where(keep.view(-1, *[1] * (parameter.ndim - 1)), parameter, 0))
