"""Compares a kernel with the reference on small inputs, before anything is trained on it."""

from typing import Any

import torch
from torch import Tensor

from engram.kernels.backends.interface import Kernel, KernelUnavailableError
from engram.kernels.contract import Spec
from engram.kernels.registry import declaration_of
from engram.kernels.samples import Samples

# Relative L2 error. Both sides round, so these are wider than a kernel's error and far below a fault's.
_TOLERANCE = {torch.bfloat16: 6e-3, torch.float16: 1e-3, torch.float32: 1e-4, torch.float64: 1e-10}
# The arguments of `Samples`.
_CASES: dict[str, dict[str, Any]] = {
    "one item": {"many": False},
    "many items": {"many": True},
    "many items with no options": {"many": True, "plain": True},
    "misaligned inputs": {"many": True, "offset": 1},
    "expanded inputs": {"many": True, "expanded": True},
}


def verify(spec: Spec, kernel: Kernel, device: torch.device) -> None:
    """Raise `KernelUnavailableError` unless `kernel` agrees with the reference."""
    declaration = declaration_of(spec)

    def find_reference(stage: Spec, device: torch.device) -> Kernel:
        return declaration_of(stage).reference_kernel(stage)

    def find(stage: Spec, device: torch.device) -> Kernel:
        """A sample may run other kernels before the one on trial."""
        return kernel if stage == spec else find_reference(stage, device)

    for name, case in _CASES.items():
        with torch.no_grad():
            actual = declaration.run_sample(spec, Samples(device, find, **case))
            expected = declaration.run_sample(spec, Samples(torch.device("cpu"), find_reference, **case))
        for got, want in zip(actual, expected, strict=True):
            if difference := _difference(got.cpu(), want):
                raise KernelUnavailableError(
                    f"the {device.type} kernel for {spec} differs from the reference {difference} on {name}. "
                    "Please report this, with the output of `python -m engram check`."
                )


def _difference(got: Tensor, want: Tensor) -> str | None:
    if not want.is_floating_point():
        return None if torch.equal(got, want) else f"in {int((got != want).sum())} integers"
    error, size = (got.double() - want.double()).norm(), want.double().norm()
    return None if error <= _TOLERANCE[want.dtype] * size else f"by {error / size:.1e}"
