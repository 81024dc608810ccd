"""What stands in for the n-gram table of transformers' Qwen, so that the table stays on disk or in host memory."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from engram.checkpoint import pieces
from engram.checkpoint.files import SavedTensors
from engram.checkpoint.opening import open_table
from engram.dispatch import routing
from engram.kernels.lookup import reference
from engram.offload.mapped import MappedTable
from engram.offload.pages import as_tensors
from engram.offload.quantized import destination

_IDS_STATE = 2  # where transformers' cache has a layer's last ids
_MOST_ANNOUNCED = 1024  # rows


class FrozenTable:
    """No module, so that nothing moves, casts, broadcasts or trains it. Copies of a model share it."""

    def __init__(self, place: str, path: Path, key: str, rows: int, width: int) -> None:
        self.place, self._arguments, tensors = place, (place, path, key, rows, width), SavedTensors.at(path)
        self.table = open_table(tensors, key, rows, width, place, torch.float32).requires_grad_(False)
        own = {name: tensors[name] for name in tensors if pieces.is_of_table(name, key) and not pieces.is_unused(name)}
        self.pieces = {name.removeprefix(key.removesuffix("weight")): each for name, each in as_tensors(own).items()}

    def gains_by_asking(self, rows: int, device: torch.device) -> bool:
        if isinstance(self.table, MappedTable):
            return rows > _MOST_ANNOUNCED or not self.table.seems_cached()
        return device.type != "cpu"

    def ask_for(self, rows: Tensor) -> None:
        if isinstance(self.table, MappedTable) and rows.numel() <= _MOST_ANNOUNCED:
            self.table.announce(rows)
        else:
            self.table.prefetch(rows)

    def __deepcopy__(self, copies: dict[int, Any]) -> "FrozenTable":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenTable, self._arguments


class Rows(nn.Module):
    """Its `state_dict` has the table's pieces as they were saved, mapped from their files. So no save can lack them."""

    frozen: FrozenTable | None = None  # until the rest is loaded

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = torch.empty(weight.shape, dtype=weight.dtype, device="meta")  # transformers then moves no ids
        self.register_state_dict_post_hook(_add_pieces)

    def forward(self, rows: Tensor) -> Tensor:
        assert self.frozen is not None
        return self.frozen.table(rows).to(self.weight.dtype)

    def extra_repr(self) -> str:
        return "" if self.frozen is None else f"{self.frozen.table.extra_repr()}, table={self.frozen.place!r}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Rows":
        self.weight = self.weight.to(destination(fn, self.weight.dtype, torch.device("cpu")).dtype)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any) -> None:
        own = {} if self.frozen is None else self.frozen.pieces
        for key in (key for key in state_dict if key.startswith(prefix)):
            if (name := key.removeprefix(prefix)) not in own or not _has_same_bits(own[name], state_dict[key]):
                raise ValueError(
                    f"{key} must be as in the model's files, because a table from table= is read-only. Open the other "
                    "checkpoint with engram.hf.from_pretrained, or leave the table's keys out."
                )


def _add_pieces(module: Rows, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    if module.frozen is not None:
        state_dict.update({prefix + name: each for name, each in module.frozen.pieces.items()})


def _has_same_bits(own: Tensor, given: Tensor) -> bool:
    if given is own or (given.dtype, given.shape) != (own.dtype, own.shape):
        return given is own
    return torch.equal(own.reshape(-1).view(torch.uint8), given.cpu().reshape(-1).view(torch.uint8))


def place_of_tables(model: nn.Module) -> str | None:
    return next((each.frozen.place for each in model.modules() if isinstance(each, Rows) and each.frozen), None)


def prefetch_before(block: nn.Module, embeddings: list[nn.Module]) -> None:
    block.register_forward_pre_hook(functools.partial(_prefetch, embeddings), with_kwargs=True)


@torch.compiler.disable
def _prefetch(embeddings: list[Any], block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Only a hint: transformers hashes for itself, and a table takes a prefetch only if it is of the same rows."""
    ids, cache, seq_idx = kwargs.get("ple_input_ids"), kwargs.get("cache"), kwargs.get("seq_idx")
    if ids is None or routing.is_recomputing():
        return
    for each in embeddings:
        device, frozen = each.layer_multipliers.device, each.ngram_embedding.frozen
        if device.type == "meta" or not frozen.gains_by_asking(ids.numel() * each.ngram_heads, device):
            continue
        before = None if cache is None else cache.get_conv_state(each.layer_idx, state_idx=_IDS_STATE)
        before = None if before is None else before[:, -each.context_len :].long()
        tokens = reference.after_history(ids.to(device, torch.int64), before, each.ngram_size)
        segment = None if seq_idx is None else reference.number_segments(seq_idx.to(device), None)
        windows = reference.ngram_windows(tokens, segment, each.ngram_size, each.eos_token_id, cut_at_pad=True)
        constants = each.layer_multipliers, each.ngram_heads_vocab_sizes, each.ngram_heads_offsets
        frozen.ask_for(reference.hash_windows(windows, *constants))
