"""Builds and checks a graph's kernels while it is being compiled.

`npugraph_ex` captures the very first run of a graph, with no warm-up, and no kernel can be checked during a capture.
"""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from engram.functional import selection
from engram.kernels.backend import Kernel, KernelUnavailableError
from engram.kernels.contracts import Spec

DEVICE_TYPES = {"npu"}


def preload(launch: Callable[..., Any], *arguments: Any) -> None:
    """Load the kernel that `launch(find, *arguments)` will ask for. The arguments are fake; only metadata is read."""
    device = arguments[0].device
    if device.type not in DEVICE_TYPES or not torch.compiler.is_compiling():
        return

    def load_only(spec: Spec, _: torch.device) -> Kernel:
        with contextlib.suppress(KernelUnavailableError):  # the real call reports it
            selection.find(spec, device)
        return lambda tensors, scalars: None

    # A new thread is outside the tracer's modes, so the check's tensors are real.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: launch(load_only, *tree_map(_stand_in, arguments))).result()


def _stand_in(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty([_stand_in(size) for size in value.shape], dtype=value.dtype, device="meta")
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return 1 if value.node.hint is None else value.node.hint  # unlike `int`, this adds no guard
    return value
