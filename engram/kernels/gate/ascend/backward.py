"""The gate's gradients: one pass over `go` and `v` for `beta` and `grad_v`, then one over `x` and `k` for the rest."""

from typing import Any

import tilelang.ascend.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.ascend.rows import RowSums, Span, each_span, pitch_for
from engram.kernels.backends.ascend.tiles import Tile, first_that_fits
from engram.kernels.backends.ascend.tracing import serial, trace, when
from engram.kernels.backends.ascend.vectors import LANES, Sum, Vector, each_vector, splat
from engram.kernels.gate.ascend.key_pass import KeyPass
from engram.kernels.gate.ascend.tiling import STATISTICS, Step, Tiling, Token, Value, tilings
from engram.kernels.gate.contract import GateBackwardSpec


def gate_backward(spec: GateBackwardSpec) -> Any:
    return trace("gate_backward", spec, choose_layout(spec).run)


def choose_layout(spec: GateBackwardSpec) -> "_Backward":
    return first_that_fits(_Backward(spec, tiling) for tiling in tilings(spec, weights=2))


class _Backward(KeyPass):
    def __init__(self, spec: GateBackwardSpec, tiling: Tiling) -> None:
        super().__init__(spec, tiling, spec.residual, keeps_go=tiling.keeps_rows)
        self.value_inbox, self.value_outbox = self.inbox(), self.outbox()
        self.statistics = self.tile("statistics", len(STATISTICS), LANES, ring=self.statistics_inbox)
        self.go = self.tile("go_in", tiling.rows, tiling.pitch, spec.dtype, self.value_inbox)
        self.v = Value(self, spec, tiling, self.value_inbox)
        self.sums = RowSums(self, 1, tiling.rows, spec.hidden_size, tiling.pitch)
        self.grad_v = self.tile("grad_v_out", tiling.tokens, tiling.pitch, spec.kv_dtype, self.value_outbox)
        self.grad_v_so_far = None
        if tiling.streams < spec.hc_mult:
            self.grad_v_so_far = self.tile("grad_v_so_far", 1, pitch_for(spec.hidden_size))

    def run(self, tensors: Any, scalars: Any, block: Expr, blocks: Expr) -> None:
        self.tensors, self.scalars, self.weight_tensor = tensors, scalars, tensors.weight
        self.wants_keys, self.wants_weight = scalars.want_keys != 0, scalars.want_weight != 0
        for step in self.each_worker_step(block, blocks):
            self._run_step(step)

    def _run_step(self, step: Step) -> None:
        width, pitch = self.spec.hidden_size, self.tiling.pitch
        with self.statistics_inbox.filling():
            for index, name in enumerate(STATISTICS):
                start = step.first * self.spec.hc_mult + step.first_stream
                self.statistics[index, 0].fetch(getattr(self.tensors, name), start, step.count * self.tiling.streams)
        with self.statistics_inbox.draining():
            self.sums.restart()
            if self.grad_v_so_far:
                with when(step.first_stream == 0):
                    self.grad_v_so_far.clear(width)
            for span in each_span(width, pitch):
                self._fetch_value_inputs(step, span)
                self._write_grad_v(step, span)
            with T.SimdVF():
                self.store_coefficients(self.sums.totals()[0], *(self.statistics[row, 0].load() for row in (1, 2, 3)))
        self.write_key_gradients(step)

    def _fetch_value_inputs(self, step: Step, span: Span) -> None:
        with self.value_inbox.filling():
            for token in step.each_token():
                with when(True if self.go_kept else token.is_live):
                    step.fetch_rows(self.go, "grad_out", token, span, reread=self.go_again is not None)
                with when(token.is_live):
                    self.v.fetch(step, token, span)

    def _write_grad_v(self, step: Step, span: Span) -> None:
        scalars, streams = self.scalars, self.tiling.streams
        with self.value_inbox.draining(), self.value_outbox.filling():
            for token in step.each_token():
                with when(token.is_live):
                    v = self.v.receive(step, token, span)
                    with T.SimdVF():
                        for stream in serial(streams, "stream"):
                            self._add_row(span, token.row + stream, v)
                        self._sum_over_streams(token, span)
                with when(token.is_masked):
                    self.grad_v[token.place, 0].clear(span.width)
                    if self.go_kept:
                        self.go_kept[token.row, span.start].copy_from(self.go[token.row, 0], span.width, streams)
        is_last_group = step.first_stream + streams == self.spec.hc_mult
        with self.value_outbox.draining(), when(scalars.want_value != 0), when(is_last_group):
            step.send_grad_value(self.grad_v, span)

    def _add_row(self, span: Span, row: Expr, v: Tile) -> None:
        def factors(column: Expr) -> list[tuple[Vector, Vector]]:
            go = self.go[row, column].load(copy_to=self.go_kept and self.go_kept[row, span.start + column])
            return [(go, v[0, column].load())]

        self.sums.add(row, span, factors)

    def _sum_over_streams(self, token: Token, span: Span) -> None:
        gates = [self.statistics[0, token.row + stream].broadcast() for stream in range(self.tiling.streams)]
        zero = splat(0)
        for column in each_vector(span.width):
            so_far = self.grad_v_so_far and self.grad_v_so_far[0, span.start + column]
            total = Sum(so_far.load() if so_far else zero)
            for stream, g in enumerate(gates):
                total.add(g, self.go[token.row + stream, column].load())
            self.grad_v[token.place, column].store(total.get())
            if so_far:
                so_far.store(total.get())
