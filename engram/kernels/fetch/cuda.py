"""The threads take the values' vectors in turn."""

from typing import Any

import tilelang.cuda.language as T

from engram.kernels.backends.cuda.language import PRELUDE, divide, each, macro, zeros
from engram.kernels.backends.cuda.vectors import Place, Vectors
from engram.kernels.backends.scalars import once
from engram.kernels.fetch.contract import IN_FLIGHT, LANES, PROBLEM, FetchSpec
from engram.kernels.shared.cuda import require
from engram.kernels.shared.warps import THREADS


@macro
def fetch(spec: FetchSpec, aligned: bool, args: Any) -> None:
    with T.Kernel(args.blocks, threads=THREADS, prelude=PRELUDE) as block:
        columns = Vectors(LANES if aligned else 1, True)
        own = once((T.cast(block, "int64") * THREADS + T.get_thread_binding()) * columns.lanes)
        step = once(args.blocks * (THREADS * columns.lanes))
        for turn in T.serial(T.ceildiv(args.total * args.width, step * IN_FLIGHT)):
            starts = [once((turn * IN_FLIGHT + i) * step + own) for i in range(IN_FLIGHT)]
            vectors = [T.alloc_local(columns.lanes, "uint8") for _ in starts]
            is_read = zeros(IN_FLIGHT, "int32")
            for i in each(IN_FLIGHT):
                index, column = divide(starts[i], args.width)
                if index < args.total:
                    row, held = once(args.rows[index]), T.alloc_var("int64", init=T.int64(-1))
                    if args.has_held != 0:
                        held = args.held[index]
                    require(row >= 0 and row < args.table_rows, PROBLEM)
                    if row != held:
                        is_read[i] = 1
                        columns.read(vectors[i], args.table, row * args.width + column)
            for i in each(IN_FLIGHT):
                if is_read[i] != 0:
                    columns.store(Place(args.values, starts[i], 1), vectors[i])
