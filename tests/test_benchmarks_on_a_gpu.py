"""The benchmarks' branches for CUDA, on CPU tensors, with stand-ins that have the signatures of `torch.cuda`.

It finds a misspelt name, a wrong argument or a wrong unit before a GPU is at hand. It shows nothing about capture.
"""

import concurrent.futures
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from benchmarks import gpu, harness, mixer
from benchmarks.workload import OURS

CUDA = torch.device("cuda", 0)


class CudaIsTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        arguments, options = tree_map(
            lambda each: torch.device("cpu") if each is CUDA else each, (arguments, options or {})
        )
        return function(*arguments, **options)


@pytest.fixture
def cuda(monkeypatch):
    names = "Stream CUDAGraph Event graph stream current_stream set_device synchronize empty_cache mem_get_info"
    fakes = {
        name: mock.create_autospec(getattr(torch.cuda, name)) for name in [*names.split(), "get_device_properties"]
    }
    fakes["Event"].return_value.elapsed_time.return_value = 2.0
    fakes["mem_get_info"].return_value = 1 << 30, 1 << 31
    fakes["get_device_properties"].return_value = SimpleNamespace(L2_cache_size=64)
    for name in "Stream", "CUDAGraph", "Event":  # their constructors are in C++
        fakes[name] = mock.Mock(return_value=fakes[name].return_value)
    fakes["graph"] = mock.MagicMock(side_effect=lambda *a, real=fakes["graph"], **k: real(*a, **k) and mock.MagicMock())
    fakes["stream"].return_value = mock.MagicMock()
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(
        concurrent.futures,
        "ProcessPoolExecutor",
        lambda *_: concurrent.futures.ThreadPoolExecutor(1, initializer=CudaIsTheCpu().__enter__),
    )
    with CudaIsTheCpu():
        yield


@pytest.mark.slow
def test_the_suites_call_cuda_as_its_signatures_ask_and_report_an_events_milliseconds(cuda):
    tables = {table.title: table for suite in (gpu, mixer) for table in suite.run(harness.Options(CUDA, True, 0.0))}
    assert tables["The gate's step, replayed from a graph"].rows[0][f"{OURS} µs"] == 2000
