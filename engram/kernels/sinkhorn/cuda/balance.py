"""A row step, and the column step after it."""

from typing import Any

import tilelang.cuda.language as T

from engram.kernels.backends.cuda.language import fma, hold, macro
from engram.kernels.backends.cuda.limits import WARP
from engram.kernels.shared.cuda import REDUCE_SLICES, sum_partials
from engram.kernels.sinkhorn import formulas
from engram.kernels.sinkhorn.contract import BalanceSpec, ColumnsSpec
from engram.kernels.sinkhorn.cuda.part import THREADS, WARPS, Part


@macro
def balance_pass(spec: BalanceSpec, aligned: bool, args: Any) -> None:
    with T.Kernel(args.blocks, threads=THREADS) as block:
        part = Part(spec, args, block)
        columns, carry = part.load(args.column_scale, 0), hold(args.column_scale[spec.width])
        squares = T.alloc_local(part.cells, "float32")
        for i in part.each_cell():
            squares[i] = 0.0
        for batch in part.batches():
            start = hold(part.begin + batch * THREADS)
            part.results[part.thread] = 0.0
            part.read_scales(start)
            for turn in part.turns(start):
                place = hold(turn * WARPS + part.warp)
                if part.scales[place] != 0:
                    scale = hold(part.scales[place] * carry)
                    x = part.form_row(start + place, place, columns, scale)
                    inverse = hold(1 / (T.sqrt(part.sum_of_squares(x)) + args.eps))
                    for i in part.each_cell():
                        squares[i] = fma(x[i] * inverse, x[i] * inverse, squares[i])
                    if part.lane == 0:
                        part.results[place] = scale * inverse
            T.sync_threads()
            if start + part.thread < part.end:
                args.new_row_scale[start + part.thread] = part.results[part.thread]
        for i in part.each_cell():
            total = part.sum_over_warps(squares[i])
            if part.warp == 0 and part.has(i):
                args.partial[T.cast(block, "int64") * spec.width + part.column(i)] = total


@macro
def column_step(spec: ColumnsSpec, aligned: bool, args: Any) -> None:
    """One block, for each scale needs the mean over all columns."""
    with T.Kernel(args.blocks, threads=WARP * REDUCE_SLICES):
        lane, is_first_warp = T.get_thread_binding() % WARP, T.get_thread_binding() < WARP
        total = T.alloc_var("float32", init=0.0)
        for cell in T.serial(T.ceildiv(args.width, WARP)):
            column = hold(cell * WARP + lane)
            squares = sum_partials(args.partial, args.parts, args.width, column, column < args.width)
            if is_first_warp and column < args.width:
                args.partial[column] = squares
                total += squares
            T.sync_threads()
        if is_first_warp:
            common = hold(formulas.common_factor(hold(T.warp_reduce_sum(total)), args.width))
            for cell in T.serial(T.ceildiv(args.width - lane, WARP)):
                column = hold(cell * WARP + lane)
                before, kept = args.column_scale[column], args.partial[column]
                args.column_scale[column] = formulas.column_scale(before, kept, common, args.eps, spec.real)
            if lane == 0:
                args.column_scale[args.width] = 1 / common
