"""A span of each of the mixer's four weights, for the kernels that multiply them and that finish their gradients."""

from typing import Any

from engram.kernels.backends import Expr
from engram.kernels.backends.ascend.rows import Span
from engram.kernels.backends.ascend.tiles import Layout
from engram.kernels.backends.ascend.vectors import Vector, spaced_lanes
from engram.kernels.mixer.contract import ReduceSpec, ScoreSpec
from engram.kernels.shared.ascend import PITCH


class Weights:
    """`conv_weight` keeps a column's taps side by side, so one tap of 64 columns is a gather."""

    def __init__(self, layout: Layout, spec: ScoreSpec | ReduceSpec) -> None:
        self._kernel_size, self.inbox = spec.kernel_size, layout.inbox()
        self._rows = layout.tile("weights_in", 3, PITCH, spec.weight_dtype, self.inbox)
        self._conv_arriving = layout.tile("conv_in", 1, spec.kernel_size * PITCH, spec.weight_dtype, self.inbox)
        self._conv = layout.tile("conv", 1, spec.kernel_size * PITCH)

    def fetch(self, tensors: Any, span: Span) -> None:
        with self.inbox.filling():
            for row, tensor in enumerate((tensors.weight_hidden, tensors.weight_embed, tensors.norm_weight)):
                self._rows[row, 0].fetch(tensor, *span, reread=True)
            self._conv_arriving.fetch(tensors.conv_weight, *self.conv_span(span))

    def receive(self, span: Span) -> None:
        self._conv.convert_from(self._conv_arriving, self.conv_span(span).width)

    def conv_span(self, span: Span) -> Span:
        return Span(span.start * self._kernel_size, span.width * self._kernel_size)

    def tap_offsets(self) -> list[Expr]:
        return [spaced_lanes(tap, self._kernel_size) for tap in range(self._kernel_size)]

    def load(self, column: Expr) -> list[Vector]:
        """`weight_hidden`, `weight_embed` and `norm_weight`."""
        return [self._rows[row, column].load() for row in range(3)]

    def load_tap(self, column: Expr, offsets: Expr) -> Vector:
        return self._conv[0, column * self._kernel_size].gather(offsets)
