"""`examples/torchtitan` in torchtitan's own trainer. All runs use its selective activation checkpointing."""

import json
import sys

import pytest

from tests import processes


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each run's steps, by its name."""
    folder, loopback = tmp_path_factory.mktemp("torchtitan"), "lo0" if sys.platform == "darwin" else "lo"
    settings = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": 1, "HF_HUB_OFFLINE": 1, "WANDB_MODE": "disabled"}
    processes.run("-m", "tests.engines.torchtitan_on_cpu", folder, **settings)
    return {file.stem: list(map(json.loads, file.read_text().splitlines())) for file in folder.glob("*.jsonl")}


def assert_same_steps(actual, expected):
    for name in "step", "loss", "norm":
        assert [step[name] for step in actual] == pytest.approx([step[name] for step in expected], rel=2e-5), name


@pytest.mark.parametrize(("name", "ranks"), [("one", 1), ("two", 2), ("three", 3)])
def test_any_number_of_ranks_trains_as_plain_pytorch_does(runs, name, ranks):
    assert_same_steps(runs[name], runs["by-hand"])
    assert runs[name][0]["own_rows"] == -(-runs[name][0]["rows"] // ranks)
    assert (runs[name][-1]["graphs"] > 0) == (ranks > 1)


def test_the_comparison_covers_learning_and_clipping(runs):
    steps = runs["by-hand"]
    assert steps[-1]["loss"] < steps[0]["loss"] - 0.5 and all(step["norm"] > 0.5 for step in steps)


def test_replicas_are_killed_and_three_shards_resume(runs):
    assert_same_steps(runs["killed"], runs["by-hand"][:4])
    assert_same_steps(runs["resumed"], runs["by-hand"][3:])


def test_shards_start_from_meta_and_learn_in_mixed_precision(runs):
    first, *_, last = runs["from-meta"]
    assert first["table_std"] == pytest.approx(0.02, rel=0.05) and last["loss"] < first["loss"] - 0.5


def test_the_table_counts_for_no_flops(runs):
    """A block has attention, a feed-forward and two norms. The memory has a projection, a gate and a convolution."""
    width, length, memory_width = 32, 32, 4 * 8
    block = 4 * width * width + 3 * width * 64 + 2 * width
    memory = memory_width * 2 * width + 2 * width + (4 + 1) * width
    multiplied = 2 * block + memory + width + 256 * width
    assert runs["one"][0]["flops"] == 6 * multiplied + 6 * 2 * 2 * width * length
