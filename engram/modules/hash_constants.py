"""The primes and multipliers of the n-gram hash. Checkpoints depend on every bit of them."""

import functools
import math

import numpy as np

_LAYER_SEED_STRIDE = 10007
_SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
_SIEVE_WIDTH = 1 << 16


def primes_from(start: int, count: int, skip: int = 0) -> list[int]:
    """`count` successive primes: of those that are at least `start`, the ones after the first `skip`."""
    primes: list[int] = []
    low = max(start, 2)
    while len(primes) < count:
        block = _sieved_block(low)
        primes += block[skip : skip + count - len(primes)].tolist()
        skip, low = max(0, skip - len(block)), low + _SIEVE_WIDTH
    return primes


@functools.cache  # a model's layers take their primes from the same blocks
def _sieved_block(low: int) -> np.ndarray:
    return _primes_between(low, low + _SIEVE_WIDTH)


def _primes_between(low: int, high: int) -> np.ndarray:
    """From `low`, which is at least 2, to below `high`."""
    is_prime = np.ones(high - low, dtype=bool)
    if high > 4:
        for factor in _primes_between(2, math.isqrt(high - 1) + 1).tolist():
            is_prime[max(factor * factor - low, -low % factor) :: factor] = False
    return np.flatnonzero(is_prime) + low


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
