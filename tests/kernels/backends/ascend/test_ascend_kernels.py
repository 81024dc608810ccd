"""What only Ascend's kernels promise: their traffic, their use of the unified buffer, and their check at first use."""

import ctypes
import itertools

import pytest
import torch
from torch import bfloat16, float16, float32

from engram.dispatch import first_use, selection
from engram.kernels.backends import devices
from engram.kernels.backends.ascend import lowering
from engram.kernels.backends.ascend.backend import lower
from engram.kernels.backends.interface import KernelUnavailableError
from engram.kernels.gate import plan
from engram.kernels.gate.ascend import backward as gate_backward
from engram.kernels.gate.ascend import forward as gate_forward
from engram.kernels.gate.contract import GateBackwardSpec, GateForwardSpec
from engram.kernels.mixer.ascend import mix, mix_backward, reduce, score, score_backward
from engram.kernels.mixer.contract import MixBackwardSpec, MixSpec, ReduceSpec, ScoreBackwardSpec, ScoreSpec
from engram.kernels.plan import Plan
from engram.kernels.weights.contract import FusedWeightSpec, GradWeightReduceSpec
from engram.kernels.weights.plan import fuse
from tests import problems
from tests.host_model.ascend import make_backend
from tests.host_model.ascend.backend import FOLDER, ModelBackend
from tests.host_model.compiler import load_runtime
from tests.mixer_problems import MixerProblem

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
BUDGET = 248 * 1024
DTYPE_PAIRS = (bfloat16, bfloat16), (float32, bfloat16), (float32, float32)
WIDTHS = 1, 129, 768, 1000, 2560, 4097, 5120, 7167, 7168, 16384, 65535, 65536


def activation_bytes(traffic):
    both = traffic.read + traffic.written
    return sum(count for name, count in both.items() if name not in ("weight", "weight_embed", "partial"))


@pytest.mark.parametrize(
    ("hc_mult", "width", "dtype", "kv_dtype"),
    [
        (4, 768, bfloat16, bfloat16),
        (2, 1000, float16, float16),
        (1, 2560, float32, bfloat16),
        (4, 4096, bfloat16, bfloat16),
        (4, 7168, bfloat16, bfloat16),
        (16, 7168, float32, float32),
    ],
)
def test_activations_cross_the_bus_once(hc_mult, width, dtype, kv_dtype):
    problem, model = problems.make((5,), hc_mult, width, dtype, kv_dtype), make_backend()
    x, kv, hidden, embed = problem.x, problem.kv, problem.hidden, problem.embed
    inputs = plan.Inputs(x, kv, None, hidden, embed, None)
    _, *stats = plan.forward(Plan(CPU, model.load), inputs, plan.Options(1e-20, 1e-6, True, False, 2))
    assert 1 <= activation_bytes(model.traffic) / (2 * x.nbytes + kv.nbytes) <= 1.05
    if hc_mult <= 4:
        assert model.traffic.read["weight"] == 2 * hidden.nbytes  # once for each core
    inputs = plan.BackwardInputs(problem.grad_out, x, kv, None, hidden, None)
    plan.backward(
        Plan(CPU, model.load), inputs, plan.Statistics(*stats), plan.BackwardOptions(1e-6, True, [True] * 4, 2)
    )
    assert 1 <= activation_bytes(model.traffic) / (3 * x.nbytes + 2 * kv.nbytes) <= 1.05


class Counting(ModelBackend):
    """Adds up the bytes of all its launches."""

    moved = reread = 0

    def load(self, spec, device):
        kernel = super().load(spec, device)

        def counted(tensors, scalars):
            kernel(tensors, scalars)
            self.moved += (self.traffic.read + self.traffic.written).total() - self.bytes_reread
            self.reread += self.bytes_reread

        return counted


