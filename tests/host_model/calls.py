"""Tells a model which memory a call may touch, and brings back its faults and its byte counts."""

import contextlib
import ctypes
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from engram.kernels.backends.interface import Kernel, Launch, NativeKernel
from engram.kernels.contract import Access, Spec
from tests.host_model.compiler import load_runtime

# A model's state is global, and ctypes releases the GIL.
_one_call_at_a_time = threading.Lock()


class ModelError(AssertionError):
    """The kernel did something that is wrong or undefined on the device."""


@dataclass
class Traffic:
    """Bytes of global memory by tensor name. Where names share memory, the first in the tuple counts for all."""

    read: Counter[str] = field(default_factory=Counter)
    fetched: Counter[str] = field(default_factory=Counter)  # of `read`, each byte's first time
    written: Counter[str] = field(default_factory=Counter)


class WithLayouts(NativeKernel):
    """A kernel whose `bind` also takes the tensors. It is still native, so a bound list launches it by address."""

    def prepare(self, tensors: Any, scalars: Any) -> Launch:
        return self.bind(tensors, scalars)


class Watched:
    """Put before a back end's class, to watch each of its launches. `traffic` is that of the last."""

    def load(self, spec: Spec, device: Any) -> Kernel:
        kernel = super().load(spec, device)

        def bind(tensors: Any, scalars: Any) -> Launch:
            launch = kernel.prepare(tensors, scalars)
            layouts = {name: _rows_of(each) for name, each in tensors._asdict().items() if each is not None}

            def watched(addresses: Sequence[int]) -> None:
                with _watch(spec, layouts, spec.Tensors(*addresses)) as self.traffic:
                    launch(addresses)

            return watched

        return WithLayouts(bind)


@contextlib.contextmanager
def _watch(spec: Spec, layouts: dict[str, tuple[np.ndarray, int]], addresses: Any) -> Iterator[Traffic]:
    """Make a contract's tensors the device's global memory. On leaving, raise any fault and fill in the traffic."""
    runtime = load_runtime()
    runtime.model_error.restype = ctypes.c_char_p
    for count in runtime.model_bytes_read, runtime.model_bytes_fetched, runtime.model_bytes_written:
        count.restype = ctypes.c_int64
    operands = spec.operands()
    traffic = Traffic()
    with _one_call_at_a_time:
        runtime.model_clear_error()
        try:
            for name, (offsets, row_bytes) in layouts.items():
                start, access = ctypes.c_void_p(getattr(addresses, name)), operands[name].access
                rows = offsets.ctypes.data_as(ctypes.c_void_p), ctypes.c_int64(len(offsets)), ctypes.c_int64(row_bytes)
                runtime.model_add_tensor(
                    name.encode(), start, *rows, access is not Access.READ, access is not Access.WRITE
                )
            yield traffic
            for index, name in enumerate(layouts):
                traffic.read[name] = runtime.model_bytes_read(index)
                traffic.fetched[name] = runtime.model_bytes_fetched(index)
                traffic.written[name] = runtime.model_bytes_written(index)
        finally:
            runtime.model_forget_tensors()
            if message := runtime.model_error():
                raise ModelError(message.decode())


def _rows_of(tensor: Tensor) -> tuple[np.ndarray, int]:
    """Where each run of its elements starts, and their length, in bytes."""
    axes = sorted(zip(tensor.stride(), tensor.shape, strict=True))
    row, offsets = 1, np.zeros(1, np.int64)
    for stride, size in axes:
        if stride == row:
            row *= size
        elif stride:
            offsets = np.add.outer(np.arange(size) * stride * tensor.element_size(), offsets).ravel()
    return offsets, row * tensor.element_size()
