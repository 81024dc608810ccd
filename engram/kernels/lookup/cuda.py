"""A block hashes a run of slots, one on each thread, and then all its threads copy those rows."""

from collections.abc import Callable
from typing import Any

import tilelang.cuda.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.cuda.language import PRELUDE, Buffer, divide, each, hold, limit_registers, macro, zeros
from engram.kernels.backends.cuda.vectors import Place, Vectors
from engram.kernels.lookup import formulas
from engram.kernels.lookup.blocks import IN_FLIGHT, LANES, REGISTERS, THREADS
from engram.kernels.lookup.contract import PROBLEM, DecodeSpec, LookupSpec
from engram.kernels.lookup.formats import E2M1, E4M3, FORMATS, PLAIN, Format


class _Units:
    """`Vectors` of one unit. A warp may span several rows here, which unaligned vectors don't allow."""

    lanes = 1

    @macro
    def load(self, place: Place) -> list[Buffer]:
        unit = zeros(1, place.tensor.dtype)
        if place.count > 0:
            unit[0] = place.tensor[place.start]
        return [unit]

    @macro
    def store(self, place: Place, unit: Buffer) -> None:
        if place.count > 0:
            place.tensor[place.start] = T.cast(unit[0], place.tensor.dtype)


class _PlainRows:
    """A format's reader: `fetch` starts a vector's loads, and `decode` gives its values."""

    def __init__(self, args: Any, aligned: bool) -> None:
        self.args = args
        self.vectors: Any = Vectors(LANES, True) if aligned else _Units()

    def fetch(self, row: Expr, column: Expr, count: Expr) -> Any:
        return self.vectors.load(Place(self.args.table, row * self.args.width + column, count))[0]

    def decode(self, fetched: Any) -> Buffer:
        return fetched


def _from_bits(bits: Expr) -> Expr:
    return T.call_pure_extern("float32", "__uint_as_float", bits)


def _small_float(code: Expr, exponent_bits: int, fraction_bits: int) -> Expr:
    """Its bits, moved to their places in an fp32, lack only the bias. sm_80 has no instruction for E4M3 or E2M1."""
    sign = exponent_bits + fraction_bits
    bits = (code & (1 << sign) - 1) << 23 - fraction_bits | (code & 1 << sign) << 31 - sign
    return _from_bits(bits) * _from_bits(T.uint32(255 - (1 << exponent_bits - 1) << 23))


def _e4m3(byte: Expr) -> Expr:
    code = T.cast(byte, "uint32")
    return T.if_then_else((code & 0x7F) == 0x7F, _from_bits(T.uint32(0x7FC00000)), _small_float(code, 4, 3))


