"""The one place that chooses how a call reaches its kernel."""

import enum
import sys
from typing import Any

import torch
from torch import Tensor

from engram import torch_private
from engram.dispatch import settings
from engram.torch_private import is_intercepted, is_transformed, is_watched

_PLAIN = {Tensor, torch.nn.Parameter, type(None)}

# Ops with their DTensor rules, which are registered once someone has imported DTensor.
sharding_rules: list[tuple[Any, Any]] = []


class Route(enum.Enum):
    REFERENCE = enum.auto()  # a custom op would silently give zero tangents
    OP = enum.auto()  # someone is tracing or intercepting, and must see the call
    EAGER = enum.auto()  # skips the dispatcher's cost


def is_recomputing() -> bool:
    """A forward pass that runs during a backward pass is a checkpoint's, on an older batch."""
    return torch_private.is_in_backward()


def beneath_transforms(tensor: Tensor) -> Tensor | None:
    """The tensor that `torch.func` has wrapped, or `None` while tracing, when its values can't be read."""
    if torch.compiler.is_compiling() or is_intercepted():
        return None
    plain = torch.func.debug_unwrap(tensor)
    return plain if type(plain) in _PLAIN else None


def is_portable() -> bool:
    """Whether a graph is being recorded for a runtime that may not have this package's ops."""
    return (torch_private.is_exporting() or torch.jit.is_tracing()) and settings.backend() == "reference"


def choose(*tensors: Tensor | None) -> Route:
    if torch.compiler.is_dynamo_compiling() or is_watched() or not _PLAIN.issuperset(map(type, tensors)):
        if is_transformed():
            return Route.REFERENCE
        _register_sharding_rules()
        return Route.REFERENCE if is_portable() else Route.OP
    for tensor in tensors:
        # Its memory holds the negatives of its values. The dispatcher can't mend that for an op that writes in place.
        if tensor is not None and tensor.is_neg():
            return Route.REFERENCE
    return Route.EAGER


def choose_backward(grad: Tensor, *tensors: Tensor | None) -> Route:
    """The kernels' gradients can't be differentiated again (`create_graph`) or batched (`is_grads_batched`)."""
    if torch.is_grad_enabled():
        return Route.REFERENCE
    route = choose(grad, *tensors)
    if route is not Route.EAGER:
        return route
    if torch_private.is_batched_gradient(grad):
        return Route.REFERENCE
    return Route.OP if torch_private.is_zero_without_memory(grad) else route  # such as `sgn`'s, until it is dispatched


def needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


# Importing DTensor is slow, so these two leave it to its users.
def is_dtensor(tensor: Tensor | None) -> bool:
    return "torch.distributed.tensor" in sys.modules and isinstance(tensor, torch.distributed.tensor.DTensor)


@torch_private.constant_when_compiling
def _register_sharding_rules() -> None:
    while sharding_rules and "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor.experimental import register_sharding

        op, rule = sharding_rules.pop()
        register_sharding(op)(rule)
