"""A table as checkpoints hold it: `name.weight`, whole or cut by row into `name.shard_N.weight`, with its scales."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from engram.checkpoint.files import FileTensor
from engram.functional.decoding import decode_rows
from engram.kernels.lookup.formats import E2M1, E8M0, FORMATS, ROW, Encoded, Format, format_of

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
        return str(self.dtypes[0]) if self.format is None else self.format.name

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
    stem, values = key.removesuffix("weight"), _find_matrix(tensors, key)
    if key not in values.pieces and values.shape[0] != rows:
        cause = f"a piece after {list(values.pieces)[-1]} is missing, or " if values.shape[0] < rows else ""
        raise ValueError(
            f"the shards of {key} must have {rows} rows together, but have {values.shape[0]}: {cause}the config is "
            "another table's"
        )
    known = [stem + name for name in (*SCALE_NAMES, _FACTOR_NAME)]
    names = {_SHARD.sub("", str(name)) for name in tensors if name not in values.pieces and not is_unused(name)}
    beside = {name: _find_matrix(tensors, name) for name in sorted(names) if name in known or is_of_table(name, key)}
    if not beside and values.dtype in PLAIN_DTYPES and values.shape == (rows, width):
        return SavedTable(None, [values], None)

    scales, factor = next((beside[name] for name in known[:-1] if name in beside), None), beside.get(known[-1])
    if factor is None and scales is not None and math.prod(scales.shape) == 1:
        scales, factor = None, scales
    matrices = [values] if scales is None else [values, scales]
    is_number = factor is None or (factor.dtype in PLAIN_DTYPES and math.prod(factor.shape) == 1)
    if is_number and len(beside) == len(matrices) - (factor is None):  # nothing is left over
        for kind in FORMATS.values():
            if kind.has_factor == (factor is not None) and _fits(kind, matrices, rows, width):
                return SavedTable(kind, matrices, None if factor is None else _read_factor(factor))
    raise ValueError(_describe_misfit(key, {key: values} | beside, rows, width))


def _fits(kind: Format, matrices: list[Matrix], rows: int, width: int) -> bool:
    wanted = _saved_matrices(kind, rows, width)
    return len(matrices) == len(wanted) and all(
        matrix.dtype in ((dtype, torch.uint8) if dtype is E8M0 else (dtype,))
        and matrix.shape in ((shape, (rows,)) if kind.block == ROW and dtype is kind.scale else (shape,))
        for matrix, (dtype, shape) in zip(matrices, wanted, strict=True)
    )


def _saved_matrices(kind: Format, rows: int, width: int) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    """The dtype and shape in a checkpoint of the codes and any scales. Empty if the format can't have this width."""
    dtypes, parts = (
        {"codes": torch.uint8 if kind.code is E2M1 else kind.code, "scales": kind.scale},
        kind.parts(rows, width),
    )
    return [(dtype, parts[name][1]) for name, dtype in dtypes.items() if name in parts and kind.holds(width)]


def _describe_misfit(key: str, found: dict[str, Matrix], rows: int, width: int) -> str:
    def describe(dtype: Any, shape: tuple[int, ...]) -> str:
        return f"{str(dtype).removeprefix('torch.')} {list(shape)}"

    lines = [f"{key} must be a table of {rows} rows of {width} in a known format, with nothing else beside it. Found:"]
    for name, matrix in found.items():
        shards = "" if name in matrix.pieces else f", in {len(matrix.pieces)} shards"
        lines.append(f"  {name}: {describe(matrix.dtype, matrix.shape)}{shards}")
    lines += ["Known:", f"  floats of 16 bits or more {[rows, width]}"]
    for kind in FORMATS.values():
        if matrices := [describe(*each) for each in _saved_matrices(kind, rows, width)]:
            parts = (f"{name} {each}" for name, each in zip(("weight", _scale_name(kind)), matrices, strict=False))
            lines.append(f"  {kind.name}: {', '.join(parts)}{f', one float in {_factor_name(kind)}' * kind.has_factor}")
    return "\n".join(lines)


def _scale_name(kind: Format) -> str:
    return "scale" if kind.scale is E8M0 else "weight_scale"


def _factor_name(kind: Format) -> str:
    return _FACTOR_NAME if kind.block else "weight_scale"


def name_table(key: str, table: Tensor | Encoded, shards: int | None) -> dict[str, Tensor]:
    """What `find_table` finds. The tensors share the table's memory."""
    stem, matrices, named = key.removesuffix("weight"), {}, {}
    if isinstance(table, Tensor):
        matrices["weight"] = table
    elif kind := format_of(*table):
        matrices["weight"] = table.codes if kind.code is E2M1 else table.codes.view(kind.code)
        if table.scales is not None:
            scales = table.scales.view(kind.scale)
            matrices[_scale_name(kind)] = scales.squeeze(1) if kind.block == ROW and shards is None else scales
        if table.factor is not None:
            named[stem + _factor_name(kind)] = table.factor
    for leaf, matrix in matrices.items():
        if shards is None:
            named[stem + leaf] = matrix
        else:
            # As the engines expect: each has the rounded-up share, until no row is left.
            size = -(-len(matrix) // shards)
            named |= {f"{stem}shard_{n}.{leaf}": matrix[n * size : (n + 1) * size] for n in range(shards)}
    return named


def _find_matrix(tensors: Mapping[str, Any], key: str) -> Matrix:
    stem, dot, leaf = key.rpartition(".")
    count = sum(1 for name in tensors if name != key and _SHARD.sub("", str(name)) == key)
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
