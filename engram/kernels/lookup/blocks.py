"""How the CUDA kernels share out their work. A *slot* is one head of one token: a row to find, and to copy."""

from typing import Any

from engram.kernels.backends.cuda.limits import resident_blocks

THREADS, REGISTERS = 256, 64
LANES = 8  # units in an aligned vector
# A thread asks for this many vectors before it stores the first.
IN_FLIGHT = 4


def _blocks_for(slots: int, width: int, sms: int) -> int:
    """Blocks take equal runs of slots. Memory idles while a block hashes, so a large launch has long runs."""
    fewest = -(-slots // THREADS)  # each slot needs a thread to hash it
    one_turn_each = min(-(-slots * width // (THREADS * LANES * IN_FLIGHT)), slots)
    wave = sms * resident_blocks(THREADS, REGISTERS)
    return max(fewest, min(one_turn_each, fewest + -fewest % wave))


def lookup_blocks(spec: Any, s: Any, sms: int) -> int:
    """With `seq_idx`, each sequence has one more block, which numbers its segments."""
    return s.batch * bool(s.seq_words) + _blocks_for(
        s.batch * s.length * (s.order - 1) * s.heads_per_order, s.width, sms
    )


def decode_blocks(spec: Any, s: Any, sms: int) -> int:
    return _blocks_for(s.table_rows, s.width, sms)
