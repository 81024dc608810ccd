"""Gives an NVIDIA GPU a view of a tensor in host memory."""

import os
import threading
import weakref
from ctypes import byref, c_size_t, c_uint64, c_void_p

import torch
from torch import Tensor

from engram import torch_private
from engram.kernels import memory
from engram.kernels.backends.cuda.driver import DriverError, Gpu, open_driver
from engram.kernels.backends.devices import is_capturing

CU_MEMHOSTREGISTER_PORTABLE, CU_MEMHOSTREGISTER_DEVICEMAP = 1, 2


class _Lock:
    """Memory that is locked where it lies: `Tensor.pin_memory` would copy a table that may fill the machine."""

    def __init__(self, tensor: Tensor, gpu: Gpu) -> None:
        self.start, self.end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP
        gpu.call("cuMemHostRegister_v2", c_void_p(self.start), c_size_t(tensor.nbytes), flags)
        # A lock outlives `munmap`, and a GPU would read the old pages for the next table at this address.
        self.storage = tensor.untyped_storage()
        self.gpus: dict[torch.device, Gpu] = {}  # all that have read it
        self.views: weakref.WeakSet[_LockedPages] = weakref.WeakSet()
        self.process = os.getpid()  # a forked child can't use the driver

    def unlock(self) -> bool:
        """False if it must wait. A sync would fail during a capture on any thread, and spoil it."""
        try:
            if any(map(is_capturing, self.gpus)):
                return False
            for gpu in self.gpus.values():
                gpu.call("cuCtxSynchronize")
            gpu.call("cuMemHostUnregister", c_void_p(self.start))
        except RuntimeError:  # as when a device-side assert has ended the context
            return False
        return True


_locks: list[_Lock] = []
_guard = threading.RLock()


class _LockedPages:
    def __init__(self, tensor: Tensor, device: torch.device) -> None:
        gpu, address = Gpu(open_driver(), device.index or 0), c_uint64()
        self._storage = tensor.untyped_storage()
        with _guard:
            unlock_unused()
            if lock := _lock_for(tensor, gpu):
                lock.views.add(self)
                lock.gpus[device] = gpu
        gpu.call("cuMemHostGetDevicePointer_v2", byref(address), c_void_p(tensor.data_ptr()), 0)
        self.__cuda_array_interface__ = {
            "shape": (tensor.nbytes,),
            "typestr": "|u1",
            "data": (address.value, False),
            "version": 2,
        }


def _lock_for(tensor: Tensor, gpu: Gpu) -> _Lock | None:
    """Layers on several GPUs may share one. `None` if the tensor's owner has pinned it."""
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    for lock in _locks:
        if lock.start < end and start < lock.end:
            if lock.storage is tensor.untyped_storage() and lock.start <= start and end <= lock.end:
                return lock
            raise DriverError("some of its addresses are locked for another table")
    if tensor.is_pinned():
        return None
    _locks.append(lock := _Lock(tensor, gpu))
    return lock


def unlock_unused() -> None:
    """It waits for the GPUs, so only a user's own call may lead here, and never the garbage collector."""
    with _guard:
        _locks[:] = [each for each in _locks if each.views or each.process != os.getpid() or not each.unlock()]


memory.when_emptied.append(unlock_unused)


def _as_device_bytes(pages: _LockedPages, device: torch.device) -> Tensor:
    """The result keeps `pages` alive."""
    return torch.as_tensor(pages, device=device)


def device_view(tensor: Tensor, device: torch.device) -> Tensor:
    """The memory of a contiguous CPU tensor, as a tensor of `device`. It stays locked while the view lives."""
    with torch.inference_mode(False):
        view = _as_device_bytes(_LockedPages(tensor, device), device).view(tensor.dtype).view(tensor.shape)
    torch_private.mark_static_address(view)  # or `reduce-overhead` would copy it to the GPU for each replay
    return view
