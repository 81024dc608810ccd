"""The CUDA back end, with g++ in the place of NVRTC and the model in the place of the driver and the GPU."""

import ctypes
import functools
import importlib.metadata
import re
from collections.abc import Callable
from pathlib import Path

import torch

from engram.kernels.backends.cuda import binaries
from engram.kernels.backends.cuda.backend import CudaBackend
from tests.host_model.calls import Traffic, Watched
from tests.host_model.compiler import compile_library, load_runtime

FOLDER = Path(__file__).parent
GPUS = "sm_90a", "sm_80", "sm_100a", "sm_86", "sm_75"  # by device index

# See accesses.cpp. Unoptimised, every access in the source is made; an unset local holds -1.7e38.
_KERNEL_FLAGS = (
    "-O0",
    "-fsanitize=thread",
    "--param=tsan-instrument-func-entry-exit=0",
    "-nodefaultlibs",
    "-ftrivial-auto-var-init=pattern",
)
_REWRITES = {
    '#include "prelude.h"': '#include "device.h"\n#include "portable.h"',
    r"extern __shared__ __align__\(\d+\) (\w+) (\w+)\[\];": r"\1* \2 = (\1*)model::cuda::shared_memory::base();",
}
_ENTRY = """
extern "C" void {name}_entry(void** arguments) {{ model::cuda::call({name}, arguments); }}
extern "C" const int {name}_bound = {threads};
"""


def compile_for_host(source: str) -> Path:
    for pattern, replacement in _REWRITES.items():
        source = re.sub(pattern, replacement, source)
    for threads, name in re.findall(r"__launch_bounds__\((\d+), \d+\) (\w+)", source):
        source += _ENTRY.format(name=name, threads=threads)
    return compile_library("cuda", source, FOLDER, [*_KERNEL_FLAGS, f"-I{Path(binaries.__file__).parent}"])


@functools.cache
def open_driver() -> ctypes.CDLL:
    """Loaded apart from the rest of the model, and locally, so that its symbols never hide a real driver's."""
    load_runtime(FOLDER)
    headers = importlib.metadata.distribution("tilelang").locate_file("tilelang/src/cuda/stubs/vendor")
    driver = ctypes.CDLL(str(compile_library("libcuda", '#include "driver/libcuda.cpp"', FOLDER, [f"-I{headers}"])))
    driver.model_create_stream.restype = driver.model_last_stream.restype = ctypes.c_void_p
    driver.model_last_kernel.restype = ctypes.c_char_p
    return driver


class _NoCompiler:
    """The model compiles an entry's source when it loads it. So the entry outlives any change to the model."""

    name = version = "host model"

    def compile(self, source: str, binary: Path, target: str) -> None:
        pass


class ModelBackend(Watched, CudaBackend):
    """Takes CPU tensors. `edit` may change the source, to plant a fault."""

    def __init__(self, gpu: str, edit: Callable[[str], str]) -> None:
        super().__init__(_NoCompiler(), open_driver)
        self._edit = edit
        self.current_device = GPUS.index(gpu)
        self.streams: dict[int, int] = {}  # each device's current one, where that isn't the default
        self.traffic = Traffic()

    def device_index(self, device: torch.device) -> int:
        return self.current_device if device.index is None else device.index

    def current_stream(self, index: int) -> int:
        return self.streams.get(index, 0)

    def read_cubin(self, entry: Path, variant: binaries.Variant) -> bytes:
        """One library holds all of the variants."""
        return bytes(compile_for_host(self._edit((entry / binaries.SOURCE).read_text())))


def make_backend(gpu: str = "sm_90a", edit: Callable[[str], str] = str) -> ModelBackend:
    return ModelBackend(gpu, edit)
