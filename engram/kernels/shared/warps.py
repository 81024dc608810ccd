"""How the CUDA programs on table rows share out their work. In all but `row_sums`, a warp takes a row at a time."""

from typing import Any

from engram.kernels.backends.cuda.limits import WARP

WARPS = 4  # in a block
THREADS = WARPS * WARP
LANES = 4  # in a thread's vector: 16 bytes of fp32
COLUMNS = WARP * LANES  # that a warp moves at once
GROUP = 8  # entries whose values a thread of `row_sums` has in flight. It divides a chunk.


def blocks_for(items: int, sms: int) -> int:
    """A few times as many as are resident, so that rows of unequal work even out."""
    return min(-(-items // WARPS), 64 * sms)


def one_for_each_entry(spec: Any, scalars: Any, sms: int) -> int:
    return blocks_for(scalars.entries, sms)


def aligned_lanes(spec: Any) -> int:
    return LANES