class _QuantizedRows(_PlainRows):
    def __init__(self, args: Any, aligned: bool, kind: Format) -> None:
        super().__init__(args, aligned)
        self.kind = kind
        self.bytes = Vectors(LANES // kind.values_per_byte, True) if aligned else self.vectors

    @macro
    def fetch(self, row: Expr, column: Expr, count: Expr) -> Any:
        args, kind = self.args, self.kind
        codes = self.bytes.load(Place(args.table, (row * args.width + column) >> kind.values_per_byte - 1, count))[0]
        scale = zeros(1, args.scales.dtype)
        if kind.block:  # noqa: SIM102 (this one is decided at build time)
            if count > 0:
                scale[0] = args.scales[formulas.scale_index(kind, args.width, row, column)]
        return codes, scale, column

    @macro
    def decode(self, fetched: Any) -> Buffer:
        values = T.alloc_local(self.vectors.lanes, "float32")
        scale = hold(self._scale(fetched[1][0]))
        factor = hold(self.args.factor[0] if self.kind.has_factor else T.float32(1))
        for i in T.unroll(self.vectors.lanes):
            values[i] = self._code(fetched[0], i, fetched[2]) * scale * factor
        return values

    def _scale(self, held: Expr) -> Expr:
        if not self.kind.block:
            return T.float32(1)
        return _e4m3(held) if self.kind.scale is E4M3 else _from_bits(formulas.scale_bits(self.kind.scale, held))

    def _code(self, codes: Buffer, i: Expr, column: Expr) -> Expr:
        if self.kind.code is E2M1:
            half = T.cast(column if self.vectors.lanes == 1 else i, "uint32") & 1
            return _small_float(T.cast(codes[i // 2], "uint32") >> 4 * half, 2, 1)
        if self.kind.code is E4M3:
            return _e4m3(codes[i])
        # The low bits of 2^23 count in ones. Conversions from integers have a lower throughput.
        return _from_bits(T.cast(codes[i], "uint32") ^ T.uint32(0x4B000080)) - _from_bits(T.uint32(0x4B000080))


def _reader(spec: Any, args: Any, aligned: bool) -> _PlainRows:
    return _PlainRows(args, aligned) if spec.stored == PLAIN else _QuantizedRows(args, aligned, FORMATS[spec.stored])


@macro
def _copy_rows(args: Any, reader: _PlainRows, first_slot: Expr, slots: Expr, row_at: Callable[[Expr], Expr]) -> None:
    """`row_at(i)` is the table's row for `first_slot + i`. Within a block, 32 bits count everything."""
    lanes = reader.vectors.lanes
    per_row = hold(T.cast(T.truncdiv(args.width, lanes), "int32"))
    total = hold(T.cast(slots, "int32") * per_row)
    for turn in T.serial(T.ceildiv(total, THREADS * IN_FLIGHT)):
        fetched: list[tuple[Place, Any]] = []
        for i in each(IN_FLIGHT):
            vector = hold((turn * IN_FLIGHT + i) * THREADS + T.get_thread_binding())
            slot, within = divide(hold(T.min(vector, total - 1)), per_row)
            target = Place(args.values, first_slot * args.width + T.cast(vector, "int64") * lanes, total - vector)
            fetched.append((target, reader.fetch(row_at(slot), T.cast(within * lanes, "int64"), target.count)))
        for i in each(IN_FLIGHT):
            reader.vectors.store(fetched[i][0], reader.decode(fetched[i][1]))


@macro
def _report(args: Any, index: Expr, holds: Expr) -> None:
    if args.has_sound != 0:
        args.sound[index] = T.cast(holds, "uint8")
    elif not holds:
        # TileLang's own assert vanishes when the kernel is built on a machine without a GPU.
        T.evaluate(T.call_extern("void", "__assert_fail", PROBLEM, "engram", 0, "lookup"))


@macro
def _hash_slot(args: Any, slot: Expr, heads: Expr) -> Expr:
    token, head = divide(slot, heads)
    b, t = divide(token, args.length)
    if head == 0:
        _report(args, token, formulas.token_at(args, b, t)[1])
        formulas.join(args, b, t)
    if token == 0:
        _report(args, args.batch * args.length + head, formulas.is_intact(args, head))
    mix, is_cut = zeros(1, "int64"), zeros(1, "int32")
    for back in T.serial(T.truncdiv(head, args.heads_per_order) + 2):
        formulas.look_back(args, b, t, back, mix, is_cut)
    return hold(formulas.row_of(args, mix[0], head))


@macro
def _number_segments(args: Any, b: Expr, counts: Buffer) -> None:
    """Each thread counts the changes in a run of tokens, learns how many came before, and goes through it again."""
    thread = T.get_thread_binding()
    run = hold(T.ceildiv(args.length, THREADS))
    size = hold(T.max(T.min(run, args.length - thread * run), 0))
    changes = T.alloc_var("int32", init=0)
    for i in T.serial(size):
        changes += formulas.starts_segment(args, b, thread * run + i)
    counts[thread] = T.cast(changes, "int64")
    T.sync_threads()
    changes = 0
    if size > 0:
        for earlier in T.unroll(thread, unroll_factor=8):
            changes += T.cast(counts[earlier], "int32")
    for i in T.serial(size):
        changes += formulas.starts_segment(args, b, thread * run + i)
        args.segment[b * args.length + thread * run + i] = changes


def _share(slots: Expr, block: Expr, blocks: Expr) -> tuple[Expr, Expr]:
    """A block's first slot, and how many it has."""
    least, left_over = divide(slots, blocks)
    return hold(block * least + T.min(block, left_over)), hold(least + T.cast(block < left_over, "int64"))


@macro
def lookup(spec: LookupSpec, aligned: bool, args: Any) -> None:
    with T.Kernel(args.blocks, threads=THREADS, prelude=PRELUDE) as block:
        limit_registers(THREADS, REGISTERS)
        shared = T.alloc_shared(THREADS, "int64")
        thread = T.get_thread_binding()
        # The blocks that number segments take longest, so they start first.
        numbering = hold(T.if_then_else(args.seq_words != 0, args.batch, T.int64(0)))
        if block < numbering:
            _number_segments(args, T.cast(block, "int64"), shared)
        else:
            heads = hold((args.order - 1) * args.heads_per_order)
            first, slots = _share(args.batch * args.length * heads, block - numbering, args.blocks - numbering)
            if thread < slots:
                row = _hash_slot(args, hold(first + thread), heads)
                args.rows[first + thread] = row
                shared[thread] = row
            if args.table_rows != 0:
                T.sync_threads()
                _copy_rows(args, _reader(spec, args, aligned), first, slots, lambda i: shared[i])


@macro
def decode(spec: DecodeSpec, aligned: bool, args: Any) -> None:
    with T.Kernel(args.blocks, threads=THREADS, prelude=PRELUDE) as block:
        limit_registers(THREADS, REGISTERS)
        first, slots = _share(args.table_rows, T.cast(block, "int64"), T.cast(args.blocks, "int64"))
        _copy_rows(args, _reader(spec, args, aligned), first, slots, lambda i: first + i)
