"""The disk cache: races, damage, other machines, and starts that need no compiler."""

import ast
import errno
import functools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from engram.kernels import registry
from engram.kernels.backends import cache, devices
from engram.kernels.backends.cpu import compiler
from engram.kernels.backends.cpu.backend import BACKEND, CpuBackend
from engram.kernels.weights.contract import FusedWeightSpec
from tests import problems, processes

pytestmark = pytest.mark.slow

SPEC, CPU = FusedWeightSpec(torch.float32), torch.device("cpu")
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


def test_the_key_covers_the_inputs_and_the_compiler(folder):
    builds = []
    for options in {}, {"inputs": "others"}, {"compiler": "another"}, {}, {"compiler": None}:
        fetch(builds, **options)
    assert len(builds) == 3


def imported_files(module, found):
    """The files under `engram/kernels` that a module imports, at any depth and also inside functions."""
    path = processes.ROOT.joinpath(*module.split("."))
    file = next((each for each in (path.with_suffix(".py"), path / "__init__.py") if each.exists()), None)
    if file and file not in found and module.startswith("engram.kernels"):
        found.add(file)
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                for name in node.module, *(f"{node.module}.{alias.name}" for alias in node.names):
                    imported_files(name, found)
    return found


@pytest.mark.parametrize("backend", [traits.backend for traits in devices.TRAITS.values()])
def test_editing_any_file_that_a_kernel_depends_on_changes_its_key(backend, monkeypatch):
    files = set(processes.ROOT.glob(f"engram/kernels/backends/{backend}/**/*.h"))
    imported_files(f"engram.kernels.backends.{backend}.backend", files)
    for declaration in registry.DECLARATIONS.values():
        if backend in declaration.programs:
            imported_files(declaration.programs[backend].resolve().__module__, files)
    assert {"formulas.py", "forward.py", "contract.py"} <= {file.name for file in files}
    key, read = cache._code_version.__wrapped__, functools.cache(Path.read_bytes)
    monkeypatch.setattr(cache, "source_files", functools.cache(cache.source_files))
    before = key(backend)
    for edited in files:
        monkeypatch.setattr(Path, "read_bytes", lambda file, edited=edited: read(file) + b" " * (file == edited))
        assert key(backend) != before, edited


ON_A_FULL_DISK = """
import resource, warnings, torch
from engram.functional import engram_fused_weight
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
a, b = torch.randn(2, 4, 50)
with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as caught:
    for _ in range(2):
        assert torch.equal(engram_fused_weight(a, b), a * b)
print([str(each.message) for each in caught if each.category is RuntimeWarning])
"""


def test_a_full_disk_gives_the_reference_and_one_warning(folder):
    output = processes.run("-B", "-c", ON_A_FULL_DISK, ENGRAM_BACKEND="auto")
    assert output.count("slower PyTorch reference") == output.count("Free some space") == 1
    assert not list(folder.glob("*/*/*"))


def test_a_full_cache_sends_new_kernels_elsewhere(folder):
    def build(entry):
        if folder in entry.parents:
            raise OSError(errno.ENOSPC, "No space left on device")
        (entry / "kernel").write_text("built")

    assert (cache.fetch("cpu", "name", "too large", "a compiler", build) / "kernel").read_text() == "built"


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


@pytest.mark.parametrize("compiles", [True, False])
@pytest.mark.parametrize("target", ["cpu", "sm_80", "ascend"])
def test_an_old_tilelang_gets_one_message_on_every_back_end(folder, monkeypatch, target, compiles):
    backend = devices.backend_for(devices.TARGETS[target])
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.1.9")
    monkeypatch.setattr(cache, "_code_version", cache._code_version.__wrapped__)
    if not compiles:
        monkeypatch.setenv("CXX", "no-such-compiler")
        monkeypatch.setitem(vars(devices.backend_for("cuda").compiler), "version", None)
    with pytest.raises(RuntimeError) as raised:
        backend.build(FusedWeightSpec(torch.float16), target)
    cause = "the kernels need tilelang 0.1.16, but 0.1.9 is installed. Run `pip install tilelang==0.1.16`."
    assert str(raised.value) == cause
