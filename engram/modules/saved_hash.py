"""Telling a checkpoint's hash constants from ones that have passed through floating point.

Averaging or casting a `state_dict` rounds the constants with the weights, and every n-gram would then read another row.
"""

import torch
from torch import Tensor

from engram.kernels.lookup.reference import are_odd

# Covers a few roundings in fp32, and is too fine to take one id of a vocabulary map for its neighbour.
_RELATIVE_ROUNDING = 1e-6

Constants = dict[str, Tensor]


def restore(given: Constants, own: Constants, prefix: str) -> Constants:
    """The int64 constants that `given` stands for: itself if it is exact, or `own` if it is a rounding of those."""
    damaged = find_damage(own | given)
    if damaged is None:
        return {name: values.long() for name, values in given.items()}
    # Damage to one casts doubt on the others, where it may not show.
    if lost := [name for name, values in given.items() if not _is_rounding_of(values, own[name])]:
        raise ValueError(
            f"{prefix}{damaged} must hold a hash's exact integers, but got {given.get(damaged, own[damaged]).dtype} "
            f"values that were cast or averaged, and {prefix}{lost[0]} is too far from this layer's own to be taken "
            f"for it. Copy the keys {prefix}* unchanged from the original checkpoint."
        )
    return {name: own[name].clone() for name in given}


def find_damage(constants: Constants) -> str | None:
    """The name of a constant that can't be a hash's."""
    for name, values in constants.items():
        if not _holds_exact_integers(values) or values.long().min() < 0:
            return name
    multipliers, primes, offsets = (constants[name] for name in ("multipliers", "primes", "offsets"))
    if multipliers.itemsize < 8 or not are_odd(multipliers.long()).all():
        return "multipliers"
    primes = primes.long()
    return None if torch.equal(offsets.long(), primes.cumsum(0) - primes) else "offsets"


def _holds_exact_integers(values: Tensor) -> bool:
    if not values.is_floating_point():
        return True
    wide = values.double()
    return bool(((wide == wide.round()) & (wide.abs() < 2 / torch.finfo(values.dtype).eps)).all())


def _is_rounding_of(values: Tensor, exact: Tensor) -> bool:
    if not values.is_floating_point() and torch.equal(values, exact.bfloat16().long()):  # a loader has cast it back
        return True
    wide, rounded = values.double(), exact.to(values.dtype).double()
    return bool(wide.isfinite().all()) and torch.allclose(wide, rounded, rtol=_RELATIVE_ROUNDING, atol=0)