def test_a_step_of_the_mixer_moves_at_most_50_rows_a_token(use_backend):
    """What a batch of one token moves is taken off, which leaves out the weights and their partial sums."""

    def count_rows(length):
        model = Counting(cores=1, edit=str)
        use_backend(model)
        MixerProblem(batch=1, length=length, hc_mult=4, width=2560, dtype=bfloat16, weight_dtype=bfloat16).run()
        return torch.tensor([model.moved, model.reread], dtype=torch.float64) / (2560 * bfloat16.itemsize)

    moved, reread = ((count_rows(216) - count_rows(1)) / 215).tolist()
    print(f"rows a token: {moved:.2f} to and from memory, and {reread:.2f} more from the L2 cache")
    assert 49 <= moved <= 50
    assert 0 < reread <= 4


def test_every_shape_has_a_layout_and_up_to_7168_it_keeps_its_rows():
    for width, hc_mult, dtypes, residual in itertools.product(WIDTHS, range(1, 17), DTYPE_PAIRS, (True, False)):
        shape = width, hc_mult, *dtypes, residual
        for layout in (
            gate_forward.choose_layout(GateForwardSpec(*shape)),
            gate_forward.choose_layout(GateForwardSpec(*shape, float32)),
            gate_backward.choose_layout(GateBackwardSpec(*shape)),
        ):
            assert layout.size <= BUDGET
            assert layout.tiling.keeps_rows or width > 7168, shape


def test_every_shape_of_the_mixer_has_a_layout():
    """Eight taps, fp32 weights and the residual take the most room."""
    for width, hc_mult, dtypes in itertools.product(WIDTHS, range(1, 17), DTYPE_PAIRS):
        rows = width, hc_mult, *dtypes
        assert score.choose_layout(ScoreSpec(*rows, 8, float32)).size <= BUDGET
        assert mix.choose_layout(MixSpec(*rows, 8, 8, True)).size <= BUDGET
        assert mix_backward.choose_layout(MixBackwardSpec(*rows, 8, 8)).size <= BUDGET
        assert score_backward.choose_layout(ScoreBackwardSpec(*rows, True)).size <= BUDGET
    assert reduce.choose_layout(ReduceSpec(8, float32, float32)).size <= BUDGET


@pytest.mark.parametrize(
    ("kernel", "spec"),
    [
        (gate_forward, GateForwardSpec(7168, 4, bfloat16, bfloat16, True, float32)),
        (gate_backward, GateBackwardSpec(7168, 4, bfloat16, bfloat16, True)),
        (score, ScoreSpec(2560, 4, bfloat16, bfloat16, 4, bfloat16)),
        (mix, MixSpec(2560, 4, bfloat16, bfloat16, 4, 3, True)),
        (mix_backward, MixBackwardSpec(2560, 4, bfloat16, bfloat16, 4, 3)),
        (score_backward, ScoreBackwardSpec(2560, 4, bfloat16, bfloat16, True)),
        (reduce, ReduceSpec(4, bfloat16, bfloat16)),
    ],
)
def test_tilelang_allocates_what_the_layout_counted(kernel, spec):
    assert lower(spec).buffer_bytes == kernel.choose_layout(spec).size


