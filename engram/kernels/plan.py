"""What an op's plan is written with.

A *plan* is a function `plan(p, tensors, options)`. It reads only its tensors' metadata, does all its work through `p`,
and returns its results. So it serves three ways: a `Plan` does each step at once, a `Recording` makes a list of them
that later calls replay, and an op's fake only takes the results' shapes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from engram import validation
from engram.kernels import memory
from engram.kernels.backends.interface import FindKernel, Kernel
from engram.kernels.contract import Spec

Like = tuple[Sequence[int], torch.dtype]  # a contiguous tensor's shape and dtype


class Plan:
    def __init__(self, device: torch.device, find: FindKernel, owner: Any = None) -> None:
        self.device = device
        self.owner = owner  # an object of each call's own, such as a module. The plan may only pass it on to `call`.
        self._find = find
        self._kernels: dict[Spec, Kernel] = {}

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return memory.empty(shape, dtype, self.device)

    def like(self, tensor: Tensor | None, dtype: torch.dtype | None = None) -> Any:
        """Contiguous, whatever the strides of `tensor`. `None` for `None`."""
        return None if tensor is None else self.empty(tensor.shape, dtype or tensor.dtype)

    def needs(self, work: Tensor, *specs: Spec) -> bool:
        """Whether `work` has any elements to launch these kernels on. A fake says no, and only builds them.

        So a plan makes its results first, and keeps all that depends on a size or a stride behind this.
        """
        if not work.numel():
            return False
        for spec in specs:  # all that can fail comes before the first write
            self._kernels[spec] = self._find(spec, self.device)
        return True

    def launch(self, spec: Spec, through: Callable[..., None] | None = None, /, **given: Any) -> None:
        """`given` is the contract's attributes. `through(kernel, tensors, scalars)` may stand in for the one call."""
        kernel = self._kernels.get(spec) or self._find(spec, self.device)
        self._launch(kernel if through is None else functools.partial(through, kernel), *spec.arguments(given))

    def call(self, function: Callable[..., Any], *arguments: Any, gives: Sequence[Like] = ()) -> Any:
        """Any other work. It gets its tensors as `arguments`, never by a closure, and `gives` describes its results."""
        return function(*arguments)

    def convert(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """`call`, for a function with no effect but its result. A recording runs it once to learn the layout."""
        return function(*arguments)

    def dense(self, tensor: Any, dtype: torch.dtype | None = None) -> Any:
        """Contiguous, and in any `dtype`. Like the next two, it copies only if it must, and passes `None`."""
        if tensor is None or (tensor.is_contiguous() and (dtype is None or dtype is tensor.dtype)):
            return tensor
        return self.convert(memory.dense, tensor, dtype or tensor.dtype)

    def rows(self, tensor: Any) -> Any:
        """With stride 1 in its last axis."""
        return tensor if tensor is None or tensor.stride(-1) == 1 else self.convert(_with_dense_rows, tensor)

    def flags(self, mask: Any) -> Any:
        """In bool."""
        return mask if mask is None or mask.dtype is torch.bool else self.convert(_as_flags, mask)

    def _launch(self, kernel: Kernel, tensors: Any, scalars: Any) -> None:
        kernel(tensors, scalars)


def _with_dense_rows(tensor: Tensor) -> Tensor:
    """The smallest copy: an expanded axis stays one."""
    once = tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride()[:-1])
    part = tensor[once]
    # One column is contiguous with any stride.
    copy = part.clone(memory_format=torch.contiguous_format) if part.is_contiguous() else memory.dense(part, part.dtype)
    return copy.expand(tensor.shape)


def _as_flags(mask: Tensor) -> Tensor:
    validation.check_mask_values(mask)
    return mask.bool().contiguous()
