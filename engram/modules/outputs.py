"""A module's output must not be a view. FSDP2 hooks it, and writing to a view (`h += 1`) drops the view's hooks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engram import torch_private


def reshaped(result: Tensor, shape: Sequence[int]) -> Tensor:
    """`result` in `shape`, neither a copy nor, to autograd, a view. Nothing else may hold or have saved `result`."""
    return torch_private.untracked_view(result.contiguous(), shape)


def unviewed(result: Tensor) -> Tensor:
    """A kernel's result is no view, but the reference formula's may be."""
    is_view = not torch.compiler.is_compiling() and torch_private.is_view(result)
    return reshaped(result, result.shape) if is_view else result
