"""Launch plans for the lookup's checked tensors, on every back end."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engram.kernels import memory, plans
from engram.kernels.backends.interface import FindKernel
from engram.kernels.layout import as_flags, with_dense_rows
from engram.kernels.lookup import contract
from engram.kernels.lookup.formats import PLAIN, Encoded, format_of

_WORDS = {torch.int32: 1, torch.int64: 2}


class Inputs(NamedTuple):
    """See `contract.LookupTensors`. Here the first three may have any integer dtype, and all may have any strides."""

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


class Found(NamedTuple):
    """See `contract.LookupTensors`."""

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


def spec_for(inputs: Inputs, options: Options) -> contract.LookupSpec:
    return contract.LookupSpec(*_reading(*inputs[-3:], options.dtype)[:2])


def results(inputs: Inputs, options: Options) -> list[tuple[tuple[int, ...], torch.dtype] | None]:
    """The shape and dtype of each of `Found` that these inputs give."""
    (batch, length), (heads,), table, history = inputs.ids.shape, inputs.primes.shape, inputs.table, inputs.history
    read = _reading(*inputs[-3:], options.dtype)
    return [
        ((batch, length, heads), torch.int64),
        None if table is None else ((batch, length, heads * read.width), read.dtype),
        None if history is None else ((batch, history.shape[1] + length), torch.int64),
        None if inputs.seq_idx is None else ((batch, length), torch.int32),
    ]


class LookupPlan:
    """With `asserts`, the device fails on a bad id. Otherwise `run` also gives `contract.LookupTensors.sound`."""

    def __init__(self, inputs: Inputs, options: Options, asserts: bool) -> None:
        self.spec = spec_for(inputs, options)
        self.device = inputs.ids.device
        ready = _convert(inputs)
        self._converts = plans.differ(inputs, ready)
        self._is_empty = not inputs.ids.numel()
        order, heads = len(inputs.multipliers), len(inputs.primes)
        self._scalars = contract.LookupScalars._make(
            (
                *inputs.ids.shape,
                order,
                heads // (order - 1),
                *map(int, options[:3]),
                *_in_words(ready.ids),
                *((0, 0, 0) if ready.mask is None else (1, *ready.mask.stride())),
                *_in_words(ready.seq_idx),
                *((0, 0) if ready.history is None else (1, ready.history.stride(0))),
                int(ready.previous is not None),
                int(ready.token_map is not None),
                int(not asserts),
                0 if inputs.table is None else len(inputs.table),
                _reading(*inputs[-3:], options.dtype).units,
            )
        )
        sound = None if asserts else ((inputs.ids.numel() + heads,), torch.bool)
        self._new: list[Any] = [
            each and memory.allocator(*each, self.device) for each in (*results(inputs, options), sound)
        ]

    def run(self, find: FindKernel, inputs: Inputs) -> tuple[Found, Tensor | None]:
        rows, values, joined, segment, sound = outputs = [new and new() for new in self._new]
        if self._is_empty:
            if joined is not None and len(joined):  # there are sequences, so it is the tokens that are missing
                joined.copy_(inputs.history)
            return Found(rows, values, joined, segment), None
        if self._converts:
            inputs = _convert(inputs)
        find(self.spec, self.device)(contract.LookupTensors._make((*inputs, *outputs)), self._scalars)
        return Found(rows, values, joined, segment), sound


def decode(find: FindKernel, stored: Encoded, dtype: torch.dtype) -> Tensor:
    """The values of quantised rows, `[rows, head_dim]`."""
    read, rows = _reading(*stored, dtype), stored.codes.shape[0]
    values = memory.empty(stored.codes, (rows, read.width), read.dtype)
    if rows:
        tensors = contract.DecodeTensors._make((*_contiguous(stored), values))
        find(contract.DecodeSpec(read.stored, read.unit), values.device)(
            tensors, contract.DecodeScalars(rows, read.units)
        )
    return values


def _contiguous(tensors: Iterable[Tensor | None]) -> list[Tensor | None]:
    return [None if each is None else each.contiguous() for each in tensors]


def _convert(inputs: Inputs) -> Inputs:
    ids, mask, seq_idx, history, *others = inputs
    flags = mask if mask is None or mask.dtype is torch.bool else as_flags(mask)
    return Inputs._make((_as_words(ids), flags, _as_words(seq_idx), with_dense_rows(history), *_contiguous(others)))


def _as_words(integers: Any) -> Any:
    return integers if integers is None or integers.dtype in _WORDS else integers.long()


def _in_words(integers: Tensor | None) -> tuple[int, ...]:
    """The size of an element, and both strides."""
    return (0, 0, 0) if integers is None else tuple(_WORDS[integers.dtype] * n for n in (1, *integers.stride()))
