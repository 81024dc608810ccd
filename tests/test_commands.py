"""`python -m engram`."""

import functools

import pytest
import torch

from engram import Engram, EngramConfig
from engram.__main__ import main
from engram.commands import build
from engram.functional import engram_gate_fwd
from engram.kernels.backends.ascend import bisheng
from engram.kernels.backends.cpu import allocator, tiers
from engram.kernels.backends.cpu.backend import BACKEND, CpuBackend
from engram.kernels.declaration import Sizes
from engram.kernels.fetch.contract import FetchSpec
from engram.kernels.lookup.formats import FORMATS
from engram.offload import quantize_table
from engram.optim import RowAdam, Sinkhorn, clip_grad_norm_
from tests import problems
from tests.oracle import assert_close

SMALL = ["--hidden-size", "40", "--hc-mult", "2", "--dtype", "float32"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check --device abacus", "--device must be a device of this machine"),
        ("build --target cpu --hidden-size 65537", "--hidden-size must be from 1 to 65536, but got 65537"),
        ("build --target cpu --hidden-size 8 --hc-mult 0", "--hc-mult must be from 1 to 16"),
        ("build --target sm_80 --hidden-size 8 --dtype float64", "on cuda, but got float64"),
    ],
)
def test_bad_options(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


HIDDEN, IDS = torch.ones(1, 3, 2, 40), torch.zeros(1, 3, dtype=torch.long)


def use_everything(layer):
    for _ in range(2):
        layer(HIDDEN, IDS).sum().backward()
    clip_grad_norm_(layer.parameters(), 1.0)
    row_wise = [functools.partial(RowAdam, betas=(beta1, 0.9), row_wise=True) for beta1 in (0, 0.9)]
    for optimizer in RowAdam, *row_wise, Sinkhorn:
        optimizer([layer.table.weight], lr=0.1).step()
    with torch.no_grad():
        pool, slots = layer.new_pool(4), torch.arange(3)
        layer.step(HIDDEN[0], IDS[0], pool, slots)
        pool.reset(slots)


@pytest.mark.slow
def test_a_build_lists_all_that_the_modules_ask_for(spy):
    config = EngramConfig(40, 9, hc_mult=2, rows_per_head=7, head_dim=256, sparse=True)
    for residual in True, False:
        problem = problems.make(residual=residual)
        problem.run_module(problem.module())
        fused = problem.module().freeze().weight_fused
        engram_gate_fwd(problem.x, problem.kv, fused, 1e-6, 1e-6, residual=residual)
        use_everything(Engram(config, 1, residual=residual))
    for name in FORMATS:
        layer = quantize_table(Engram(config, 1), name)
        layer(HIDDEN, IDS)
        layer.table(layer.hash(IDS))
    only_on_a_gpu = FetchSpec()
    assert {*spy.loads, only_on_a_gpu} == set(build.specs(Sizes(40, 2, torch.float32, torch.float32, 4, 3)))


@pytest.fixture
def one_kernel(monkeypatch):
    """Each build costs seconds, and the test above has covered the list."""
    specs = build.specs
    monkeypatch.setattr(build, "specs", lambda sizes: [spec for spec in specs(sizes) if hasattr(spec, "residual")][:1])


@pytest.mark.slow
def test_a_build_serves_every_tier_without_a_compiler(one_kernel, use_backend, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("ENGRAM_CACHE_DIR", str(tmp_path / "cache"))
    assert main(["build", "--target", "cpu", "--hidden-size", "8", "--source-dir", str(tmp_path / "source")]) == 0
    assert f"compiled for {', '.join(tiers.of_this_architecture())}" in capsys.readouterr().out
    (source,) = (tmp_path / "source").iterdir()
    assert "main_kernel" in source.read_text()

    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("ENGRAM_CACHE_DIR", str((tmp_path / "cache").rename(tmp_path / "moved")))
    assert allocator.fetch().is_relative_to(tmp_path / "moved")
    problem = problems.make(hc_mult=4, dtype=torch.bfloat16)
    for tier in {"portable", BACKEND.tier}:
        spy = use_backend(CpuBackend(tier))
        out = problem.gate(problem.x, problem.kv, problem.hidden, problem.embed)
        assert_close(out, problem.expected()[0])
        assert spy.launches


@pytest.mark.parametrize(("target", "mark"), [("ascend", "__vector__"), ("sm_80", "__global__")])
@pytest.mark.slow
def test_a_build_for_an_accelerator_writes_its_source(one_kernel, tmp_path, capsys, target, mark):
    assert main(["build", "--target", target, *SMALL, "--source-dir", str(tmp_path)]) == 0
    (source,) = tmp_path.iterdir()
    assert mark in source.read_text()
    has_compiler = target != "ascend" or bool(bisheng.find())
    output = capsys.readouterr().out
    assert ("compiled for" in output, "not compiled" in output) == (has_compiler, not has_compiler)
