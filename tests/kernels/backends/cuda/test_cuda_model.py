"""The host model notices planted faults, and the kernels' traffic on it is close to the least possible."""

import re

import pytest
import torch
from torch import bfloat16

from engram import set_num_cores
from engram.dispatch import first_use, selection
from engram.kernels.backends.interface import KernelUnavailableError
from engram.kernels.gate.contract import GateBackwardSpec, GateForwardSpec
from engram.kernels.mixer.contract import MixBackwardSpec, MixSpec
from engram.kernels.pool.contract import PoolMixSpec
from engram.kernels.registry import declaration_of
from tests import problems
from tests.host_model.calls import ModelError
from tests.host_model.cuda import make_backend
from tests.kernels.backends.cuda.specs import gate_specs, mixer_specs, weight_specs
from tests.mixer_problems import MixerProblem

CPU = torch.device("cpu")
WIDTH = 2560  # several warps a block
HALF = {"hc_mult": 4, "width": WIDTH, "dtype": bfloat16, "weight_dtype": bfloat16}
WEIGHTS = {"weight", "weight_embed", "partial"}

pytestmark = pytest.mark.slow


def plant(kernel, pattern, replacement, occurrence=0):
    """Edits one place in the usual variant of `kernel`, and drops the other variants' statements, to build sooner."""

    def edit(source):
        head, name, body = source.rpartition(f"{kernel}_usual_kernel(")
        if not name:
            return source
        match = list(re.finditer(pattern, body))[occurrence]
        head = re.sub(r"(?ms)^  extern __shared__.*?^}", "}", head)
        return head + name + body[: match.start()] + match.expand(replacement) + body[match.end() :]

    return edit


