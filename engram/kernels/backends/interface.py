"""The interface behind which the CPU, CUDA and Ascend kernels stand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

import torch

from engram.kernels.contract import Spec

# Takes the spec's tensors and scalars, and runs on the tensors' device and its current stream, with no sync.
Kernel = Callable[[Any, Any], None]
FindKernel = Callable[[Spec, torch.device], Kernel]
Launch = Callable[[Sequence[int]], None]  # takes the tensors' addresses, with 0 for an absent one


@dataclass(frozen=True)
class NativeKernel:
    """A back end's own kernel. Unlike a reference, it needs no more of a tensor than its address."""

    bind: Callable[[Any], Launch]  # decides all that follows from the scalars

    def prepare(self, tensors: Any, scalars: Any) -> Launch:
        """For any tensors that are laid out like these. Only a kernel that watches its accesses needs them."""
        return self.bind(scalars)

    def __call__(self, tensors: Any, scalars: Any) -> None:
        addresses = [0 if each is None else each.data_ptr() or refuse_freed(each) for each in tensors]
        self.prepare(tensors, scalars)(addresses)


def refuse_freed(tensor: torch.Tensor) -> NoReturn:
    raise ValueError(f"every tensor must have memory, but the storage of one of shape {list(tensor.shape)} was freed")


class KernelUnavailableError(RuntimeError):
    """This machine can't build or run a kernel. The message names the cause and the cure."""


class Build(NamedTuple):
    """How far an ahead-of-time build got."""

    source: str
    suffix: str  # of a file that holds `source`
    outcome: str  # for a person: "compiled for avx2", "lowered; not compiled: ..."


class Backend(Protocol):
    name: str  # its folder, and its key among a declaration's programs
    # Whether each kernel is compared with the reference before its first use.
    checks_first_use: bool

    def count_cores(self, device: torch.device) -> int:
        """The default number of workers."""

    def is_capturing(self, device: torch.device) -> bool:
        """Whether the current stream is recording a graph."""

    def load(self, spec: Spec, device: torch.device) -> Kernel:
        """Build the kernel or take it from the disk cache. Raises `KernelUnavailableError`."""

    def build(self, spec: Spec, target: str) -> Build:
        """Fill the disk cache for `target` as far as this machine's tools allow. Needs no device."""
