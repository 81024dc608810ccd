"""What the lookup takes, and its launches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from engram import validation
from engram.kernels.lookup import contract
from engram.kernels.lookup.formats import PLAIN, Encoded, format_of
from engram.kernels.plan import Plan


class Inputs(NamedTuple):
    """See `contract.LookupSpec`. Here the first three may have any integer dtype, and all may have any strides."""

    ids: Tensor
    mask: Tensor | None
    seq_idx: Tensor | None
    history: Tensor | None
    previous: Tensor | None
    multipliers: Tensor
    primes: Tensor
    offsets: Tensor
    token_map: Tensor | None
    table: Tensor | None
    scales: Tensor | None
    factor: Tensor | None = None


class Options(NamedTuple):
    vocab_size: int
    pad_id: int
    cut_at_pad: bool
    dtype: torch.dtype = torch.bfloat16  # for a quantised table's values
    sparse: bool = False  # the layout of the table's gradient


class Found(NamedTuple):
    """See `contract.LookupSpec`."""

    rows: Tensor
    values: Tensor | None
    joined: Tensor | None
    segment: Tensor | None


class _Reading(NamedTuple):
    """How a table is read."""

    stored: str
    unit: torch.dtype
    units: int  # in a row
    dtype: torch.dtype  # of the values
    width: int


def _reading(table: Tensor | None, scales: Tensor | None, factor: Tensor | None, wanted: torch.dtype) -> _Reading:
    if table is None:
        return _Reading(PLAIN, torch.int16, 0, wanted, 0)
    if (kind := format_of(table, scales, factor)) is None:
        return _Reading(PLAIN, torch.int16, table.shape[1] * table.itemsize // 2, table.dtype, table.shape[1])
    dtype, width = kind.decoded_dtype(wanted), table.shape[1] * kind.values_per_byte
    return _Reading(kind.name, dtype, width, dtype, width)


def check_tokens(ids: Any, mask: Any, seq_idx: Any, device: torch.device) -> None:
    _check_integers("input_ids", ids, device)
    if ids.ndim != 2:
        raise ValueError(f"input_ids must have the shape [batch, tokens], but got {list(ids.shape)}")
    if mask is not None:
        validation.check_tensor("token_mask", mask, device)
        validation.check_shape("token_mask", mask, ids.shape)
    if seq_idx is not None:
        _check_integers("seq_idx", seq_idx, device)
        validation.check_shape("seq_idx", seq_idx, ids.shape)


def _check_integers(name: str, tensor: Tensor, device: torch.device) -> None:
    validation.check_tensor(name, tensor, device)
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool:
        raise TypeError(f"{name} must hold integers, but got {tensor.dtype}")


def check(t: Inputs, o: Options) -> None:
    device = t.primes.device
    check_tokens(t.ids, t.mask, t.seq_idx, device)
    if t.multipliers.dtype is not torch.int64:
        raise ValueError(contract.ROUNDED)
    batch, order, heads = t.ids.shape[0], t.multipliers.numel(), t.primes.numel()
    if order < 2 or heads == 0 or heads % (order - 1) != 0:
        raise ValueError(f"hasher.primes must have as many heads for each order from 2 to {order}, but has {heads}")
    validation.check_count("pad_token_id", o.pad_id, o.vocab_size - 1, least=0)
    for name, tensor, shape in (
        ("state.tokens", t.history, (batch, order - 1)),
        ("state.seq_idx", t.previous, (batch, 1)),
        ("hasher.multipliers", t.multipliers, (order,)),
        ("hasher.primes", t.primes, (heads,)),
        ("hasher.offsets", t.offsets, (heads,)),
        ("hasher.token_map", t.token_map, (o.vocab_size,)),
    ):
        if tensor is not None:
            validation.check_exactly(name, tensor, device, torch.int64, shape)
    if t.table is not None:
        _check_table(t.table, t.scales, t.factor, device)
        validation.check_float_dtype("dtype", o.dtype)


def _check_table(table: Tensor, scales: Tensor | None, factor: Tensor | None, device: torch.device) -> None:
    validation.check_tensor("table.weight", table, device)
    if table.ndim != 2 or table.numel() == 0:
        raise ValueError(f"table.weight must have the shape [rows, head_dim], but got {list(table.shape)}")
    if (kind := format_of(table, scales, factor)) is None:
        validation.check_float_dtype("table.weight", table.dtype)
        return
    width = table.shape[1] * kind.values_per_byte
    kind.check_width(width)
    parts = {"codes": table, "scales": scales, "factor": factor}
    for name, (dtype, shape) in kind.parts(table.shape[0], width).items():
        validation.check_exactly(f"table.{name}", parts[name], table.device, dtype, shape)


def look_up(p: Plan, t: Inputs, o: Options, asserts: bool) -> tuple[Found, Tensor | None]:
    """With `asserts`, the device fails on a bad id. Otherwise this also gives `sound`, if there is a token."""
    (batch, length), (order,), (heads,) = t.ids.shape, t.multipliers.shape, t.primes.shape
    read = _reading(t.table, t.scales, t.factor, o.dtype)
    found = Found(
        p.empty((batch, length, heads), torch.int64),
        None if t.table is None else p.empty((batch, length, heads * read.width), read.dtype),
        None if t.history is None else p.empty((batch, order - 1 + length), torch.int64),
        None if t.seq_idx is None else p.empty((batch, length), torch.int32),
    )
    if not p.needs(t.ids, spec := contract.LookupSpec(read.stored, read.unit)):
        if t.history is not None:  # there may be sequences, with no tokens
            p.call(lambda joined, history: joined[:, : history.shape[1]].copy_(history), found.joined, t.history)
        return found, None
    sound = None if asserts else p.empty((batch * length + heads,), torch.bool)
    given = {"ids": _as_words(p, t.ids), "mask": p.flags(t.mask), "seq_idx": _as_words(p, t.seq_idx)}
    given |= {"history": p.rows(t.history)}
    given |= {name: p.dense(each) for name, each in t._asdict().items() if name not in given}
    given |= {"batch": batch, "length": length, "order": order, "heads_per_order": heads // (order - 1)}
    given |= {"vocab_size": o.vocab_size, "pad_id": o.pad_id, "cut_at_pad": o.cut_at_pad, **found._asdict()}
    p.launch(spec, sound=sound, table_rows=0 if t.table is None else t.table.shape[0], width=read.units, **given)
    return found, sound


def decode(p: Plan, stored: Encoded, dtype: torch.dtype) -> Tensor:
    """The values of quantised rows, `[rows, head_dim]`."""
    read, (codes, scales, factor) = _reading(*stored, dtype), map(p.dense, stored)
    values = p.empty((codes.shape[0], read.width), read.dtype)
    if p.needs(values, spec := contract.DecodeSpec(read.stored, read.unit)):
        sizes = {"table_rows": len(codes), "width": read.units}
        p.launch(spec, table=codes, scales=scales, factor=factor, values=values, **sizes)
    return values


def _as_words(p: Plan, integers: Tensor | None) -> Any:
    is_ready = integers is None or integers.dtype in (torch.int32, torch.int64)
    return integers if is_ready else p.dense(integers, torch.int64)
