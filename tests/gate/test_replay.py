"""A call that repeats another's metadata is replayed. It must not take anything else from the first."""

from dataclasses import replace

import pytest
import torch

from engram import set_num_cores
from engram.kernels import launch_gate, replay
from tests import problems
from tests.oracle import assert_same_bits


def test_a_repeat_skips_the_launch_code_and_reads_the_new_tensors(spy, monkeypatch):
    first, second = (problems.make((31,), masked=True, seed=seed) for seed in (1, 2))
    results = first.run()
    for name in "forward", "backward":
        monkeypatch.setattr(launch_gate, name, None)
    second.mask = ~first.mask
    second.check(second.run())
    first.check(results)
    assert len(spy.launches) == 8


def test_a_tensor_given_twice_teaches_nothing(spy):
    problem = problems.make((37,))
    problem.gate(problem.x, problem.kv, *[problem.hidden.clone()] * 2).sum()
    twice = replace(problem, grad_out=problem.x)
    x, kv, hidden, _ = twice.leaves()
    twice.gate(x, kv, hidden, hidden).backward(x)
    problem.check(problem.run())


@pytest.mark.parametrize("change", [{"eps": 0.5}, {"clamp_value": 0.5}, {"zero_centered": True}])
def test_every_option_tells_calls_apart(change):
    problem = problems.make()
    problem.run()
    changed = problems.away_from_zero(replace(problem, options=change))
    changed.check(changed.run())


def test_the_core_count_tells_calls_apart(spy):
    for cores in 2, 3:
        set_num_cores(cores)
        problems.make().run()
        assert spy.launches[-2][1].workers == cores


def test_results_survive_forgetting(monkeypatch):
    monkeypatch.setattr(replay, "_MOST_RECORDINGS", 2)
    problem = problems.make((9, 1))
    whole = problem.run()[0]
    with torch.no_grad():
        for tokens in [*range(1, 9)] * 2:
            assert_same_bits(
                problem.gate(problem.x[:tokens], problem.kv[:tokens], problem.hidden, problem.embed), whole[:tokens]
            )
