"""Runs the graph scenarios through `npugraph_ex`'s own passes, and the graphs they give on the host model.

torch_npu can't be imported without CANN. Its compiler is plain Python, so that is loaded alone from the unpacked wheel.
"""

import contextlib
import importlib
import sys
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock, patch

import pytest
import torch

from engram.kernels.backends import devices
from tests.host_model.ascend import ModelBackend
from tests.kernels.backends.ascend.graph_scenarios import SCENARIOS, each_call
from tests.pretending import off_the_cpu

# On an NPU each of these waits for the device, which ends a capture.
WAITS = {f"aten::{name}" for name in ("_assert_async", "equal", "is_nonzero", "item", "nonzero", "masked_select")}


class Spy(ModelBackend):
    """Records the scalars of each launch."""

    def __init__(self):
        super().__init__(cores=3, edit=str)
        self.launches = []

    def load(self, spec, device):
        kernel = super().load(spec, device)

        def launch(tensors, scalars):
            self.launches.append(scalars)
            kernel(tensors, scalars)

        return launch


def import_compiler(wheel):
    importlib.import_module("torch._inductor.compile_fx")  # before it can see the stand-ins
    torch.npu = MagicMock(**{"is_available.return_value": False})
    sys.modules["torch_npu"] = MagicMock(npu=torch.npu)
    sys.path.append(str(wheel / "torch_npu" / "dynamo"))
    return importlib.import_module("npugraph_ex")


@contextlib.contextmanager
def as_if_captured(spy):
    """Our ops take an accelerator's branches, may load no kernel, and must not wait for a value."""
    with (
        patch.object(spy, "is_capturing", return_value=True),
        off_the_cpu(),
        torch.autograd.profiler.profile() as profile,
    ):
        yield
    for event in profile.function_events:
        # What the CPU's own ops call within themselves says nothing of an NPU's.
        within_aten = event.cpu_parent is not None and event.cpu_parent.name.startswith("aten::")
        assert within_aten or event.name not in WAITS, event.name


@contextlib.contextmanager
def watch_graphs(npugraph_ex, spy):
    """Give a list that gains each compiled graph that runs, and a set that gains its kernels' worker counts."""
    graph_type = npugraph_ex.npu_fx_compiler._CompiledFxGraph
    run_graph, graphs, workers = graph_type.__call__, [], set()

    def watched(graph, *inputs):
        spy.launches.clear()
        # On a device, a graph's first run is already a capture.
        with as_if_captured(spy):
            outputs = run_graph(graph, *inputs)
        graphs.append(graph)
        workers.update(scalars.workers for scalars in spy.launches if hasattr(scalars, "workers"))
        return outputs

    with patch.object(graph_type, "__call__", watched):
        yield graphs, workers


def check_assertions(scenario, problem, cores):
    """The graph passes have kept both of the layer's checks. On a device, a failed one would end the process."""
    for spoiled in problem.ids, scenario.layer.hasher.multipliers:
        spoiled.sub_(1001)
        with pytest.raises(RuntimeError, match="number of ones in mask"):
            scenario.check(problem, cores)
        spoiled.add_(1001)


def main(wheel):
    npugraph_ex = import_compiler(wheel)
    devices.TRAITS["cpu"] = devices.TRAITS["cpu"]._replace(captures_first_run=True, has_assert=False)
    options = {"force_eager": True, "pattern_fusion_pass": False}
    backend = npugraph_ex.get_npu_backend()
    compile = partial(torch.compile, backend=backend, fullgraph=True, dynamic=False, options=options)
    for name, scenario_type in SCENARIOS.items():
        devices.backends["cpu"] = spy = Spy()  # a new back end has no kernel loaded
        scenario, seen = scenario_type("cpu", compile), set()
        for kind, problem, cores in each_call(scenario):
            with watch_graphs(npugraph_ex, spy) as (graphs, workers):
                scenario.check(problem, cores)
            assert (len(graphs), workers) == (scenario.graphs, {cores}), (name, kind)
            assert seen.isdisjoint(graphs) if kind == "first" else seen.issuperset(graphs), (name, kind)
            seen.update(graphs)
        if name.startswith("Layer"):
            with watch_graphs(npugraph_ex, spy):
                check_assertions(scenario, problem, cores)
        print(name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
