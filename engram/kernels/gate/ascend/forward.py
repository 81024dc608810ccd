"""The gate: one pass over `x` and `k` for the score, then one over `v` for the output."""

from typing import Any

import tilelang.ascend.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.ascend.rows import Span, each_span, pitch_for
from engram.kernels.backends.ascend.tiles import Tile, first_that_fits
from engram.kernels.backends.ascend.tracing import serial, trace, when
from engram.kernels.backends.ascend.vectors import LANES, Sum, each_vector
from engram.kernels.gate.ascend.score_pass import ScorePass
from engram.kernels.gate.ascend.tiling import STATISTICS, Step, Tiling, Token, Value, each_step, tilings
from engram.kernels.gate.contract import GateForwardSpec


def gate_forward(spec: GateForwardSpec) -> Any:
    return trace("gate_forward", spec, choose_layout(spec).run)


def choose_layout(spec: GateForwardSpec) -> "_Forward":
    return first_that_fits(_Forward(spec, tiling) for tiling in tilings(spec, weights=1))


class _Forward(ScorePass):
    def __init__(self, spec: GateForwardSpec, tiling: Tiling) -> None:
        super().__init__(spec, tiling, spec.weight_dtype)
        self.value_inbox, self.statistics_outbox, self.out_outbox = self.inbox(), self.outbox(), self.outbox()
        self.v = Value(self, spec, tiling, self.value_inbox)
        if spec.residual and tiling.keeps_rows:
            self.x_kept = self.tile("x_kept", tiling.rows, pitch_for(spec.hidden_size), spec.dtype)
        elif spec.residual:
            self.x_again = self.tile("x_again", tiling.rows, tiling.pitch, spec.dtype, self.value_inbox)
        self.statistics = self.tile("statistics", len(STATISTICS), LANES, ring=self.statistics_outbox)
        self.out = self.tile("out_out", tiling.rows, tiling.pitch, spec.dtype, self.out_outbox)

    def run(self, tensors: Any, scalars: Any, block: Expr, blocks: Expr) -> None:
        self.tensors, self.scalars = tensors, scalars
        self.weight_tensors = tensors.weight, tensors.weight_embed
        with self.allocated():
            self.keep_weight()
            for step in each_step(self.spec, self.tiling, tensors, scalars, block, blocks):
                self.sum_rows(step)
                with self.statistics_outbox.filling():
                    self.store_statistics(step, self.statistics, self.gate_statistics)
                    for span in each_span(self.spec.hidden_size, self.tiling.pitch):
                        self._fetch_output_inputs(step, span)
                        self._write_output(step, span)
                self._save_statistics(step)

    def _fetch_output_inputs(self, step: Step, span: Span) -> None:
        with self.value_inbox.filling():
            for token in step.each_token():
                with when(token.is_live):
                    self.v.fetch(step, token, span)
                if self.x_again:
                    step.fetch_rows(self.x_again, "x", token, span)

    def _write_output(self, step: Step, span: Span) -> None:
        scalars, streams = self.scalars, self.tiling.streams
        x = self.x_kept[0, span.start] if self.x_kept else self.x_again
        with self.value_inbox.draining(), self.out_outbox.filling():
            for token in step.each_token():
                with when(token.is_live):
                    self._apply_gate(token, span, x, self.v.receive(step, token, span))
                with when(token.is_masked):
                    self.out[token.row, 0].copy_or_clear(x and x[token.row, 0], span.width, streams)
        with self.out_outbox.draining():
            for token in step.each_token():
                start = token.offset(scalars.out_outer, scalars.out_inner) + step.first_stream * scalars.out_stream
                self.out[token.row, 0].send(
                    self.tensors.out, start + span.start, span.width, streams, scalars.out_stream
                )

    def _apply_gate(self, token: Token, span: Span, x: Tile | None, v: Tile) -> None:
        with T.SimdVF():
            for stream in serial(self.tiling.streams, "stream"):
                row = token.row + stream
                g = self.statistics[0, row].broadcast()
                for column in each_vector(span.width):
                    value = v[0, column].load()
                    self.out[row, column].store(Sum(x[row, column].load()).add(g, value).get() if x else g * value)

    def _save_statistics(self, step: Step) -> None:
        with self.statistics_outbox.draining(), when(self.scalars.save != 0):
            for index, name in enumerate(STATISTICS):
                start = step.first * self.spec.hc_mult + step.first_stream
                self.statistics[index, 0].send(getattr(self.tensors, name), start, step.count * self.tiling.streams)
