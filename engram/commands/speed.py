"""`engram check --speed`: each kernel's traffic and time in a large step, beside `torch.add`."""

import time
from collections.abc import Callable
from typing import Any

import torch

from engram import Engram
from engram.commands import trials
from engram.kernels.backends import devices
from engram.kernels.backends.interface import Kernel
from engram.kernels.contract import UPDATE, Spec
from engram.kernels.declaration import Sizes
from engram.kernels.registry import declaration_of
from engram.offload import quantize_table
from engram.optim import clip_grad_norm_

COLUMNS = ["MB", "µs", "of bandwidth"]
_ELEMENTS = 1 << 25  # of the streams, to exceed the caches. An accelerator gets four times as many.
_REPEATS = 10


class _Timing:
    """A back end that repeats each launch of the real one, and keeps each kernel's longest."""

    checks_first_use = False

    def __init__(self, device: torch.device) -> None:
        self.backend = devices.backend_for(device.type)
        self.longest: dict[str, tuple[float, int]] = {}  # seconds and bytes

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def load(self, spec: Spec, device: torch.device) -> Kernel:
        kernel, name = self.backend.load(spec, device), declaration_of(spec).name

        def timed(tensors: Any, scalars: Any) -> None:
            operands = zip(spec.operands().values(), tensors, strict=True)
            kept = [(each, each.clone()) for operand, each in operands if each is not None and operand.access is UPDATE]
            measured = _seconds(lambda: kernel(tensors, scalars), device), _traffic(spec, tensors)
            self.longest[name] = max(measured, self.longest.get(name, measured))
            for tensor, before in kept:  # later kernels must get the results of one launch
                tensor.data.copy_(before)
            kernel(tensors, scalars)

        return timed


def measure(sizes: Sizes, device: torch.device) -> dict[str, list[str]]:
    elements = _ELEMENTS * (4 if devices.traits(device).has_queue else 1)
    a, b, out = torch.ones(3, elements, device=device)
    bandwidth = 3 * a.nbytes / _seconds(lambda: torch.add(a, b, out=out), device)
    timing: Any = _Timing(device)
    devices.backends[device.type] = timing
    try:
        tokens = min(max(elements // (sizes.hc_mult * sizes.hidden_size), 16), 1 << 16)
        for each in dict.fromkeys((sizes, sizes._replace(kernel_size=0))):
            _use_a_layer(each, device, tokens)
        _use_a_table(trials.problem(sizes, 1, 1, rows=max(elements >> 10, 2))[0].to(device))
    finally:
        devices.backends[device.type] = timing.backend
    return {
        name: [f"{size / 1e6:.1f}", f"{seconds * 1e6:.0f}", f"{size / seconds / bandwidth:.0%}"]
        for name, (seconds, size) in timing.longest.items()
    }


def _use_a_layer(sizes: Sizes, device: torch.device, tokens: int) -> None:
    """Each call uses about all of the table and of the pool, so a tensor's size is its traffic."""
    layer, x, ids = trials.problem(sizes, 1, tokens, 1 << 16, tokens // 4)
    layer, x, ids = layer.to(device), x.to(device), ids.to(device)
    torch.autograd.grad(layer(x.requires_grad_(), ids), [x, *layer.gate.parameters()], x.detach())
    pool, slots = layer.new_pool(tokens // 8), torch.arange(tokens // 8, device=device)
    with torch.no_grad():
        layer.step(x[0, : len(slots)], ids[0, : len(slots)], pool, slots)


def _use_a_table(layer: Engram) -> None:
    table = layer.table.weight
    rows = torch.randperm(len(table), device=table.device)
    layer.table(rows).backward(table.detach())
    clip_grad_norm_([table], 1.0)
    for name in "RowAdam", "Sinkhorn":
        trials.OPTIMIZERS[name]([table]).step()
    quantize_table(layer, "fp8").table(rows)


def _traffic(spec: Any, tensors: Any) -> int:
    """Tensors that share memory count once. Of the keys and the value, some kernels take only the value."""
    sizes: dict[int, int] = {}
    for (name, operand), tensor in zip(spec.operands().items(), tensors, strict=True):
        if tensor is not None:
            size = tensor.nbytes * (1 + (operand.access is UPDATE))
            size //= spec.hc_mult + 1 if name in ("value", "kv") else 1
            sizes[tensor.data_ptr()] = max(size, sizes.get(tensor.data_ptr(), 0))
    return sum(sizes.values())


def _seconds(work: Callable[[], Any], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    work()
    wait()
    start = time.perf_counter()
    for _ in range(_REPEATS):
        work()
    wait()
    return (time.perf_counter() - start) / _REPEATS
