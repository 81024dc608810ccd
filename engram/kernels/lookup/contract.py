"""From token ids to table rows and their values, and the decoding of rows that were gathered elsewhere.

B sequences have S tokens each, n is the longest n-gram, and a token reads `heads = (n - 1) · heads_per_order` rows.
Two kinds of tensor have another dtype than their operand, so that one build serves every dtype:

- `ids` and `seq_idx` are int32 or int64. They are read as one or two *words*, in which their strides count.
- A plain `table` and its `values` are moved in *units* of two bytes, in which `width` counts. A quantised table's
  unit is one value, and its `codes` and `scales` are read as bits.
"""

from dataclasses import dataclass
from typing import Any

import torch

from engram.kernels.contract import INT, STRIDE, WRITE, Grid, Operand, Spec
from engram.kernels.lookup.formats import FORMATS, PLAIN

# In place of an id: a token that is masked, or lies before the start.
NO_TOKEN = -1
# What a device says when it stops.
PROBLEM = "input_ids holds an id outside the vocabulary, or the buffers of layer.hasher were cast or averaged"
ROUNDED = (
    "hasher.multipliers must hold exact int64 values, but was cast or averaged, so every n-gram would read a wrong "
    "row. Keep buffers out of averages (use_buffers=False) and casts (buffer_dtype=None). To mend this layer, call "
    "layer.hasher.load_state_dict(original.hasher.state_dict())."
)

# Hashing one row takes about as long as moving this many units.
_COST_OF_A_HASH = 16


@dataclass(frozen=True)
class _StoredSpec(Spec):
    stored: str = PLAIN  # or a key of `FORMATS`
    decoded_unit: torch.dtype = torch.int16

    table = Operand("stored_unit", vectors=True)  # [table_rows, head_dim]; or with the next two, a `formats.Encoded`
    scales = Operand("scale_unit")
    factor = Operand(torch.float32)
    values = Operand("decoded_unit", WRITE, vectors=True)  # a row of `head_dim` for each row that is read
    table_rows = INT  # 0: no `table`, and no `values`
    width = STRIDE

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


class LookupSpec(_StoredSpec):
    """Hashes each token's n-grams, and gathers their rows if there is a table.

    Head `j` of order `k` reads row `offsets[j] + (XOR over i < k of token_map[id[t-i]] · multipliers[i]) % primes[j]`.
    From the first cut on, an n-gram holds `pad_id`. A masked token cuts, and so does a change of `seq_idx`. With
    `cut_at_pad` a masked token is a pad token, and every pad token cuts for the tokens after it.

    A head's constants are intact if its multipliers are odd, and all its rows are in the table. Whatever the tensors
    hold, nothing is read out of bounds: ids and rows are clamped. The kernel says in `sound` where that was needed.
    The CPU always has `sound`. Without it, a kernel fails a device-side assert instead, which costs no sync.
    """

    ids = Operand(torch.int32, strides=("outer", "inner"), flag="ids_words")  # this and the next two: [B, S]
    mask = Operand(torch.bool, strides=("outer", "inner"), flag="has_mask")
    seq_idx = Operand(torch.int32, strides=("outer", "inner"), flag="seq_words")
    history = Operand(torch.int64, strides=("outer",), flag="has_history")  # [B, n - 1]: ids before the first
    previous = Operand(torch.int64, flag="has_previous")  # [B, 1]: the `seq_idx` before the first
    multipliers = primes = offsets = Operand(torch.int64)  # [n], [heads] and [heads]
    token_map = Operand(torch.int64, flag="has_map")  # [vocab_size]
    rows = Operand(torch.int64, WRITE)  # [B, S, heads]
    joined = Operand(torch.int64, WRITE)  # [B, n - 1 + S], with `history`: it, then the ids, or `NO_TOKEN` where masked
    segment = Operand(torch.int32, WRITE)  # [B, S], with `seq_idx`: how often it has changed so far
    # [B·S + heads]: whether each token is masked or in the vocabulary, then whether each head's constants are intact
    sound = Operand(torch.bool, WRITE, flag="has_sound")
    batch = length = order = heads_per_order = vocab_size = pad_id = cut_at_pad = INT

    def grid(self, s: Any) -> Grid:
        return Grid(s.batch * s.length, (s.order - 1) * s.heads_per_order * (s.width + _COST_OF_A_HASH))


class DecodeSpec(_StoredSpec):
    """Decodes every row of `table`."""

    def grid(self, s: Any) -> Grid:
        return Grid(s.table_rows, s.width)
