"""Finds and runs the C++ compiler."""

import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

from engram.kernels.backends.cpu import tiers
from engram.kernels.backends.interface import KernelUnavailableError

# What a built library depends on, beside its source and flags.
PLATFORM = platform.system(), platform.machine(), platform.libc_ver()
_FLAGS = ("-std=c++17", "-O2", "-shared", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-fno-exceptions", "-w")


def _command() -> list[str]:
    if chosen := os.environ.get("CXX"):
        return shlex.split(chosen)
    return [next(filter(shutil.which, ("g++", "c++", "clang++")), "g++")]


def identify() -> str | None:
    """The compiler's options and version, or `None` when there is no compiler."""
    command = _command()
    try:
        version = subprocess.run([*command, "--version"], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    return shlex.join(command) + version


def flags(tier: str) -> list[str]:
    return [*_FLAGS, *tiers.FLAGS[tier], f"-DENGRAM_{tier.upper()}"]


def require() -> None:
    if identify() is None:
        raise KernelUnavailableError(
            f"no C++ compiler was found (tried {_command()[0]!r}). Install g++ or clang++, set CXX, "
            "or fill the cache with `python -m engram build` on a machine that has one."
        )


def compile_library(source: Path, library: Path, options: list[str]) -> None:
    command = [*_command(), f"-I{Path(__file__).parent}", str(source), *options, "-o", str(library)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise KernelUnavailableError(
            f"{command[0]} failed to build a kernel. Set CXX to a compiler for C++17.\n{result.stderr[-2000:]}"
        )
