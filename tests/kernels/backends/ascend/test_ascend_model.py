"""The host model fails on planted faults. Without this, its passing would say little."""

import ctypes
import itertools
import re

import pytest
import torch
from torch import bfloat16, float32

from engram.dispatch import first_use
from engram.kernels.gate.contract import GateBackwardSpec, GateForwardSpec
from engram.kernels.mixer import contract as mixer
from engram.kernels.plan import Plan
from engram.kernels.weights.contract import FusedWeightSpec, GradWeightReduceSpec
from engram.kernels.weights.plan import fuse
from tests.host_model.ascend import make_backend
from tests.host_model.calls import ModelError

CPU = torch.device("cpu")
FUSED_WEIGHT = FusedWeightSpec(float32)
SPECS = {
    "fused-weight": FUSED_WEIGHT,
    "forward": GateForwardSpec(768, 4, bfloat16, bfloat16, True, float32),
    "frozen-forward": GateForwardSpec(768, 4, bfloat16, bfloat16, True),
    "backward": GateBackwardSpec(768, 4, bfloat16, bfloat16, True),
    "tiled-backward": GateBackwardSpec(7168, 4, float32, float32, True),
    "reduce": GradWeightReduceSpec(float32),
    "score": mixer.ScoreSpec(40, 2, float32, float32, 4, float32),
    "mix": mixer.MixSpec(40, 2, float32, float32, 4, 3, True),
    "mix-backward": mixer.MixBackwardSpec(40, 2, float32, float32, 4, 3),
    "score-backward": mixer.ScoreBackwardSpec(40, 2, float32, float32, True),
    "mixer-reduce": mixer.ReduceSpec(4, float32, float32),
}


class SwitchedSyncs:
    """A kernel each of whose sync calls can be switched off, so that one build serves every deletion."""

    def __init__(self, spec):
        backend = make_backend(edit=self._add_switches)
        self._spec, self._kernel = spec, backend.load(spec, CPU)
        self._deleted = (ctypes.c_bool * len(self.pipes)).in_dll(backend.open_library(spec, CPU), "deleted")

    def _add_switches(self, source):
        call = re.compile(r"asc_sync_\w+\(PIPE_(\w+), PIPE_(\w+),")
        self.pipes, sites = call.findall(source), itertools.count()
        switched = call.sub(lambda match: f"if (!deleted[{next(sites)}]) {match[0]}", source)
        return f"bool deleted[{len(self.pipes)}];\n{switched}"

    def run_without(self, sites):
        self._deleted[:] = [site in sites for site in range(len(self.pipes))]
        first_use.verify(self._spec, self._kernel, CPU)


@pytest.mark.parametrize("name", SPECS)
def test_every_deleted_sync_is_caught(name):
    kernel = SwitchedSyncs(SPECS[name])
    kernel.run_without([])
    assert len(kernel.pipes) >= 16
    for site in range(len(kernel.pipes)):
        with pytest.raises(ModelError, match=r"flag pairing|pipe hazard"):
            kernel.run_without([site])


@pytest.mark.parametrize(
    ("name", "pipes", "message"),
    [
        ("frozen-forward", ("MTE2", "V"), "V may reach .* before MTE2's write"),
        ("tiled-backward", ("V", "MTE3"), "MTE3 may reach .* before V's write"),
        ("tiled-backward", ("V", "MTE2"), "MTE2 may reach .* has finished|may be set twice"),
        ("tiled-backward", ("MTE3", "V"), "V may reach .* before MTE3's read"),
        ("mix-backward", ("V", "MTE3"), "MTE3 may reach .* before V's write"),
    ],
)
def test_a_hazard_is_caught_when_both_ends_of_a_flag_are_deleted(name, pipes, message):
    kernel = SwitchedSyncs(SPECS[name])
    with pytest.raises(ModelError, match=message):
        kernel.run_without([site for site, pair in enumerate(kernel.pipes) if pair == pipes])


FAULTS = {
    "global read out of bounds": (r", \(__gm__ uint8_t\*\)", r", 4 + (__gm__ uint8_t*)"),
    "global write out of bounds": (r"ub2gm_align\(", r"\g<0>4 + "),
    "write to an input": (r"&\(fused\[", "&(weight_hidden["),
    "global race": (r"\bblock_idx\b", "0"),
    "unified buffer out of bounds": (r"(<<<blocks, \d+)", r"\1 - 32"),
    "unified buffer misaligned": (r"gm2ub_align\(", r"\g<0>4 + "),
    "a core has 253952": (r"<<<blocks, \d+", "<<<blocks, 253984"),
    "derives from unwritten": (r"asc_copy_gm2ub_align.*weight_embed.*", ""),
    "returns to byte": (r"simd_inst::vsts_norm.*", r"\g<0>\g<0>"),
    "MTE2 may reach global memory before MTE3": (
        r"asc_copy_ub2gm_align.*",
        r"\g<0> asc_copy_gm2ub_align(model::ascend::unified_buffer, (uint8_t*)fused, 1, 4, 0, 0, 0, {}, 0, 0);",
    ),
    "a grid of 0 blocks": (r"<<<blocks", "<<<0"),
    "event 6 is reserved": (r"<event_t>\(1\)", "<event_t>(6)"),
    "event 7 is reserved": (r"<event_t>\(1\)", "<event_t>(7)"),
    "software loop: for .int32_t": (r"for \(uint16_t", "for (int32_t"),
    "software loop: for .uint16_t chunk = 1": (r"chunk = 0", "chunk = 1"),
    "software loop: for .* chunk .= 2": (r"\+\+chunk", "chunk += 2"),
    "software loop: for .uint16_t chunk = 0": (r"for \(uint16_t.*\n", r"\g<0>" * 5),
    "software loop: if": (r"simd_inst::vsts_norm", r"if (shift) \g<0>"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_planted_fault_is_caught(message):
    backend = make_backend(2 if message == "global race" else 1, lambda source: re.sub(*FAULTS[message], source))
    # One allocation, so that what lies just past each weight is known to be no tensor.
    hidden, _, embed, _ = torch.ones(4, 2, 512)
    with pytest.raises(ModelError, match=message):
        fuse(Plan(CPU, backend.load), hidden, embed, False, float32)


GATHER_FAULTS = {
    "unified buffer misaligned": (r"vgather2\(", r"\g<0>1 + "),
    "unified buffer out of bounds": (r"vscatter\(\w+, ", r"\g<0>65536 + "),
    "returns to byte": (r"(vmuls\(\w+), 4", r"\1, 0"),
    "derives from unwritten": (r"simd_inst::vscatter.*", ""),
}


@pytest.mark.parametrize("message", GATHER_FAULTS)
def test_a_planted_fault_in_a_gather_or_a_scatter_is_caught(message):
    spec, backend = SPECS["mixer-reduce"], make_backend(edit=lambda source: re.sub(*GATHER_FAULTS[message], source))
    with pytest.raises(ModelError, match=message):
        first_use.verify(spec, backend.load(spec, CPU), CPU)
