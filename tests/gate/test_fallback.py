"""When the reference steps in, and that it is right when it does."""

import warnings

import pytest
import torch

from engram.functional import selection
from engram.kernels import contracts, devices
from engram.kernels.backend import KernelUnavailableError
from engram.kernels.cpu.backend import BACKEND, CpuBackend
from tests import problems
from tests.conv_problems import ConvProblem
from tests.test_conv_kernels import CASES as CONV_CASES
from tests.test_gate_kernels import CASES, LAYOUTS


@pytest.fixture
def auto(monkeypatch):
    monkeypatch.setenv("ENGRAM_BACKEND", "auto")
    monkeypatch.setattr(selection, "_warned", set())


def test_the_reference_on_every_case(spy, monkeypatch, nan_filled):
    monkeypatch.setenv("ENGRAM_BACKEND", "reference")
    strided = problems.make((2, 2, 3), masked=True)
    strided.kv = LAYOUTS["three-token-strides"](strided.kv)
    gates = [problems.make(**case) for case in CASES.values()]
    for problem in strided, *gates, *(ConvProblem(**case) for case in CONV_CASES.values()):
        problem.check(problem.run())
    assert not spy.loads


class Faulty(CpuBackend):
    """Scales one tensor of one kernel by 1.02."""

    def __init__(self, spec_type, field):
        super().__init__(BACKEND.tier)
        self.spec_type, self.field = spec_type, field

    def load(self, spec, device):
        kernel = super().load(spec, device)

        def spoiled(tensors, scalars):
            kernel(tensors, scalars)
            getattr(tensors, self.field).mul_(1.02)

        return spoiled if type(spec) is self.spec_type else kernel


FAULTS = [
    (contracts.FusedWeightSpec, "fused"),
    (contracts.GateForwardSpec, "out"),
    (contracts.GateForwardSpec, "rstd_k"),
    (contracts.GateBackwardSpec, "grad_x"),
    (contracts.GateBackwardSpec, "grad_keys"),
    (contracts.GateBackwardSpec, "partial"),
    (contracts.GradWeightReduceSpec, "grad_embed"),
    (contracts.ConvForwardSpec, "out"),
    (contracts.ConvBackwardSpec, "partial"),
]


@pytest.mark.parametrize(("spec_type", "field"), FAULTS)
def test_a_wrong_kernel_is_caught_at_its_first_use(use_backend, auto, monkeypatch, spec_type, field):
    use_backend(Faulty(spec_type, field)).checks_first_use = True
    problem = ConvProblem() if "Conv" in spec_type.__name__ else problems.make()
    random_state = torch.get_rng_state()
    with pytest.warns(RuntimeWarning, match="differs from the reference") as caught:
        for _ in range(2):
            problem.check(problem.run())
    assert len(caught) == 1
    assert torch.equal(torch.get_rng_state(), random_state)
    monkeypatch.setenv("ENGRAM_BACKEND", "tilelang")
    with pytest.raises(KernelUnavailableError, match=spec_type.__name__):
        problem.run()


def test_right_kernels_pass_their_first_use_whatever_the_caller_has_set(spy):
    spy.checks_first_use = True
    problem = problems.make(**CASES["bf16-4x768"])
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        problem.gate(problem.x, problem.kv, problem.hidden, problem.embed)
    assert len(spy.launches) > 1
    problem.check(problem.run())


def test_nothing_is_built_during_a_capture(spy):
    problem = problems.make()
    spy.is_capturing = lambda device: True
    with pytest.raises(KernelUnavailableError, match="Run one step before the capture"):
        problem.run()
    assert not spy.loads
    spy.is_capturing = lambda device: False
    problem.run()
    spy.is_capturing = lambda device: True
    problem.check(problem.run())


def test_without_a_compiler_there_is_one_warning(use_backend, auto, monkeypatch, tmp_path):
    spy = use_backend(CpuBackend(BACKEND.tier))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("ENGRAM_CACHE_DIR", str(tmp_path))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for problem in problems.make(), problems.make(), ConvProblem():
            problem.check(problem.run())
    (warning,) = caught
    assert "no C++ compiler was found (tried 'no-such-compiler'). Install g++" in str(warning.message)
    assert not spy.launches


def test_a_device_without_kernels_is_named():
    with pytest.raises(KernelUnavailableError, match="no kernels for this 'mps' device"):
        devices.backend_for("mps")
