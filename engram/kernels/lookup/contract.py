"""From token ids to table rows and their values, and the decoding of rows that were gathered elsewhere.

B sequences have S tokens each, n is the longest n-gram, and a token reads `heads = (n - 1) · heads_per_order` rows.
Two kinds of tensor have another dtype than their operand, so that one build serves every dtype:

- `ids` and `seq_idx` are int32 or int64. They are read as one or two *words*, in which their strides count.
- A plain `table` and its `values` are moved in *units* of two bytes, in which `width` counts. A quantised table's
  unit is one value, and its `codes` and `scales` are read as bits.
"""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from engram.kernels.contract import Access, Grid, Operand, Spec, Stride
from engram.kernels.lookup.formats import FORMATS, PLAIN

# In place of an id: a token that is masked, or lies before the start.
NO_TOKEN = -1
# What a device says when it stops.
PROBLEM = "input_ids holds an id outside the vocabulary, or the buffers of layer.hasher were cast or averaged"

_Longs = Annotated[Tensor | None, Operand(torch.int64)]
_Words = Annotated[Tensor | None, Operand(torch.int32)]
_Table = Annotated[Tensor | None, Operand("stored_unit", vectors=True)]
_Scales = Annotated[Tensor | None, Operand("scale_unit")]
_Factor = Annotated[Tensor | None, Operand(torch.float32)]
_Values = Annotated[Tensor | None, Operand("decoded_unit", Access.WRITE, vectors=True)]
# Hashing one row takes about as long as moving this many units.
_COST_OF_A_HASH = 16


@dataclass(frozen=True)
class _StoredSpec(Spec):
    stored: str = PLAIN  # or a key of `FORMATS`
    decoded_unit: torch.dtype = torch.int16

    @property
    def stored_unit(self) -> torch.dtype:
        return torch.int16 if self.stored == PLAIN else torch.uint8

    @property
    def scale_unit(self) -> torch.dtype:
        scale: Any = None if self.stored == PLAIN else FORMATS[self.stored].scale
        return {torch.bfloat16: torch.int16, torch.float32: torch.int32}.get(scale, torch.uint8)

    @classmethod
    def quantized(cls, dtype: torch.dtype) -> list[Any]:
        """One for each format, for a layer in `dtype`."""
        return [cls(name, each.decoded_dtype(dtype)) for name, each in FORMATS.items()]


class LookupTensors(NamedTuple):
    ids: _Words  # [B, S]
    mask: Annotated[Tensor | None, Operand(torch.bool)]  # [B, S]
    seq_idx: _Words  # [B, S]
    history: _Longs  # [B, n - 1]: the ids before the first, or `NO_TOKEN`
    previous: _Longs  # [B, 1]: the `seq_idx` before the first
    multipliers: _Longs  # [n]
    primes: _Longs  # [heads]
    offsets: _Longs  # [heads]
    token_map: _Longs  # [vocab_size]
    table: _Table  # [table_rows, head_dim]; or with the next two, a `formats.Encoded`
    scales: _Scales
    factor: _Factor
    rows: Annotated[Tensor, Operand(torch.int64, Access.WRITE)]  # [B, S, heads]
    values: _Values  # [B, S, heads · head_dim], with `table`
    # [B, n - 1 + S], with `history`: the history, then the ids, or `NO_TOKEN` where masked
    joined: Annotated[Tensor | None, Operand(torch.int64, Access.WRITE)]
    # [B, S], with `seq_idx`: how often it has changed so far
    segment: Annotated[Tensor | None, Operand(torch.int32, Access.WRITE)]
    # [B·S + heads]: whether each token is masked or in the vocabulary, then whether each head's constants are intact
    sound: Annotated[Tensor | None, Operand(torch.bool, Access.WRITE)]


class LookupScalars(NamedTuple):
    batch: int
    length: int
    order: int  # n
    heads_per_order: int
    vocab_size: int
    pad_id: int
    cut_at_pad: int
    ids_words: int
    ids_outer: int
    ids_inner: int
    has_mask: int
    mask_outer: int
    mask_inner: int
    seq_words: int  # 0: no `seq_idx`
    seq_outer: int
    seq_inner: int
    has_history: int
    history_outer: int
    has_previous: int
    has_map: int
    has_sound: int
    table_rows: int  # 0: no `table`
    width: Stride

    @property
    def heads(self) -> int:
        return (self.order - 1) * self.heads_per_order


@dataclass(frozen=True)
class LookupSpec(_StoredSpec):
    """Hashes each token's n-grams, and gathers their rows if there is a table.

    Head `j` of order `k` reads row `offsets[j] + (XOR over i < k of token_map[id[t-i]] · multipliers[i]) % primes[j]`.
    From the first cut on, an n-gram holds `pad_id`. A masked token cuts, and so does a change of `seq_idx`. With
    `cut_at_pad` a masked token is a pad token, and every pad token cuts for the tokens after it.

    A head's constants are intact if its multipliers are odd, and all its rows are in the table. Whatever the tensors
    hold, nothing is read out of bounds: ids and rows are clamped. The kernel says in `sound` where that was needed.
    The CPU always has `sound`. Without it, a kernel fails a device-side assert instead, which costs no sync.
    """

    Tensors = LookupTensors
    Scalars = LookupScalars

    def grid(self, scalars: LookupScalars) -> Grid:
        return Grid(scalars.batch * scalars.length, scalars.heads * (scalars.width + _COST_OF_A_HASH))


class DecodeTensors(NamedTuple):
    table: _Table
    scales: _Scales
    factor: _Factor
    values: _Values  # [table_rows, head_dim]


class DecodeScalars(NamedTuple):
    table_rows: int
    width: Stride


@dataclass(frozen=True)
class DecodeSpec(_StoredSpec):
    """Decodes every row of `table`."""

    Tensors = DecodeTensors
    Scalars = DecodeScalars

    def grid(self, scalars: DecodeScalars) -> Grid:
        return Grid(scalars.table_rows, scalars.width)
