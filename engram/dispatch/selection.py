"""Chooses between a device's kernel and the reference, as `ENGRAM_BACKEND` asks."""

import warnings

import torch

from engram.dispatch import first_use, settings
from engram.kernels.backends import devices
from engram.kernels.backends.interface import Backend, Kernel, KernelUnavailableError
from engram.kernels.contract import Spec
from engram.kernels.registry import declaration_of

# A kernel that is ready, or the reason why there is none. A failed build is not tried again.
_loaded: dict[tuple[Backend | None, Spec, torch.device], Kernel | str] = {}
_warned: set[str] = set()  # the causes


def find(spec: Spec, device: torch.device) -> Kernel:
    mode = settings.backend()
    device_type = devices.type_of(device)
    # The optimizers take fp64 on every device, though only the CPU has kernels for it.
    if mode == "reference" or device_type == "meta" or (device_type != "cpu" and torch.float64 in vars(spec).values()):
        return reference(spec, device)
    if callable(kernel := _loaded.get((devices.backends.get(device_type), spec, device))):
        return kernel
    try:
        return _kernel(devices.backend_for(device_type), spec, device)
    except KernelUnavailableError as error:
        if mode == "tilelang":
            raise
        if str(error) not in _warned:
            _warned.add(str(error))
            warnings.warn(f"engram is using its slower PyTorch reference: {error}", RuntimeWarning, stacklevel=2)
        return reference(spec, device)


def is_capturing(device: torch.device) -> bool:
    """A back end also knows of a device that is not the current one."""
    try:
        return devices.is_capturing(device) or devices.backend_for(devices.type_of(device)).is_capturing(device)
    except KernelUnavailableError:
        return False


def reference(spec: Spec, device: torch.device) -> Kernel:
    declaration = declaration_of(spec)
    declaration.check_reference(device)
    return declaration.reference_kernel(spec)


def _kernel(backend: Backend, spec: Spec, device: torch.device) -> Kernel:
    key = backend, spec, device
    kernel = _loaded.get(key)
    if kernel is None and backend.name not in declaration_of(spec).programs:
        kernel = _loaded[key] = reference(spec, device)
    if kernel is None:
        if backend.is_capturing(device):
            raise KernelUnavailableError(
                "a kernel can't be built and checked while a graph is being captured. Run one step before the capture."
            )
        try:
            kernel = backend.load(spec, device)
            if backend.checks_first_use:
                first_use.verify(spec, kernel, device)
        except KernelUnavailableError as error:
            kernel = str(error)
        _loaded[key] = kernel
    if isinstance(kernel, str):
        raise KernelUnavailableError(kernel)
    return kernel
