"""The disk cache: races, damage, other machines, and starts that need no compiler."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from engram.kernels import cache, contracts
from engram.kernels.cpu import compiler
from engram.kernels.cpu.backend import BACKEND, CpuBackend
from tests import problems, processes

SPEC, CPU = contracts.FusedWeightSpec(torch.float32), torch.device("cpu")
MULTIPLY = """
import sys, torch
from engram.functional import engram_fused_weight
a, b = torch.randn(2, 4, 50)
assert torch.equal(engram_fused_weight(a, b), a * b)
print("imported tilelang:", "tilelang" in sys.modules)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGRAM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fetch(builds, inputs="inputs", compiler="a compiler"):
    def build(entry):
        builds.append(entry)
        (entry / "kernel").write_text(inputs)

    return (cache.fetch("cpu", "name", inputs, compiler, build) / "kernel").read_text()


def test_four_processes_start_on_an_empty_cache_and_the_builder_is_killed(folder, tmp_path):
    """The first to reach the compiler hangs in it. Nobody else may see its half-written library."""
    builds, wrapper = tmp_path / "builds", tmp_path / "compiler"
    wrapper.write_text(f"""#!/bin/sh
[ "$1" = --version ] && exec g++ "$@"
[ -e {builds} ] && echo "$PPID" >> {builds} && exec g++ "$@"
for output; do :; done; echo half > "$output"; echo "$PPID" > {builds}
while kill -0 "$PPID" 2> /dev/null; do sleep 0.1; done
""")
    wrapper.chmod(0o755)
    running = {each.pid: each for each in [processes.start("-c", MULTIPLY, CXX=wrapper) for _ in range(4)]}
    while not (builds.exists() and builds.read_text()):
        assert all(each.poll() is None for each in running.values())
        time.sleep(0.1)
    victim = running.pop(int(builds.read_text()))
    victim.kill()
    processes.finish(victim, -signal.SIGKILL)
    outputs = [processes.finish(each) for each in running.values()]
    assert len(builds.read_text().split()) == 2
    assert sum("imported tilelang: True" in output for output in outputs) == 1

    (library,) = folder.glob("*/[0-9a-f]*/kernel.so")
    library.write_bytes(library.read_bytes()[:5000])
    assert "imported tilelang: True" in processes.run("-c", MULTIPLY, CXX=wrapper)
    assert "imported tilelang: False" in processes.run("-c", MULTIPLY, CXX=wrapper)
    assert len(builds.read_text().split()) == 3


def test_threads_start_on_an_empty_cache(folder, use_backend):
    use_backend(CpuBackend(BACKEND.tier))
    cases = [problems.make(seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for problem, results in zip(cases, pool.map(problems.Problem.run, cases), strict=True):
            problem.check(results)
    assert len(list(folder.glob("*/*/kernel.so"))) == 4


@pytest.mark.parametrize("damage", ["truncated", "missing", "no checksums", "bad checksums"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    builds = []
    fetch(builds)
    (file,) = folder.glob("*/*/checksums.json" if "checksums" in damage else "*/*/kernel")
    file.unlink() if damage in ("missing", "no checksums") else file.write_text(file.read_text()[:3])
    assert [fetch(builds), fetch(builds), len(builds)] == ["inputs", "inputs", 2]


def test_the_key_covers_the_inputs_the_compiler_and_the_code(folder, monkeypatch):
    builds = []
    for options in {}, {"inputs": "others"}, {"compiler": "another"}, {}, {"compiler": None}:
        fetch(builds, **options)
    assert len(builds) == 3
    read = Path.read_bytes
    for changed in "formulas.py", "lanes.h":
        monkeypatch.setattr(Path, "read_bytes", lambda file, name=changed: read(file) + b" " * (file.name == name))
        monkeypatch.setattr(
            cache, "_code_version", cache._code_version.__wrapped__ if len(builds) == 3 else cache._code_version
        )
        fetch(builds)
    assert len(builds) == 5


def test_a_machine_with_fewer_instructions_builds_its_own(folder):
    for tier in "portable", BACKEND.tier, "portable":
        CpuBackend(tier).load(SPEC, CPU)
    assert sorted(entry.name.split("-")[1] for entry in folder.iterdir()) == sorted({"portable", BACKEND.tier})


def test_a_read_only_cache_is_read_and_new_kernels_go_elsewhere(folder, monkeypatch):
    builds = []
    fetch(builds)
    monkeypatch.setattr(cache, "is_writable", lambda path: path != folder)  # permissions don't bind root
    assert [fetch(builds), fetch(builds, "new"), fetch(builds, "new"), len(builds)] == ["inputs", "new", "new", 2]
    assert len(list(folder.iterdir())) == 1
    assert builds[1].parents[2].stat().st_mode & 0o077 == 0


def test_a_home_that_can_hold_no_cache(tmp_path):
    (tmp_path / "tmp").mkdir()
    unusable = {"HOME": os.devnull, "XDG_CACHE_HOME": None, "ENGRAM_CACHE_DIR": None, "TILELANG_CACHE_DIR": None}
    processes.run("-c", MULTIPLY, TMPDIR=tmp_path / "tmp", **unusable)
    assert not list((tmp_path / "tmp").glob("engram*"))


def test_a_failing_compiler_leaves_no_entry(folder, monkeypatch):
    monkeypatch.setattr(compiler, "flags", lambda tier: ["-fno-such-flag"])
    with pytest.raises(RuntimeError, match=r"failed to build a kernel(.|\n)*no-such-flag"):
        BACKEND.load(SPEC, CPU)
    assert not list(folder.glob("*/*/*"))
