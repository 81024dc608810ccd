"""A frozen host table, read by the CUDA kernels on the host model. The driver's pinning has a stand-in."""

import copy
import ctypes
import importlib.metadata
import re
from unittest.mock import patch

import pytest
import torch

from engram.kernels.backends import devices
from engram.kernels.backends.cuda.driver import DriverError
from engram.offload import locking, pinned, quantize_table, to_host
from tests.modules.small_layers import random_inputs, random_layer
from tests.serving.server import Server
from tests.serving.watching import device_work

pytestmark = pytest.mark.parametrize("device", ["cuda-model"], indirect=True)


class Driver:
    """Keeps the ranges that are locked, and logs the order of the streams' waits."""

    def __init__(self):
        self.locked, self.log, self.refuses = {}, [], False

    def call(self, name, *arguments):
        self.log.append(name)
        if name == "cuMemHostRegister_v2":
            start, size, _ = arguments
            if self.refuses or start.value in self.locked:
                raise DriverError("out of memory")
            self.locked[start.value] = size.value
        elif name == "cuMemHostGetDevicePointer_v2":
            assert arguments[1].value in self.locked
            ctypes.cast(arguments[0], ctypes.POINTER(ctypes.c_uint64))[0] = arguments[1].value
        elif name == "cuMemHostUnregister":
            del self.locked[arguments[0].value]


def as_cpu_bytes(pages, device):
    described = pages.__cuda_array_interface__
    memory = (ctypes.c_uint8 * described["shape"][0]).from_address(described["data"][0])
    memory.owner = pages
    return torch.frombuffer(memory, dtype=torch.uint8)


@pytest.fixture
def driver(device, monkeypatch):
    driver = Driver()
    monkeypatch.setattr(pinned, "DEVICE_TYPES", {"cpu"})
    monkeypatch.setattr(locking, "open_driver", lambda: None)
    monkeypatch.setattr(locking, "Gpu", lambda *_: driver)
    monkeypatch.setattr(locking, "_as_device_bytes", as_cpu_bytes)
    monkeypatch.setattr(torch.cpu.Stream, "__init__", lambda stream, device: None)
    monkeypatch.setattr(torch.cpu.Stream, "wait_stream", lambda stream, other: driver.log.append((stream, other)))
    return driver


def layers(**options):
    resident = random_layer("qwen", **options).requires_grad_(False)
    return resident, to_host(copy.deepcopy(resident))


def test_a_step_reads_the_table_where_it_lies_with_no_wait(driver):
    _, layer = layers()
    weight, server = layer.table.weight, Server(layer)
    assert driver.locked == {weight.data_ptr(): weight.nbytes}
    server.tour()
    hidden, ids, _ = random_inputs(1, 2)
    step = hidden[0], ids[0], server.pool, torch.tensor([1, 2])
    expected = ["pool_locate", "lookup", "mixer_score", "pool_mix"], ["aten::linear"]
    assert device_work(lambda: layer.step(*step)) == expected
    assert weight.data_ptr() in devices.backends["cpu"].launches[1][2]

    def with_prefetch():
        layer.prefetch(step[1], pool=step[2], slots=step[3])
        layer.step(*step)

    with patch.object(torch.Tensor, "record_stream"):
        launches, others = device_work(with_prefetch)
    assert launches == ["pool_locate", "lookup", "fetch_rows"] * 2 + ["mixer_score", "pool_mix"]
    assert set(others) <= {"aten::linear", "aten::to"}
    main = torch.cpu.current_stream()
    (side, waited_for), joined = driver.log[-2:]
    assert side is not main and (waited_for, joined) == (main, (main, side))

    header = (
        importlib.metadata.distribution("tilelang").locate_file("tilelang/src/cuda/stubs/vendor/cuda.h").read_text()
    )
    for name in "CU_MEMHOSTREGISTER_PORTABLE", "CU_MEMHOSTREGISTER_DEVICEMAP":
        assert int(re.search(rf"#define {name} +(\w+)", header)[1], 16) == getattr(locking, name)


