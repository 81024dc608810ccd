"""The disk cache of built kernels.

An entry is the folder `<name>-<digest of its inputs>/<digest of the compiler>`. It appears by one rename, so nobody
sees half of it, and it lists its files' checksums, so damage is noticed and rebuilt.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.util import Finalize
from pathlib import Path

from torch.torch_version import TorchVersion

from engram.kernels.backends.interface import KernelUnavailableError

_CHECKSUMS = "checksums.json"
_TILELANG = "0.1.16"

# TileLang's tracing keeps global state, so a process builds one kernel at a time.
_building = threading.RLock()


def _renew_lock() -> None:
    global _building
    _building = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def directory() -> Path:
    if chosen := os.environ.get("ENGRAM_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "engram-gate").absolute()


def fetch(backend: str, name: str, inputs: str, compiler: str | None, build: Callable[[Path], None]) -> Path:
    """Return the folder of an intact entry, first calling `build(empty_folder)` if there is none.

    Args:
        backend: its name. All of `engram/kernels` is part of the key too.
        name: a readable prefix.
        inputs: all else that changes the binary (spec, target, flags).
        compiler: the compiler's version text. With `None` any compiler's entry serves, and `build` is called only to
            let it raise or do what it can without one.
    """
    key = f"{name}-{_digest((_code_version(backend) + inputs).encode())}"
    if found := _find(directory() / key, compiler):
        return found
    with _building:
        with contextlib.suppress(OSError):  # read-only, or full
            _give_tilelang_a_folder()
            if is_writable(directory()):
                return _build_once(directory() / key, compiler, build)
        try:
            return _build_once(_private_directory(os.getpid()) / key, compiler, build)
        except OSError as error:
            raise KernelUnavailableError(
                f"can't write a kernel to {directory()}, nor to a temporary folder ({error}). "
                "Free some space, or set ENGRAM_CACHE_DIR."
            ) from error


def _build_once(home: Path, compiler: str | None, build: Callable[[Path], None]) -> Path:
    import filelock  # slow to import, and a warm start doesn't need it

    entry = home / _digest(str(compiler).encode())
    home.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        # The lock only saves work, so a file system without locks is fine. A killed owner releases it.
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(filelock.FileLock(home / ".lock", timeout=600))
        if found := _find(home, compiler):
            return found
        draft = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=home, prefix=".draft-")), "entry")
        draft.mkdir()
        build(draft)
        (draft / _CHECKSUMS).write_text(json.dumps(_checksums(draft)))
        if not _is_intact(entry):
            shutil.rmtree(entry, ignore_errors=True)
            with contextlib.suppress(OSError):  # without a lock, another process may have been first
                draft.rename(entry)
    if not _is_intact(entry):
        raise KernelUnavailableError(f"can't replace the damaged cache entry {entry}. Delete it.")
    return entry


def _find(home: Path, compiler: str | None) -> Path | None:
    candidates = sorted(home.glob("[0-9a-f]*")) if compiler is None else [home / _digest(compiler.encode())]
    return next(filter(_is_intact, candidates), None)


def _is_intact(entry: Path) -> bool:
    try:
        return json.loads((entry / _CHECKSUMS).read_text()) == _checksums(entry)
    except (OSError, ValueError):
        return False


def _checksums(entry: Path) -> dict[str, str]:
    return {file.name: _digest(file.read_bytes()) for file in entry.iterdir() if file.name != _CHECKSUMS}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def source_files() -> list[Path]:
    """What a kernel may be built from."""
    return sorted(file for file in Path(__file__).parent.parent.rglob("*") if file.suffix in (".py", ".h"))


def require_tilelang() -> str:
    """Its version. An old one would fail in its own way on each back end."""
    cure = f"Run `pip install tilelang=={_TILELANG}`."
    try:
        version = importlib.metadata.version("tilelang")
    except importlib.metadata.PackageNotFoundError as error:
        raise KernelUnavailableError(f"tilelang is not installed. {cure}") from error
    if TorchVersion(version) < _TILELANG:
        raise KernelUnavailableError(f"the kernels need tilelang {_TILELANG}, but {version} is installed. {cure}")
    return version


@functools.cache
def _code_version(backend: str) -> str:
    return backend + require_tilelang() + _digest(b"".join(file.read_bytes() for file in source_files()))


def is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def _give_tilelang_a_folder() -> None:
    """We don't use TileLang's cache, but its import fails where it can't make the folder."""
    if "TILELANG_CACHE_DIR" not in os.environ and not is_writable(Path(os.path.expanduser("~/.tilelang/cache"))):
        os.environ["TILELANG_CACHE_DIR"] = str(_private_directory(os.getpid()) / "tilelang")


@functools.cache
def _private_directory(owner: int) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=f"engram-gate-{owner}-"))
    # Unlike `atexit`, this runs in worker processes too, and never in a forked child of the owner.
    Finalize(None, shutil.rmtree, (folder, True), exitpriority=0)
    return folder
