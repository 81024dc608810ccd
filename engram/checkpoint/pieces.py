"""A table as checkpoints hold it: `name.weight`, whole or cut by row into `name.shard_N.weight`, with its scales."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from engram.checkpoint.files import FileTensor
from engram.functional.lookup import decode_rows
from engram.kernels.lookup.formats import E2M1, E8M0, FORMATS, Encoded, Format, format_of

# DeepSeek's, the quantising tools' and the engines' own. All of them multiply.
SCALE_NAMES = "scale", "weight_scale", "weight_scale_inv"
_FACTOR_NAME = "weight_scale_2"
_SHARD = re.compile(r"(?<![^.])shard_(0|[1-9][0-9]*)\.(?=[^.]+$)")
# vLLM passes over these in Qwen's files.
_UNUSED = re.compile(r"(.*\.)?(hashstats_\w*|token_lookup)")
PLAIN_DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64
_VALUES_PER_SLICE = 1 << 22


def slices(rows: int, width: int) -> Iterator[slice]:
    """Runs of rows, so that work on a table never needs a second one's memory."""
    step = max(_VALUES_PER_SLICE // width, 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


class Matrix(NamedTuple):
    pieces: dict[str, Any]  # tensors or `FileTensor`s, by key, in order
    dtype: Any
    shape: tuple[int, ...]

    def read(self, first: int, end: int, dtype: torch.dtype) -> Tensor:
        """The bits of those rows as `dtype`, with two axes."""
        runs = []
        for piece in self.pieces.values():
            start, stop = max(first, 0), min(end, piece.shape[0])
            if start < stop:
                run = piece.read(start, stop) if isinstance(piece, FileTensor) else piece[start:stop]
                runs.append(run.view(dtype).reshape(stop - start, -1))
            first, end = first - piece.shape[0], end - piece.shape[0]
        return runs[0] if len(runs) == 1 else torch.cat([run.to(runs[0].device) for run in runs])


class SavedTable(NamedTuple):
    format: Format | None
    matrices: list[Matrix]  # the values, then any scales
    factor: Tensor | None  # fp32 [1], on the CPU

    @property
    def dtypes(self) -> list[torch.dtype]:
        """In which the matrices are held."""
        return [self.matrices[0].dtype] if self.format is None else list(self.format.dtypes[: len(self.matrices)])

    @property
    def name(self) -> str:
        return str(self.matrices[0].dtype) if self.format is None else self.format.name

    def decode(self, runs: list[Tensor], dtype: torch.dtype) -> Tensor:
        """The values of the same rows of each matrix."""
        if self.format is None:
            return runs[0]
        factor = None if self.factor is None else self.factor.to(runs[0].device)
        return decode_rows(Encoded(runs[0], runs[1] if self.format.block else None, factor), dtype)

    def decode_into(self, target: Tensor, first: int = 0) -> None:
        """Fill `target` with the values of the rows from `first` on."""
        for run in slices(*target.shape):
            runs = self._read(first + run.start, first + run.stop)
            target[run] = self.decode([each.to(target.device) for each in runs], target.dtype)

    def copy_into(self, target: Encoded) -> None:
        """`target` has this table's format."""
        for run in slices(*target.codes.shape):
            for part, rows in zip(target, self._read(run.start, run.stop), strict=False):
                cast(Tensor, part)[run] = rows
        if self.factor is not None and target.factor is not None:
            target.factor.copy_(self.factor)

    def _read(self, first: int, end: int) -> list[Tensor]:
        return [matrix.read(first, end, dtype) for matrix, dtype in zip(self.matrices, self.dtypes, strict=True)]


def is_of_table(name: Any, key: str) -> bool:
    """Whether tensor `name` belongs to the module whose weight is `key`, or to a table of no module."""
    stem = key.removesuffix("weight")
    return name == key or (stem.endswith(".") and str(name).startswith(stem))


def find_table(tensors: Mapping[str, Any], key: str, rows: int, width: int) -> SavedTable:
    """Find the table under `key`, and tell its format from all that lies beside it. A `ValueError` lists a misfit."""
    if f"{(stem := key.removesuffix('weight'))}codes" in tensors:
        return _find_own_table(tensors, stem, rows, width)
    values = _find_matrix(tensors, key)
    if key not in values.pieces and values.shape[0] != rows:
        cause = f"a piece after {list(values.pieces)[-1]} is missing, or " if values.shape[0] < rows else ""
        raise ValueError(
            f"the shards of {key} must have {rows} rows together, but have {values.shape[0]}: {cause}the config is "
            "another table's"
        )
    known = [stem + name for name in (*SCALE_NAMES, _FACTOR_NAME)]
    others = (name for name in map(str, tensors) if name.startswith(stem) and name not in values.pieces)
    names = {_SHARD.sub("", name) for name in others if not is_unused(name)}
    beside = (name.removeprefix(stem) for name in names if name in known or is_of_table(name, key))
    found = {"weight": values} | {name: _find_matrix(tensors, stem + name) for name in sorted(beside, key=_role)}
    matrices, listing = list(found.values()), [f"floats of 16 bits or more {[rows, width]}"]
    if len(found) == 1 and values.dtype in PLAIN_DTYPES and values.shape == (rows, width):
        return SavedTable(None, matrices, None)
    for kind in (each for each in FORMATS.values() if each.holds(width)):
        wanted = _saved_parts(kind, rows, width)
        if list(map(_role, found)) == list(map(_role, wanted)) and all(map(_is_like, matrices, wanted.values())):
            factor = _read_factor(matrices.pop()) if kind.has_factor else None
            return SavedTable(kind, matrices, factor)
        listing.append(f"{kind.name}: {_describe(wanted)}")
    raise ValueError(
        f"{key} must be a table of {rows} rows of {width} in a known format, with nothing else beside it, but there "
        f"is {_describe(found)}. The formats are:\n  " + "\n  ".join(listing)
    )


def _find_own_table(tensors: Mapping[str, Any], stem: str, rows: int, width: int) -> SavedTable:
    """A quantised one, as a layer's `state_dict` has it."""
    found = {name: _find_matrix(tensors, stem + name) for name in Encoded._fields if stem + name in tensors}
    for kind in (each for each in FORMATS.values() if each.holds(width)):
        if {name: (each.dtype, each.shape) for name, each in found.items()} == kind.parts(rows, width):
            factor = _read_factor(found.pop("factor")) if kind.has_factor else None
            return SavedTable(kind, list(found.values()), factor)
    raise ValueError(f"{stem}* must be a quantised table of {rows} rows of {width}, but there is {_describe(found)}")


def _saved_parts(kind: Format, rows: int, width: int) -> dict[str, Matrix]:
    """What a checkpoint has for each part of `Encoded`, by its usual name."""
    saved = {
        "codes": ("weight", torch.uint8 if kind.code is E2M1 else kind.code),
        "scales": ("scale" if kind.scale is E8M0 else "weight_scale", kind.scale),
        "factor": (_FACTOR_NAME if kind.block else "weight_scale", torch.float32),
    }
    return {saved[part][0]: Matrix({}, saved[part][1], shape) for part, (_, shape) in kind.parts(rows, width).items()}


def _role(name: str) -> str:
    return "scale" if name in SCALE_NAMES else name


def _is_like(found: Matrix, wanted: Matrix) -> bool:
    if wanted.shape == (1,):
        return found.dtype in PLAIN_DTYPES and math.prod(found.shape) == 1
    if wanted.dtype is E8M0:
        return found.dtype in (E8M0, torch.uint8) and found.shape == wanted.shape
    is_flat_scale = wanted.dtype in PLAIN_DTYPES and found.shape == wanted.shape[:1]
    return found.dtype == wanted.dtype and (found.shape == wanted.shape or is_flat_scale)


def _describe(parts: dict[str, Matrix]) -> str:
    return ", ".join(
        f"{name} {str(each.dtype).removeprefix('torch.')} {list(each.shape)}" for name, each in parts.items()
    )


def name_table(key: str, table: Tensor | Encoded, shards: int | None) -> dict[str, Tensor]:
    """What `find_table` finds. The tensors share the table's memory."""
    stem, named = key.removesuffix("weight"), {}
    if isinstance(table, Tensor):
        parts = {"weight": table}
    else:
        saved = _saved_parts(cast(Format, format_of(*table)), *table.codes.shape).items()
        held = (each for each in table if each is not None)
        parts = {name: each.view(like.dtype) for (name, like), each in zip(saved, held, strict=True)}
    for name, part in parts.items():
        if shards is None or part.ndim == 1:
            is_row_scale = name == "weight_scale" and part.dtype in PLAIN_DTYPES
            named[stem + name] = part.flatten() if is_row_scale else part
        else:
            # As the engines expect: each has the rounded-up share, until no row is left.
            size = -(-len(part) // shards)
            named |= {f"{stem}shard_{n}.{name}": part[n * size : (n + 1) * size] for n in range(shards)}
    return named


def _find_matrix(tensors: Mapping[str, Any], key: str) -> Matrix:
    stem, dot, leaf = key.rpartition(".")
    shards = (name for name in map(str, tensors) if name.startswith(f"{stem}{dot}shard_") and name != key)
    count = sum(_SHARD.sub("", name) == key for name in shards)
    if count and key in tensors:
        raise ValueError(f"{key} must be whole or in shards, but there are both")
    names = [f"{stem}{dot}shard_{n}.{leaf}" for n in range(count)] or [key]
    pieces = {name: _find_tensor(tensors, name) for name in names}
    dtype, shape = pieces[names[0]].dtype, tuple(pieces[names[0]].shape)
    for name, piece in pieces.items():
        if piece.dtype != dtype or len(piece.shape) != len(shape) or piece.shape[1:] != shape[1:]:
            raise ValueError(
                f"{name} must be like {names[0]}, {dtype} {list(shape)}, but got {piece.dtype} {list(piece.shape)}"
            )
    return Matrix(pieces, dtype, (sum(math.prod(piece.shape[:1]) for piece in pieces.values()), *shape[1:]))


def _find_tensor(tensors: Mapping[str, Any], key: str) -> Any:
    try:
        tensor = tensors[key]
    except KeyError:
        raise ValueError(f"{key} is missing") from None
    if not isinstance(tensor, FileTensor) and (problem := lacks_values(tensor)):
        raise ValueError(f"{key} {problem}")
    return tensor


def is_unused(name: Any) -> bool:
    return bool(_UNUSED.fullmatch(str(name)))


def lacks_values(given: Any) -> str | None:
    if not isinstance(given, Tensor):
        return f"must be a tensor, but got {type(given).__name__}"
    if given.is_meta or given.layout != torch.strided:
        return f"must be a dense tensor with values, but got a {given.layout} one on {given.device}"
    return None


def _read_factor(matrix: Matrix) -> Tensor:
    key, factor = next(iter(matrix.pieces.items()))
    factor = (factor.read() if isinstance(factor, FileTensor) else factor.detach()).to("cpu", torch.float32).view(1)
    if not factor.isfinite():
        raise ValueError(f"{key} must be finite, but got {factor.item()}")
    return factor
