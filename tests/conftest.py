import importlib
import importlib.util
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from engram.dispatch import op
from engram.dispatch.settings import set_num_cores
from engram.kernels.backends import devices
from engram.kernels.backends.interface import NativeKernel
from tests.host_model.calls import WithLayouts

# Set before any test or subprocess starts: a kernel that can't run fails its test, and the reference never steps in.
os.environ["ENGRAM_BACKEND"] = "tilelang"
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = "0"  # a graph cached by an earlier run would hide a change to the ops
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
os.environ.setdefault("ENGRAM_CACHE_DIR", str(Path(__file__).parent.parent / "build" / "test-cache"))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

MODELS = {"cuda-model": "tests.host_model.cuda", "ascend-model": "tests.host_model.ascend"}


def _accelerators():
    if torch.cuda.is_available():
        yield "cuda"
    if importlib.util.find_spec("torch_npu") and importlib.import_module("torch_npu").npu.is_available():
        yield "npu"


class Spy:
    """A back end that records what the real one is asked to load and launch."""

    checks_first_use = False  # the tests compare with the oracle instead

    def __init__(self, backend):
        self._backend = backend
        self.loads = []
        self.launches = []

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def load(self, spec, device):
        self.loads.append(spec)
        kernel = self._backend.load(spec, device)

        def bind(tensors, scalars):
            launch = kernel.prepare(tensors, scalars)

            def recorded(addresses):
                self.launches.append((spec, scalars, [each or None for each in addresses]))
                launch(addresses)

            return recorded

        def on_tensors(tensors, scalars):
            self.launches.append((spec, scalars, [None if each is None else each.data_ptr() for each in tensors]))
            kernel(tensors, scalars)

        return WithLayouts(bind) if isinstance(kernel, NativeKernel) else on_tensors


@pytest.fixture(autouse=True)
def _default_settings():
    yield
    set_num_cores(None)
    op.bound_lists.clear()  # a test may have patched what a plan reads


@pytest.fixture
def use_backend(monkeypatch):
    """Put a back end, behind a spy, in charge of a device type."""

    def install(backend, device_type="cpu"):
        monkeypatch.setitem(devices.backends, device_type, Spy(backend))
        return devices.backends[device_type]

    return install


@pytest.fixture
def spy(use_backend):
    return use_backend(devices.backend_for("cpu"))


@pytest.fixture
def nan_filled():
    """Fresh tensors hold NaN, so that an element which no kernel wrote shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in MODELS), *_accelerators()])
def device(request, use_backend, nan_filled, monkeypatch):
    """Where to put tensors. A host model takes the place of the CPU's back end."""
    monkeypatch.setattr(op, "CALLS_BEFORE_RECORDING", 0)  # other tests run a layout's first call at once
    if request.param in MODELS:
        device_type, backend = "cpu", importlib.import_module(MODELS[request.param]).make_backend()
    else:
        device_type, backend = request.param, devices.backend_for(request.param)
    watched = use_backend(backend, device_type)
    yield torch.device(device_type)
    assert watched.launches, "no kernel ran"
