"""The gradients that need whole rows' sums: the rest of `grad_v`, and then the gate's pass over `x` and `k`."""

from functools import partial
from typing import Any

import tilelang.ascend.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.ascend.rows import RowSums, Span, each_span
from engram.kernels.backends.ascend.tiles import first_that_fits
from engram.kernels.backends.ascend.tracing import divide_up, fixed, serial, trace, when
from engram.kernels.backends.ascend.vectors import LANES, Sum, Vector, each_vector, lanewise, splat
from engram.kernels.gate.ascend.key_pass import KeyPass
from engram.kernels.gate.ascend.tiling import Step, Tiling, Token, tilings
from engram.kernels.mixer import formulas
from engram.kernels.mixer.contract import STATISTICS, ScoreBackwardSpec


def mixer_score_backward(spec: ScoreBackwardSpec) -> Any:
    return trace("mixer_score_backward", spec, choose_layout(spec).run)


def choose_layout(spec: ScoreBackwardSpec) -> "_ScoreBackward":
    return first_that_fits(_ScoreBackward(spec, tiling) for tiling in tilings(spec, weights=2))


class _ScoreBackward(KeyPass):
    def __init__(self, spec: ScoreBackwardSpec, tiling: Tiling) -> None:
        super().__init__(spec, tiling, spec.residual, keeps_go=False)
        self.tiles, self.value_inbox, self.value_outbox = spec.tiles, self.inbox(), self.outbox()
        self.statistics = self.tile("statistics_in", len(STATISTICS), LANES, ring=self.statistics_inbox)
        self.c = self.tile("c_in", 1, LANES, ring=self.statistics_inbox)
        pitch = divide_up(spec.tiles, LANES) * LANES
        self.shares = [self.tile(name, tiling.rows, pitch, ring=self.statistics_inbox) for name in ("go_v_in", "dc_in")]
        self.sums = RowSums(self, len(self.shares), tiling.rows, spec.tiles, pitch)
        self.row_decays = self.tile("row_decays", 1, LANES)
        self.decays = self.tile("decays", 1, LANES)  # a lane for each token: the sum over its streams so far
        self.v = self.tile("v_in", tiling.tokens, tiling.pitch, spec.kv_dtype, self.value_inbox)
        self.part = self.tile("part_in", tiling.tokens, tiling.pitch, ring=self.value_inbox)
        self.grad_v = self.tile("grad_v_out", tiling.tokens, tiling.pitch, spec.kv_dtype, self.value_outbox)

    def run(self, tensors: Any, scalars: Any, block: Expr, blocks: Expr) -> None:
        self.tensors, self.scalars, self.weight_tensor = tensors, scalars, tensors.fused
        sequences = fixed(T.truncdiv(scalars.tokens, scalars.inner_tokens), "sequences")
        self.tokens_with_history = scalars.tokens + sequences * scalars.past
        for step in self.each_worker_step(block, blocks):
            self._fetch_scalars(step)
            with self.statistics_inbox.draining():
                self._compute_scalars(step)
            self._add_to_decays(step)
            with when(step.first_stream + self.tiling.streams == self.spec.hc_mult):
                for span in each_span(self.spec.hidden_size, self.tiling.pitch):
                    self._write_grad_v(step, span)
            self.write_key_gradients(step)

    def _index_with_history(self, token: Token) -> Expr:
        return token.index + (token.outer + 1) * self.scalars.past

    def _fetch_scalars(self, step: Step) -> None:
        tensors, hc_mult, streams, tiles = self.tensors, self.spec.hc_mult, self.tiling.streams, self.tiles
        rows = step.first * hc_mult + step.first_stream, step.count * streams
        with self.statistics_inbox.filling():
            self.statistics.fetch(tensors.statistics, *rows, len(STATISTICS), self.scalars.tokens * hc_mult)
            self.c.fetch(tensors.scale, *rows)
            for token in step.each_token():
                for plane, shares in enumerate(self.shares):
                    index = plane * self.tokens_with_history + self._index_with_history(token)
                    start = (index * hc_mult + step.first_stream) * tiles
                    shares[token.row, 0].fetch(tensors.sums, start, tiles, streams, tiles)

    def _compute_scalars(self, step: Step) -> None:
        with T.SimdVF():
            for row in serial(step.count * self.tiling.streams, "row"):
                self.sums.add(row, Span(0, self.tiles), partial(self._shares_of, row))
        with T.SimdVF():
            go_dot_v, grad_c = self.sums.totals()
            dot, rstd_x, rstd_k, r = (self.statistics[row, 0].load() for row in range(len(STATISTICS)))
            grad_g = lanewise(formulas.gate_gradient, go_dot_v, grad_c, r, splat(self.scalars.conv_eps))
            self.store_coefficients(grad_g, dot, rstd_x, rstd_k)
            self.row_decays.store(lanewise(formulas.value_decay, grad_c, self.c.load()))

    def _shares_of(self, row: Expr, column: Expr) -> list[tuple[Vector, Vector]]:
        return [(shares[row, column].load(), splat(1)) for shares in self.shares]

    def _add_to_decays(self, step: Step) -> None:
        with when(step.first_stream == 0):
            self.decays.clear(LANES)
        for token in step.each_token():
            with T.SimdVF():
                total = self.decays[0, token.place].broadcast()
                for stream in range(self.tiling.streams):
                    total += self.row_decays[0, token.row + stream].broadcast()
                self.decays[0, token.place].store_first(total)

    def _write_grad_v(self, step: Step, span: Span) -> None:
        width = self.spec.hidden_size
        with self.value_inbox.filling():
            for token in step.each_token():
                with when(token.is_live):
                    step.fetch_value(self.v, token, span)
                    start = self._index_with_history(token) * width + span.start
                    self.part[token.place, 0].fetch(self.tensors.grad_value_part, start, span.width)
        with self.value_inbox.draining(), self.value_outbox.filling():
            for token in step.each_token():
                with when(token.is_live), T.SimdVF():
                    factor = self.decays[0, token.place].broadcast() * splat(-1 / width)
                    for column in each_vector(span.width):
                        part, v = self.part[token.place, column].load(), self.v[token.place, column].load()
                        self.grad_v[token.place, column].store(Sum(part).add(factor, v).get())
                with when(token.is_masked):
                    self.grad_v[token.place, 0].clear(span.width)
        with self.value_outbox.draining():
            step.send_grad_value(self.grad_v, span)