def test_a_kernel_over_the_budget_is_refused_at_build_time(monkeypatch, tmp_path):
    monkeypatch.setenv("ENGRAM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(lowering, "UNIFIED_BUFFER_BYTES", 1024)
    with pytest.raises(KernelUnavailableError, match=r"needs \d+ bytes of unified buffer, and a core has 1024"):
        lower(FusedWeightSpec(float32))


def test_an_earlier_calls_error_does_not_fail_a_launch():
    hidden, embed = torch.full((2, 8), 2.0), torch.full((2, 8), 3.0)
    out_of_memory = 207001
    ctypes.c_int.in_dll(load_runtime(FOLDER), "last_acl_error").value = out_of_memory
    fused = fuse(Plan(CPU, make_backend().load), hidden, embed, False, float32)
    assert torch.equal(fused, torch.full((2, 8), 6.0))


# Each takes a path through the kernels that the cases shared with the other back ends don't.
LAYOUT_CASES = {
    "streams-in-groups": {"hc_mult": 4, "width": 7168},
    "one-stream-a-step": {"hc_mult": 13, "width": 3001, "kv_dtype": float16, "weight_dtype": bfloat16},
    "rows-read-twice": {"hc_mult": 2, "width": 50_001, "dtype": bfloat16},
}


@pytest.mark.parametrize("case", LAYOUT_CASES)
def test_layouts_of_wide_rows(use_backend, nan_filled, case):
    spy = use_backend(make_backend(cores=2))
    problem = problems.make((6,), masked=True, **LAYOUT_CASES[case])
    problem.check(problem.run())
    assert len(spy.launches) == 4


MIXER_LAYOUT_CASES = {
    "streams-in-groups": {"hc_mult": 4, "width": 7168, "dtype": bfloat16, "length": 4, "past": 2},
    "weights-through-l2": {"hc_mult": 3, "width": 20_033, "batch": 1, "length": 4, "past": 2},
    # It has loops of zero or one turns: over the rows before a run, and over a last tile of 60 columns.
    "many-runs-and-tiles": {"hc_mult": 1, "width": 700, "length": 150, "past": 80, "kernel_size": 2, "dilation": 1},
    "runs-of-history-alone": {"batch": 1, "length": 200, "past": 230},
}


@pytest.mark.parametrize("case", MIXER_LAYOUT_CASES)
def test_layouts_of_the_mixer(use_backend, nan_filled, case):
    spy = use_backend(make_backend(cores=2))
    problem = MixerProblem(masked=True, packed=True, **MIXER_LAYOUT_CASES[case])
    problem.check(problem.run())
    assert len(spy.launches) == 10


@pytest.mark.parametrize(
    "spec",
    [
        *(FusedWeightSpec(dtype) for dtype in (bfloat16, float16, float32)),
        *(GradWeightReduceSpec(dtype) for dtype in (bfloat16, float16, float32)),
        GateForwardSpec(1, 1, float32, float32, True, float32),
        GateForwardSpec(1000, 2, float16, float16, True, float16),
        GateForwardSpec(7168, 4, bfloat16, bfloat16, False, float32),
        GateForwardSpec(65536, 1, float32, float32, True, float32),
        GateBackwardSpec(1, 1, float32, float32, True),
        GateBackwardSpec(1000, 2, float16, float16, True),
        GateBackwardSpec(7168, 4, bfloat16, bfloat16, False),
        GateBackwardSpec(65536, 1, float32, float32, True),
        ScoreSpec(1001, 1, float16, float16, 2, float32),
        MixSpec(1001, 1, float16, float16, 2, 4, False),
        MixBackwardSpec(1001, 1, float16, float16, 2, 4),
        ScoreBackwardSpec(1001, 1, float16, float16, False),
        ReduceSpec(2, float16, float16),
    ],
    ids=lambda spec: "-".join(map(str, [type(spec).__name__, *vars(spec).values()])).replace("torch.", ""),
)
def test_the_check_at_first_use_passes(spec):
    model = make_backend()
    first_use.verify(spec, model.load(spec, CPU), CPU)
    assert model.traffic.written.total()


def test_wrong_arithmetic_never_trains(monkeypatch):
    def spoil_backward(source):
        return source.replace("simd_inst::vneg(", "simd_inst::vsqrt(") if "gate_backward" in source else source

    monkeypatch.setitem(devices.backends, "cpu", make_backend(edit=spoil_backward))
    monkeypatch.setattr(selection, "_warned", set())
    problem = problems.make()
    with pytest.raises(KernelUnavailableError, match=r"GateBackwardSpec.* differs from the reference"):
        problem.run()
    monkeypatch.setenv("ENGRAM_BACKEND", "auto")
    with pytest.warns(RuntimeWarning, match="differs from the reference"):
        problem.check(problem.run())
