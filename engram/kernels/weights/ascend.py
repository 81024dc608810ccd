"""The two kernels over the weights: their product, and the last step of their gradients."""

from typing import Any

import tilelang.ascend.language as T

from engram.kernels.backends import Expr
from engram.kernels.backends.ascend.tiles import Layout
from engram.kernels.backends.ascend.tracing import serial, trace, when
from engram.kernels.backends.ascend.vectors import each_vector, splat
from engram.kernels.shared.ascend import PITCH, Partials, each_weight_span, fuse
from engram.kernels.weights.contract import FusedWeightSpec, GradWeightReduceSpec


def fused_weight(spec: FusedWeightSpec) -> Any:
    layout = Layout()
    inbox, outbox = layout.inbox(), layout.outbox()
    weights = layout.tile("weights_in", 2, PITCH, spec.weight_dtype, inbox)
    fused = layout.tile("fused_out", 1, PITCH, ring=outbox)

    def body(tensors: Any, scalars: Any, block: Expr, blocks: Expr) -> None:
        with layout.allocated():
            for span in each_weight_span(scalars.size, block, blocks):
                with inbox.filling():
                    weights[0, 0].fetch(tensors.weight_hidden, *span)
                    weights[1, 0].fetch(tensors.weight_embed, *span)
                with inbox.draining(), outbox.filling(), T.SimdVF():
                    shift = splat(scalars.shift)
                    for column in each_vector(span.width):
                        fused[0, column].store(fuse(weights[0, column].load(), weights[1, column].load(), shift))
                with outbox.draining():
                    fused.send(tensors.fused, *span, reread=True)

    return trace("fused_weight", spec, body)


def grad_weight_reduce(spec: GradWeightReduceSpec) -> Any:
    layout = Layout()
    partials, inbox, outbox = Partials(layout), layout.inbox(), layout.outbox()
    partners = layout.tile("partners_in", 2, PITCH, spec.weight_dtype, inbox)
    old = layout.tile("grads_in", 2, PITCH, ring=inbox)
    new = layout.tile("grads_out", 2, PITCH, ring=outbox)
    grad_w = layout.tile("grad_w", 1, PITCH)

    def body(tensors: Any, scalars: Any, block: Expr, blocks: Expr) -> None:
        pairs = [(tensors.grad_hidden, tensors.weight_embed), (tensors.grad_embed, tensors.weight_hidden)]
        with layout.allocated():
            for span in each_weight_span(scalars.size, block, blocks):
                with inbox.filling():
                    for index, (grad, partner) in enumerate(pairs):
                        partners[index, 0].fetch(partner, *span)
                        with when(scalars.accumulate != 0):
                            old[index, 0].fetch(grad, *span)
                partials.sum_into(grad_w, tensors.partial, span, scalars.partials, scalars.size)
                with inbox.draining(), outbox.filling():
                    with when(scalars.accumulate == 0):
                        old.clear(span.width, 2)
                    with T.SimdVF():
                        shift = splat(scalars.shift)
                        for row in serial(2, "row"):
                            for column in each_vector(span.width):
                                product = grad_w[0, column].load() * (partners[row, column].load() + shift)
                                new[row, column].store(old[row, column].load() + product)
                with outbox.draining():
                    for index, (grad, _) in enumerate(pairs):
                        new[index, 0].send(grad, *span)

    return trace("reduce_grad_w", spec, body)
