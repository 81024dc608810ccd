"""The primes and multipliers of the n-gram hash. Checkpoints depend on every bit of them."""

import functools
import itertools
import math

import numpy as np

_LAYER_SEED_STRIDE = 10007
_SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15


@functools.cache
def primes_from(start: int, count: int) -> tuple[int, ...]:
    """The first `count` primes that are at least `start`."""
    primes = (n for n in itertools.count(max(start, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return tuple(itertools.islice(primes, count))


def numpy_multipliers(count: int, vocab_size: int, seed: int, layer_id: int) -> list[int]:
    """DeepSeek's rule. `vocab_size` is the size after mapping."""
    generator = np.random.default_rng(seed + _LAYER_SEED_STRIDE * layer_id)
    return [2 * int(draw) + 1 for draw in generator.integers(0, _bound(vocab_size), count, dtype=np.int64)]


def splitmix_multipliers(count: int, vocab_size: int, seed: int, layer_position: int) -> list[int]:
    """Qwen's rule: outputs of SplitMix64, from its second on."""
    start = seed + _LAYER_SEED_STRIDE * layer_position
    draws = (_splitmix_output(start + step * _SPLITMIX_INCREMENT) for step in range(2, count + 2))
    return [2 * (draw % _bound(vocab_size)) + 1 for draw in draws]


def _bound(vocab_size: int) -> int:
    """Keeps every `id · multiplier` within int64."""
    return max(1, (2**63 - 1) // vocab_size // 2)


def _splitmix_output(state: int) -> int:
    state %= 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> shift) * factor % 2**64
    return state ^ state >> 31
