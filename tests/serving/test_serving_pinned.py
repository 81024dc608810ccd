"""A frozen host table, read by the CUDA kernels. On the host model, the driver's pinning has a stand-in."""

import copy
import ctypes
import gc
import importlib.metadata
import re
import weakref
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import engram
from engram.checkpoint import export_layer, load_layer
from engram.kernels.backends import devices
from engram.kernels.backends.cuda.driver import DriverError, Gpu
from engram.offload import locking, quantize_table, to_host
from tests.modules.small_layers import random_inputs, random_layer
from tests.pretending import give_traits
from tests.serving.server import Server
from tests.serving.watching import device_work

on_the_model = pytest.mark.parametrize("device", ["cuda-model"], indirect=True)
also_on_a_gpu = pytest.mark.parametrize("device", ["cuda-model", *["cuda"] * torch.cuda.is_available()], indirect=True)


class Driver:
    """Keeps the ranges that are locked, and logs the calls and the streams' waits. A real driver gets each call too."""

    def __init__(self):
        self.locked, self.log, self.synced, self.refuses = {}, [], [], None

    def open(self, library, index):
        real = library and Gpu(library, index)
        return SimpleNamespace(call=lambda *arguments: self.call(real, index, *arguments))

    def call(self, real, index, name, *arguments):
        self.log.append(name)
        if name == self.refuses:
            raise DriverError("out of memory")
        if real:
            real.call(name, *arguments)
        if name == "cuMemHostRegister_v2":
            assert arguments[0].value not in self.locked
            self.locked[arguments[0].value] = arguments[1].value
        elif name == "cuMemHostGetDevicePointer_v2" and not real:
            assert any(0 <= arguments[1].value - start < size for start, size in self.locked.items())
            ctypes.cast(arguments[0], ctypes.POINTER(ctypes.c_uint64))[0] = arguments[1].value
        elif name == "cuCtxSynchronize":
            self.synced.append(index)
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
    monkeypatch.setattr(locking, "Gpu", driver.open)
    engram.empty_cache()
    if device.type == "cuda":
        return driver
    give_traits(monkeypatch, reads_pinned_memory=True)
    monkeypatch.setattr(locking, "open_driver", lambda: None)
    monkeypatch.setattr(locking, "_as_device_bytes", as_cpu_bytes)
    monkeypatch.setattr(torch.cpu.Stream, "__init__", lambda stream, device: None)
    monkeypatch.setattr(torch.cpu.Stream, "wait_stream", lambda stream, other: driver.log.append((stream, other)))
    return driver


def layers(device="cpu", **options):
    resident = random_layer("qwen", **options).requires_grad_(False).to(device)
    return resident, to_host(copy.deepcopy(resident))


def inputs(device, *sizes):
    return [each.to(device) for each in random_inputs(*sizes)[:2]]


@on_the_model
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
@also_on_a_gpu
def test_a_lookup_reads_only_what_its_prefetch_missed(device, driver, head_dim):
    (resident, layer), (hidden, ids) = layers(device, head_dim=head_dim), inputs(device)
    other = ids.clone()
    other[0, -1] ^= 1
    for announced in ids, other, ids[:, :5]:
        layer.prefetch(announced)
        assert torch.equal(layer(hidden, ids), resident(hidden, ids))
    missed = int((layer.hash(ids) != layer.hash(other)).sum())
    layer.prefetch(other)
    layer.table(layer.hash(ids))
    if device.type == "cpu":  # only the model counts bytes
        assert devices.backends["cpu"].traffic.read["table"] == missed * head_dim * 4 > 0


WRITES = {
    "load": lambda layer: layer.load_state_dict(random_layer("qwen", seed=5).state_dict()),
    "assign": lambda layer: layer.table.load_state_dict(random_layer("qwen", seed=5).table.state_dict(), assign=True),
    "load_layer": lambda layer: load_layer(layer, export_layer(random_layer("qwen", seed=5), "qwen"), "qwen"),
    "in place": lambda layer: layer.table.weight.neg_(),
    "unseen": lambda layer: (layer.table.finish_reads(), layer.table.weight.data.neg_()),
    "new memory": lambda layer: setattr(layer.table.weight, "data", -layer.table.weight),
    "dtype": lambda layer: layer.table.bfloat16(),
}


@pytest.mark.parametrize("write", WRITES)
@also_on_a_gpu
def test_the_lock_and_a_prefetch_follow_the_weight(device, driver, write):
    (_, layer), (_, ids) = layers(device), inputs(device)
    layer.prefetch(ids)
    WRITES[write](layer)
    rows, weight = layer.hash(ids), layer.table.weight
    assert torch.equal(layer.table(rows).cpu(), weight[rows.cpu()])
    assert driver.locked == {weight.data_ptr(): weight.nbytes}
    driver.log.clear()
    del layer
    gc.collect()
    assert not driver.log, "the garbage collector may run while another thread captures a graph"
    engram.empty_cache()
    assert not driver.locked
    assert driver.log == ["cuCtxSynchronize", "cuMemHostUnregister"]


@on_the_model
def test_a_captured_lookup_ignores_a_prefetch_from_outside_its_graph(driver, monkeypatch):
    (_, layer), ids = layers(), random_inputs()[1]
    layer.prefetch(ids)
    fetched, driver.log = layer.table._pinned.prefetched.stored[0], []
    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)
    assert layer.table(layer.hash(ids)).data_ptr() != fetched.data_ptr()
    assert not driver.log


