"""Gathers scattered rows from memory-mapped files.

Outside the page cache, each row would wait for the disk by itself. So their pages are announced first, and the disk
fetches many at once. That costs a microsecond for each row, which is why files that seem cached are just read.
"""

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from engram.checkpoint.files import FileTensor

# A large lookup reads this many rows ahead of the rest, to see whether they come from the disk.
_SAMPLE, _LEAST_SAMPLED = 16, 256
_SPANS_PER_CALL = 1024  # Linux's limit
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # Python names it only from 3.13 on

if _CAN_ADVISE := sys.platform != "win32":
    import resource

    _THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
    _libc = ctypes.CDLL(None)
    _madvise = _libc.madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class MappedRows:
    """The rows of a matrix whose pieces lie in any files, as bytes."""

    def __init__(self, pieces: list[FileTensor]) -> None:
        pieces = [piece for piece in pieces if piece.shape[0]]
        self._files = {path: _map(path) for path in {piece.path for piece in pieces}}
        self._size = size = pieces[0].row_bytes
        firsts = [self._files[piece.path][piece.start : piece.start + size] for piece in pieces]
        lowest = min(firsts, key=lambda row: row.ctypes.data)
        self._address = lowest.ctypes.data
        # A row's *place* is its distance from the lowest one, in bytes.
        places = np.array([row.ctypes.data - self._address for row in firsts])
        counts = np.array([piece.shape[0] for piece in pieces])
        self._ends = counts.cumsum()
        self._origins = places - (self._ends - counts) * size  # where row 0 would be
        # One index serves all files: this array has a row at every byte. Only the places of real rows are ever read.
        span = int((places + (counts - 1) * size).max()) + 1
        self._at = as_strided(lowest.view(f"V{size}"), (span,), (1,), writeable=False)

    def places(self, rows: np.ndarray) -> np.ndarray:
        if len(rows) and not 0 <= rows.min() <= rows.max() < self._ends[-1]:
            raise IndexError(f"rows must be from 0 to {self._ends[-1] - 1}, but got {rows.min()} to {rows.max()}")
        piece = self._ends.searchsorted(rows, side="right") if len(self._ends) > 1 else 0
        return rows * self._size + self._origins[piece]

    def read(self, places: np.ndarray) -> np.ndarray:
        return self._at[places].view(np.uint8).reshape(-1, self._size)

    def announce(self, places: np.ndarray) -> None:
        addresses = np.unique(places) + self._address
        starts = addresses - addresses % mmap.PAGESIZE
        spans = np.stack([starts, addresses + self._size - starts], axis=1)
        for first in range(0, len(spans), _SPANS_PER_CALL):
            if not _announce_together(batch := spans[first : first + _SPANS_PER_CALL]):
                for start, size in batch.tolist():
                    _madvise(start, size, mmap.MADV_WILLNEED)


class RowReader:
    """Reads the same rows of several matrices."""

    def __init__(self, matrices: list[MappedRows]) -> None:
        self._matrices = matrices
        self._was_cold = _CAN_ADVISE
        self.warm_reads = 0  # since the disk was last needed

    def announce(self, rows: np.ndarray) -> None:
        before = _disk_reads()
        for matrix in self._matrices if _CAN_ADVISE else ():
            matrix.announce(matrix.places(rows))
        self.warm_reads *= _disk_reads() == before

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        wanted = [(matrix, matrix.places(rows)) for matrix in self._matrices]
        before = _disk_reads()
        if not self._was_cold and len(rows) >= _LEAST_SAMPLED:
            matrix, places = wanted[0]
            matrix.read(places[:: len(rows) // _SAMPLE | 1])
            self._was_cold = _disk_reads() != before
        if self._was_cold:
            for matrix, places in wanted:
                matrix.announce(places)
        found = [matrix.read(places) for matrix, places in wanted]
        self._was_cold = _disk_reads() != before
        self.warm_reads = 0 if self._was_cold else self.warm_reads + 1
        return found


def _announce_together(spans: np.ndarray) -> bool:
    """A third faster, and it leaves Python's lock to other threads. Linux allows it without privileges from 6.13 on."""
    try:
        advise, process = _libc.process_madvise, os.pidfd_open(os.getpid())
    except (AttributeError, OSError):
        return False
    try:
        vectors = ctypes.c_void_p(spans.ctypes.data), ctypes.c_size_t(len(spans))
        return advise(process, *vectors, mmap.MADV_WILLNEED, 0) > 0
    finally:
        os.close(process)


def _disk_reads() -> int:
    """`mincore` would cost a call for each row, and calls any file cached that the process may not write."""
    if not _CAN_ADVISE:
        return 0
    usage = resource.getrusage(_THIS_THREAD)
    return usage.ru_inblock + usage.ru_majflt


def _map(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if _CAN_ADVISE:
        mapping.madvise(mmap.MADV_RANDOM)  # reading ahead would only evict rows in use
    return np.frombuffer(mapping, np.uint8)


def as_tensors(saved: Mapping[str, FileTensor]) -> dict[str, Tensor]:
    """Mapped, not read. A write changes no file, and Linux sets no memory aside for one."""
    files, found = {}, {}
    for path in {each.path for each in saved.values()}:
        with path.open("rb") as file:
            options: Any = {"flags": mmap.MAP_PRIVATE | _NO_RESERVE} if _NO_RESERVE else {"access": mmap.ACCESS_COPY}
            files[path] = mmap.mmap(file.fileno(), 0, **options)
    for key, (_, path, start, shape, dtype) in saved.items():
        size = math.prod(shape) * dtype.itemsize
        data = torch.frombuffer(files[path], dtype=torch.uint8, count=size, offset=start) if size else None
        found[key] = torch.empty(shape, dtype=dtype, device="cpu") if data is None else data.view(dtype).view(shape)
    return found
