"""`python -m engram check`."""

import contextlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch

from engram.__main__ import main
from engram.commands import build, check, speed, trials
from engram.kernels.backends.cpu.backend import BACKEND, CpuBackend
from engram.kernels.contract import READ
from engram.kernels.declaration import Sizes
from engram.kernels.registry import DECLARATIONS, declaration_of
from engram.optim import clipping
from tests import processes
from tests.pretending import give_traits
from tests.serving.test_serving_pinned import driver  # noqa: F401

pytestmark = pytest.mark.slow

SMALL = ["check", "--device", "cpu", "--hidden-size", "40", "--hc-mult", "2", "--dtype", "float32"]
SIZES, CPU = Sizes(40, 2, torch.float32, torch.float32, 4, 3), torch.device("cpu")
NAMES = [each.name for each in DECLARATIONS.values()]


@pytest.fixture
def in_this_process(monkeypatch):
    """Where the tests' back ends are. One spec of each kernel will do, since each build costs seconds."""
    monkeypatch.setattr(check, "_new_process", lambda: ThreadPoolExecutor(1))
    monkeypatch.setattr(build, "count_processes", lambda: 1)
    both = [*build.specs(SIZES), *build.specs(SIZES._replace(kernel_size=0))]
    monkeypatch.setattr(build, "specs", lambda sizes: list({type(spec): spec for spec in reversed(both)}.values()))


def rows_of(output):
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in re.findall(r"(?m)^\|.*", output)]
    return {name.removesuffix(" (no kernel)"): cells for name, *cells in rows[2:]}


def failed(output):
    return {name for name, cells in rows_of(output).items() if cells[2] != "ok"}


def test_all_passes_and_is_timed(in_this_process, spy, monkeypatch, capsys):
    monkeypatch.setattr(speed, "_ELEMENTS", 1 << 14)
    monkeypatch.setattr(clipping, "_LARGE", 1)
    assert main([*SMALL, "--speed"]) == 0
    output = capsys.readouterr().out
    assert all(word in output for word in (torch.__version__.split("+")[0], "Cache:", BACKEND.tier, "agree"))
    rows, on_the_cpu = rows_of(output), {each.name for each in DECLARATIONS.values() if "cpu" in each.programs}
    assert {*NAMES, "serving", *(f"training with {name}" for name in trials.OPTIMIZERS)} < set(rows)
    assert {declaration_of(spec).name for spec, _, _ in spy.launches} == on_the_cpu
    assert {name for name, cells in rows.items() if cells[-1].endswith("%")} == on_the_cpu - {"pool_move", "add_rows"}


class Faulty(CpuBackend):
    """Adds 2% to the floats that some kernels write, or where there are none, flips a bit of their integers."""

    def __init__(self, names):
        super().__init__(BACKEND.tier)
        self.names = names

    def load(self, spec, device):
        kernel = super().load(spec, device)

        def spoiled(tensors, scalars):
            kernel(tensors, scalars)
            operands = zip(spec.operands().values(), tensors, strict=True)
            written = [tensor for operand, tensor in operands if tensor is not None and operand.access is not READ]
            floats = [tensor.mul_(1.02) for tensor in written if tensor.is_floating_point()]
            if not floats:
                written[0].bitwise_xor_(torch.ones_like(written[0]))

        return spoiled if declaration_of(spec).name in self.names else kernel


@pytest.mark.parametrize("half", [0, 1])
def test_a_fault_in_any_kernel_is_named(in_this_process, use_backend, monkeypatch, capsys, half):
    names = {each.name for each in list(DECLARATIONS.values())[half::2] if "cpu" in each.programs}
    use_backend(Faulty(names))
    monkeypatch.setattr(trials, "whole_steps", lambda *_: [])
    assert main(SMALL) == 1
    assert failed(capsys.readouterr().out) == names


def test_a_fault_shows_in_the_steps_that_use_the_kernel(in_this_process, use_backend, monkeypatch, capsys):
    use_backend(Faulty({"sinkhorn_descend", "pool_mix"}))
    monkeypatch.setattr(build, "specs", lambda sizes: [])
    assert main(SMALL) == 1
    assert failed(capsys.readouterr().out) == {"training with Sinkhorn", "serving"}


def test_it_does_not_hide_behind_the_fallback(in_this_process, use_backend, monkeypatch, tmp_path, capsys):
    use_backend(CpuBackend(BACKEND.tier))
    for name, value in ("ENGRAM_BACKEND", "auto"), ("CXX", "no-such-compiler"), ("ENGRAM_CACHE_DIR", str(tmp_path)):
        monkeypatch.setenv(name, value)
    assert main(SMALL) == 1
    assert "no C++ compiler" in rows_of(capsys.readouterr().out)["serving"][2]


def test_it_goes_on_after_a_crash():
    outcomes = check._run_all([("crash", partial(os._exit, 1)), ("next", float)], 1, CPU, False)
    assert "BrokenProcessPool" in outcomes[0][1] and outcomes[1] == ("next", 0.0)


@pytest.mark.parametrize("device", ["cuda-model"], indirect=True)
def test_a_gpu_s_steps_on_the_host_model(driver, monkeypatch):  # noqa: F811
    """The stand-in for a graph does the work as it is captured, and nothing in a replay."""
    give_traits(monkeypatch, has_queue=True, reads_pinned_memory=True)
    monkeypatch.setattr(trials, "_BUSY_WIDTH", 2)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    monkeypatch.setattr(torch.cpu, "CPUGraph", graph := mock.Mock(), raising=False)
    monkeypatch.setattr(torch.cpu, "graph", lambda graph, stream: contextlib.nullcontext(), raising=False)
    wanted = [job for name, job in trials.whole_steps(SIZES, CPU) if re.search("stream|pinned.*replayed", name)]
    assert len(wanted) == 4 and all(job() < 1 for job in wanted)
    assert graph().replay.call_count == 1 and "cuMemHostRegister_v2" in driver.log


def test_ranks_share_the_jobs_and_try_a_sharded_table(tmp_path):
    script = tmp_path / "shorter.py"
    script.write_text(
        "from engram.__main__ import main\n"
        "from engram.commands import build, trials\n"
        "if __name__ == '__main__':\n"
        "    trials.whole_steps = lambda *_: []\n"
        "    build.specs = lambda sizes, specs=build.specs: specs(sizes)[-2:]\n"
        f"    raise SystemExit(main({SMALL}))\n"
    )
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node=2"]
    rows = rows_of(processes.run(*launcher, script, GLOO_SOCKET_IFNAME="lo", PYTHONPATH=processes.ROOT))
    assert [(name, cells[0], cells[2]) for name, cells in rows.items()] == [
        *((name, "1", "ok") for name in NAMES[-2:]),
        ("a table sharded over 2 ranks", "2", "ok"),
    ]
