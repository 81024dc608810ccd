"""Reads tensors' shapes and strides as the kernels' rows."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Strides = tuple[int, ...]


def token_rank(kv: Tensor, value: Tensor | None, hidden_size: int) -> int:
    """How many leading axes count tokens. `hidden_states` can't tell: `[B, 1, D]` fits both of its forms."""
    if value is not None:
        return value.ndim - 1
    return kv.ndim - (2 if kv.shape[-1] == hidden_size else 1)


def with_dense_rows(tensor: Tensor) -> Tensor:
    """`tensor` if its last axis has stride 1, and otherwise the smallest copy that has."""
    if tensor.stride(-1) == 1:
        return tensor
    once = tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride()[:-1])
    return tensor[once].contiguous().expand(tensor.shape)


def stream_stride(strides: Strides, rank: int, hidden_size: int) -> int:
    return strides[rank] if len(strides) == rank + 2 else hidden_size


class TokenAxes(NamedTuple):
    inner_tokens: int
    strides: list[tuple[int, int]]  # outer and inner, for each tensor


def merge_token_axes(shape: Sequence[int], *strides: Strides) -> TokenAxes | None:
    """Merge the axes that every tensor steps through evenly. `None` if more than the kernels' two remain."""
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(shape):
        steps = [each[axis] for each in strides]
        if size == 1:
            continue
        if axes and axes[-1][1] == [size * step for step in steps]:
            size *= axes.pop()[0]
        axes.append((size, steps))
    if len(axes) > 2:
        return None
    (_, outer), (inner_tokens, inner) = [(1, [0] * len(strides))] * (2 - len(axes)) + axes
    return TokenAxes(inner_tokens, list(zip(outer, inner, strict=True)))
