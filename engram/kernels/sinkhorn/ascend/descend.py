"""The last row step, and the table's update."""

from typing import Any

import tilelang.ascend.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.ascend.tracing import Variable, each_worker, fixed, when
from engram.kernels.backends.ascend.vectors import Sum, each_vector, lanewise, splat
from engram.kernels.shared.ascend_rounding import round_randomly, row_key
from engram.kernels.sinkhorn import formulas
from engram.kernels.sinkhorn.ascend.batches import Batch
from engram.kernels.sinkhorn.ascend.matrix import LiveRow, MatrixPass
from engram.kernels.sinkhorn.contract import DescendSpec


def descend_pass(spec: DescendSpec) -> Any:
    return _Descend.program("sinkhorn_descend", spec)


class _Descend(MatrixPass):
    def __init__(self, spec: DescendSpec, rows: int) -> None:
        super().__init__(spec, rows)
        self.spec = spec
        self.table = self.tile("table_in", rows, self.pitch, spec.table_dtype, self.rows_inbox)
        self.table_out = self.tile("table_out", rows, self.pitch, spec.table_dtype, self.rows_outbox)

    def run(self, tensors: Any, scalars: Any, block: Expr, blocks: Expr) -> None:
        step_size = Variable(scalars.step_size, "step_size", "float32")
        with when(scalars.has_lr_factor != 0):
            step_size.set(scalars.step_size * tensors.lr_factor[0])
        self.step_size = step_size.get()
        self.row_step = fixed(T.cast(scalars.row_step, "int32"), "normalises", "float32")
        with self.allocated():
            self.start(tensors, scalars)
            for part in each_worker(scalars.parts, block, blocks):
                for batch in self.each_batch(scalars, part):
                    self._run_batch(batch)

    def _run_batch(self, batch: Batch) -> None:
        table = self.tensors.table
        with self.rows_inbox.filling():
            for row in self.each_live_row(batch):
                self.fetch_row(row)
                self.table[row.place, 0].fetch(table, row.number * self.width, self.width)
        with self.rows_inbox.draining(), self.rows_outbox.filling():
            for row in self.each_live_row(batch):
                self.form_row(row)
                self._move(row)
        with self.rows_outbox.draining():
            for row in self.each_live_row(batch):
                self.table_out[row.place, 0].send(table, row.number * self.width, self.width)

    def _move(self, row: LiveRow) -> None:
        spec, scalars = self.spec, self.scalars
        key = row_key(self.tensors.step[0], scalars.first_row + row.number) if spec.rounds else None
        with T.SimdVF():
            terms = splat(self.step_size), splat(self.row_step), self.x_squares.total(0), splat(scalars.eps)
            factor = lanewise(formulas.step_factor, *terms)
            for column in each_vector(self.width):
                w = Sum(self.table[row.place, column].load()).add(factor, self.x[0, column].load()).get()
                self.table_out[row.place, column].store(
                    round_randomly(w, key, column, spec.table_dtype) if spec.rounds else w
                )
