"""Runs the NEON tier on another architecture: cross-compiled, under QEMU, on memory shared through a file."""

import shutil
import subprocess
from types import SimpleNamespace
from unittest import mock

import torch

from engram.kernels.backends.cpu import backend, compiler, threads
from tests.processes import ROOT

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
BASE = 0x20000000  # where the program maps the file: a launch's arguments first, then its tensors

MAIN = f"""
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
int main(int, char** arguments) {{
  const int file = open(arguments[1], O_RDWR);
  void* memory = mmap((void*){BASE}, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
  return memory == MAP_FAILED || !launch((const char*)memory);
}}
"""


def is_available():
    return bool(shutil.which(COMPILER) and shutil.which(EMULATOR))


class EmulatedNeon(backend.CpuBackend):
    def __init__(self, folder):
        super().__init__("neon")
        self.folder = folder

    def load(self, spec, device):
        program, file = self.folder / type(spec).__name__, self.folder / "memory"
        flags = [flag for flag in compiler.flags("neon") if flag != "-shared"]
        command = [
            COMPILER,
            *flags,
            "-static",
            f"-I{ROOT / 'engram/kernels/backends/cpu'}",
            "-xc++",
            "-",
            "-o",
            program,
        ]
        subprocess.run(command, input=backend._generate(spec) + MAIN, text=True, check=True)

        def kernel(tensors, scalars):
            storages = {each.untyped_storage() for each in tensors if each is not None}
            starts, size = {}, 4096
            for storage in storages:
                starts[storage], size = size, size + storage.nbytes() // 64 * 64 + 64
            memory = torch.from_file(str(file), shared=True, size=size, dtype=torch.uint8)
            pairs = [
                (torch.empty(0, dtype=torch.uint8).set_(each), memory[at : at + each.nbytes()])
                for each, at in starts.items()
            ]

            def relocated(tensor):
                address = BASE + starts[tensor.untyped_storage()] + tensor.storage_offset() * tensor.itemsize
                return SimpleNamespace(data_ptr=lambda: address)

            def launch(packed):
                memory[: len(packed)] = torch.tensor(list(packed), dtype=torch.uint8)
                return subprocess.run([EMULATOR, program, file], check=True)

            for original, shared in pairs:
                shared.copy_(original)
            with mock.patch.object(threads, "count", return_value=1):
                backend._as_kernel(spec, launch)(
                    [None if each is None else relocated(each) for each in tensors], scalars
                )
            for original, shared in pairs:
                original.copy_(shared)

        return kernel
