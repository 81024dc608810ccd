"""Turns a plan into a *bound list*: its steps with all decided but the tensors' addresses.

Checks and stride arithmetic cost many times what a decoding step's kernels do, and depend on metadata alone. A list
holds no tensor, no module and no memory, and a replay changes nothing in it. So any thread or stream may replay it, a
graph may capture that, and it can only go stale through what its plan has read.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engram.kernels import memory
from engram.kernels.backends.interface import FindKernel, Kernel, NativeKernel, refuse_freed
from engram.kernels.plan import Like, Plan

# Scratch tensors up to this size share one allocation. Beside the work on a larger one, its own costs nothing.
_MOST_SHARED_BYTES = 1 << 20
_ALIGNMENT = 512  # as the devices' own allocators'


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: list[int]  # places in a replay's values
    results: list[int]
    by_address: bool = False


class Recording(Plan):
    """Runs nothing. The tensors that it hands to the plan are uninitialised, and stand for those of a replay."""

    def __init__(self, device: torch.device, find: FindKernel, tensors: Sequence[Tensor | None]) -> None:
        super().__init__(device, find, owner=object())
        self._values: list[Any] = [None, self.owner]
        self._places = {id(None): 0, id(self.owner): 1}
        self._allocated: list[int] = []
        self._steps: list[_Step] = []
        # A tensor that is given twice now may not be next time.
        self.inputs = [self._add(t if t is None or id(t) not in self._places else t.detach()) for t in tensors]

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self._allocated.append(len(self._values))
        return self._add(torch.empty(shape, dtype=dtype, device=self.device))

    def call(self, function: Callable[..., Any], *arguments: Any, gives: Sequence[Like] = ()) -> Any:
        results = [torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in gives]
        self._record(function, arguments, results)
        return results[0] if len(results) == 1 else results

    def convert(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        result = function(*arguments)
        self._record(function, arguments, [result])
        return result

    def finish(self, results: Tensor | Sequence[Tensor | None] | None) -> Callable[..., Any]:
        """Give `replay(tensors, owner=None)`, which returns what stands where the plan's `results` do."""
        returned = [self._places[id(each)] for each in (results if isinstance(results, tuple) else (results,))]
        addressed, as_tensors = set[int](), set(returned)
        for step in self._steps:
            (addressed if step.by_address else as_tensors).update(step.arguments)
        allocators, offsets, size = [], [], 0
        for place in self._allocated:
            like = self._values[place]
            if place in as_tensors or like.nbytes > _MOST_SHARED_BYTES:
                allocators.append((place, memory.allocator(like.shape, like.dtype, self.device)))
            else:
                offsets.append((place, size))
                size += math.ceil(like.nbytes / _ALIGNMENT) * _ALIGNMENT
        given = addressed.difference([0], dict(offsets), *[step.results for step in self._steps])
        return functools.partial(
            _replay,
            [None if isinstance(each, Tensor) else each for each in self._values],
            allocators,
            sorted(given),
            memory.allocator((size,), torch.uint8, self.device) if offsets else None,
            offsets,
            [(step.function, _picker(step.arguments), step.results, step.by_address) for step in self._steps],
            _picker(returned) if isinstance(results, tuple) else operator.itemgetter(*returned),
        )

    def _launch(self, kernel: Kernel, tensors: Any, scalars: Any) -> None:
        places = [self._places[id(each)] for each in tensors]
        if isinstance(kernel, NativeKernel):
            self._steps.append(_Step(kernel.bind(scalars), places, [], by_address=True))
        else:
            self._steps.append(_Step(functools.partial(_on_tensors, kernel, type(tensors), scalars), places, []))

    def _record(self, function: Callable[..., Any], arguments: Sequence[Any], results: list[Tensor]) -> None:
        """A `KeyError` here or in `_launch` means that the plan has made a tensor by itself."""
        known = [
            each if isinstance(each, Tensor) or id(each) in self._places else self._add(each) for each in arguments
        ]
        places = [self._places[id(each)] for each in known]
        self._steps.append(_Step(function, places, [self._places[id(self._add(each))] for each in results]))

    def _add(self, value: Any) -> Any:
        if value is not None:
            self._places[id(value)] = len(self._values)
        self._values.append(value)
        return value


def _picker(places: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """`itemgetter` would not wrap a single item."""
    return operator.itemgetter(*places) if len(places) > 1 else operator.itemgetter(slice(places[0], places[0] + 1))


def _on_tensors(kernel: Kernel, kind: Any, scalars: Any, *tensors: Tensor | None) -> None:
    kernel(kind._make(tensors), scalars)


def _replay(
    constants: list[Any],
    allocators: list[tuple[int, Callable[[], Tensor]]],
    given: list[int],
    new_scratch: Callable[[], Tensor] | None,
    offsets: list[tuple[int, int]],
    steps: list[tuple[Any, Any, list[int], bool]],
    pick_results: Callable[[list[Any]], Any],
    tensors: Sequence[Tensor | None],
    owner: Any = None,
) -> Any:
    values, addresses = constants.copy(), [0] * len(constants)
    values[1 : len(tensors) + 2] = owner, *tensors
    for place, allocate in allocators:
        values[place] = allocate()
    for place in given:
        addresses[place] = values[place].data_ptr() or refuse_freed(values[place])
    if new_scratch is not None:
        scratch = new_scratch()
        start = scratch.data_ptr()
        for place, offset in offsets:
            addresses[place] = start + offset
    for function, pick, results, by_address in steps:
        if by_address:
            function(pick(addresses))
            continue
        made = function(*pick(values))
        if results:
            for place, tensor in zip(results, made if len(results) > 1 else (made,), strict=True):
                values[place], addresses[place] = tensor, tensor.data_ptr()
    return pick_results(values)
