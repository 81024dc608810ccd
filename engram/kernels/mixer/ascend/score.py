"""Each token's scalars: the gate's pass over `x` and `k`, and one over `v` for its mean square."""

from functools import partial
from typing import Any

import tilelang.ascend.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.ascend.rows import RowSums, Span, each_span
from engram.kernels.backends.ascend.tiles import first_that_fits
from engram.kernels.backends.ascend.tracing import serial, trace, when
from engram.kernels.backends.ascend.vectors import LANES, Vector, each_vector, lanewise, splat
from engram.kernels.gate.ascend.score_pass import ScorePass
from engram.kernels.gate.ascend.tiling import Step, Tiling, each_step, tilings
from engram.kernels.mixer import formulas
from engram.kernels.mixer.ascend.weights import Weights
from engram.kernels.mixer.contract import STATISTICS, ScoreSpec
from engram.kernels.shared.ascend import PITCH, each_weight_span, fuse


def mixer_score(spec: ScoreSpec) -> Any:
    return trace("mixer_score", spec, choose_layout(spec).run)


def choose_layout(spec: ScoreSpec) -> "_Score":
    return first_that_fits(_Score(spec, tiling) for tiling in tilings(spec, weights=1))


class _Score(ScorePass):
    def __init__(self, spec: ScoreSpec, tiling: Tiling) -> None:
        super().__init__(spec, tiling, spec.weight_dtype)
        self.kernel_size = spec.kernel_size
        self.value_inbox, self.statistics_outbox, self.products_outbox = self.inbox(), self.outbox(), self.outbox()
        self.v = self.tile("v_in", tiling.tokens, tiling.pitch, spec.kv_dtype, self.value_inbox)
        self.value_sums = RowSums(self, 1, tiling.tokens, spec.hidden_size, tiling.pitch)
        self.value_squares = self.tile("value_squares", 1, LANES)  # a token's sum, in the lane of each of its rows
        self.statistics = self.tile("statistics_out", 2 + len(STATISTICS), LANES, ring=self.statistics_outbox)
        self.factors = Weights(self, spec)
        self.fused = self.tile("fused_out", 1, PITCH, ring=self.products_outbox)
        self.taps = self.tile("taps_out", spec.kernel_size, PITCH, ring=self.products_outbox)

    def run(self, tensors: Any, scalars: Any, block: Expr, blocks: Expr) -> None:
        self.tensors, self.scalars = tensors, scalars
        self.weight_tensors = tensors.weight_hidden, tensors.weight_embed
        size = self.spec.hc_mult * self.spec.hidden_size
        with self.allocated():
            for span in each_weight_span(size, block, blocks):
                self._multiply_weights(span, size)
            self.keep_weight()
            for step in each_step(self.spec, self.tiling, tensors, scalars, block, blocks):
                with when(step.first_stream == 0):
                    self._sum_value_squares(step)
                self.sum_rows(step)
                with self.statistics_outbox.filling():
                    self.store_statistics(step, self.statistics, self._statistics)
                self._save_statistics(step)

    def _multiply_weights(self, span: Span, size: int) -> None:
        self.factors.fetch(self.tensors, span)
        with self.factors.inbox.draining(), self.products_outbox.filling():
            self.factors.receive(span)
            with T.SimdVF():
                shift, tap_offsets = splat(self.scalars.shift), self.factors.tap_offsets()
                for column in each_vector(span.width):
                    hidden, embed, norm = self.factors.load(column)
                    self.fused[0, column].store(fuse(hidden, embed, shift))
                    norm += shift
                    for tap, offsets in enumerate(tap_offsets):
                        self.taps[tap, column].store(self.factors.load_tap(column, offsets) * norm)
        with self.products_outbox.draining():
            self.fused.send(self.tensors.fused, *span)
            self.taps.send(self.tensors.taps, *span, self.kernel_size, size, reread=True)

    def _sum_value_squares(self, step: Step) -> None:
        self.value_sums.restart()
        for span in each_span(self.spec.hidden_size, self.tiling.pitch):
            with self.value_inbox.filling():
                for token in step.each_token():
                    with when(token.is_live):
                        step.fetch_value(self.v, token, span)
            with self.value_inbox.draining():
                for token in step.each_token():
                    with when(token.is_live), T.SimdVF():
                        self.value_sums.add(token.place, span, partial(self._square, token.place))
        with T.SimdVF():
            for place in serial(step.count, "place"):
                total = self.value_sums.total(place)
                for stream in serial(self.tiling.streams, "stream"):
                    self.value_squares[0, place * self.tiling.streams + stream].store_first(total)

    def _square(self, place: Expr, column: Expr) -> list[tuple[Vector, Vector]]:
        v = self.v[place, column].load()
        return [(v, v)]

    def _statistics(self) -> list[Vector]:
        g, *of_the_gate = self.gate_statistics()
        width, conv_eps = splat(self.spec.hidden_size), splat(self.scalars.conv_eps)
        r = lanewise(formulas.gated_inverse_rms, g, self.value_squares.load(), width, conv_eps)
        return [g, g * r, *of_the_gate, r]

    def _save_statistics(self, step: Step) -> None:
        tensors, plane = self.tensors, self.scalars.tokens * self.spec.hc_mult
        rows = step.first * self.spec.hc_mult + step.first_stream, step.count * self.tiling.streams
        with self.statistics_outbox.draining():
            self.statistics[0, 0].send(tensors.gate, *rows)
            self.statistics[1, 0].send(tensors.scale, *rows)
            self.statistics[2, 0].send(tensors.statistics, *rows, len(STATISTICS), plane)
