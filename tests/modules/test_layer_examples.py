"""The two training examples, as a user starts them."""

import re
import runpy
import sys

import pytest
import torch

from tests import processes

EXAMPLES = processes.ROOT / "examples"


@pytest.fixture
def train_transformer(monkeypatch, tmp_path, capsys):
    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["train_transformer.py", *arguments])
        runpy.run_path(str(EXAMPLES / "train_transformer.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def torchrun(ranks, folder, example, *arguments):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", f"--nproc-per-node={ranks}"]
    environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    if ranks > torch.accelerator.device_count():
        environment |= {"CUDA_VISIBLE_DEVICES": "", "ASCEND_RT_VISIBLE_DEVICES": ""}
    return processes.run(
        *launcher, processes.ROOT / "tests/strict_group.py", EXAMPLES / example, *arguments, cwd=folder, **environment
    )


def validation_losses(output):
    assert output.count("gives equal logits") == output.count("added / stream") == 1
    return [float(loss) for loss in re.findall(r"^with(?:out)? memory +([\d.]+)", output, re.MULTILINE)]


@pytest.mark.slow
def test_the_memory_helps_and_two_ranks_train_as_one_does(train_transformer, tmp_path):
    alone = validation_losses(train_transformer("--steps", "15"))
    assert alone[1] < alone[0] < 4.5
    assert (tmp_path / "out" / "transformer.pt").is_file()
    together = validation_losses(torchrun(2, tmp_path, "train_transformer.py", "--steps", "15"))
    assert together == pytest.approx(alone, abs=0.003)


@pytest.mark.slow
def test_any_bytes_are_text(train_transformer, tmp_path):
    (tmp_path / "my bytes").write_bytes((bytes(range(256)) * 3)[:650])
    assert len(validation_losses(train_transformer("--text", "my bytes", "--steps", "1"))) == 2


@pytest.mark.parametrize(("name", "message"), [("absent", "No such file.*absent"), ("short", "has 649 bytes")])
def test_a_missing_or_short_text_is_refused(train_transformer, tmp_path, capsys, name, message):
    (tmp_path / "short").write_bytes(b"a" * 649)
    with pytest.raises(SystemExit):
        train_transformer("--text", name)
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.slow
def test_the_sharded_example_resumes_on_another_number_of_ranks(tmp_path):
    first = torchrun(2, tmp_path, "train_sharded.py", "--rows-per-head", "100", "--steps", "5")
    assert "rank 1 holds 330 of 660 rows" in first
    second = torchrun(1, tmp_path, "train_sharded.py", "--rows-per-head", "100", "--steps", "6", "--resume")
    before, after = (float(re.search(r"loss ([\d.]+)", output)[1]) for output in (first, second))
    assert "step 6" in second and after < before < 5.4


@pytest.mark.slow
def test_each_table_optimizer_trains_and_its_state_is_counted(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["compare_optimizers.py", "--steps", "4", "--seeds", "1"])
    runpy.run_path(str(EXAMPLES / "compare_optimizers.py"), run_name="__main__")
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert len(rows) == 4 and all(float(row[2]) < 5.4 for row in rows)
    manual = (processes.ROOT / "docs" / "concepts.md").read_text("utf-8")
    for name, _, _, state_bytes in rows:
        assert re.search(f"^{re.escape(name)} .* {re.escape(state_bytes)}$", manual, re.MULTILINE)


@pytest.mark.slow
def test_the_baselines_are_what_the_manual_says(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["compare_baselines.py", "--steps", "1", "--seeds", "1"])
    monkeypatch.setattr("train_transformer.split_text", lambda text: (text, text[:200]))
    example = runpy.run_path(str(EXAMPLES / "compare_baselines.py"), run_name="__main__")
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    manual = (processes.ROOT / "docs" / "concepts.md").read_text("utf-8")
    assert len(rows) == 4
    for name, _, _, parameters in rows:
        assert re.search(f"^{re.escape(name)} .* {re.escape(parameters)}$", manual, re.MULTILINE)

    layer, ids = example["with_an_open_gate"]().memory, torch.arange(9)[None]
    torch.nn.init.normal_(layer.projection.weight)
    hidden, value = torch.randn(1, 9, 64), layer.projection(layer.table(layer.hash(ids)).flatten(2))[..., -64:]
    torch.testing.assert_close(layer(hidden, ids), hidden + value)
