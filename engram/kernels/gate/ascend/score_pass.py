"""The pass over `x` and `k` that gives each row its gate. The gate's forward kernel and the mixer's both make it."""

from collections.abc import Callable
from typing import Any

import tilelang.ascend.language as T
import torch

from engram.kernels.backends import Expr
from engram.kernels.backends.ascend.rows import RowSums, Span, each_span
from engram.kernels.backends.ascend.tiles import Layout, Tile, order
from engram.kernels.backends.ascend.tracing import serial, when
from engram.kernels.backends.ascend.vectors import Vector, each_vector, lanewise, splat
from engram.kernels.gate import formulas
from engram.kernels.gate.ascend.tiling import Rows, Step, Tiling, Weight
from engram.kernels.shared.ascend import fuse


class ScorePass(Layout):
    """With a `weight_dtype` it multiplies the two `weight_tensors`. Without, the first is their product."""

    tensors: Any
    scalars: Any
    weight_tensors: tuple[Expr, Expr]
    # Where a later pass finds `x`, if it needs it.
    x_kept: Tile | None = None
    x_again: Tile | None = None

    def __init__(self, spec: Rows, tiling: Tiling, weight_dtype: torch.dtype | None) -> None:
        super().__init__()
        self.spec, self.tiling, self._weight_dtype = spec, tiling, weight_dtype
        self.score_inbox = self.inbox()
        self.x = self.tile("x_in", tiling.rows, tiling.pitch, spec.dtype, self.score_inbox)
        self.k = self.tile("k_in", tiling.rows, tiling.pitch, spec.kv_dtype, self.score_inbox)
        if weight_dtype and not tiling.kept_weights:
            names, dtype = ["w_hidden", "w_embed"], weight_dtype
        else:
            names, dtype = ["w"], torch.float32
        self.weights = [
            Weight(self, name, spec, tiling, dtype, self.score_inbox, tiling.kept_weights > 0) for name in names
        ]
        self.sums = RowSums(self, 3, tiling.rows, spec.hidden_size, tiling.pitch)

    def keep_weight(self) -> None:
        if self.tiling.kept_weights and self._weight_dtype:
            self._fuse_weights(self._weight_dtype)
        elif self.tiling.kept_weights:
            self.weights[0].fetch_whole(self.weight_tensors[0])
            order("MTE2", "V")

    def sum_rows(self, step: Step) -> None:
        self.sums.restart()
        for span in each_span(self.spec.hidden_size, self.tiling.pitch):
            self._fetch_score_inputs(step, span)
            self._add_to_sums(step, span)

    def gate_statistics(self) -> list[Vector]:
        """`g`, `dot`, `rstd_x` and `rstd_k`, with a lane for each of the step's rows. Call inside `SimdVF`."""
        width, eps = splat(self.spec.hidden_size), splat(self.scalars.eps)
        dot, squares_x, squares_k = self.sums.totals()
        rstd_x = lanewise(formulas.inverse_rms, squares_x, width, eps)
        rstd_k = lanewise(formulas.inverse_rms, squares_k, width, eps)
        z = lanewise(formulas.score, dot, rstd_x, rstd_k, width)
        return [lanewise(formulas.gate, z, splat(self.scalars.clamp)), dot, rstd_x, rstd_k]

    def store_statistics(self, step: Step, tile: Tile, compute: Callable[[], list[Vector]]) -> None:
        """Fill each row of `tile` with one of the results of `compute`, and zeros for masked tokens."""
        with T.SimdVF():
            for index, statistic in enumerate(compute()):
                tile[index, 0].store(statistic)
        for token in step.each_token():
            with when(token.is_masked), T.SimdVF():
                zero = splat(0)
                for stream in serial(self.tiling.streams, "stream"):
                    for index in range(tile.storage.rows):
                        tile[index, token.row + stream].store_first(zero)

    def _fuse_weights(self, dtype: torch.dtype) -> None:
        """Form the kept weight. Its factors come through the tiles of `x` and `k`, which are still idle."""
        width, streams, fused = self.spec.hidden_size, self.tiling.streams, self.weights[0].tile
        hidden, embed = self.x.viewed_as(dtype), self.k.viewed_as(dtype)
        for group in serial(self.spec.hc_mult // streams, "group"):
            for span in each_span(width, min(hidden.storage.pitch, embed.storage.pitch)):
                with self.score_inbox.filling():
                    rows = group * (streams * width) + span.start, span.width, streams, width
                    hidden.fetch(self.weight_tensors[0], *rows, reread=True)
                    embed.fetch(self.weight_tensors[1], *rows, reread=True)
                with self.score_inbox.draining(), T.SimdVF():
                    shift = splat(self.scalars.shift)
                    for row in serial(streams, "row"):
                        for column in each_vector(span.width):
                            w = fuse(hidden[row, column].load(), embed[row, column].load(), shift)
                            fused[group * streams + row, span.start + column].store(w)

    def _fetch_score_inputs(self, step: Step, span: Span) -> None:
        with self.score_inbox.filling():
            for token in step.each_token():
                with when(True if self.x_kept else token.is_live):
                    step.fetch_rows(self.x, "x", token, span, reread=self.x_again is not None)
                with when(token.is_live):
                    step.fetch_rows(self.k, "keys", token, span)
                    for weight, tensor in zip(self.weights, self.weight_tensors, strict=False):
                        weight.fetch_span(tensor, step, span)

    def _add_to_sums(self, step: Step, span: Span) -> None:
        with self.score_inbox.draining():
            for token in step.each_token():
                with when(token.is_live), T.SimdVF():
                    for stream in serial(self.tiling.streams, "stream"):
                        self._add_row(step, span, stream, token.row + stream)
                if self.x_kept:
                    with when(token.is_masked):
                        kept = self.x_kept[token.row, span.start]
                        kept.copy_from(self.x[token.row, 0], span.width, self.tiling.streams)

    def _add_row(self, step: Step, span: Span, stream: Expr, row: Expr) -> None:
        shift = splat(self.scalars.shift) if len(self.weights) == 2 else None

        def factors(column: Expr) -> list[tuple[Vector, Vector]]:
            x = self.x[row, column].load(copy_to=self.x_kept and self.x_kept[row, span.start + column])
            k = self.k[row, column].load()
            weights = [weight.at(step, span)[stream, column].load() for weight in self.weights]
            w = fuse(weights[0], weights[1], shift) if shift else weights[0]
            return [(x * w, k), (x, x), (k, k)]

        self.sums.add(row, span, factors)
