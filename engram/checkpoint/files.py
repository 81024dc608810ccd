"""The tensors of safetensors files, by name. A file is opened, or fetched from the Hub, only when it is needed."""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I8": torch.int8,
    "U8": torch.uint8,
}

# From a file's name in a model's folder to its path here. It raises `FileNotFoundError` if there is no such file.
Locate = Callable[[str], Path]


class FileTensor(NamedTuple):
    key: str
    path: Path
    start: int  # in the file
    shape: tuple[int, ...]
    dtype: Any  # safetensors' name for it, unless a layer has a use for it

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def read(self, first: int = 0, end: int | None = None) -> Tensor:
        """A run of rows, on the CPU. Unlike a mapping, this leaves nothing of the file in the process."""
        if isinstance(self.dtype, str):
            raise ValueError(f"{self.key} in {self.path} must be one of {', '.join(_DTYPES)}, but got {self.dtype}")
        shape = self.shape if end is None else (end - first, *self.shape[1:])
        data = torch.empty(math.prod(shape) * self.dtype.itemsize, dtype=torch.uint8, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.start + first * self.row_bytes)
            if file.readinto(data.numpy().data) != data.numel():
                raise ValueError(f"{self.path} was truncated while {self.key} was being read")
        return data.view(self.dtype).view(shape)


class SavedTensors(Mapping[str, FileTensor]):
    """Asking for a tensor that isn't there raises a `ValueError`, which says where it was looked for."""

    def __init__(self, name: object, path: Path, files: Mapping[str, str], locate: Locate) -> None:
        self.path = path  # of the one file, or of the index
        self._name, self._files, self._locate = name, files, locate
        self._headers: dict[str, dict[str, FileTensor]] = {}

    @classmethod
    def of_file(cls, path: Path) -> "SavedTensors":
        header = _read_header(path)
        saved = cls(path, path, dict.fromkeys(header, path.name), path.with_name)
        saved._headers[path.name] = header
        return saved

    @classmethod
    def of_model(cls, name: object, locate: Locate, index_name: str = INDEX) -> "SavedTensors":
        try:
            index = locate(index_name)
        except FileNotFoundError:
            try:
                return cls.of_file(locate(_SINGLE_FILE))
            except FileNotFoundError as error:
                raise FileNotFoundError(f"{name} must hold {index_name} or {_SINGLE_FILE}, but has neither") from error
        files = read_json(index).get("weight_map")
        if not isinstance(files, dict) or not all(map(_is_inside, files.values())):
            raise ValueError(f"weight_map in {index} must map each tensor to a file of that folder")
        return cls(name, index, files, locate)

    @classmethod
    def of_weights(cls, name: object, locate: Locate, variant: str | None) -> "SavedTensors":
        """Those that transformers would load: one file goes before an index."""
        stem = "" if variant is None else f".{variant}"
        try:
            return cls.of_file(locate(f"model{stem}.safetensors"))
        except FileNotFoundError:
            return cls.of_model(name, locate, f"model.safetensors.index{stem}.json")

    @classmethod
    def at(cls, path: Path) -> "SavedTensors":
        """A model's folder, its index, or a file. A file that an index names stands for the whole model."""
        if path.is_dir():
            return cls.of_model(path, locator_for(path))
        if path.suffix == ".json":
            return cls.of_model(path.parent, locator_for(path.parent), _existing(path).name)
        model = cls.at(path.with_name(INDEX)) if path.with_name(INDEX).is_file() else None
        return model if model is not None and path.name in model._files.values() else cls.of_file(path)

    def __getitem__(self, key: str) -> FileTensor:
        if key not in self._files:
            known = (each for header in self._headers.values() for each in header.values())
            matrices = sorted((each for each in known if len(each.shape) == 2), key=lambda each: -each.shape[0])
            hint = f". The tallest there: {[each.key for each in matrices[:5]]}" if matrices else ""
            raise ValueError(f"{self._name} has no tensor {key!r}{hint}")
        file = self._files[key]
        if file not in self._headers:
            try:
                self._headers[file] = _read_header(self._locate(file))
            except FileNotFoundError as error:
                raise FileNotFoundError(f"{file} is missing from {self._name}. It should hold {key}.") from error
        if key not in self._headers[file]:
            raise ValueError(f"the index of {self._name} puts {key} in {file}, but it isn't there")
        return self._headers[file][key]

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def locator_for(folder: str | os.PathLike[str], revision: str | None = None, **hub_options: Any) -> Locate:
    """For a model's folder, or failing that its Hub id."""
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a path or a Hub id, but got {type(folder).__name__}")
    if Path(folder).is_dir():
        root = Path(folder).absolute()
        return lambda name: _existing(root / name)
    if isinstance(folder, str) and _HUB_ID.fullmatch(folder):
        return _HubModel(folder, revision, hub_options).fetch
    raise FileNotFoundError(
        f"folder must be a model's folder, or a Hub id such as 'owner/name', but got {str(folder)!r}"
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is truncated or not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{path} must hold a JSON object, but got {type(fields).__name__}")
    return fields


class _HubModel:
    def __init__(self, repository: str, revision: str | None, options: dict[str, Any]) -> None:
        self._repository, self._revision, self._options = repository, revision, options
        self._commit: str | None = None  # that of the first file, so that all belong together

    def fetch(self, name: str) -> Path:
        try:
            from huggingface_hub import errors, hf_hub_download
        except ImportError as error:
            raise ImportError(
                f"{self._repository} is no folder, and a Hub id needs huggingface_hub: pip install huggingface_hub"
            ) from error
        try:
            path = Path(
                hf_hub_download(self._repository, name, revision=self._commit or self._revision, **self._options)
            )
        except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise FileNotFoundError(f"{self._repository} is no folder, and the Hub gave no {name}: {error}") from error
        self._commit = self._commit or path.parents[len(Path(name).parts) - 1].name
        return path


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    return path


def _is_inside(name: object) -> bool:
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts


def _read_header(path: Path) -> dict[str, FileTensor]:
    """safetensors checks the file. It can't serve it: it maps copy-on-write, which Linux counts against memory."""
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError as error:
        raise ImportError("reading a table from files needs safetensors: pip install safetensors") from error
    with path.open("rb") as file:
        try:
            with safe_open(path, framework="numpy"):
                pass
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated, or not a safetensors file: {error}") from None
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    return {
        key: FileTensor(
            key,
            path,
            8 + size + each["data_offsets"][0],
            tuple(each["shape"]),
            _DTYPES.get(each["dtype"], each["dtype"]),
        )
        for key, each in header.items()
    }
