"""A spec's kernels as cached binaries, with what a launch must know about each."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from engram.kernels.backends import cache
from engram.kernels.backends.interface import KernelUnavailableError
from engram.kernels.contract import Spec
from engram.kernels.declaration import CudaProgram
from engram.kernels.registry import declaration_of

SOURCE, _MANIFEST = "kernels.cu", "kernels.json"


class Variant(NamedTuple):
    """One `__global__` function. See `CudaProgram`."""

    name: str
    parameters: list[str]  # TileLang sorts them, and drops the unused
    threads: int
    shared_bytes: int
    aligned_lanes: int | None  # `None` for the variant that takes any alignment
    constants: dict[str, int]

    def binary(self, entry: Path) -> Path:
        return entry / f"{self.name}.cubin"


class Compiler(Protocol):
    name: str

    @property
    def version(self) -> str | None:
        """None where the compiler is absent."""

    def compile(self, source: str, binary: Path, target: str) -> None: ...


def program_of(spec: Spec) -> CudaProgram:
    return cast(CudaProgram, declaration_of(spec).programs["cuda"])


def target_for(major: int, minor: int) -> str:
    if major < 8:
        raise KernelUnavailableError(
            f"the kernels need compute capability 8.0, and this GPU has {major}.{minor}. Use an Ampere or later GPU."
        )
    return f"sm_{major}{minor}" + ("a" if (major, minor) in ((9, 0), (10, 0)) else "")


def generate(spec: Spec, then: Callable[[str, Variant], None] = lambda *_: None) -> tuple[str, list[Variant]]:
    """The source of all of a spec's variants, the most general first. It is the same for every GPU.

    Each variant has a thread, which goes on to call `then` with its source. TileLang and NVRTC release the GIL.
    """
    cache.require_tilelang()
    program = program_of(spec)
    cases: list[tuple[str, int | None, tuple[tuple[str, int], ...]]] = [("", None, ())]
    if lanes := program.aligned_lanes(spec):
        usual = {name: getattr(spec, each) if isinstance(each, str) else each for name, each in program.usual.items()}
        cases += [("_aligned", lanes, ()), *[("_usual", lanes, tuple(usual.items()))] * bool(usual)]
    try:
        from engram.kernels.backends.cuda.lowering import lower
    except (ImportError, OSError) as error:
        raise KernelUnavailableError(f"can't import tilelang ({error}). Reinstall it.") from error

    def make(case: tuple[Any, ...]) -> tuple[str, Variant]:
        try:
            source, fields = lower(spec, *case)
        except Exception as error:
            raise KernelUnavailableError(f"TileLang failed to lower {spec} ({error!r}). Please report this.") from error
        then(source, variant := Variant(*fields))
        return source, variant

    with ThreadPoolExecutor(len(cases)) as threads:
        made = list(threads.map(make, cases))
    return "".join(source for source, _ in made), [variant for _, variant in made]


def fetch(spec: Spec, target: str, compiler: Compiler) -> Path:
    """The folder that holds `SOURCE`, and each variant's binary."""

    def build(folder: Path) -> None:
        source, variants = generate(spec, lambda own, variant: compiler.compile(own, variant.binary(folder), target))
        (folder / SOURCE).write_text(source)
        (folder / _MANIFEST).write_text(json.dumps(variants))

    name = f"{target}-{declaration_of(spec).name}"
    return cache.fetch("cuda", name, f"{spec} {target} {compiler.name}", compiler.version, build)


def variants(entry: Path) -> list[Variant]:
    return [Variant(*fields) for fields in json.loads((entry / _MANIFEST).read_text())]
