"""Refusing a call whose fault may lie in a tensor's values."""

import torch
from torch import Tensor


def require(condition: Tensor | bool, problem: str) -> None:
    """Raise a `ValueError` unless all of `condition` holds. A compiled graph can only assert it."""
    if isinstance(condition, Tensor):
        condition = condition.all()
        if torch.compiler.is_compiling():
            torch._assert_async(condition, problem)
            return
    if not condition:
        raise ValueError(problem)
