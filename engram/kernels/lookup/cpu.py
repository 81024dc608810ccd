"""A worker hashes its share of the tokens, and then gathers their rows, asking for each well before it is read."""

from typing import Any

import tilelang.cpu.language as T
import torch

from engram.kernels.backends import Expr
from engram.kernels.backends.cpu.simd import Rows, share, sweep, vector_type
from engram.kernels.backends.scalars import once
from engram.kernels.lookup import formulas
from engram.kernels.lookup.contract import DecodeSpec, LookupSpec
from engram.kernels.lookup.formats import E2M1, E4M3, FORMATS, PLAIN, ROW

_CODES = {E4M3: "e4m3", E2M1: "e2m1", torch.int8: "int8_t"}
_LINE_BYTES, _PALETTE_BYTES = 64, 32
# Rows are scattered, so the hardware can't guess the next. Of a long one, it does fetch the rest by itself.
# A row's first byte is asked for earliest, so that its page has been found when the others follow.
_STARTS_AHEAD, _ROWS_AHEAD, _LINES_AHEAD = 16, 4, 8


@T.macro
def _prefetch(row: Rows, width: Expr) -> None:
    step = _LINE_BYTES // row.dtype.itemsize
    for line in T.serial(T.min(T.truncdiv(width + step - 1, step), _LINES_AHEAD)):
        row.prefetch_to_l1(line * step)
    row.prefetch_to_l1(width - 1)  # a row that starts within a line reaches one further


class _PlainRows:
    def __init__(self, spec: Any, a: Any) -> None:
        self._width = a.width
        self._table, self._values = (Rows(torch.int16, torch.int16, each, 0, a.width) for each in (a.table, a.values))

    def prefetch(self, row: Expr) -> None:
        _prefetch(self._table[row], self._width)

    def prefetch_start(self, row: Expr) -> None:
        T.evaluate(self._table[row].prefetch_to_l1(0))

    def read(self, row: Expr, slot: Expr) -> None:
        T.evaluate(self._values[slot].copy_bits(self._table[row], self._width))


@T.macro
def _decode(d: Expr, count: Expr, reader: Any, row: Expr, values: Rows) -> None:
    values.store(d, count, reader.decode(row, d, count))


@T.macro
def _mix_for_each_byte(reader: Any) -> None:
    for byte in T.serial(256):
        reader.mix(byte, reader.scale_value(T.cast(byte, "uint8")))


@T.macro
def _once(value: Expr) -> Expr:
    """Keep it in a register: for all the compiler knows, each store changes it."""
    variable = T.alloc_var("float32")
    variable = value
    return variable


