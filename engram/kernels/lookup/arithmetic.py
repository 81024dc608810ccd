"""Checks that a device's int64 operations give the exact hash. Some take a remainder through floats, and don't say."""

import torch

from engram import torch_private
from engram.kernels.backends import devices
from engram.kernels.lookup.reference import hash_windows

# Products of up to 63 bits, and moduli on both sides of what fp32 and int32 hold.
_IDS, _MULTIPLIERS = 2**18, (2**45 - 55, 3**28, 5**19)
_PRIMES = 3, 65_537, 16_000_057, 20_000_003, 2**31 - 1, 2**32 + 15

_exact = {"cpu", "meta"}


def check_hash_arithmetic(device: torch.device) -> None:
    """Once for each type of device, and not during a capture, which can't wait for the answer."""
    kind = devices.type_of(device)
    if kind in _exact or devices.is_capturing(device):
        return
    windows = (torch.arange(3000, device="cpu") * 104_729 % _IDS).view(1, -1, len(_MULTIPLIERS))
    constants = [torch.tensor(each, device="cpu") for each in (_MULTIPLIERS, _PRIMES, _PRIMES)]
    with torch_private.without_dispatch_modes():
        rows = hash_windows(*[each.to(device) for each in (windows, *constants)]).cpu()
    if not torch.equal(rows, hash_windows(windows, *constants)):
        raise RuntimeError(
            f"PyTorch's int64 arithmetic is not exact on this {kind} device, so n-grams would read wrong rows. "
            "Update the device's toolkit, or run the Engram layer on another device."
        )
    _exact.add(kind)
