"""Builds and loads `allocator.h`, against the headers that PyTorch ships for extensions."""

import ctypes
import functools
import warnings
from pathlib import Path

import torch

from engram import torch_private
from engram.kernels.backends import cache
from engram.kernels.backends.cpu import compiler
from engram.kernels.backends.interface import KernelUnavailableError

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_FLAGS = ("-std=c++2a", "-O1", "-shared", "-fPIC", "-w", f"-D_GLIBCXX_USE_CXX11_ABI={torch_private.CXX11_ABI:d}")


def fetch() -> Path:
    def build(folder: Path) -> None:
        compiler.require()
        home, source = Path(torch.__file__).parent, folder / "allocator.cpp"
        source.write_text('#include "allocator.h"\n')
        compiler.compile_library(
            source, folder / "allocator.so", [*_FLAGS, f"-I{home}/include", f"-L{home}/lib", "-lc10"]
        )

    inputs = repr((_FLAGS, torch.__version__, torch.version.git_version, compiler.PLATFORM))
    return cache.fetch("cpu", "allocator", inputs, compiler.identify(), build) / "allocator.so"


@functools.cache
def load() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(str(fetch()))
    except (KernelUnavailableError, OSError) as error:
        warnings.warn(f"engram can't reuse large CPU tensors' memory, which is slower: {error}", RuntimeWarning, 2)
        return None
    library.allocator.restype, library.idle_bytes.restype = ctypes.c_void_p, ctypes.c_size_t
    if _HUGE_PAGES.exists() and "[never]" not in _HUGE_PAGES.read_text():
        library.allow_huge_pages()
    return library


def loaded() -> ctypes.CDLL | None:
    """Builds nothing."""
    return load() if load.cache_info().currsize else None