class _QuantizedRows:
    """Small floats are painted into bf16 from palettes, as `codes.h` explains. The rest is left to arithmetic."""

    def __init__(self, spec: Any, a: Any) -> None:
        self._kind = kind = FORMATS[spec.stored]
        self._width, self._bytes, self._scales = a.width, once(T.truncdiv(a.width, kind.values_per_byte)), a.scales
        self._codes = Rows(torch.float32, torch.uint8, a.table, 0, self._bytes)
        self._values = Rows(torch.float32, spec.decoded_unit, a.values, 0, a.width)
        blocks = once(formulas.scale_index(kind, a.width, 1, 0)) if kind.block else 0
        self._scale_rows = Rows(torch.float32, spec.scale_unit, a.scales, 0, blocks)
        self._factor = _once(a.factor[0]) if kind.has_factor else T.float32(1)
        self._code, self._palettes = _CODES[kind.code], None
        if spec.decoded_unit is torch.bfloat16 and kind.code.is_floating_point:
            self._palettes = T.address_of(T.alloc_local((_PALETTE_BYTES * (256 if kind.block > 0 else 1),), "uint8")[0])
            if kind.block > 0:
                _mix_for_each_byte(self)
            elif not kind.block:
                self.mix(0, T.float32(1))

    def prefetch(self, row: Expr) -> None:
        _prefetch(self._codes[row], self._bytes)

    def prefetch_start(self, row: Expr) -> None:
        T.evaluate(self._codes[row].prefetch_to_l1(0))
        if self._kind.block:
            T.evaluate(self._scale_rows[row].prefetch_to_l1(0))
        if self._kind.block > 0:
            T.evaluate(self._scale_rows[row + 1].prefetch_to_l1(-1))

    def read(self, row: Expr, slot: Expr) -> None:
        done = 0
        if self._kind.block == ROW:
            self._row_scale = _once(self.scale_value(self._scales[row]))
        if self._palettes is not None:
            if self._kind.block == ROW:
                self.mix(0, self._row_scale)
            places = (each.address(0) for each in (self._values[slot], self._codes[row], self._scale_rows[row]))
            paint = f"paint<{self._code}, {self._kind.block}>"
            done = once(T.call_extern("int64", paint, *places, self._palettes, self._width))
        sweep((done, self._width), _decode, self, row, self._values[slot])

    def mix(self, index: Expr, scale: Expr) -> None:
        T.evaluate(T.call_extern("void", f"mix_palette<{self._code}>", self._palettes, index, scale, self._factor))

    def scale_value(self, held: Expr) -> Expr:
        if self._kind.scale is E4M3:
            return T.call_pure_extern("float32", "e4m3_value", held)
        return T.call_pure_extern("float32", "float_from_bits", formulas.scale_bits(self._kind.scale, held))

    def decode(self, row: Expr, d: Expr, count: Expr) -> Expr:
        """Up to 16 values, from column `d` on, which lie in one block."""
        kind = self._kind
        codes = self._codes[row].address(d >> kind.values_per_byte - 1)
        values = T.call_extern(vector_type(torch.float32), f"load_codes<{self._code}>", codes, count)
        if kind.block == ROW:
            values *= self._row_scale
        elif kind.block:
            values *= self.scale_value(self._scales[formulas.scale_index(kind, self._width, row, d)])
        return values * self._factor if kind.has_factor else values


def _reader(spec: Any, a: Any) -> Any:
    return (_PlainRows if spec.stored == PLAIN else _QuantizedRows)(spec, a)


@T.macro
def _number_segments(a: Any, b: Expr) -> None:
    changes = T.alloc_var("int32")
    changes = 0
    for t in T.serial(a.length):
        changes = changes + formulas.starts_segment(a, b, t)
        a.segment[b * a.length + t] = changes


@T.macro
def _report(a: Any, index: Expr, holds: Expr) -> None:
    if a.has_sound != 0:
        a.sound[index] = T.cast(holds, "uint8")


@T.macro
def _hash_token(a: Any, token: Expr, heads: Expr) -> None:
    b = once(T.truncdiv(token, a.length))
    t = once(token - b * a.length)
    _report(a, token, formulas.token_at(a, b, t)[1])
    formulas.join(a, b, t)
    if t == 0 and a.seq_words != 0:
        _number_segments(a, b)
    mix = T.alloc_local((1,), "int64")
    is_cut = T.alloc_local((1,), "int32")
    mix[0] = T.int64(0)
    is_cut[0] = 0
    for back in T.serial(a.order):
        formulas.look_back(a, b, t, back, mix, is_cut)
        if back > 0:
            for each in T.serial(a.heads_per_order):
                head = (back - 1) * a.heads_per_order + each
                a.rows[token * heads + head] = formulas.row_of(a, mix[0], head)


@T.macro
def lookup(spec: LookupSpec, a: Any) -> None:
    tokens = a.batch * a.length
    heads = once((a.order - 1) * a.heads_per_order)
    if a.worker == 0:
        for head in T.serial(heads):
            _report(a, tokens + head, formulas.is_intact(a, head))
    first, end = share(tokens, a.worker, a.workers)
    for token in T.serial(end - first):
        _hash_token(a, first + token, heads)
    if a.table_rows != 0:
        table = _reader(spec, a)
        for index in T.serial((end - first) * heads):
            slot = first * heads + index
            table.prefetch_start(once(a.rows[T.min(slot + _STARTS_AHEAD, end * heads - 1)]))
            table.prefetch(once(a.rows[T.min(slot + _ROWS_AHEAD, end * heads - 1)]))
            table.read(once(a.rows[slot]), slot)


@T.macro
def decode(spec: DecodeSpec, a: Any) -> None:
    stored = _reader(spec, a)
    first, end = share(a.table_rows, a.worker, a.workers)
    for row in T.serial(end - first):
        stored.read(first + row, first + row)
