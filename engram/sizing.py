"""How large a table some text needs."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engram.config import EngramConfig, SubjectsConfig
from engram.functional.checked_tokens import checked_tokens
from engram.kernels.contract import compute_dtype
from engram.kernels.lookup import reference
from engram.kernels.lookup.plan import check_tokens
from engram.modules.hash_constants import primes_from
from engram.modules.layer import Engram

__all__ = ["size_table"]

# Counts are exact below this. Above it their standard error is one over its root, 0.2%.
_KEPT = 1 << 18
# The suggested size leaves at most this share of the n-grams without a row of their own.
_TOLERATED = 0.01


class TableSize(NamedTuple):
    """The shares are of the distinct n-grams of each order, as expected of a hash that spreads them evenly."""

    rows_per_head: int
    colliding: dict[int, float]  # share their row with another n-gram, in one given head
    colliding_everywhere: dict[int, float]  # do so in every head
    bytes: dict[str, int]  # of the table, and of each optimizer's state


@dataclasses.dataclass(frozen=True)
class SizeReport:
    """Print it, or read its fields."""

    tokens: int
    distinct: dict[int, int]  # n-grams, by order
    sizes: list[TableSize]
    suggested: EngramConfig

    def __str__(self) -> str:
        counts = [f"{count:,} distinct {order}-grams" for order, count in self.distinct.items()]
        rows = [["rows_per_head", *(f"{order}-grams colliding" for order in self.distinct), *self.sizes[0].bytes]]
        for size in self.sizes:
            shares = [
                f"{size.colliding[order]:.1%} / {size.colliding_everywhere[order]:.1%}" for order in self.distinct
            ]
            rows.append([f"{size.rows_per_head:,}", *shares, *map(_in_units, size.bytes.values())])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        settings = [
            f"{field.name}={value!r}"
            for field in dataclasses.fields(EngramConfig)
            if (value := getattr(self.suggested, field.name)) != field.default or field.name == "rows_per_head"
        ]
        return "\n".join(
            [
                f"{self.tokens:,} tokens: {', '.join(counts)}.\n",
                *("  ".join(map(str.rjust, row, widths)) for row in rows),
                "\nColliding: the n-grams expected to share their row with another, in one head / in every head.",
                "Beside the table's bytes stand those of each optimizer's state. All are for one layer.\n",
                f"Suggested, so that {1 - _TOLERATED:.0%} of the n-grams have a row of their own in some head:",
                f"EngramConfig({', '.join(settings)})",
            ]
        )


def size_table(
    layer: Engram, input_ids: Tensor, *, token_mask: Tensor | None = None, seq_idx: Tensor | None = None
) -> SizeReport:
    """Count the n-grams that `layer` would see in `input_ids`, `[B, S]`, and compare its table with other sizes.

    The table isn't read, so the layer may be on `meta`.
    """
    if not isinstance(layer, Engram):
        raise TypeError(f"layer must be an Engram, but got {type(layer).__name__}")
    if isinstance(layer.config, SubjectsConfig):
        raise ValueError("layer must hash n-grams, but got one from teach, whose table has no size to choose")
    check_tokens(input_ids, token_mask, seq_idx, getattr(input_ids, "device", torch.device("cpu")))
    counter = NgramCounter(layer.config, layer.hasher._intact_constants().get("token_map"))
    counter.add(input_ids.cpu(), *(None if each is None else each.cpu() for each in (token_mask, seq_idx)))
    weight = getattr(layer.table, "weight", None)
    dtype = (layer.projection.weight if weight is None else weight).dtype
    return counter.report(dtype, [layer.config.rows_per_head], layer.config.layer_ids.index(layer.layer_id))


class NgramCounter:
    """Counts distinct n-grams in bounded memory, by keeping only the least of their 64-bit hashes."""

    def __init__(self, config: EngramConfig, token_map: Tensor | None) -> None:
        self._config, self._token_map, self._tokens = config, token_map, 0
        self._least = {order: np.empty(0, np.uint64) for order in range(2, config.max_ngram + 1)}
        self._history: Tensor | None = None

    def start_sequences(self) -> None:
        self._history = None

    def add(self, ids: Tensor, mask: Tensor | None = None, seq_idx: Tensor | None = None) -> Tensor:
        """`[B, S]`. A further call continues the same sequences. Gives each unmasked token's n-gram, last id first."""
        config = self._config
        tokens = reference.after_history(checked_tokens(ids, mask, config.vocab_size), self._history, config.max_ngram)
        self._history = tokens[:, 1 - config.max_ngram :]
        segment = None if seq_idx is None else reference.number_segments(seq_idx.long(), None)
        windows = reference.ngram_windows(tokens, segment, config.max_ngram, config.pad_token_id, config.cut_at_pad)
        windows = windows.flatten(0, 1) if mask is None else windows[mask.bool()]
        mapped = windows if self._token_map is None else self._token_map[windows]
        self._tokens += len(windows)
        hashes = np.zeros(len(windows), np.uint64)
        for order, column in enumerate(mapped.numpy().view(np.uint64).T, start=1):
            hashes = _scrambled(hashes + column)
            if (least := self._least.get(order)) is not None:
                new = hashes if len(least) < _KEPT else hashes[hashes < least[-1]]
                self._least[order] = _least_distinct(np.concatenate([least, new]))
        return windows

    def report(self, dtype: torch.dtype, also: Iterable[int], position: int = 0) -> SizeReport:
        """`also` names sizes to show beside those round the suggested one. `position` is that in `layer_ids`."""
        if self._tokens == 0:
            raise ValueError("the text must have at least one token that isn't masked, but has none")
        config = self._config
        distinct = {order: min(_estimate(least), self._tokens) for order, least in self._least.items()}
        rows = 64
        while _colliding(max(distinct.values()), rows) ** config.heads_per_ngram > _TOLERATED:
            rows *= 2
        shown = sorted({rows // 16, rows // 4, rows, rows * 4, *also})
        configs = [dataclasses.replace(config, rows_per_head=each) for each in shown]
        sizes = [_size(each, position, distinct, dtype) for each in configs]
        return SizeReport(self._tokens, distinct, sizes, configs[shown.index(rows)])


def _scrambled(values: np.ndarray) -> np.ndarray:
    """A step of SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values ^ values >> np.uint64(31)


def _least_distinct(values: np.ndarray) -> np.ndarray:
    """`np.unique` hashes first, which is many times slower."""
    values = np.sort(values)
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])[:_KEPT]


def _estimate(least: np.ndarray) -> int:
    """Hashes are spread evenly, so the more there are, the closer the least of them lie."""
    return len(least) if len(least) < _KEPT else round((_KEPT - 1) * 2**64 / int(least[-1]))


def _colliding(ngrams: int, rows: int) -> float:
    return -math.expm1((ngrams - 1) * math.log1p(-1 / rows))


def _size(config: EngramConfig, position: int, distinct: dict[int, int], dtype: torch.dtype) -> TableSize:
    primes = primes_from(config.rows_per_head, config.heads, skip=position * config.heads)
    heads: dict[int, Sequence[float]] = {}
    for order, count in distinct.items():
        first = (order - 2) * config.heads_per_ngram
        heads[order] = [_colliding(count, prime) for prime in primes[first : first + config.heads_per_ngram]]
    rows = sum(primes) + -sum(primes) % config.rows_multiple
    table, moment = rows * config.head_dim * dtype.itemsize, rows * compute_dtype(dtype).itemsize
    state = {"AdamW": 2 * table, "RowAdam": 2 * config.head_dim * moment}
    state |= {"row-wise RowAdam": (config.head_dim + 1) * moment, "Sinkhorn": config.head_dim * moment}
    in_one = {order: sum(shares) / len(shares) for order, shares in heads.items()}
    in_all = {order: math.prod(shares) for order, shares in heads.items()}
    return TableSize(config.rows_per_head, in_one, in_all, {"table": table, **state})


def _in_units(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.1f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
