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
from torch.overrides import TorchFunctionMode

from engram.kernels import memory
from engram.kernels.backends.interface import FindKernel, Kernel, NativeKernel, refuse_freed
from engram.kernels.plan import Like, Plan

# Scratch tensors up to this size share one allocation. Beside the work on a larger one, its own costs nothing.
_MOST_SHARED_BYTES = 1 << 20
_ALIGNMENT = 512  # as the devices' own allocators'
_METADATA = {"shape", "size", "ndim", "dim", "numel", "__len__", "stride", "is_contiguous", "layout", "is_nested"}
_METADATA |= {"dtype", "itemsize", "element_size", "nbytes", "is_floating_point", "is_complex"}
_METADATA |= {"device", "is_cpu", "is_cuda", "is_meta"}


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: list[int]  # places in a replay's values
    results: list[int]
    by_address: bool = False


class _OnlyMetadata(TorchFunctionMode):
    """Refuses a plan's work on tensors, which no replay would do, and its reading of what a layout doesn't fix."""

    is_off = False

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options, name = options or {}, getattr(function, "__name__", "")
        name = getattr(function.__self__, "__name__", name) if name == "__get__" else name
        if self.is_off or name in _METADATA:
            return function(*arguments, **options)
        takes_tensors = _holds_tensor((*arguments, *options.values()))
        if not takes_tensors and not isinstance(result := function(*arguments, **options), Tensor):
            return result
        raise RuntimeError(
            f"a plan must read only its tensors' shapes, strides, dtypes and devices, but this one uses `{name}`, "
            "which later calls would leave out. Do that in p.call or p.convert."
        )


def _holds_tensor(values: Sequence[Any]) -> bool:
    return any(_holds_tensor(each) if isinstance(each, (tuple, list)) else isinstance(each, Tensor) for each in values)


def _may_use_tensors(method: Any) -> Any:
    @functools.wraps(method)
    def wrapper(self: "Recording", *arguments: Any, **options: Any) -> Any:
        was_off, self.guard.is_off = self.guard.is_off, True
        try:
            return method(self, *arguments, **options)
        finally:
            self.guard.is_off = was_off

    return wrapper


class Recording(Plan):
    """Runs nothing. The tensors that it hands to the plan are uninitialised, and stand for those of a replay.

    The plan is run inside `with recording.guard`.
    """

    needs, launch = _may_use_tensors(Plan.needs), _may_use_tensors(Plan.launch)

    def __init__(self, device: torch.device, find: FindKernel, tensors: Sequence[Tensor | None]) -> None:
        super().__init__(device, find, owner=object())
        self.guard = _OnlyMetadata()
        self._values: list[Any] = [None, self.owner]
        self._places = {id(None): 0, id(self.owner): 1}
        self._allocated: list[int] = []
        self._steps: list[_Step] = []
        # A tensor that is given twice now may not be next time.
        self.inputs = [self._add(t if t is None or id(t) not in self._places else t.detach()) for t in tensors]

    @_may_use_tensors
    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self._allocated.append(len(self._values))
        return self._add(torch.empty(shape, dtype=dtype, device=self.device))

    @_may_use_tensors
    def call(self, function: Callable[..., Any], *arguments: Any, gives: Sequence[Like] = ()) -> Any:
        results = [torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in gives]
        self._record(function, arguments, results)
        return results[0] if len(results) == 1 else results

    @_may_use_tensors
    def convert(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        result = function(*arguments)
        self._record(function, arguments, [result])
        return result

    def finish(self, results: Tensor | Sequence[Tensor | None] | None) -> Callable[..., Any]:
        """Give `replay(tensors, owner=None)`, which returns what stands where the plan's `results` do."""
        returned = [self._place(each) for each in (results if isinstance(results, tuple) else (results,))]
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
            type(results) if hasattr(results, "_fields") else None,
        )

    def _launch(self, kernel: Kernel, tensors: Any, scalars: Any) -> None:
        places = [self._place(each) for each in tensors]
        if isinstance(kernel, NativeKernel):
            self._steps.append(_Step(kernel.prepare(tensors, scalars), places, [], by_address=True))
        else:
            self._steps.append(_Step(functools.partial(_on_tensors, kernel, type(tensors), scalars), places, []))

    def _record(self, function: Callable[..., Any], arguments: Sequence[Any], results: list[Tensor]) -> None:
        known = [
            each if isinstance(each, Tensor) or id(each) in self._places else self._add(each) for each in arguments
        ]
        places = [self._place(each) for each in known]
        self._steps.append(_Step(function, places, [self._places[id(self._add(each))] for each in results]))

    def _place(self, value: Any) -> int:
        if id(value) not in self._places:
            raise RuntimeError(
                f"a plan must use only its arguments and what p gave it, but got another {type(value).__name__}"
            )
        return self._places[id(value)]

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
    named: Any,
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
    return pick_results(values) if named is None else tuple.__new__(named, pick_results(values))
