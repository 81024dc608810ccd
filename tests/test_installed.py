"""The package as pip installs it, away from the checkout."""

import shutil
import subprocess

import pytest

from tests import processes

PACKAGES = "engram", "engram_vllm"
TRAIN = """
import sys, torch, engram
from engram.__main__ import main
assert engram.__file__.startswith(sys.argv[1])
assert main(["check", "--device", "cpu", "--conv-kernel-size", "0"]) == 0
torch.manual_seed(0)
gate, x, kv = engram.EngramGate(40), torch.randn(9, 160).bfloat16(), torch.randn(9, 200).bfloat16()
optimizer, losses = torch.optim.SGD(gate.parameters(), 0.01), []
for _ in range(20):
    losses.append((gate(x, kv) - x).float().square().sum())
    optimizer.zero_grad()
    losses[-1].backward()
    optimizer.step()
assert losses[-1] < losses[0] / 2
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A repository of the working tree's files, and the sdist and wheel built from it."""
    folder = tmp_path_factory.mktemp("project")
    for name in PACKAGES:
        shutil.copytree(processes.ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "setup.cfg", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(processes.ROOT / name, folder)
    for command in "init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test":
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    processes.run("-m", "build", "--no-isolation", cwd=folder)
    return next(folder.glob("dist/*.whl")), next(folder.glob("dist/*.tar.gz")), f"git+file://{folder}"


def files(package):
    return {str(file.relative_to(package)): file.read_bytes() for file in package.rglob("*.*") if file.suffix != ".pyc"}


@pytest.mark.slow
def test_a_wheel_an_sdist_and_a_git_url_install_the_same_working_package(sources, tmp_path):
    for i, source in enumerate(sources):
        site = tmp_path / f"site{i}"
        processes.run(
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--no-index",
            "--no-build-isolation",
            "--no-compile",
            "--target",
            site,
            source,
        )
        for name in PACKAGES:
            assert files(site / name) == files(processes.ROOT / name)
    assert "usage: engram size" in processes.run(site / "bin/engram", "size", "--help", cwd=tmp_path, PYTHONPATH=site)
    processes.run("-c", TRAIN, site, cwd=tmp_path, PYTHONPATH=site, ENGRAM_CACHE_DIR=tmp_path / "cache")
