"""`python -m engram check`: reports the set-up, and compares a training step with the reference in fp64."""

import contextlib
import importlib.metadata
import os
import platform
from collections.abc import Callable

import torch
from torch import Tensor

from engram import __version__
from engram.commands.configuration import check_device
from engram.dispatch import settings
from engram.functional import engram_gate
from engram.functional.mixer import Inputs, Options, mixer
from engram.kernels.backends import cache, devices
from engram.kernels.contract import compute_dtype
from engram.kernels.declaration import Sizes

_TOLERANCE = {torch.bfloat16: 2.5e-3, torch.float16: 4e-4, torch.float32: 1e-5, torch.float64: 1e-12}
_ELEMENTS = 1 << 18  # enough for rounding errors to average out, and for several threads


def run(sizes: Sizes, device_name: str | None) -> bool:
    device, mode = _device(device_name), settings.backend()
    check_device(sizes, device.type)
    print(f"engram-gate {__version__}, Python {platform.python_version()}, {', '.join(_versions())}")
    print(f"Cache: {cache.directory()}{'' if cache.is_writable(cache.directory()) else ' (read-only)'}")
    print(f"Backend: ENGRAM_BACKEND={mode}")
    name = platform.machine() if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)
    tier = getattr(devices.backend_for(device.type), "tier", None)
    print(f"Device: {device} ({name}{f', {tier}' if tier else ''}), {settings.num_cores(device)} workers")

    # A fallback would pass, and hide that the kernels can't run.
    mode = "tilelang" if mode == "auto" else mode
    passed = _check_gate(sizes, device, mode)
    if sizes.kernel_size:
        passed &= _check_mixer(sizes, device, mode)
    subject = "The TileLang kernels" if mode == "tilelang" else "No kernel was run. The fallback's results"
    print(f"{subject} {'agree' if passed else 'DO NOT AGREE'} with the reference in fp64.")
    return passed


def _device(name: str | None) -> torch.device:
    try:
        chosen = name or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        device = torch.empty(0, device=chosen).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device must be a device of this machine, but got {name!r}: {error}") from error
    return device if name or device.type in devices.TARGETS.values() else torch.device("cpu")


def _versions() -> list[str]:
    versions = []
    for package in ("torch", "tilelang", "torch_npu"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    return versions


def _streams(sizes: Sizes) -> Tensor:
    rows = sizes.hc_mult, sizes.hidden_size
    return torch.randn(2, min(max(_ELEMENTS // (rows[0] * rows[1]), 16), 1024), *rows)


def _gate_inputs(sizes: Sizes) -> dict[str, Tensor]:
    width, real = sizes.hidden_size, compute_dtype(sizes.dtype, sizes.kv_dtype)
    torch.manual_seed(0)
    x = _streams(sizes)
    # The slope is unbounded near z = 0, so the keys lean towards the streams, or away from them.
    keys = x * torch.randn(*x.shape[:3], 1).sign() * min(1, 5 * width**-0.5) + torch.randn_like(x) * (width > 25) / 2
    hidden, embed = 1 + torch.rand(2, *x.shape[2:], dtype=real) / 2
    value = torch.randn_like(x[:, :, 0], dtype=sizes.kv_dtype)
    rows = {"x": x.to(sizes.dtype), "keys": keys.flatten(2).to(sizes.kv_dtype), "value": value}
    return rows | {"weight_hidden": hidden, "weight_embed": embed}


def _mask(x: Tensor) -> Tensor:
    return torch.arange(x.shape[1], device=x.device).expand(2, -1) % 7 != 3


def _check_gate(sizes: Sizes, device: torch.device, mode: str) -> bool:
    def gate(x: Tensor, keys: Tensor, value: Tensor, hidden: Tensor, embed: Tensor) -> Tensor:
        return engram_gate(x, (keys, value), hidden, embed, token_mask=_mask(x), eps=1.0)

    return _compare("gate", gate, _gate_inputs(sizes), device, mode)


def _check_mixer(sizes: Sizes, device: torch.device, mode: str) -> bool:
    inputs = _gate_inputs(sizes)
    inputs["norm_weight"] = norm = torch.randn_like(inputs["weight_hidden"])
    inputs["conv_weight"] = torch.randn(norm.numel(), 1, sizes.kernel_size, dtype=norm.dtype)
    options = Options(1.0, 1e-6, 1.0, sizes.dilation, True, False, settings.num_cores(device))

    def mix(x: Tensor, *others: Tensor) -> Tensor:
        return mixer(Inputs._make((x, *others, None, None, _mask(x), None)), options)[0]

    return _compare("mixer", mix, inputs, device, mode)


def _compare(
    op: str, function: Callable[..., Tensor], inputs: dict[str, Tensor], device: torch.device, mode: str
) -> bool:
    grad_out = torch.randn_like(inputs["x"])
    # `torch.func` takes the reference formula, and leaves its gradients to autograd.
    out, pull_back, *_ = torch.func.vjp(function, *(tensor.double() for tensor in inputs.values()))
    expected = out, *pull_back(grad_out.double())
    before, os.environ["ENGRAM_BACKEND"] = settings.backend(), mode
    try:
        leaves = [tensor.to(device).detach().requires_grad_() for tensor in inputs.values()]
        out = function(*leaves)
        actual = out, *torch.autograd.grad(out, leaves, grad_out.to(device))
    finally:
        os.environ["ENGRAM_BACKEND"] = before
    passed = True
    for name, got, want in zip(("output", *(f"grad {name}" for name in inputs)), actual, expected, strict=True):
        error, bound = float((got.detach().cpu().double() - want).norm() / want.norm()), _TOLERANCE[got.dtype]
        print(f"  {op} {name:20} relative error {error:.1e}  {'ok' if error <= bound else f'FAILED: above {bound}'}")
        passed &= error <= bound
    return passed
