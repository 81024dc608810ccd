"""The hash as TileLang macros on scalars, for the CPU and CUDA. `a` holds the contract's tensors and scalars.

A token is named by its sequence `b` and its position `t`. Only `token_at` and `starts_segment` know how a batch lies.
"""

from typing import Any

import tilelang.language as T
import torch

from engram.kernels.backends import Expr
from engram.kernels.backends.scalars import integer
from engram.kernels.lookup.contract import NO_TOKEN
from engram.kernels.lookup.formats import E8M0, ROW, Format


def _clamp(value: Expr, least: int, most: Expr) -> Expr:
    return T.min(T.max(value, T.int64(least)), most)


def _wrapping_product(left: Expr, right: Expr) -> Expr:
    """As PyTorch's. A signed overflow would be undefined."""
    return T.cast(T.cast(left, "uint64") * T.cast(right, "uint64"), "int64")


@T.macro
def _is_kept(a: Any, b: Expr, t: Expr) -> Expr:
    kept = T.alloc_var("int32")
    kept = 1
    if a.has_mask != 0:
        kept = T.cast(a.mask[b * a.mask_outer + t * a.mask_inner], "int32")
    return kept


@T.macro
def token_at(a: Any, b: Expr, t: Expr) -> tuple[Expr, Expr]:
    """The id within the vocabulary, or `NO_TOKEN`; and whether it was given so. A negative `t` is in the history."""
    token = T.alloc_var("int64")
    given = T.alloc_var("int64")
    token = T.int64(NO_TOKEN)
    given = T.int64(NO_TOKEN)
    if t < 0:
        if a.has_history != 0:
            token = _clamp(a.history[b * a.history_outer + a.order - 1 + t], NO_TOKEN, a.vocab_size - 1)
    elif _is_kept(a, b, t) != 0:
        given = integer(a.ids, a.ids_words, b * a.ids_outer + t * a.ids_inner)
        token = _clamp(given, 0, a.vocab_size - 1)
    return token, token == given


@T.macro
def starts_segment(a: Any, b: Expr, t: Expr) -> Expr:
    """1 if `seq_idx` differs from that of the token before, or else 0."""
    differs = T.alloc_var("int32")
    differs = 0
    if a.seq_words != 0 and t >= 0:
        own = integer(a.seq_idx, a.seq_words, b * a.seq_idx_outer + t * a.seq_idx_inner)
        if t > 0:
            before = integer(a.seq_idx, a.seq_words, b * a.seq_idx_outer + (t - 1) * a.seq_idx_inner)
            differs = T.cast(own != before, "int32")
        elif a.has_previous != 0:
            differs = T.cast(own != a.previous[b], "int32")
    return differs


@T.macro
def look_back(a: Any, b: Expr, t: Expr, back: Expr, mix: Any, is_cut: Any) -> None:
    """Add the token `back` places before `t` to `mix[0]`. Call it for 0, 1, …, with both cells starting at 0."""
    token = T.alloc_var("int64")
    token = a.pad_id
    if back > 0:
        is_cut[0] = is_cut[0] | starts_segment(a, b, t - back + 1)
    if is_cut[0] == 0:
        token = token_at(a, b, t - back)[0]
        # A pad token ends its document, so it still sees its own context.
        if a.cut_at_pad != 0:
            is_cut[0] = T.cast(back > 0 and (token == NO_TOKEN or token == a.pad_id), "int32")
        else:
            is_cut[0] = T.cast(token == NO_TOKEN, "int32")
        token = T.if_then_else(token == NO_TOKEN, a.pad_id, token)
    if a.has_map != 0:
        token = a.token_map[token]
    mix[0] = mix[0] ^ _wrapping_product(token, a.multipliers[back])


@T.macro
def row_of(a: Any, mix: Expr, head: Expr) -> Expr:
    prime = T.max(a.primes[head], T.int64(1))
    row = T.alloc_var("int64")
    row = T.truncmod(mix, prime)
    row = a.offsets[head] + T.if_then_else(row < 0, row + prime, row)
    if a.table_rows != 0:
        row = _clamp(row, 0, a.table_rows - 1)
    return row


@T.macro
def is_intact(a: Any, head: Expr) -> Expr:
    odd = T.alloc_var("int64")
    odd = T.int64(1)
    for back in T.serial(T.truncdiv(head, a.heads_per_order) + 2):
        odd = odd & a.multipliers[back]
    prime, offset = a.primes[head], a.offsets[head]
    return odd != 0 and prime > 0 and offset >= 0 and (a.table_rows == 0 or prime <= a.table_rows - offset)


@T.macro
def join(a: Any, b: Expr, t: Expr) -> None:
    """Write a token to `joined`. A sequence's first token brings the history along."""
    if a.has_history != 0:
        for back in T.serial(T.if_then_else(t == 0, a.order, T.int64(1))):
            token = token_at(a, b, t - back)[0]
            a.joined[(b + 1) * (a.order - 1) + b * a.length + t - back] = token


def scale_bits(dtype: torch.dtype, held: Expr) -> Expr:
    """A scale of fp32, bf16 or E8M0 as the bits of an fp32. E8M0's least is subnormal there, and its greatest NaN."""
    bits = T.cast(held, "uint32")
    if dtype is not E8M0:
        return bits << 32 - 8 * dtype.itemsize
    return T.if_then_else((bits == 0) | (bits == 255), bits << 23 | T.uint32(1 << 22), bits << 23)


def scale_index(kind: Format, width: Expr, row: Expr, column: Expr) -> Expr:
    """Where in `scales` a value's scale lies."""
    shift = kind.block.bit_length() - 1
    return row if kind.block == ROW else row * (width + kind.block - 1 >> shift) + (column >> shift)
