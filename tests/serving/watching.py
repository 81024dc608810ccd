"""Lists what a call would ask of an accelerator."""

import torch

from engram.kernels.backends import devices
from engram.kernels.registry import declaration_of
from tests.pretending import off_the_cpu

# These only allocate, or make a view.
_NO_WORK = {
    f"aten::{name}"
    for name in ("empty", "new_empty", "empty_like", "select", "slice", "unsqueeze", "view", "reshape", "flatten")
}


def device_work(call):
    """Our launches and PyTorch's own ops, with the branches of an accelerator. The back end must be behind a spy."""
    spy = devices.backends["cpu"]
    with off_the_cpu():
        call(), call()  # the second makes the lists
        spy.launches.clear()
        with torch.autograd.profiler.profile() as profile:
            call()
    others = [event.name for event in profile.function_events if event.cpu_parent is None]
    return [declaration_of(spec).name for spec, *_ in spy.launches], [name for name in others if name not in _NO_WORK]
