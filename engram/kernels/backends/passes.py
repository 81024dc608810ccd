"""Leaves out TileLang passes that take most of the time to lower, and do nothing for our programs."""

from collections import Counter
from typing import Any

from tilelang import tvm

_NEEDLESS = (
    "tl.LegalizeNegativeIndex",  # no index here is negative
    "tl.PlanAndUpdateBufferAllocationLocation",  # the compiler finds each array's lifetime itself
)


@tvm.instrument.pass_instrument
class SkipNeedless:
    """For one lowering. Each of `others` is a pass's name, or that with the number of one of its runs, from 1."""

    def __init__(self, *others: str | tuple[str, int]) -> None:
        self._skipped, self._runs = _NEEDLESS + others, Counter[str]()

    def should_run(self, module: Any, info: Any) -> bool:
        self._runs[name := str(info.name)] += 1
        return name not in self._skipped and (name, self._runs[name]) not in self._skipped
