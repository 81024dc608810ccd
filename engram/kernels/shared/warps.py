"""How the CUDA programs on table rows share out their work: a warp takes one row at a time."""

from typing import Any

from engram.kernels.backends.cuda.limits import WARP

WARPS = 4  # in a block
THREADS = WARPS * WARP
LANES = 4  # in a thread's vector: 16 bytes of fp32
COLUMNS = WARP * LANES  # that a warp moves at once


def blocks_for(items: int, sms: int) -> int:
    """A few times as many as are resident, so that rows of unequal work even out."""
    return min(-(-items // WARPS), 64 * sms)


def one_for_each_entry(spec: Any, scalars: Any, sms: int) -> int:
    return blocks_for(scalars.entries, sms)


def aligned_lanes(spec: Any) -> int:
    return LANES
