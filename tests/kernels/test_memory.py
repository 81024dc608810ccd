"""Large CPU tensors reuse memory that nobody can reach any more, and are ordinary in every other way."""

import copy
import io
import os
import pickle
import random
import re
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import engram
from engram import Engram, EngramConfig, EngramGate
from engram.functional import projection
from engram.kernels import memory
from engram.kernels.backends.cpu import allocator
from engram.optim import RowAdam
from tests import oracle, processes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is reused on Linux alone")

CPU, MB = torch.device("cpu"), 1 << 20


@pytest.fixture(autouse=True)
def _empty():
    engram.empty_cache()


def large(fill=0.0, megabytes=8):
    return memory.empty((megabytes, MB // 4), torch.float32, CPU).fill_(fill)


def idle():
    return allocator.load().idle_bytes()


def test_freed_memory_is_used_again_until_the_cache_is_emptied():
    address = large().data_ptr()
    assert idle() == 8 * MB
    assert (kept := large()).data_ptr() == address
    large()
    engram.empty_cache()
    assert idle() == 0
    assert not kept.any()


def saved_by_autograd(tensor):
    weight = torch.ones_like(tensor, requires_grad=True)
    product = (tensor * weight).sum()
    return lambda: torch.autograd.grad(product, weight)[0]


def as_grad(tensor):
    weight = torch.empty_like(tensor, requires_grad=True)
    weight.grad = tensor
    return lambda: weight.grad


def through(hold, read):
    def holder(tensor):
        held = hold(tensor)
        return lambda: read(held)

    return holder


HOLDERS = {
    "view": through(lambda tensor: tensor[3:].detach(), torch.as_tensor),
    "storage": through(torch.Tensor.untyped_storage, lambda storage: torch.empty(0).set_(storage)),
    "numpy": through(torch.Tensor.numpy, torch.from_numpy),
    "dlpack": through(torch.utils.dlpack.to_dlpack, torch.from_dlpack),
    "shared": through(torch.Tensor.share_memory_, torch.as_tensor),
    "saved": saved_by_autograd,
    "grad": as_grad,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_memory_that_can_be_reached_is_not_reused(holder):
    read = HOLDERS[holder](large(1.0))
    others = [large(2.0) for _ in range(3)]
    del others
    engram.empty_cache()
    assert (read() == 1).all()


def test_threads_never_get_the_same_memory():
    def work(number):
        sizes, held = random.Random(number), []
        for _ in range(25):
            held = [*held[-2:], large(number, sizes.randint(2, 9))]
            assert all((each == number).all() for each in held)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_keeps_what_its_parent_frees():
    tensor, (waiting, go_on) = large(1.0), os.pipe()
    large()
    if not (child := os.fork()):
        try:
            os.read(waiting, 1)
            memory.empty(tensor.shape, tensor.dtype, CPU).numpy()[:] = 3  # NumPy, because OpenMP hangs after a fork
            os._exit(int((tensor.numpy() != 1).any()))
        finally:
            os._exit(2)
    address = tensor.data_ptr()
    del tensor
    reused = large(2.0)
    os.write(go_on, b".")
    assert os.waitpid(child, 0)[1] == 0
    assert reused.data_ptr() == address
    assert (reused == 2).all()


def test_a_tensor_can_be_resized_and_freed_as_fsdp_does():
    tensor = large(1.0)
    assert (tensor.resize_(20, MB // 4)[:8] == 1).all()
    tensor.untyped_storage().resize_(0)
    assert idle() == 28 * MB
    for size in 100, 20 * MB:
        tensor.untyped_storage().resize_(size)
    assert (tensor.fill_(2) == 2).all()


def test_a_copy_or_a_save_holds_the_tensor_and_nothing_of_an_earlier_one():
    large(7.0, 16)
    tensor = memory.empty((3 * MB + 1,), torch.uint8, CPU).random_()
    torch.save(tensor, file := io.BytesIO())
    for other in pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor), torch.load(io.BytesIO(file.getvalue())):
        assert torch.equal(other, tensor)
        assert other.untyped_storage().nbytes() == tensor.nbytes


def test_the_deterministic_mode_fills_it(nan_filled):
    large(1.0)
    assert memory.empty((8, MB // 4), torch.float32, CPU).isnan().all()


def test_the_profiler_sees_it():
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        large()
    assert [each.nbytes() for each in profile.kineto_results.events() if each.name() == "[memory]"] == [8 * MB, -8 * MB]


def test_want_of_memory_is_pytorchs_own_error_and_changes_no_bound():
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        memory.empty((1 << 60,), torch.uint8, CPU)
    for megabytes in range(8, 40, 2):
        large(0.0, megabytes)
    assert idle() <= 1.25 * 38 * MB


def test_linux_may_reclaim_idle_memory():
    def reclaimable():
        return 1024 * int(re.search(r"LazyFree: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[1])

    before = reclaimable()
    large(1.0, 64)
    assert reclaimable() - before > 60 * MB


def test_idle_memory_is_one_steps_when_the_token_count_changes():
    gate, counts, most = EngramGate(512), random.Random(0), 0
    x, kv = torch.randn(2000, 4, 512), torch.randn(2000, 5, 512)
    for tokens in [*range(800, 2000, 100), *(counts.randrange(800, 2000) for _ in range(20))]:
        inputs = x[:tokens].requires_grad_(), kv[:tokens].requires_grad_()
        out = gate(*inputs)
        most = max(most, out.nbytes + sum(each.nbytes for each in torch.autograd.grad(out, inputs, out)))
        del out
        assert 0 < idle() <= 1.25 * (most + 6 * MB)  # each of the three is rounded up to huge pages


def test_what_was_needed_once_is_given_back_in_time():
    collected = [large() for _ in range(10)]
    del collected
    for _ in range(110):
        memory.empty((8 * MB,), torch.uint8, CPU)
    assert idle() <= 10 * MB


def test_a_step_on_used_memory_has_the_right_values():
    gate = EngramGate(512).double()
    x, kv = (torch.randn(256, rows, 512, dtype=torch.float64, requires_grad=True) for rows in (4, 5))
    expected = oracle.gate(x, kv[:, :4], kv[:, 4], gate.weight_hidden, gate.weight_embed)[0]
    grads = torch.autograd.grad(expected, (x, kv), expected)
    for _ in range(3):
        large(torch.nan, 32)
        out = gate(x, kv)
        torch.testing.assert_close((out, *torch.autograd.grad(out, (x, kv), out)), (expected, *grads))


def large_allocations_of_pytorch(step):
    """The sizes of the large tensors that its own allocator makes, which never start on a huge page."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events, found = profile.profiler.kineto_results.experimental_event_tree(), []
    while events:
        events += (event := events.pop()).children
        size = getattr(event.extra_fields, "alloc_size", 0)
        # oneDNN's scratch space is its own affair.
        is_ours = event.parent is None or event.parent.name not in ("aten::mm", "aten::addmm", "aten::addmm_")
        found += [size] * (memory.is_large(size) and event.extra_fields.ptr % (2 * MB) > 0 and is_ours)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "autocast", "widened"])
def test_every_large_tensor_of_a_layers_step_is_reused(monkeypatch, sparse, precision):
    monkeypatch.setattr(projection, "_has_fast_products", lambda dtype: precision != "widened")
    layer = Engram(EngramConfig(512, 1000, rows_per_head=2048, sparse=sparse), 1)
    hidden, ids = torch.randn(4, 256, 512, requires_grad=True), torch.randint(1000, (4, 256))
    optimizer, grad = RowAdam([layer.table.weight]), torch.randn_like(hidden)

    def step():
        with torch.autocast("cpu", enabled=precision != "fp32"):
            out = layer(hidden, ids)
        out.backward(grad)
        optimizer.step() if sparse else None
        layer.zero_grad()
        hidden.grad = None

    assert large_allocations_of_pytorch(lambda: hidden + 1) == [hidden.nbytes]
    first, _, replayed = (large_allocations_of_pytorch(step) for _ in range(3))  # a recording never touches its tensors
    assert first == replayed == []


def test_a_steady_step_touches_no_fresh_page():
    def faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        held = [large(0.0, megabytes) for megabytes in (40, 30, 100)]
        del held[1]
        held += [large(0.0, megabytes) for megabytes in (50, 10)]
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    first, *later = (faults() for _ in range(8))
    assert sorted(later)[3] < 10 < first


WITHOUT_A_COMPILER = """
import torch, engram
from engram.kernels import memory
engram.empty_cache()
for _ in range(2):
    assert memory.empty((1 << 22,), torch.float32, torch.device("cpu")).fill_(1).all()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "warnings"), [("auto", 1), ("reference", 0)])
def test_without_a_compiler_pytorch_allocates(tmp_path, backend, warnings):
    output = processes.run("-c", WITHOUT_A_COMPILER, CXX="no-such", ENGRAM_CACHE_DIR=tmp_path, ENGRAM_BACKEND=backend)
    assert output.count("can't reuse") == output.count("Install g++") == warnings
