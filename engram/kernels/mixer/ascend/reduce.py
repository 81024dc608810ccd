"""The four weights' gradients, from the partial sums of `grad_w` and `grad_taps`."""

from typing import Any

import tilelang.ascend.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.ascend.rows import Span
from engram.kernels.backends.ascend.tiles import Layout
from engram.kernels.backends.ascend.tracing import serial, trace, wide
from engram.kernels.backends.ascend.vectors import Sum, each_vector, splat
from engram.kernels.mixer.ascend.weights import Weights
from engram.kernels.mixer.contract import ReduceSpec
from engram.kernels.shared.ascend import PITCH, Partials, each_weight_span


def mixer_reduce(spec: ReduceSpec) -> Any:
    return trace("mixer_reduce", spec, choose_layout(spec).run)


def choose_layout(spec: ReduceSpec) -> "_Reduce":
    return _Reduce(spec)


class _Reduce(Layout):
    def __init__(self, spec: ReduceSpec) -> None:
        super().__init__()
        self.kernel_size = spec.kernel_size
        self.partials, self.weights, self.grads_outbox = Partials(self), Weights(self, spec), self.outbox()
        self.grad_w = self.tile("grad_w", 1, PITCH)
        self.grad_taps = self.tile("grad_taps", spec.kernel_size, PITCH)
        self.grad_conv = self.tile("grad_conv_unrounded", 1, spec.kernel_size * PITCH)
        self.grads_out = self.tile("grads_out", 3, PITCH, spec.grad_dtype, self.grads_outbox)
        self.grad_conv_out = self.tile("grad_conv_out", 1, spec.kernel_size * PITCH, spec.grad_dtype, self.grads_outbox)

    def run(self, tensors: Any, scalars: Any, block: Expr, blocks: Expr) -> None:
        size = scalars.size
        with self.allocated():
            for span in each_weight_span(size, block, blocks):
                self.weights.fetch(tensors, span)
                self.partials.sum_into(self.grad_w, tensors.fused_partial, span, scalars.fused_partials, size)
                for tap in serial(self.kernel_size, "tap"):
                    rows = (
                        Span(wide(tap) * size + span.start, span.width),
                        scalars.taps_partials,
                        self.kernel_size * size,
                    )
                    self.partials.sum_into(self.grad_taps[tap, 0], tensors.taps_partial, *rows)
                conv_span = self.weights.conv_span(span)
                with self.weights.inbox.draining(), self.grads_outbox.filling():
                    self.weights.receive(span)
                    self._compute_gradients(span, scalars.shift)
                    self.grad_conv_out.convert_from(self.grad_conv, conv_span.width)
                with self.grads_outbox.draining():
                    for row, tensor in enumerate((tensors.grad_hidden, tensors.grad_embed, tensors.grad_norm)):
                        self.grads_out[row, 0].send(tensor, *span)
                    self.grad_conv_out.send(tensors.grad_conv, *conv_span)

    def _compute_gradients(self, span: Span, shift: Expr) -> None:
        with T.SimdVF():
            shift, tap_offsets = splat(shift), self.weights.tap_offsets()
            for column in each_vector(span.width):
                hidden, embed, norm = (weight + shift for weight in self.weights.load(column))
                grad_w, grad_norm = self.grad_w[0, column].load(), Sum(splat(0))
                for tap, offsets in enumerate(tap_offsets):
                    grad_tap = self.grad_taps[tap, column].load()
                    grad_norm.add(grad_tap, self.weights.load_tap(column, offsets))
                    self.grad_conv[0, column * self.kernel_size].scatter(offsets, grad_tap * norm)
                for row, grad in enumerate((grad_w * embed, grad_w * hidden, grad_norm.get())):
                    self.grads_out[row, column].store(grad)
