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


def verify(spec: Spec, kernel: Kernel, device: torch.device, reference: Kernel | None = None) -> float:
    """Raise `KernelUnavailableError` unless `kernel` agrees with the reference. Return the tolerance's share in use."""
    declaration, shares = declaration_of(spec), [0.0]

    def run(on_trial: Kernel, device: torch.device, case: dict[str, Any]) -> list[Tensor]:
        def find(stage: Spec, device: torch.device) -> Kernel:
            """A sample may run other kernels before the one on trial."""
            return on_trial if stage == spec else declaration_of(stage).reference_kernel(stage)

        with torch.no_grad():
            return [each.cpu() for each in declaration.run_sample(spec, Samples(device, find, **case))]

    for name, case in _CASES.items():
        expected = run(reference or declaration.reference_kernel(spec), torch.device("cpu"), case)
        for got, want in zip(run(kernel, device, case), expected, strict=True):
            if torch.equal(got, want):
                continue
            error = float((got.double() - want.double()).norm() / want.double().norm())
            if not want.is_floating_point() or not error <= _TOLERANCE[want.dtype]:
                amount = f"by {error:.1e}" if want.is_floating_point() else f"in {int((got != want).sum())} integers"
                raise KernelUnavailableError(
                    f"the {device.type} kernel for {spec} differs from the reference {amount} on {name}. "
                    "Please report this, with the output of `python -m engram check`."
                )
            shares.append(error / _TOLERANCE[want.dtype])
    return max(shares)
