"""Random inputs for a kernel's first-use check."""

import math
from typing import Any

import torch
from torch import Tensor

from engram.kernels.backends.interface import FindKernel, Kernel
from engram.kernels.plan import Plan

WORKERS = 2
ROW_WIDTHS = 264, 37  # of a table: one of several tiles that vectors divide, and one that they don't


class Samples(Plan):
    """Draws the same tensors each time, from a generator of its own, and runs a plan on them.

    Args:
        many: ask for several items for each of `WORKERS`. Otherwise one.
        offset: misaligns each tensor by this many elements.
        expanded: `strided` gives tensors with zero strides.
        plain: keep masks and the like off, as they are for one item. A GPU has a variant of its own for that.
    """

    def __init__(
        self,
        device: torch.device,
        find: FindKernel,
        many: bool,
        offset: int = 0,
        expanded: bool = False,
        plain: bool = False,
    ) -> None:
        super().__init__(device, find)
        self.launched: dict[type, Any] = {}  # the tensors of each kernel's last launch, by its `Tensors`
        self.many = many
        self.with_options = many and not plain
        self._offset = offset
        self._expanded = expanded
        self._generator = torch.Generator().manual_seed(0)

    def floats(self, dtype: torch.dtype, *shape: int, mean: float = 0.0, scale: float = 1.0) -> Tensor:
        """Uniform within 1 of `mean`, times `scale`."""
        flat = torch.empty(math.prod(shape) + self._offset, dtype=torch.float32, device="cpu")
        return self._place(flat.uniform_(mean - 1, mean + 1, generator=self._generator) * scale, dtype, shape)

    def integers(self, dtype: torch.dtype, *shape: int, below: int) -> Tensor:
        size = (math.prod(shape) + self._offset,)
        return self._place(torch.randint(below, size, generator=self._generator, device="cpu"), dtype, shape)

    def strided(self, tensor: Tensor, axis: int) -> Tensor:
        """For a tensor whose strides the kernel follows."""
        return tensor.narrow(axis, 0, 1).expand_as(tensor) if self._expanded else tensor

    def _launch(self, kernel: Kernel, tensors: Any, scalars: Any) -> None:
        self.launched[type(tensors)] = tensors
        kernel(tensors, scalars)

    def _place(self, flat: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        return flat.to(self.device, dtype)[self._offset :].view(shape)