@pytest.mark.slow
@also_on_a_gpu
def test_it_compiles_whole_and_is_copied_without_its_lock(device, driver):
    torch.compiler.reset()
    _, layer = layers(device)

    def step(hidden, ids, pool, slots, edges, **options):
        layer.prefetch(ids, pool=pool, slots=slots, cu_seqlens=edges)
        return layer.step(hidden, ids, pool, slots, edges, **options)

    server = Server(layer, step=torch.compile(step, fullgraph=True, backend="aot_eager"))
    server.step([1, 0], [5, 2])
    assert len(driver.locked) == 1
    Server(copy.deepcopy(layer)).step([1, 0], [5, 2])
    torch.compiler.reset()


@also_on_a_gpu
def test_a_table_that_learns_or_cannot_be_pinned_goes_through_the_host(device, driver):
    (resident, layer), (hidden, ids) = layers(device), inputs(device)
    layer.table.requires_grad_()
    layer(hidden, ids).sum().backward()
    assert layer.table.weight.grad.any() and not driver.log
    layer.table.requires_grad_(False)
    driver.refuses = "cuMemHostRegister_v2"
    with pytest.warns(RuntimeWarning, match=r"can't pin a host table \(out of memory") as warned:
        for _ in range(2):
            assert torch.equal(layer(hidden, ids), resident(hidden, ids))
    assert len(warned) == 1


@also_on_a_gpu
def test_a_shared_table_stays_locked_until_its_last_reader_has_gone(device, driver):
    (_, first), (_, second), (_, ids) = layers(device), layers(device), inputs(device)
    second.table.weight = first.table.weight
    first.prefetch(ids)
    second.prefetch(ids)
    del first
    engram.empty_cache()
    assert len(driver.locked) == 1
    del second
    engram.empty_cache()
    assert not driver.locked


@on_the_model
def test_each_gpu_that_read_a_table_is_waited_for_before_it_is_unlocked(driver):
    layers()[0](*inputs("cpu"))  # the fixture wants a launch
    table = torch.arange(8.0)
    views = [locking.device_view(part, torch.device("cpu", i)) for i, part in enumerate([table, table[2:]])]
    del views[0]
    engram.empty_cache()
    assert torch.equal(views[0], table[2:]) and driver.locked and not driver.synced
    del views
    engram.empty_cache()
    assert driver.synced == [0, 1] and not driver.locked


@on_the_model
def test_a_table_that_is_only_partly_locked_is_not_taken_for_pinned(driver):
    (resident, layer), (hidden, ids) = layers(), inputs("cpu")
    head = locking.device_view(layer.table.weight[:5], ids.device)
    with pytest.warns(RuntimeWarning, match="locked for another table"):
        assert torch.equal(layer(hidden, ids), resident(hidden, ids))
    assert list(driver.locked.values()) == [head.nbytes]


@pytest.mark.parametrize("obstacle", ["a capture", "cuCtxSynchronize", "cuMemHostUnregister"])
@also_on_a_gpu
def test_memory_that_cannot_be_unlocked_yet_is_kept_until_it_can(device, driver, obstacle):
    (_, layer), (_, ids) = layers(device), inputs(device)
    layer.prefetch(ids)
    storage, driver.refuses = weakref.ref(layer.table.weight.untyped_storage()), obstacle
    with patch.object(locking, "is_capturing", lambda device: obstacle == "a capture"):
        del layer
        gc.collect()
        engram.empty_cache()
    assert list(driver.locked) == [storage().data_ptr()]
    assert ("cuCtxSynchronize" in driver.log) == (obstacle != "a capture")
    driver.refuses, (_, layer) = None, layers(device)
    layer.prefetch(ids)
    assert storage() is None and list(driver.locked) == [layer.table.weight.data_ptr()]


@on_the_model
@torch.inference_mode()
def test_load_layer_waits_for_the_gpu_before_it_writes(driver):
    (_, layer), (_, ids) = layers(), inputs("cpu")
    before, seen = layer.table.weight.clone(), []
    layer.prefetch(ids)
    with patch.object(torch.cpu, "synchronize", lambda device: seen.append(layer.table.weight.clone())):
        WRITES["load_layer"](layer)
    assert torch.equal(seen[0], before) and not torch.equal(layer.table.weight, before)
    assert torch.equal(layer.table(layer.hash(ids)), layer.table.weight[layer.hash(ids)])


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["fp8", "nvfp4", "int8"])
@also_on_a_gpu
def test_a_quantised_table_is_read_in_its_own_format(device, driver, stored):
    resident = quantize_table(random_layer("deepseek_v41", head_dim=96).requires_grad_(False), stored).to(device)
    layer, (hidden, ids) = to_host(copy.deepcopy(resident)), inputs(device, 2, 9)
    expected = resident(hidden, ids)
    assert torch.equal(layer(hidden, ids), expected)
    assert driver.locked == {each.data_ptr(): each.nbytes for each in layer.table.buffers()}
    if device.type == "cpu":
        assert device_work(lambda: layer(hidden, ids)) == device_work(lambda: resident(hidden, ids))
    for announced in ids, ids.flip(0), ids[:1]:
        layer.prefetch(announced)
        assert torch.equal(layer(hidden, ids), expected)
