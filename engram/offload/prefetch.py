"""What offloaded tables share: rows are read on the host, in the background if they were announced."""

from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engram.functional import fp8
from engram.modules.table import Table

# Enough for a few batches in flight. Older prefetches are dropped, so unused ones can't pile up.
_MOST_PENDING = 4


class _Prefetch(NamedTuple):
    rows: Tensor  # on the host
    source: Hashable  # the device asked for, and the table's version
    values: "Future[list[Tensor]]"


class OffloadedTable(Table):
    """A prefetch is matched to a lookup by the rows' values, so it can only ever give what the lookup would."""

    _pending: tuple[_Prefetch, ...] = ()

    def read(self, rows: Tensor) -> list[Tensor]:
        """What is stored for `rows` `[N]`: their values, `[N, head_dim]`, then any FP8 multipliers. All on the host."""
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
        host_rows = rows.flatten().cpu()
        # A thread of its own leaves nothing to shut down, copy or repair after a fork.
        worker = ThreadPoolExecutor(1, thread_name_prefix="engram-prefetch")
        values = worker.submit(self._fetch, host_rows, rows.device)
        worker.shutdown(wait=False)
        self._pending = (*self._pending, _Prefetch(host_rows, self._source(rows), values))[-_MOST_PENDING:]

    @torch.compiler.disable
    def forward(self, rows: Tensor) -> Tensor:
        host_rows = rows.flatten().cpu()
        if self.is_learning():
            self._pending = ()
        prefetch = self._take(host_rows, self._source(rows))
        if prefetch is None:
            stored = [part.to(rows.device) for part in self.read(host_rows)]
        else:
            stored = prefetch.values.result()
            if not rows.is_cpu:
                for part in stored:  # allocated on the worker's stream
                    part.record_stream(torch.accelerator.current_stream(rows.device))
        # Decoded here: half the bytes cross the bus, and the worker starts no threads to compete with the model's.
        values = stored[0] if len(stored) == 1 else fp8.decode_rows(*stored)
        return values.view(*rows.shape, self.embedding_dim)

    def _source(self, rows: Tensor) -> Hashable:
        return rows.device, self.version()

    def _take(self, rows: Tensor, source: Hashable) -> _Prefetch | None:
        for prefetch in self._pending:
            if prefetch.source == source and torch.equal(prefetch.rows, rows):
                self._pending = tuple(other for other in self._pending if other is not prefetch)
                return prefetch
        return None

    @torch.no_grad()
    def _fetch(self, rows: Tensor, device: torch.device) -> list[Tensor]:
        stored = self.read(rows)
        if device.type == "cpu":
            return stored
        # On a stream of its own, the copy overlaps the blocks that are computing. It has ended when `to` returns.
        with torch.Stream(device):
            return [part.to(device) for part in stored]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_pending": ()}
