"""A frozen host table that a GPU reads by itself, over the bus, so that the host never waits for the row numbers."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engram import torch_private
from engram.dispatch.op import at_once
from engram.kernels.backends import devices
from engram.kernels.backends.cuda.driver import DriverError
from engram.kernels.backends.devices import is_capturing
from engram.kernels.backends.interface import KernelUnavailableError
from engram.kernels.fetch import fetch
from engram.modules.table import NOT_STORED, Stored
from engram.offload.locking import device_view
from engram.offload.prefetch import OffloadedTable
from engram.torch_private import is_plain


class _Prefetch(NamedTuple):
    rows: Tensor
    stored: list[Tensor]
    versions: list[int | None]  # the parts'
    is_captured: bool


class _Pinned:
    """A table's parts as tensors of `device`. `views` is empty if they could not be locked.

    A part with two axes has a row for each of the table's, and any other holds for them all.
    """

    def __init__(self, parts: list[Tensor], device: torch.device) -> None:
        self.parts, self.device, self._addresses = parts, device, [each.data_ptr() for each in parts]
        self.prefetched: _Prefetch | None = None
        self._streams = torch.get_device_module(device)
        self._side = self._streams.Stream(device)
        try:
            self.views = [device_view(each, device) for each in parts]
        except (DriverError, KernelUnavailableError) as error:
            self.views = []
            problem = f"engram can't pin a host table ({error}), so its lookups wait for the GPU"
            warnings.warn(problem, RuntimeWarning, stacklevel=2)

    def is_of(self, parts: list[Tensor], device: torch.device) -> bool:
        if device != self.device or len(parts) != len(self.parts):
            return False
        if torch.compiler.is_compiling():
            return all(new is old for new, old in zip(parts, self.parts, strict=True))
        return all(
            new is old and new.data_ptr() == address
            for new, old, address in zip(parts, self.parts, self._addresses, strict=True)
        )

    def prefetch(self, rows: Tensor) -> None:
        self._take_prefetch()
        stored = [each.new_empty(len(rows), each.shape[1]) if each.ndim == 2 else each for each in self.views]
        self._side.wait_stream(self._streams.current_stream(self.device))
        with self._streams.stream(self._side):
            self._fetch(rows, None, stored)
        if not rows.is_cpu:
            for tensor in rows, *(each for each in stored if each.ndim == 2):
                tensor.record_stream(self._side)
        self.prefetched = _Prefetch(rows, stored, self._versions(), is_capturing(rows.device))

    def read(self, rows: Tensor) -> list[Tensor]:
        """The device compares the rows with those that were prefetched, and reads any that differ."""
        ahead = None if torch.compiler.is_compiling() else self._take_prefetch()
        if ahead is None or ahead.rows.shape != rows.shape:
            return [each.index_select(0, rows) if each.ndim == 2 else each for each in self.views]
        self._fetch(rows, ahead.rows, ahead.stored)
        return ahead.stored

    def finish_reads(self) -> None:
        self.prefetched = None
        self._streams.synchronize(self.device)

    def _fetch(self, rows: Tensor, held: Tensor | None, stored: list[Tensor]) -> None:
        for view, target in zip(self.views, stored, strict=True):
            if view.ndim == 2:
                fetch(at_once(rows.device), rows, held, view, target)

    def _take_prefetch(self) -> _Prefetch | None:
        """Let the current stream wait for it. A graph's replays must not rely on what was fetched outside it."""
        ahead, self.prefetched = self.prefetched, None
        if ahead is None or ahead.is_captured != is_capturing(ahead.rows.device):
            return None
        self._streams.current_stream(self.device).wait_stream(self._side)
        return ahead if ahead.versions == self._versions() else None

    def _versions(self) -> list[int | None]:
        return [torch_private.version(each) for each in self.parts]


class PinnableTable(OffloadedTable):
    """Where it can't be pinned, its rows go through the host."""

    _pinned: _Pinned | None = None

    def parts(self) -> list[Tensor]:
        """All that is stored, in the order of `read`."""
        raise NotImplementedError

    def as_stored(self, parts: list[Tensor]) -> Stored:
        raise NotImplementedError

    def forward(self, rows: Tensor) -> Tensor:
        pinned = self._pinned_for(rows.device)
        if pinned is None:
            return super().forward(rows)
        return self.decode(pinned.read(_flat(rows))).view(*rows.shape, self.embedding_dim)

    def stored(self, device: torch.device) -> Stored:
        pinned = self._pinned_for(device)
        if pinned is None or not is_plain(self, PinnableTable):
            return NOT_STORED
        return self.as_stored(pinned.views) if torch.compiler.is_compiling() or not pinned.prefetched else NOT_STORED

    def prefetch(self, rows: Tensor) -> None:
        pinned = self._pinned_for(rows.device)
        if pinned is None:
            super().prefetch(rows)
        elif not torch.compiler.is_compiling():  # a compiled graph has one stream
            pinned.prefetch(_flat(rows))

    def _pinned_for(self, device: torch.device) -> _Pinned | None:
        """If `device` can read the table directly. Only an eager call pins it."""
        if not devices.traits(device).reads_pinned_memory or torch_private.is_exporting():
            return None
        parts = self.parts()
        if parts[0].requires_grad:
            return None
        if self._pinned is None or not self._pinned.is_of(parts, device):
            if torch.compiler.is_compiling() or not all(t.device.type == "cpu" and t.is_contiguous() for t in parts):
                return None
            self._pinned = None  # unlocks the old pages first
            self._pinned = _Pinned(parts, device)
        return self._pinned if self._pinned.views else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        if self._pinned is not None and not self._pinned.is_of(self.parts(), self._pinned.device):
            self._pinned = None
        return self

    def finish_reads(self) -> None:
        """Before the host writes the table."""
        if self._pinned is not None:
            self._pinned.finish_reads()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.finish_reads()
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_pinned": None}


def _flat(rows: Tensor) -> Tensor:
    return rows.flatten().long().contiguous()