BARRIER, WARP_SUM = r"__syncthreads\(\);", r"tl::warp_reduce_sum\(.*\)"
UNORDERED = "shared race|unwritten shared"
FAULTS = {
    "no barrier after the sums": (("gate_forward", BARRIER, ""), UNORDERED),
    "no barrier between streams": (("mixer_mix_backward", BARRIER, "", -1), UNORDERED),
    "one set of cells": (("gate_backward", r"\(1 - (cells\w*\[0\])\)", r"\1"), "shared race"),
    "a barrier for some": (("gate_forward", BARRIER, r"if (threadIdx.x < 32) \g<0>"), f"deadlock|{UNORDERED}"),
    "a shuffle for some": (("gate_forward", WARP_SUM, r"(threadIdx.x ? \g<0> : 0)"), "deadlock"),
    "load overrun": (("gate_forward", r"&\(x\[", r"\g<0>8 + ", -1), "global read out of bounds"),
    "store overrun": (("gate_forward", r"&\(out\[", r"\g<0>(1 << 20) + "), "global write out of bounds"),
    "shared overrun": (("gate_forward", r"\(int64_t\)cells\[", r"100 + \g<0>"), "shared access out of bounds"),
    "misaligned store": (("gate_forward", r"&\(out\[", r"\g<0>1 + "), "misaligned access of 16 bytes"),
    "one partial for all": (("gate_backward", r"&\(partial\[.*?\]\)", "partial"), "global race"),
    "read of an output": (("gate_forward", BARRIER, r"eps += gate[0]; \g<0>"), "unwritten global"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_model_reports(use_backend, fault):
    place, message = FAULTS[fault]
    use_backend(make_backend(edit=plant(*place)))
    set_num_cores(2)
    is_mixer = place[0].startswith("mixer")
    problem = MixerProblem(**HALF, batch=1, length=4) if is_mixer else problems.make((5,), 4, WIDTH, bfloat16)
    with pytest.raises(ModelError, match=message):
        problem.run()


@pytest.fixture
def traffic(use_backend):
    """Each kernel's traffic, by the type of its spec."""
    backend, seen = make_backend(), {}
    load = backend.load

    def load_counted(spec, device):
        kernel = load(spec, device)

        def launch(*arguments):
            kernel(*arguments)
            seen[type(spec)] = backend.traffic

        return launch

    backend.load = load_counted
    use_backend(backend)
    return seen


def moved(traffic, leaving_out=()):
    """Bytes to and from memory. A launch's second read of a byte is left to L2, and each test bounds those apart."""
    return sum(count for name, count in (*traffic.fetched.items(), *traffic.written.items()) if name not in leaving_out)


@pytest.mark.parametrize("width", [768, 1001, 2560, 5120])
def test_the_gate_moves_each_activation_once(traffic, width):
    set_num_cores(3)
    problem = problems.make((8,), 4, width, bfloat16)
    problem.check(problem.run())
    x, kv, forward, backward = problem.x.nbytes, problem.kv.nbytes, traffic[GateForwardSpec], traffic[GateBackwardSpec]
    assert 2 * x + kv <= moved(forward, WEIGHTS) <= 1.05 * (2 * x + kv)
    assert 3 * x + 2 * kv <= moved(backward, WEIGHTS) <= 1.05 * (3 * x + 2 * kv)
    # From L2: each stream's block reads the value, and the value's gradient reads `grad_out` again.
    assert (forward.read["x"], forward.read["keys"]) == (backward.read["x"], backward.read["keys"]) == (x, 2 * x)
    assert backward.read["grad_out"] == 2 * x
    assert backward.read["weight"] == backward.written["partial"] == 3 * problem.hidden.nbytes


def test_decoding_reads_the_weight_once_and_writes_one_partial(traffic):
    problem = problems.make((1,), 4, WIDTH, bfloat16)
    problem.check(problem.run())
    assert traffic[GateForwardSpec].read["weight"] == problem.hidden.nbytes
    assert traffic[GateBackwardSpec].written["partial"] == problem.hidden.nbytes


def test_the_gate_and_the_convolution_move_at_most_50_rows_a_token(traffic):
    """The weights and partials cost the same for any batch, so this counts what more tokens add."""
    set_num_cores(1)

    def count(length):
        MixerProblem(**HALF, batch=1, length=length).run()
        return sum(map(moved, traffic.values()))

    short, long = count(4), count(100)
    assert len(traffic) == 5
    assert 35 <= (long - short) / 96 / (2 * WIDTH) <= 50
    streams = 100 * 4 * 2 * WIDTH
    assert traffic[MixSpec].read["x"] == traffic[MixBackwardSpec].read["grad_out"] == streams


def test_the_first_use_check_accepts_every_kernel():
    backend = make_backend()
    frozen = GateForwardSpec(768, 4, bfloat16, bfloat16, True)
    for spec in frozen, *gate_specs(WIDTH), *weight_specs():
        first_use.verify(spec, backend.load(spec, CPU), CPU)


@pytest.mark.parametrize(
    "spec",
    [PoolMixSpec(264, 1, bfloat16, bfloat16, 4, 3, True), PoolMixSpec(12, 5, torch.float32, bfloat16, 8, 8, True)],
    ids=["four warps to a stream", "several turns"],
)
def test_a_serving_step_shares_out_any_streams_and_reach(spec):
    first_use.verify(spec, make_backend().load(spec, CPU), CPU)


def test_the_first_use_check_reaches_the_inner_steps_of_the_convolution_s_backward():
    first_barrier, spec = rf"(?s)_usual_kernel\([^;]*\{{.*?{BARRIER}", mixer_specs(WIDTH)[2]
    backend = make_backend(edit=lambda source: re.sub(first_barrier, r'\g<0>model::fail("inner");', source))
    with pytest.raises(ModelError, match="inner"):
        first_use.verify(spec, backend.load(spec, CPU), CPU)


@pytest.mark.parametrize("spec", [*gate_specs(WIDTH), mixer_specs(WIDTH)[0]], ids=lambda spec: type(spec).__name__)
def test_a_kernel_with_an_incomplete_sum_is_never_used(monkeypatch, spec):
    backend = make_backend(edit=lambda source: source.replace("tl::warp_reduce_sum", ""))
    monkeypatch.setitem(selection.devices.backends, "cpu", backend)
    with pytest.raises(KernelUnavailableError, match="differs from the reference"):
        selection.find(spec, CPU)


@pytest.mark.parametrize(
    "spec", [*gate_specs(WIDTH), *mixer_specs(WIDTH)[1:4]], ids=lambda spec: declaration_of(spec).name
)
def test_the_first_use_check_reaches_the_usual_variant(spec):
    backend = make_backend(edit=lambda source: re.sub(r"_usual_kernel\(.*\{", r'\g<0>model::fail("reached");', source))
    with pytest.raises(ModelError, match="reached"):
        first_use.verify(spec, backend.load(spec, CPU), CPU)
