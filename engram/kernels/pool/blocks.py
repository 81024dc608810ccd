"""How the CUDA kernels share out their work. A *tile* is the columns of a row that one block owns."""

from typing import Any

from engram.kernels.backends.cuda.limits import VECTOR_BYTES, WARP
from engram.kernels.shared.warps import THREADS

RUN = 9  # tokens that a block of `mix` has in flight. The published layers look back as many.
MOVE_LANES = VECTOR_BYTES // 2


def mix_lanes(spec: Any) -> int:
    return VECTOR_BYTES // max(spec.dtype.itemsize, spec.kv_dtype.itemsize)


def aligned_mix_lanes(spec: Any) -> int | None:
    return None if spec.hidden_size % mix_lanes(spec) else mix_lanes(spec)


def mix_tiles(spec: Any) -> int:
    return -(-spec.hidden_size // (WARP * mix_lanes(spec)))


def locate_blocks(spec: Any, s: Any, sms: int) -> int:
    """A warp for each request, and then a thread for each token."""
    return -(-(s.requests * WARP + s.total) // THREADS)


def append_blocks(spec: Any, s: Any, sms: int) -> int:
    return -(-s.requests // THREADS)


def mix_blocks(spec: Any, s: Any, sms: int) -> int:
    """One for each request's scalars. Then, for each tile, the requests' heads and runs of the other tokens."""
    return s.requests + (s.requests + -(-s.total // RUN)) * mix_tiles(spec)


def move_blocks(spec: Any, s: Any, sms: int) -> int:
    """For each request: one for its scalars, and one for each tile."""
    return s.requests * (1 + -(-s.values_width // (THREADS * MOVE_LANES)))
