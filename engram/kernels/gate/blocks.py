"""The shapes of the gate's CUDA blocks, and how many a launch takes.

A block owns one stream, and a worker is the H blocks that take the same tokens. A shape depends on the spec alone,
never on a call or the GPU, so a row is always summed in the same order.
"""

from typing import Any, NamedTuple

from torch import Tensor

from engram.kernels.backends.cuda.limits import VECTOR_BYTES, WARP, resident_blocks


class Shape(NamedTuple):
    width: int
    lanes: int  # elements in a vector
    vectors: int  # for each thread
    threads: int
    forward_registers: int  # the most for each thread, which sets how many blocks share an SM
    backward_registers: int
    weight_in_shared: bool  # in the backward, to free registers

    @property
    def chunks(self) -> int:
        """A row of more than one chunk doesn't fit in registers, and is read twice."""
        return -(-self.width // (self.threads * self.vectors * self.lanes))


# By the larger of the rows' element sizes: the widest row, then the fields of a `Shape` that don't follow from it.
# Two vectors for each thread were best on an H200, and the backward reached bandwidth with two blocks on an SM.
_SHAPES = {
    2: [(256, 1, 64, 80, False), (4096, 2, 64, 128, False), (5120, 2, 64, 96, True), (8192, 2, 72, 128, False)],
    4: [(128, 1, 64, 80, False), (4096, 2, 64, 96, False), (8192, 4, 128, 128, True)],
}
_WIDE_THREADS = 256


def shape_for(width: int, itemsize: int) -> Shape:
    lanes = VECTOR_BYTES // itemsize
    for widest, vectors, *budget in _SHAPES[itemsize]:
        if width <= widest:
            return Shape._make((width, lanes, vectors, WARP * -(-width // (WARP * vectors * lanes)), *budget))
    return Shape(width, lanes, 2, _WIDE_THREADS, 80, 128, False)


def shape_of(spec: Any) -> Shape:
    return shape_for(spec.hidden_size, max(spec.dtype.itemsize, spec.kv_dtype.itemsize))


def aligned_lanes(spec: Any) -> int | None:
    lanes = shape_of(spec).lanes
    return None if spec.hidden_size % lanes else lanes


def default_workers(sms: int, x: Tensor, kv: Tensor, weight: Tensor) -> int:
    """As many as keep all of the backward's blocks resident at once. The tensors have not been checked yet."""
    if weight.ndim != 2 or not weight.numel():
        return sms
    hc_mult, width = weight.shape
    shape = shape_for(width, 2 if x.element_size() == kv.element_size() == 2 else 4)
    return max(sms * resident_blocks(shape.threads, shape.backward_registers) // hc_mult, 1)


def forward_blocks(spec: Any, scalars: Any, sms: int) -> int:
    """The forward needs about half the backward's registers, so a worker may take two sets of blocks."""
    shape = shape_of(spec)
    resident = max(sms * resident_blocks(shape.threads, shape.forward_registers) // spec.hc_mult, 1)
    return min(scalars.tokens, 2 * scalars.workers, resident) * spec.hc_mult


def backward_blocks(spec: Any, scalars: Any, sms: int) -> int:
    return scalars.workers * spec.hc_mult