@pytest.mark.parametrize("head_dim", [8, 3])
def test_a_lookup_reads_only_what_its_prefetch_missed(driver, head_dim):
    (resident, layer), (hidden, ids, _) = layers(head_dim=head_dim), random_inputs()
    other = ids.clone()
    other[0, -1] ^= 1
    for announced in ids, other, ids[:, :5]:
        layer.prefetch(announced)
        assert torch.equal(layer(hidden, ids), resident(hidden, ids))
    missed = int((layer.hash(ids) != layer.hash(other)).sum())
    layer.prefetch(other)
    layer.table(layer.hash(ids))
    assert devices.backends["cpu"].traffic.read["table"] == missed * head_dim * 4 > 0


WRITES = {
    "load": lambda layer: layer.load_state_dict(random_layer("qwen", seed=5).state_dict()),
    "assign": lambda layer: layer.load_state_dict(random_layer("qwen", seed=5).state_dict(), assign=True),
    "in place": lambda layer: layer.table.weight.neg_(),
    "new memory": lambda layer: setattr(layer.table.weight, "data", -layer.table.weight),
    "dtype": lambda layer: layer.table.bfloat16(),
}


@pytest.mark.parametrize("write", WRITES)
def test_the_lock_and_a_prefetch_follow_the_weight(driver, write):
    (_, layer), ids = layers(), random_inputs()[1]
    layer.prefetch(ids)
    WRITES[write](layer)
    rows, weight = layer.hash(ids), layer.table.weight
    assert torch.equal(layer.table(rows), weight[rows])
    assert driver.locked == {weight.data_ptr(): weight.nbytes}
    del layer
    assert not driver.locked
    assert driver.log[-2:] == ["cuCtxSynchronize", "cuMemHostUnregister"]


def test_a_captured_lookup_ignores_a_prefetch_from_outside_its_graph(driver, monkeypatch):
    (_, layer), ids = layers(), random_inputs()[1]
    layer.prefetch(ids)
    fetched, driver.log = layer.table._pinned.prefetched.stored[0], []
    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)
    assert layer.table(layer.hash(ids)).data_ptr() != fetched.data_ptr()
    assert not driver.log


@pytest.mark.slow
def test_it_compiles_whole_and_is_copied_without_its_lock(driver):
    torch.compiler.reset()
    _, layer = layers()

    def step(hidden, ids, pool, slots, edges, **options):
        layer.prefetch(ids, pool=pool, slots=slots, cu_seqlens=edges)
        return layer.step(hidden, ids, pool, slots, edges, **options)

    server = Server(layer, step=torch.compile(step, fullgraph=True, backend="aot_eager"))
    server.step([1, 0], [5, 2])
    assert len(driver.locked) == 1
    Server(copy.deepcopy(layer)).step([1, 0], [5, 2])
    torch.compiler.reset()


def test_a_table_that_learns_or_cannot_be_pinned_goes_through_the_host(driver):
    (resident, layer), (hidden, ids, _) = layers(), random_inputs()
    layer.table.requires_grad_()
    layer(hidden, ids).sum().backward()
    assert layer.table.weight.grad.any() and not driver.log
    layer.table.requires_grad_(False)
    driver.refuses = True
    with pytest.warns(RuntimeWarning, match=r"can't pin a host table \(out of memory") as warned:
        for _ in range(2):
            assert torch.equal(layer(hidden, ids), resident(hidden, ids))
    assert len(warned) == 1


def test_a_shared_table_stays_locked_until_its_last_reader_has_gone(driver):
    (_, first), (_, second), ids = layers(), layers(), random_inputs()[1]
    second.table.weight = first.table.weight
    first.prefetch(ids)
    second.prefetch(ids)
    del first
    assert len(driver.locked) == 1
    del second
    assert not driver.locked


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["fp8", "nvfp4", "int8"])
def test_a_quantised_table_is_read_in_its_own_format(driver, stored):
    resident = quantize_table(random_layer("deepseek_v41", head_dim=96).requires_grad_(False), stored)
    layer, (hidden, ids, _) = to_host(copy.deepcopy(resident)), random_inputs(2, 9)
    expected = resident(hidden, ids)
    assert device_work(lambda: layer(hidden, ids)) == device_work(lambda: resident(hidden, ids))
    assert driver.locked == {each.data_ptr(): each.nbytes for each in layer.table.buffers()}
    assert torch.equal(layer(hidden, ids), expected)
    for announced in ids, ids.flip(0), ids[:1]:
        layer.prefetch(announced)
        assert torch.equal(layer(hidden, ids), expected)
