"""The pass over `x` and `k` that gives their gradients and the weight's, for the gate and for the mixer."""

from collections.abc import Iterator
from typing import Any

import tilelang.ascend.language as T
import torch

from engram.kernels.backends import Expr
from engram.kernels.backends.ascend.rows import Span, each_span, pitch_for
from engram.kernels.backends.ascend.tiles import Layout, Tile, order
from engram.kernels.backends.ascend.tracing import each_worker, serial, when
from engram.kernels.backends.ascend.vectors import LANES, Sum, Vector, each_vector, lanewise, splat
from engram.kernels.gate import formulas
from engram.kernels.gate.ascend.tiling import Rows, Step, Tiling, Weight, each_step


class KeyPass(Layout):
    """With `keeps_go`, an earlier pass leaves the residual's `go` in `go_kept`. Otherwise this one fetches it."""

    tensors: Any
    scalars: Any
    weight_tensor: Expr
    wants_keys: Expr = True
    wants_weight: Expr = True

    def __init__(self, spec: Rows, tiling: Tiling, residual: bool, keeps_go: bool) -> None:
        super().__init__()
        self.spec, self.tiling = spec, tiling
        self.statistics_inbox, self.key_inbox, self.key_outbox = self.inbox(), self.inbox(), self.outbox()
        self.coefficients = self.tile("coefficients", len(formulas.Coefficients._fields), LANES)
        self.x = self.tile("x_in", tiling.rows, tiling.pitch, spec.dtype, self.key_inbox)
        self.k = self.tile("k_in", tiling.rows, tiling.pitch, spec.kv_dtype, self.key_inbox)
        self.go_kept = self.go_again = None
        if residual and keeps_go:
            self.go_kept = self.tile("go_kept", tiling.rows, pitch_for(spec.hidden_size), spec.dtype)
        elif residual:
            self.go_again = self.tile("go_again", tiling.rows, tiling.pitch, spec.dtype, self.key_inbox)
        # With room for only one, `grad_w` stays: it would have to travel both ways.
        self.w = Weight(self, "w", spec, tiling, torch.float32, self.key_inbox, tiling.kept_weights > 1)
        self.grad_w = Weight(self, "grad_w", spec, tiling, torch.float32, self.key_inbox, tiling.kept_weights > 0)
        self.grad_w_out = None
        if not tiling.kept_weights:
            self.grad_w_out = self.tile("grad_w_out", tiling.streams, tiling.pitch, ring=self.key_outbox)
        self.grad_x = self.tile("grad_x_out", tiling.rows, tiling.pitch, spec.dtype, self.key_outbox)
        self.grad_k = self.tile("grad_k_out", tiling.rows, tiling.pitch, spec.kv_dtype, self.key_outbox)

    def each_worker_step(self, block: Expr, blocks: Expr) -> Iterator[Step]:
        """The whole kernel, but for what it does in a step."""
        spec, workers = self.spec, self.scalars.workers
        with self.allocated():
            # Three inboxes leave no event for `order`, so the weight takes a turn of one of them.
            with self.statistics_inbox.filling():
                self.w.fetch_whole(self.weight_tensor)
            with self.statistics_inbox.draining():
                pass
            for worker in each_worker(workers, block, blocks):
                self.partial_start = worker * (spec.hc_mult * spec.hidden_size)
                self._clear_partial()
                yield from each_step(spec, self.tiling, self.tensors, self.scalars, worker, workers)
                self._send_kept_partial()

    def store_coefficients(self, grad_g: Vector, dot: Vector, rstd_x: Vector, rstd_k: Vector) -> None:
        """One lane for each of the step's rows. Call inside `SimdVF`."""
        width = splat(self.spec.hidden_size)
        z = lanewise(formulas.score, dot, rstd_x, rstd_k, width)
        grad_z = lanewise(formulas.score_gradient, grad_g, z, splat(self.scalars.clamp))
        for index, value in enumerate(lanewise(formulas.coefficients, grad_z, z, rstd_x, rstd_k, width)):
            self.coefficients[index, 0].store(value)

    def write_key_gradients(self, step: Step) -> None:
        if self.grad_w_out:
            with when(step.first_stream == 0):
                order("MTE3", "MTE2")  # this token reads the partial that the last one wrote
        for span in each_span(self.spec.hidden_size, self.tiling.pitch):
            self._fetch_key_inputs(step, span)
            self._write_span(step, span)

    def _fetch_key_inputs(self, step: Step, span: Span) -> None:
        with self.key_inbox.filling():
            for token in step.each_token():
                if self.go_again:
                    step.fetch_rows(self.go_again, "grad_out", token, span)
                with when(token.is_live):
                    step.fetch_rows(self.x, "x", token, span)
                    step.fetch_rows(self.k, "keys", token, span)
                    self.w.fetch_span(self.weight_tensor, step, span)
                    with when(self.wants_weight):
                        self.grad_w.fetch_span(self.tensors.partial, step, span, self.partial_start)

    def _write_span(self, step: Step, span: Span) -> None:
        tensors, scalars, width, streams = self.tensors, self.scalars, self.spec.hidden_size, self.tiling.streams
        go = self.go_kept[0, span.start] if self.go_kept else self.go_again
        with self.key_inbox.draining(), self.key_outbox.filling():
            for token in step.each_token():
                with when(token.is_live), T.SimdVF():
                    for stream in serial(streams, "stream"):
                        self._compute_row(step, span, stream, token.row + stream, go)
                with when(token.is_masked):
                    self.grad_x[token.row, 0].copy_or_clear(go and go[token.row, 0], span.width, streams)
                    self.grad_k[token.row, 0].clear(span.width, streams)
        with self.key_outbox.draining():
            for token in step.each_token():
                in_token, rows = step.first_stream * width + span.start, (span.width, streams, width)
                with when(scalars.want_x != 0):
                    start = token.index * (self.spec.hc_mult * width) + in_token
                    self.grad_x[token.row, 0].send(tensors.grad_x, start, *rows)
                with when(self.wants_keys):
                    start = token.index * scalars.grad_keys_token + in_token
                    self.grad_k[token.row, 0].send(tensors.grad_keys, start, *rows)
                if self.grad_w_out:
                    with when(token.is_live), when(self.wants_weight):
                        self.grad_w_out.send(tensors.partial, self.partial_start + in_token, *rows, reread=True)

    def _compute_row(self, step: Step, span: Span, stream: Expr, row: Expr, go: Tile | None) -> None:
        beta, x_decay, k_decay = (self.coefficients[index, row].broadcast() for index in range(3))
        minus_x_decay, minus_k_decay = -x_decay, -k_decay
        grad_w = self.grad_w.at(step, span)
        for column in each_vector(span.width):
            x, k = self.x[row, column].load(), self.k[row, column].load()
            w = self.w.at(step, span)[stream, column].load()
            beta_x, beta_k = beta * x, beta * k
            grad_x = Sum(go[row, column].load()).add(beta_k, w) if go else Sum(beta_k * w)
            self.grad_x[row, column].store(grad_x.add(minus_x_decay, x).get())
            self.grad_k[row, column].store(Sum(beta_x * w).add(minus_k_decay, k).get())
            total = Sum(grad_w[stream, column].load()).add(beta_x, k).get()
            (self.grad_w_out or grad_w)[stream, column].store(total)

    def _clear_partial(self) -> None:
        width, streams = self.spec.hidden_size, self.tiling.streams
        if not self.grad_w_out:
            self.grad_w.tile.clear(width, self.spec.hc_mult)
            return
        with when(self.wants_weight):
            for group in serial(self.spec.hc_mult // streams, "group"):
                for span in each_span(width, self.tiling.pitch):
                    with self.key_outbox.filling():
                        self.grad_w_out.clear(span.width, streams)
                    with self.key_outbox.draining():
                        start = self.partial_start + group * (streams * width) + span.start
                        self.grad_w_out.send(self.tensors.partial, start, span.width, streams, width, reread=True)

    def _send_kept_partial(self) -> None:
        if self.grad_w_out:
            return
        width = self.spec.hidden_size
        with when(self.wants_weight):
            order("V", "MTE3")
            self.grad_w.tile.send(
                self.tensors.partial, self.partial_start, width, self.spec.hc_mult, width, reread=True
            )
            order("MTE3", "V")
