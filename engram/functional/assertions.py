"""Reporting a false condition without waiting for the device, so that a graph can capture the check."""

import torch
from torch import Tensor

from engram import torch_private
from engram.dispatch import routing
from engram.kernels.backends import devices


def kernel_asserts(tensor: Tensor) -> bool:
    """Whether a kernel must check the values itself. On the CPU the host does, and on an NPU another op."""
    return not tensor.is_cpu and devices.traits(tensor.device).has_assert


def assert_on_device(condition: Tensor, problem: str) -> None:
    """Fail unless all of `condition` holds: at once on the CPU, and at a later sync on an accelerator.

    The `RuntimeError` quotes `problem`, except on an NPU, where it comes from `MaskedScatter`.
    """
    if not devices.traits(condition.device).has_assert and not routing.is_portable():
        torch.ops.engram.assert_by_scatter.default(condition.all())
    else:
        torch_private.assert_async(condition.all(), problem)


def _assert_by_scatter(holds: Tensor) -> None:
    """Scatter one value to one place, or to two if `holds` is false, which the scatter's kernel asserts against.

    An index out of range would not do: on an Ascend 950, `index` doesn't check it and `index_select` gives zeros.
    """
    places = torch.stack([torch.ones_like(holds), ~holds])
    holds.new_zeros(2, dtype=torch.float32).masked_scatter_(places, holds.new_zeros(1, dtype=torch.float32))


# An op with a side effect, because a compiler drops a scatter whose result nobody reads.
torch.library.define("engram::assert_by_scatter", "(Tensor holds) -> ()")
torch.library.impl("engram::assert_by_scatter", "default", _assert_by_scatter)
torch.library.register_fake("engram::assert_by_scatter", lambda holds: None)
torch_private.keep_in_graphs(torch.ops.engram.assert_by_scatter.default)
