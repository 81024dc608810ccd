"""A spec's kernels as one cached binary, with what a launch must know about each."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol, cast

from engram.kernels.backends import cache
from engram.kernels.backends.interface import KernelUnavailableError
from engram.kernels.contract import Spec
from engram.kernels.declaration import CudaProgram
from engram.kernels.registry import declaration_of

SOURCE, BINARY, _MANIFEST = "kernels.cu", "kernels.cubin", "kernels.json"


class Variant(NamedTuple):
    """One `__global__` function. See `CudaProgram`."""

    name: str
    parameters: list[str]  # TileLang sorts them, and drops the unused
    threads: int
    shared_bytes: int
    aligned_lanes: int | None  # `None` for the variant that takes any alignment
    constants: dict[str, int]


class Compiler(Protocol):
    name: str

    @property
    def version(self) -> str | None:
        """None where the compiler is absent."""

    def compile(self, source: Path, binary: Path, target: str) -> None: ...


def program_of(spec: Spec) -> CudaProgram:
    return cast(CudaProgram, declaration_of(spec).programs["cuda"])


def target_for(major: int, minor: int) -> str:
    if major < 8:
        raise KernelUnavailableError(
            f"the kernels need compute capability 8.0, and this GPU has {major}.{minor}. Use an Ampere or later GPU."
        )
    return f"sm_{major}{minor}" + ("a" if (major, minor) in ((9, 0), (10, 0)) else "")


@functools.lru_cache(maxsize=64)
def generate(spec: Spec) -> tuple[str, list[Variant]]:
    """The source of all of a spec's variants, the most general first. It is the same for every GPU."""
    program = program_of(spec)
    cases: list[tuple[str, int | None, Mapping[str, int]]] = [("", None, {})]
    if lanes := program.aligned_lanes(spec):
        usual = {name: getattr(spec, each) if isinstance(each, str) else each for name, each in program.usual.items()}
        cases += [("_aligned", lanes, {}), *[("_usual", lanes, usual)] * bool(usual)]
    try:
        from engram.kernels.backends.cuda.lowering import lower

        lowered = [lower(spec, *case) for case in cases]
    except Exception as error:
        raise KernelUnavailableError(f"TileLang failed to lower {spec} ({error!r}). Please report this.") from error
    return "".join(source for source, _ in lowered), [Variant(*fields) for _, fields in lowered]


def fetch(spec: Spec, target: str, compiler: Compiler) -> Path:
    """The folder that holds `SOURCE` and `BINARY`."""

    def build(folder: Path) -> None:
        source, variants = generate(spec)
        (folder / SOURCE).write_text(source)
        (folder / _MANIFEST).write_text(json.dumps(variants))
        compiler.compile(folder / SOURCE, folder / BINARY, target)

    name = f"{target}-{declaration_of(spec).name}"
    return cache.fetch("cuda", name, f"{spec} {target} {compiler.name}", compiler.version, build)


def variants(entry: Path) -> list[Variant]:
    return [Variant(*fields) for fields in json.loads((entry / _MANIFEST).read_text())]
