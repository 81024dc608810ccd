"""The last row step, and the table's update."""

from typing import Any

import tilelang.cuda.language as T

from engram.kernels.backends.cuda.language import fma, hold, macro
from engram.kernels.shared.cuda_rounding import round_randomly, row_key
from engram.kernels.sinkhorn import formulas
from engram.kernels.sinkhorn.contract import DescendSpec
from engram.kernels.sinkhorn.cuda.part import THREADS, WARPS, Part


@macro
def descend_pass(spec: DescendSpec, aligned: bool, args: Any) -> None:
    with T.Kernel(args.blocks, threads=THREADS) as block:
        part = Part(spec, args, block)
        columns, carry = part.load(args.column_scale, 0), hold(args.column_scale[spec.width])
        size, step = T.alloc_var("float32", init=args.step_size), hold(args.step[0])
        if args.has_lr_factor != 0:
            size *= args.lr_factor[0]
        for batch in part.batches():
            start = hold(part.begin + batch * THREADS)
            part.read_scales(start)
            for turn in part.turns(start):
                place = hold(turn * WARPS + part.warp)
                if part.scales[place] != 0:
                    row = hold(start + place)
                    w = part.load(args.table, row)
                    x = part.form_row(row, place, columns, hold(part.scales[place] * carry))
                    factor = hold(formulas.step_factor(size, args.row_step, part.sum_of_squares(x), args.eps))
                    key = row_key(step, args.first_row + row) if spec.rounds else None
                    for i in part.each_cell():
                        w[i] = fma(factor, x[i], w[i])
                        if spec.rounds:
                            w[i] = round_randomly(w[i], key, part.column(i), spec.table_dtype)
                        if part.has(i):
                            args.table[row * spec.width + part.column(i)] = T.cast(w[i], args.table.dtype)
            T.sync_threads()
