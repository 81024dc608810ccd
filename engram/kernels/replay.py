"""Repeats a launch without working it out again.

Checking arguments and reading their strides costs several times what a decoding step's kernel does, and depends on
metadata alone. So the first call with some metadata is recorded, and later ones only allocate and launch.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engram.kernels import memory
from engram.kernels.backend import FindKernel, Kernel
from engram.kernels.contracts import Spec

Launcher = Callable[..., tuple[Any, ...]]
_MOST_RECORDINGS = 1024


class _Launch(NamedTuple):
    spec: Spec
    device: torch.device
    tensors: Any
    scalars: Any


def replayable(tensor_count: int) -> Callable[[Launcher], Launcher]:
    """Decorate `launcher(find, *tensors, *options) -> outputs`, whose options are hashable.

    A call is replayed only if it made one launch, on nothing but its arguments and its outputs. One that copied an
    argument, or split the work, runs in full each time.
    """

    def decorate(launcher: Launcher) -> Launcher:
        replays: dict[Any, Launcher] = {}

        @functools.wraps(launcher)
        def call(find: FindKernel, *arguments: Any) -> tuple[Any, ...]:
            tensors = arguments[:tensor_count]
            try:
                layouts = [None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors]
            except RuntimeError:  # sparse or nested: the launcher's checks have a better message
                return launcher(find, *arguments)
            key = *layouts, arguments[tensor_count:]
            if replay := replays.get(key):
                return replay(find, tensors)
            launches: list[_Launch] = []
            outputs = launcher(functools.partial(_find_and_record, find, launches), *arguments)
            if len(launches) == 1 and (replay := _make_replay(launches[0], tensors, outputs)):
                if len(replays) >= _MOST_RECORDINGS:
                    replays.clear()
                replays[key] = replay
            return outputs

        return call

    return decorate


def _find_and_record(find: FindKernel, launches: list[_Launch], spec: Spec, device: torch.device) -> Kernel:
    kernel = find(spec, device)

    def record(tensors: Any, scalars: Any) -> None:
        launches.append(_Launch(spec, device, tensors, scalars))
        kernel(tensors, scalars)

    return record


def _make_replay(launch: _Launch, given: Sequence[Tensor | None], outputs: Sequence[Any]) -> Launcher | None:
    fresh = [output for output in outputs if output is not None and not any(output is each for each in given)]
    known = [*given, *fresh, None]
    places = {id(tensor): place for place, tensor in enumerate(known)}
    # A tensor that was given twice doesn't show which of its two places the launch took it from.
    distinct = all(tensor is None or places[id(tensor)] == place for place, tensor in enumerate(known))
    if not distinct or not all(id(tensor) in places for tensor in launch.tensors):
        return None
    pick_tensors = operator.itemgetter(*(places[id(tensor)] for tensor in launch.tensors))
    pick_outputs = operator.itemgetter(*(places[id(output)] for output in outputs), -1)  # two or more give a tuple
    allocators = [memory.allocator(tensor.shape, tensor.dtype, tensor.device) for tensor in fresh]
    spec, device, as_tensors, scalars = launch.spec, launch.device, type(launch.tensors), launch.scalars

    def replay(find: FindKernel, given: Sequence[Tensor | None]) -> tuple[Any, ...]:
        known = [*given, *[allocate() for allocate in allocators], None]
        find(spec, device)(tuple.__new__(as_tensors, pick_tensors(known)), scalars)
        return pick_outputs(known)[:-1]

    return replay
