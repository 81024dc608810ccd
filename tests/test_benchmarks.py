"""The benchmarks run, and their peer computes the same thing. Nothing here looks at a time."""

import importlib
import json
import math
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks import chart, harness, replay, report
from benchmarks.__main__ import ON_A_GPU, SUITES, main
from benchmarks.workload import PlainGate, Shape
from tests import problems


@pytest.fixture
def in_this_process(monkeypatch):
    """Whose kernels are loaded already, and with no compiler."""
    monkeypatch.setattr(harness, "new_process", lambda: ThreadPoolExecutor(1))
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)


@pytest.mark.slow
@pytest.mark.parametrize("suite", SUITES)
def test_a_suite_gives_a_figure_for_each_of_its_goals(in_this_process, suite):
    tables = importlib.import_module(f"benchmarks.{suite}").run(harness.Options(torch.device("cpu"), True, 0.0))
    assert tables
    for table in tables:
        assert table.title in report.markdown(table)
        for goal in table.goals:
            figures = [row[goal.column] for row in table.rows if goal.column in row]
            assert figures or suite in ON_A_GPU, goal  # whose peers need one
            assert all(map(math.isfinite, figures)), goal


@pytest.mark.slow
def test_the_command_writes_what_the_chart_reads(in_this_process, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("sys.argv", ["benchmarks", "gate", "--quick", "--json", str(tmp_path / "results.json")])
    main()
    results = json.loads((tmp_path / "results.json").read_bytes())
    assert results["machine"]["torch"].startswith(torch.__version__.split("+")[0])
    assert results["suites"]["gate"]["tables"][0]["title"] in capsys.readouterr().out
    assert len(chart.draw(results).axes[0].patches) == 2


@pytest.mark.slow
def test_a_new_process_gets_its_environment():
    assert harness.in_new_process({"A_SETTING": "on"}, os.getenv, "A_SETTING") == "on"
    assert "A_SETTING" not in os.environ


def test_the_peer_is_the_same_formula():
    problem, peer = problems.make(), PlainGate(Shape(11, 2, 40))
    peer.load_state_dict(problem.module().state_dict())
    problem.check(problem.run_module(peer, lambda x, kv, mask: peer(x, kv)))


def test_peak_memory_counts_what_is_held_at_once():
    def case():
        torch.empty(3000, dtype=torch.uint8)
        return [torch.empty(2000, dtype=torch.uint8) for _ in range(2)]

    assert harness.peak_memory(case, torch.device("cpu")) == 4000


def test_a_failing_peer_is_left_out_and_named_but_our_own_failure_stops_the_run(capsys):
    cases = {"ours": int, "peer": lambda: 1 / 0}
    assert list(replay.that_run(cases, "ours")) == ["ours"]
    assert "Left out peer: ZeroDivisionError" in capsys.readouterr().out
    with pytest.raises(ZeroDivisionError):
        replay.that_run(cases, "peer")


def test_a_missed_goal_is_marked():
    table = harness.Table("", [{"ratio": 1.0}, {"ratio": 3.0}], [harness.Goal("ratio", least=2)])
    assert "| 1.00 (missed) |\n| 3.00          |" in report.markdown(table)
