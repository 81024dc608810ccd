"""The launch code against the model's driver, which is compiled against `cuda.h` and refuses a wrong context."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch import bfloat16, float32

from engram import set_num_cores
from engram.functional import engram_gate_bwd, engram_gate_fwd
from engram.functional.gate import count_workers
from engram.kernels.backends.cuda import driver
from engram.kernels.backends.interface import KernelUnavailableError
from engram.kernels.gate.contract import GateBackwardSpec
from engram.kernels.plan import Plan
from engram.kernels.weights.plan import fuse
from tests import problems, processes
from tests.host_model.cuda import make_backend
from tests.host_model.cuda.backend import GPUS, open_driver
from tests.kernels.backends.cuda.specs import weight_specs

CPU = torch.device("cpu")
FUSE = weight_specs()[0]


def fuse_with(kernel):
    hidden, embed = torch.arange(600.0).view(2, 1, 300)
    assert torch.equal(fuse(Plan(CPU, lambda *_: kernel), hidden, embed, False, float32), hidden * embed)


def test_a_kernel_runs_on_its_own_gpu_and_that_gpu_s_current_stream():
    backend, model = make_backend(), open_driver()
    kernel = backend.load(FUSE, torch.device("cuda", 1))
    backend.streams[0] = model.model_create_stream(0, False)
    for stream in None, model.model_create_stream(1, False), model.model_create_stream(1, False):
        backend.streams[1] = stream or 0
        fuse_with(kernel)
        assert (model.model_last_gpu(), model.model_last_stream(), model.model_context_depth()) == (1, stream, 0)


def test_threads_without_a_context_can_launch():
    kernel = make_backend().load(FUSE, CPU)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fuse_with, [kernel] * 8))


def test_a_refused_launch_raises_and_restores_the_context():
    backend, model = make_backend(), open_driver()
    backend.streams[0] = model.model_create_stream(1, False)
    with pytest.raises(driver.DriverError, match="error 400"):
        fuse_with(backend.load(FUSE, CPU))
    assert model.model_context_depth() == 0


def test_capture_is_read_from_the_device_s_stream():
    backend = make_backend()
    backend.streams[1] = open_driver().model_create_stream(1, True)
    assert [backend.is_capturing(torch.device("cuda", index)) for index in range(2)] == [False, True]


@pytest.mark.parametrize(("width", "resident"), [(2560, 3), (5120, 2), (7168, 1)])
def test_the_default_workers_fill_the_device(use_backend, width, resident):
    sms = use_backend(make_backend()).count_cores(CPU)
    x, weight = torch.empty(1, 2, width, dtype=bfloat16), torch.empty(2, width)
    assert (sms, count_workers(x, x, weight)) == (3, 3 * resident // 2)
    set_num_cores(5)
    assert count_workers(x, x, weight) == 5


@pytest.mark.slow
def test_a_compiled_gate_gets_the_same_workers(use_backend):
    backend, problem = use_backend(make_backend()), problems.make((40,))
    problem.run()
    problem.check(problem.run(torch.compile(problem.gate, backend="aot_eager", fullgraph=True, dynamic=True)))
    workers = [scalars.workers for spec, scalars, _ in backend.launches if isinstance(spec, GateBackwardSpec)]
    assert workers == [36, 36]


def test_a_mask_or_a_strided_gradient_leaves_the_usual_variant(use_backend):
    use_backend(make_backend())
    problem = problems.make((3,), 4, 768, bfloat16)
    for change, variant in (
        ({}, "usual"),
        ({"mask": torch.tensor([True, False, True])}, "aligned"),
        ({"grad_out": problem.grad_out[:, :1].expand(-1, 4, -1)}, "aligned"),
    ):
        changed, weight = replace(problem, **change), problem.hidden * problem.embed
        _, *statistics = engram_gate_fwd(changed.x, changed.kv, weight, 1e-20, 1e-6, token_mask=changed.mask)
        engram_gate_bwd(changed.grad_out, changed.x, changed.kv, weight, *statistics, 1e-6, token_mask=changed.mask)
        assert open_driver().model_last_kernel().decode() == f"gate_backward_{variant}_kernel"


@pytest.mark.parametrize(
    ("shift", "padding", "variant"), [(0, 0, "_usual"), (8, 0, "_usual"), (8, 8, "_aligned"), (4, 0, ""), (0, 4, "")]
)
def test_alignment_selects_the_variant(use_backend, shift, padding, variant):
    use_backend(make_backend())
    problem = problems.make((3,), 4, 768, bfloat16)
    rows = torch.empty(shift + 12 * (768 + padding), dtype=bfloat16)[shift:].view(3, 4, -1)
    problem = replace(problem, x=rows[..., :768].copy_(problem.x))
    problem.gate(*problem.leaves())
    assert open_driver().model_last_kernel().decode() == f"gate_forward{variant}_kernel"


@pytest.mark.parametrize("gpu", ["sm_80", "sm_100a", "sm_86"])
def test_other_gpus(use_backend, gpu):
    use_backend(make_backend(gpu))
    problem = problems.make((3,), 4, 5120, bfloat16, masked=True)
    problem.check(problem.run())
    assert open_driver().model_last_gpu() == GPUS.index(gpu)


def test_an_old_or_absent_gpu_is_named():
    with pytest.raises(KernelUnavailableError, match=r"need compute capability 8\.0, and this GPU has 7\.5"):
        make_backend("sm_75").load(FUSE, CPU)
    with pytest.raises(KernelUnavailableError, match="can't open GPU 9"):
        make_backend().load(FUSE, torch.device("cuda", 9))


def test_a_refused_cubin_is_named(monkeypatch):
    backend = make_backend()
    monkeypatch.setattr(backend, "read_cubin", lambda entry, variant: bytes(entry / "absent"))
    with pytest.raises(KernelUnavailableError, match=r"image is invalid.*Update the driver"):
        backend.load(FUSE, CPU)


@pytest.mark.slow
def test_a_warm_start_imports_no_tilelang():
    make_backend().load(FUSE, CPU)
    script = """
import sys
from tests.kernels.backends.cuda.test_cuda_driver import CPU, FUSE, fuse_with, make_backend
fuse_with(make_backend().load(FUSE, CPU))
assert "tilelang" not in sys.modules
"""
    processes.run("-c", script)
