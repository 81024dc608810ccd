"""The hash in plain PyTorch, and the same behind the kernels' contracts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engram import torch_private
from engram.kernels.lookup import contract
from engram.kernels.lookup.contract import NO_TOKEN
from engram.kernels.lookup.formats import FORMATS, PLAIN, Encoded


def given_and_safe(input_ids: Tensor, token_mask: Tensor | None, vocab_size: int) -> tuple[Tensor, Tensor]:
    """The masked ids, and the same within the vocabulary: a device runs on until its assert fires."""
    ids = input_ids.long()
    safe = ids.clamp(0, vocab_size - 1)
    if token_mask is None:
        return ids, safe
    mask = token_mask.bool()
    return torch.where(mask, ids, NO_TOKEN), torch.where(mask, safe, NO_TOKEN)


def after_history(tokens: Tensor, history: Tensor | None, order: int) -> Tensor:
    return F.pad(tokens, (order - 1, 0), value=NO_TOKEN) if history is None else torch.cat([history, tokens], dim=1)


def number_segments(seq_idx: Tensor, previous: Tensor | None) -> Tensor:
    """How often `seq_idx`, `[B, S]`, has changed since the token before it, `previous` `[B, 1]`.

    Unlike `seq_idx`, these numbers never come back in a row, so comparing two tokens finds any boundary between them.
    """
    before = torch.cat([seq_idx[:, :1] if previous is None else previous, seq_idx], dim=1)[:, :-1]
    return (seq_idx != before).cumsum(1, dtype=torch.int32)


def ngram_windows(tokens: Tensor, segment: Tensor | None, order: int, pad_id: int, cut_at_pad: bool) -> Tensor:
    """`[B, S, order]`: each token and those before it, newest first, with `pad_id` from the first cut on.

    `tokens` is `[B, order - 1 + S]`, with history in front. `segment` is `[B, S]`; the history is in segment 0.
    """

    def windows_of(values: Tensor) -> Tensor:
        return torch.stack([values[:, order - 1 - back : values.shape[1] - back] for back in range(order)], dim=-1)

    if cut_at_pad:
        windows = windows_of(tokens.masked_fill(tokens == NO_TOKEN, pad_id))
        # A pad token ends its document, so it still sees its own context.
        cuts = F.pad(windows[..., 1:] == pad_id, (1, 0))
    else:
        windows = windows_of(tokens)
        cuts = windows == NO_TOKEN
    if segment is not None:
        cuts = cuts | (windows_of(F.pad(segment, (order - 1, 0))) != segment.unsqueeze(-1))
    return windows.masked_fill(cuts.cumsum(-1).bool(), pad_id)


def hash_windows(windows: Tensor, multipliers: Tensor, primes: Tensor, offsets: Tensor) -> Tensor:
    """Table rows `[B, S, heads]` of `windows` `[B, S, order]`. Heads are ordered by n-gram size, from 2."""
    mix, *earlier = (windows * multipliers).unbind(-1)
    mixes = []
    for product in earlier:
        mix = mix ^ product
        mixes.append(mix)
    return (torch.stack(mixes, dim=-1).unsqueeze(-1) % primes.view(len(mixes), -1)).flatten(-2) + offsets


def are_odd(multipliers: Tensor) -> Tensor:
    """Both rules make odd multipliers, and a float that is too short for one rounds it to an even number."""
    return (multipliers & 1).bool()


def _are_intact(multipliers: Tensor, primes: Tensor, offsets: Tensor, table_rows: int) -> Tensor:
    """For each head."""
    odd = (~are_odd(multipliers)).cumsum(0)[1:] == 0
    fits = (primes > 0) & (offsets >= 0)
    if table_rows:
        fits &= primes <= table_rows - offsets
    return (fits.view(len(odd), -1) & odd.unsqueeze(1)).flatten()


def lookup_kernel(spec: contract.LookupSpec, t: Any, s: Any) -> None:
    ids, safe = given_and_safe(t.ids, t.mask, s.vocab_size)
    sound = torch.cat([(ids == safe).flatten(), _are_intact(t.multipliers, t.primes, t.offsets, s.table_rows)])
    if t.sound is None:
        torch_private.assert_async(sound.all(), contract.PROBLEM)
    else:
        t.sound.copy_(sound)
    tokens = after_history(safe, None if t.history is None else t.history.clamp(NO_TOKEN, s.vocab_size - 1), s.order)
    if t.joined is not None:
        t.joined.copy_(tokens)
    if t.seq_idx is not None:
        t.segment.copy_(number_segments(t.seq_idx.long(), t.previous))
    windows = ngram_windows(tokens, t.segment, s.order, s.pad_id, bool(s.cut_at_pad))
    mapped = windows if t.token_map is None else t.token_map[windows]
    t.rows.copy_(hash_windows(mapped, t.multipliers, t.primes.clamp(min=1), t.offsets))
    if t.table is None:
        return
    rows = t.rows.clamp_(0, s.table_rows - 1).flatten()
    if spec.stored == PLAIN:
        torch.index_select(t.table, 0, rows, out=t.values.view(len(rows), -1))
    else:
        stored = select_rows(Encoded(t.table, t.scales, t.factor), rows)
        t.values.view(len(rows), -1).copy_(FORMATS[spec.stored].decode(stored))


def select_rows(table: Encoded, rows: Tensor) -> Encoded:
    scales = None if table.scales is None else table.scales.index_select(0, rows)
    return Encoded(table.codes.index_select(0, rows), scales, table.factor)


def decode_kernel(spec: contract.DecodeSpec, t: Any, s: Any) -> None:
    t.values.copy_(FORMATS[spec.stored].decode(Encoded(t.table, t.scales, t.factor)))
