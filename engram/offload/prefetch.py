"""What offloaded tables share: rows are read on the host, in the background if they were announced."""

from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engram.modules.table import Table

# Enough for a few batches in flight. Older prefetches are dropped, so unused ones can't pile up.
_MOST_PENDING = 4


class _Prefetch(NamedTuple):
    rows: Tensor  # on the host
    source: Hashable  # the device asked for, and the table's version
    values: "Future[Tensor]"


class OffloadedTable(Table):
    """A prefetch is matched to a lookup by the rows' values, so it can only ever give what the lookup would."""

    _pending: tuple[_Prefetch, ...] = ()

    def read(self, rows: Tensor) -> Tensor:
        """The values of `rows`. Both are on the host."""
        raise NotImplementedError

    def version(self) -> Hashable:
        """Changes when the table's values do."""
        return None

    def is_learning(self) -> bool:
        """Whether a lookup needs a gradient, or an optimizer has one to apply. A fused step leaves `version` alone."""
        return False

    @torch.compiler.disable
    def prefetch(self, rows: Tensor) -> None:
        if self.is_learning():
            return
        host_rows = rows.cpu()
        # A thread of its own leaves nothing to shut down, copy or repair after a fork.
        worker = ThreadPoolExecutor(1, thread_name_prefix="engram-prefetch")
        values = worker.submit(self._fetch, host_rows, rows.device)
        worker.shutdown(wait=False)
        self._pending = (*self._pending, _Prefetch(host_rows, self._source(rows), values))[-_MOST_PENDING:]

    @torch.compiler.disable
    def forward(self, rows: Tensor) -> Tensor:
        host_rows = rows.cpu()
        if self.is_learning():
            self._pending = ()
        prefetch = self._take(host_rows, self._source(rows))
        if prefetch is None:
            return self.read(host_rows).to(rows.device)
        values = prefetch.values.result()
        if values.device.type != "cpu":
            # Allocated on the worker's stream.
            values.record_stream(torch.accelerator.current_stream(values.device))
        return values

    def _source(self, rows: Tensor) -> Hashable:
        return rows.device, self.version()

    def _take(self, rows: Tensor, source: Hashable) -> _Prefetch | None:
        for prefetch in self._pending:
            if prefetch.source == source and torch.equal(prefetch.rows, rows):
                self._pending = tuple(other for other in self._pending if other is not prefetch)
                return prefetch
        return None

    @torch.no_grad()
    def _fetch(self, rows: Tensor, device: torch.device) -> Tensor:
        values = self.read(rows)
        if device.type == "cpu":
            return values
        # On a stream of its own, the copy overlaps the blocks that are computing. It has ended when `to` returns.
        with torch.Stream(device):
            return values.to(device)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_pending": ()}
