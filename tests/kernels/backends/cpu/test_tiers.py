"""Every instruction-set tier that this machine can run, and the threads."""

import platform

import pytest
import torch
from torch import bfloat16, float16

from engram import set_num_cores
from engram.functional import engram_fused_weight, engram_gate
from engram.kernels.backends.cpu import simd, tiers
from engram.kernels.backends.cpu.backend import CpuBackend
from tests import problems, processes
from tests.kernels.backends.cpu import emulated_neon
from tests.mixer_problems import MixerProblem
from tests.modules.fp8_tensors import check_every_code
from tests.oracle import assert_same_bits

pytestmark = pytest.mark.slow

ALL = tiers.of_this_architecture()
HALF = {bfloat16: {"hc_mult": 4, "dtype": bfloat16}, float16: {"dtype": float16, "weight_dtype": float16}}


@pytest.fixture(params=dict.fromkeys([*ALL[: ALL.index(tiers.best()) + 1], "neon"]))
def tier(request, use_backend, nan_filled, tmp_path):
    if request.param in ALL:
        spy = use_backend(CpuBackend(request.param))
    elif emulated_neon.is_available():
        spy = use_backend(emulated_neon.EmulatedNeon(tmp_path))
    else:
        pytest.skip("NEON needs an Arm machine, or Debian's qemu-user and g++-aarch64-linux-gnu")
    yield
    assert spy.launches


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", HALF)
def test_the_gate(tier, dtype):
    problem = problems.make(width=1043, masked=True, **HALF[dtype])
    problem.check(problem.run())


def test_the_mixer(tier):
    problem = MixerProblem(width=171, packed=True, masked=True)
    problem.conv[::7] *= 200  # beyond both ends of the exponential's range
    problem.check(problem.run())


@pytest.mark.parametrize("name", ["fp8", "nvfp4", "int8"])
def test_quantized_rows(tier, name):
    check_every_code(name, bfloat16)


def assert_same_numbers(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALF)
def test_every_16_bit_value_converts_exactly(tier, dtype):
    """With zero keys the gate is ½, so the output is `x + v/2`, rounded once: ties, subnormals and overflow too."""
    every = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype)
    problem = problems.make((1,), width=2**16 - 3, **HALF[dtype])
    hc_mult, limits = len(problem.hidden), torch.finfo(dtype)
    x = every[:-3].float().nan_to_num(0, 0, 0).clamp(max=limits.max**0.4).clamp(min=-(limits.max**0.4)).to(dtype)
    x = torch.stack([x] * hc_mult).expand(5, -1, -1)
    units = [x[0, 0] * (limits.eps * factor) for factor in (1, -1, 0.75)]
    value = torch.stack([every[:-3], every[3:].flip(0), *units])
    out = engram_gate(x, (torch.zeros_like(x), value), problem.hidden, problem.embed)
    assert_same_numbers(out, (x.float() + value.float()[:, None] / 2).to(dtype))
    if dtype is float16:
        assert_same_numbers(engram_fused_weight(every[None], torch.ones_like(every)[None]), every[None].float())


@pytest.mark.parametrize("payload", [0x7FFFFFFF, -1, 0x7F800001])
def test_no_nan_rounds_to_a_number(tier, payload):
    problem = problems.make(**HALF[bfloat16])
    problem.hidden.view(torch.int32)[:, 0] = payload
    assert problem.run()[0].isnan().all()


@pytest.mark.parametrize("case", [{"width": 1024, **HALF[bfloat16]}, {"width": 1001}])
def test_threads_and_streaming_stores_change_no_bits(spy, nan_filled, three_threads, case):
    tokens = simd.STREAMING_BYTES // 8000 + 1
    problem = problems.make((tokens,), masked=True, **case)
    whole = problem.run()
    assert spy.launches[0][1].workers == 3
    problem.check(whole)
    tail = problems.Problem(
        problem.x[-3:], problem.kv[-3:], problem.hidden, problem.embed, problem.grad_out[-3:], problem.mask[-3:]
    )
    for actual, expected in zip(tail.run()[:3], whole, strict=False):
        assert_same_bits(actual, expected[-3:])


def test_threads_and_streaming_stores_change_no_bits_of_the_mixer(spy, nan_filled, three_threads):
    problem = MixerProblem(length=simd.STREAMING_BYTES // 8000 + 1, width=1004, packed=True, masked=True)
    threaded = problem.run()
    assert spy.launches[0][1].workers == 3
    set_num_cores(3)
    torch.set_num_threads(1)
    for actual, expected in zip(threaded, problem.run(), strict=True):
        assert_same_bits(actual, expected)
    # The first two segments alone are too small for streaming stores, and small enough for the oracle.
    for name in "x", "kv", "grad_out", "segment", "mask":
        setattr(problem, name, getattr(problem, name)[:1, :16])
    results = problem.run()
    problem.check(results)
    for actual, expected in zip(results[:3], threaded, strict=False):
        assert_same_bits(actual, expected[:1, :16])


FORKS = """
import os, sys, threading, torch
tasks = lambda: len(os.listdir("/proc/self/task"))
before = tasks()
import engram
assert not {"tilelang", "torch_npu", "transformers", "torch._dynamo"} & set(sys.modules)
assert not engram.kernels.backends.devices.backends and tasks() == before and not torch.cuda.is_initialized()

from tests import problems
torch.set_num_threads(1)
problem = problems.make((4000,))
expected = problem.expected()[0]
torch.set_num_threads(2)

@torch.no_grad()
def forward(_=None):
    return problem.gate(*problem.leaves())

def in_a_child():
    if (child := os.fork()) == 0:
        out = forward()
        torch.set_num_threads(1)
        os._exit(not torch.allclose(out.double(), expected, atol=1e-4))
    assert os.waitpid(child, 0)[1] == 0

in_a_child()
before = tasks()
forward()
assert tasks() > before, "the kernel must have started PyTorch's second thread"
in_a_child()
(out,) = torch.utils.data.DataLoader([0], collate_fn=forward, num_workers=1, multiprocessing_context="fork")
assert torch.equal(out, forward())
"""


@pytest.mark.skipif(platform.system() != "Linux", reason="counts threads in /proc")
def test_import_starts_nothing_and_forks_do_not_hang():
    processes.run("-c", FORKS, OMP_NUM_THREADS=2)
