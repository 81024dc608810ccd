"""When the reference steps in, and that it is right when it does."""

import warnings

import pytest
import torch

from engram.dispatch import first_use, selection
from engram.kernels import registry
from engram.kernels.backends import devices
from engram.kernels.backends.cpu.backend import BACKEND, CpuBackend
from engram.kernels.backends.interface import KernelUnavailableError
from engram.kernels.gate.contract import GateBackwardSpec, GateForwardSpec
from engram.kernels.lookup import arithmetic
from engram.kernels.lookup.contract import LookupSpec
from engram.kernels.mixer import contract as mixer
from engram.kernels.weights.contract import FusedWeightSpec, GradWeightReduceSpec
from tests import problems
from tests.kernels.test_gate_kernels import CASES, LAYOUTS
from tests.kernels.test_mixer_kernels import CASES as MIXER_CASES
from tests.mixer_problems import MixerProblem
from tests.modules.layer_oracle import oracle_rows
from tests.modules.small_layers import random_inputs, random_layer


@pytest.fixture
def auto(monkeypatch):
    monkeypatch.setenv("ENGRAM_BACKEND", "auto")
    monkeypatch.setattr(selection, "_warned", set())


@pytest.mark.slow
def test_the_reference_on_every_case(spy, monkeypatch, nan_filled):
    monkeypatch.setenv("ENGRAM_BACKEND", "reference")
    strided = problems.make((2, 2, 3), masked=True)
    strided.kv = LAYOUTS["three-token-strides"](strided.kv)
    gates = [problems.make(**case) for case in CASES.values()]
    for problem in strided, *gates, *(MixerProblem(**case) for case in MIXER_CASES.values()):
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
    (FusedWeightSpec, "fused"),
    (GateForwardSpec, "out"),
    (GateForwardSpec, "rstd_k"),
    (GateBackwardSpec, "grad_x"),
    (GateBackwardSpec, "grad_keys"),
    (GateBackwardSpec, "partial"),
    (GradWeightReduceSpec, "grad_embed"),
    (mixer.ScoreSpec, "scale"),
    (mixer.ScoreSpec, "taps"),
    (mixer.MixSpec, "out"),
    (mixer.MixBackwardSpec, "sums"),
    (mixer.MixBackwardSpec, "partial"),
    (mixer.ScoreBackwardSpec, "grad_x"),
    (mixer.ReduceSpec, "grad_norm"),
]


@pytest.mark.parametrize(("spec_type", "field"), FAULTS)
def test_a_wrong_kernel_is_caught_at_its_first_use(use_backend, auto, monkeypatch, spec_type, field):
    use_backend(Faulty(spec_type, field)).checks_first_use = True
    problem = MixerProblem() if spec_type.__module__ == mixer.__name__ else problems.make()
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


def test_one_cause_of_a_fallback_does_not_hide_the_next(use_backend, auto):
    spy, problem = use_backend(Faulty(GateForwardSpec, "out")), problems.make()
    spy.checks_first_use = True
    for capturing, cause in (True, "being captured"), (False, "differs from the reference"):
        spy.is_capturing = lambda device, capturing=capturing: capturing
        with pytest.warns(RuntimeWarning, match=cause) as caught:
            for _ in range(2):
                problem.check(problem.run())
        assert len(caught) == 1


class RemainderInFloats(torch.overrides.TorchFunctionMode):
    """Acts as a device would that has no int64 remainder, on what was last sent to it."""

    is_on_device = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.is_on_device = {"to": True, "cpu": False}.get(function.__name__, self.is_on_device)
        if function.__name__ in ("__mod__", "remainder") and self.is_on_device:
            args = [torch.as_tensor(each).double() for each in args]
            return function(*args).long()
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("way", ["no kernel", "reference", "hook"])
def test_a_hash_in_pytorchs_operations_is_compared_with_the_cpus(spy, monkeypatch, way):
    layer, (_, ids, _) = random_layer("paper"), random_inputs()
    monkeypatch.setattr(arithmetic, "_exact", set())
    if way == "no kernel":
        monkeypatch.delitem(registry.DECLARATIONS[LookupSpec].programs, "cpu")
    elif way == "reference":
        monkeypatch.setenv("ENGRAM_BACKEND", "reference")
    else:
        layer.hasher.register_forward_hook(lambda *_: None)
    for _ in range(2):
        with RemainderInFloats(), pytest.raises(RuntimeError, match="int64 arithmetic is not exact"):
            layer.hash(ids)
    assert torch.equal(layer.hash(ids), oracle_rows(layer, ids))
    assert arithmetic._exact == {"cpu"}


def test_without_a_compiler_there_is_one_warning(use_backend, auto, monkeypatch, tmp_path):
    spy = use_backend(CpuBackend(BACKEND.tier))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("ENGRAM_CACHE_DIR", str(tmp_path))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for problem in problems.make(), problems.make(), MixerProblem():
            problem.check(problem.run())
    (warning,) = caught
    assert "no C++ compiler was found (tried 'no-such-compiler'). Install g++" in str(warning.message)
    assert not spy.launches


def test_a_device_without_kernels_is_named():
    with pytest.raises(KernelUnavailableError, match="no kernels for this 'mps' device"):
        devices.backend_for("mps")


def test_a_back_end_that_lacks_an_op_runs_its_reference_without_a_word(spy, monkeypatch):
    monkeypatch.delitem(registry.DECLARATIONS[GateBackwardSpec].programs, "cpu")
    problem = problems.make()
    with warnings.catch_warnings(action="error"):
        problem.check(problem.run())
    assert [type(spec) for spec in spy.loads] == [GateForwardSpec, FusedWeightSpec, GradWeightReduceSpec]


def test_a_kernel_that_misreads_a_zero_stride_is_caught():
    spec, cpu = GateForwardSpec(40, 2, torch.float32, torch.float32, True, torch.float32), torch.device("cpu")
    kernel = BACKEND.load(spec, cpu)
    first_use.verify(spec, kernel, cpu)
    with pytest.raises(KernelUnavailableError, match="on expanded inputs"):
        first_use.verify(spec, lambda t, s: kernel(t, s._replace(x_stream=s.x_stream or 40)), cpu)
