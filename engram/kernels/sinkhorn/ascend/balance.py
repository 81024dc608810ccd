"""A row step, and the column step after it."""

import functools
from typing import Any

import tilelang.ascend.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.ascend.rows import each_span
from engram.kernels.backends.ascend.tiles import Layout
from engram.kernels.backends.ascend.tracing import each_worker, fixed, trace
from engram.kernels.backends.ascend.vectors import LANES, Sum, each_vector, first_lanes, lanewise, splat
from engram.kernels.shared.ascend import PITCH, Partials
from engram.kernels.sinkhorn import formulas
from engram.kernels.sinkhorn.ascend.batches import Batch
from engram.kernels.sinkhorn.ascend.matrix import LiveRow, MatrixPass
from engram.kernels.sinkhorn.contract import BalanceSpec, ColumnsSpec


def balance_pass(spec: BalanceSpec) -> Any:
    return _Balance.program("sinkhorn_balance", spec)


class _Balance(MatrixPass):
    def __init__(self, spec: BalanceSpec, rows: int) -> None:
        super().__init__(spec, rows)
        self.part_outbox = self.outbox()
        self.scales = self.tile("scales_out", 1, LANES, ring=self.rows_outbox)
        self.column_squares = self.tile("column_squares_out", 1, self.pitch, ring=self.part_outbox)

    def run(self, tensors: Any, scalars: Any, block: Expr, blocks: Expr) -> None:
        with self.allocated():
            self.start(tensors, scalars)
            for part in each_worker(scalars.parts, block, blocks):
                with self.part_outbox.filling():
                    self.column_squares.clear(self.width)
                    for batch in self.each_batch(scalars, part):
                        self._run_batch(batch)
                with self.part_outbox.draining():
                    self.column_squares.send(tensors.partial, part * self.width, self.width, reread=True)

    def _run_batch(self, batch: Batch) -> None:
        with self.rows_inbox.filling():
            for row in self.each_live_row(batch):
                self.fetch_row(row)
        with self.rows_inbox.draining(), self.rows_outbox.filling():
            self.scales.clear(LANES)
            for row in self.each_live_row(batch):
                self.form_row(row)
                self._normalise(row)
        with self.rows_outbox.draining():
            self.scales.send(self.tensors.new_row_scale, *batch, reread=True)

    def _normalise(self, row: LiveRow) -> None:
        with T.SimdVF():
            inverse = splat(1) / (lanewise(T.sqrt, self.x_squares.total(0)) + splat(self.scalars.eps))
            self.scales[0, row.place].store_first(self.scale_of(row) * inverse)
            for column in each_vector(self.width):
                x, squares = self.x[0, column].load() * inverse, self.column_squares[0, column]
                squares.store(Sum(squares.load()).add(x, x).get())


def column_step(spec: ColumnsSpec) -> Any:
    """One core, for each scale needs the mean over all columns. It adds up the parts twice, which spares a store."""
    layout = Layout()
    partials, inbox, outbox = Partials(layout), layout.inbox(), layout.outbox()
    before, after = layout.tile("scales_in", 1, PITCH, ring=inbox), layout.tile("scales_out", 1, PITCH, ring=outbox)
    squares, lanes, total = (layout.tile(name, 1, PITCH) for name in ("squares", "lanes", "total"))
    column_scale = functools.partial(formulas.column_scale, real=spec.real)

    def body(tensors: Any, scalars: Any, block: Expr, blocks: Expr) -> None:
        width = fixed(T.cast(scalars.width, "int32"), "columns", "float32")
        with layout.allocated():
            lanes.clear(LANES)
            for span in each_span(scalars.width, PITCH):
                partials.sum_into(squares, tensors.partial, span, scalars.parts, scalars.width)
                with T.SimdVF():
                    terms = Sum(lanes.load())
                    for column in each_vector(span.width):
                        terms.add(squares[0, column].load().where(first_lanes(span.width - column)), splat(1))
                    lanes.store(terms.get())
                    total.store_first(terms.get().total())
            for span in each_span(scalars.width, PITCH):
                with inbox.filling():
                    before.fetch(tensors.column_scale, *span)
                partials.sum_into(squares, tensors.partial, span, scalars.parts, scalars.width)
                with inbox.draining(), outbox.filling(), T.SimdVF():
                    common, eps = lanewise(formulas.common_factor, total.broadcast(), splat(width)), splat(scalars.eps)
                    for column in each_vector(span.width):
                        arguments = before[0, column].load(), squares[0, column].load(), common, eps
                        after[0, column].store(lanewise(column_scale, *arguments))
                with outbox.draining():
                    after.send(tensors.column_scale, *span, reread=True)
            with outbox.filling(), T.SimdVF():
                after.store_first(splat(1) / lanewise(formulas.common_factor, total.broadcast(), splat(width)))
            with outbox.draining():
                after.send(tensors.column_scale, scalars.width, 1, reread=True)

    return trace("sinkhorn_columns", spec, body)
