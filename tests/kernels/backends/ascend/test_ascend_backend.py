"""The path from a spec to a launch, with stand-ins for `bisheng` and torch_npu."""

import contextlib
import shlex
from types import SimpleNamespace

import pytest
import torch

from engram.kernels.backends.ascend import backend
from engram.kernels.backends.ascend.backend import BACKEND
from engram.kernels.backends.interface import KernelUnavailableError
from engram.kernels.weights.contract import FusedWeightSpec
from tests.host_model.compiler import compile_library

SPEC = FusedWeightSpec(torch.float32)
DEVICE = torch.device("privateuseone", 1)  # what torch_npu renames to "npu"
STREAM, CORES = 0x7F00_0000_0000, 56

# The stand-in compiler's output. It writes what it was called with into the output tensor.
RECORDER = """
#include <stdint.h>
extern "C" int engram_launch(void* hidden, void* embed, int64_t* out, int64_t size, float shift, int32_t blocks,
                             void* stream) {
  out[0] = size, out[1] = shift, out[2] = blocks, out[3] = int64_t(stream);
  return size ? 0 : 507015;
}
"""


class StandInNpu:
    """Device 0 is current, and each device has a stream of its own."""

    def __init__(self):
        self.current, self.soc_version = 0, 260
        self.npu = SimpleNamespace(
            device=self._device, get_device_properties=lambda device: SimpleNamespace(vector_core_num=CORES)
        )
        self._C = SimpleNamespace(_npu_get_soc_version=lambda: self.soc_version, _npu_getCurrentRawStream=self._stream)

    @contextlib.contextmanager
    def _device(self, device):
        before, self.current = self.current, device.index
        yield
        self.current = before

    def _stream(self, index):
        assert index == self.current
        return STREAM + index


@pytest.fixture
def torch_npu(monkeypatch):
    stand_in = StandInNpu()
    monkeypatch.setattr(backend, "_import_torch_npu", lambda: stand_in)
    yield stand_in
    backend._count_vector_cores.cache_clear()


@pytest.fixture
def install_compiler(monkeypatch, tmp_path):
    """There is no compiler, and nothing in the cache, until this is called with a shell script's body."""
    copy_recorder = shlex.join(["cp", str(compile_library("recorder", RECORDER)), "kernel.so"])
    monkeypatch.setenv("ENGRAM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("BISHENG_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    monkeypatch.delenv("ASCEND_NPU_ARCH", raising=False)

    def install(body=copy_recorder):
        script = tmp_path / "bin" / "bisheng"
        script.parent.mkdir()
        script.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exec echo 15\necho "$@" >> "$0.log"\n{body}\n')
        script.chmod(0o755)
        return script

    return install


def launch(kernel, size):
    record = torch.zeros(4, dtype=torch.int64)
    kernel(SPEC.Tensors(record, record, record), SPEC.Scalars(size, 1.0))
    return record.tolist()


def test_a_launch_goes_to_the_tensors_device_and_its_current_stream(torch_npu, install_compiler):
    install_compiler()
    assert launch(BACKEND.load(SPEC, DEVICE), 2**40) == [2**40, 1, CORES, STREAM + 1]
    assert torch_npu.current == 0


def test_a_failed_launch_raises(torch_npu, install_compiler):
    install_compiler()
    with pytest.raises(KernelUnavailableError, match="ACL error 507015"):
        launch(BACKEND.load(SPEC, DEVICE), 0)


def test_a_build_without_a_compiler_says_how_far_it_got(torch_npu, install_compiler):
    build = BACKEND.build(SPEC, "ascend")
    assert build.outcome.startswith("lowered, with 6 of 248 KiB of unified buffer; not compiled")
    assert "__simd_vf__" in build.source
    with pytest.raises(KernelUnavailableError, match=r"CANN 9\.3 or later, or set BISHENG_HOME"):
        BACKEND.load(SPEC, DEVICE)


def test_a_build_serves_a_machine_without_a_compiler(torch_npu, install_compiler):
    compiler = install_compiler()
    assert BACKEND.build(SPEC, "ascend").outcome.startswith("compiled for dav-3510")
    BACKEND.load(SPEC, DEVICE)
    (command,) = compiler.with_suffix(".log").read_text().splitlines()
    assert {"--npu-arch=dav-3510", "--shared", "kernel.asc"} <= set(command.split())
    compiler.unlink()
    assert launch(BACKEND.load(SPEC, DEVICE), 5)[0] == 5


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo no such intrinsic >&2; exit 1", r"CANN 9\.3 or later.*\nno such intrinsic"),
        ("echo text > kernel.so", "can't load"),
    ],
)
def test_a_failed_build_names_its_cause(torch_npu, install_compiler, script, message):
    install_compiler(script)
    with pytest.raises(KernelUnavailableError, match=message):
        BACKEND.load(SPEC, DEVICE)


def test_an_earlier_chip_is_refused(torch_npu):
    torch_npu.soc_version = 220
    with pytest.raises(KernelUnavailableError, match="need an Ascend 950"):
        BACKEND.load(SPEC, DEVICE)


def test_float64_is_refused():
    with pytest.raises(KernelUnavailableError, match="no float64"):
        BACKEND.build(FusedWeightSpec(torch.float64), "ascend")
