"""Writing `engram.json`, and the safetensors file that it names by checksum.

Two files can't be replaced at once. New weights get a new name, so replacing the JSON is the one step that counts.
"""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock
from safetensors.torch import save_file
from torch import Tensor

from engram.checkpoint.saved_memory import INDEX, INDEX_VERSION, Record, sha256, weights_name
from engram.config import EngramConfig

_WEIGHTS = re.compile(r"engram-[0-9a-f]{16}\.safetensors")


def write_folder(
    folder: Path, config: EngramConfig, record: Record, tensors: dict[str, Tensor], tokenizer: Any
) -> None:
    packed = _pack(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    # Every rank of a job may save at once.
    with FileLock(folder / ".engram.lock"):
        drafts = folder / ".engram-draft"
        drafts.mkdir(exist_ok=True)
        try:
            weights, index = drafts / "weights", drafts / "index"
            save_file(packed, weights, metadata={"format": "pt"})
            checksum = sha256(weights)
            fields = {
                "format_version": 1 if packed.keys() == tensors.keys() else INDEX_VERSION,
                "config": config.to_dict(),
                "weights_bytes": weights.stat().st_size,
                "weights_sha256": checksum,
                **record._asdict(),
            }
            index.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
            shutil.copymode(index, weights)  # safetensors ignores the umask
            for path in map(
                Path, () if tokenizer is None or has_tokenizer(folder) else tokenizer.save_pretrained(drafts)
            ):
                if path.is_file():
                    _publish(path, folder / path.relative_to(drafts))
            _publish(weights, folder / weights_name(checksum))
            _publish(index, folder / INDEX)
        finally:
            shutil.rmtree(drafts, ignore_errors=True)
        for path in folder.iterdir():
            if _WEIGHTS.fullmatch(path.name) and path.name != weights_name(checksum):
                path.unlink()


def has_tokenizer(folder: Path) -> bool:
    """One that is there is the user's, and may have changed since `add_engram`."""
    return any((folder / name).exists() for name in ("tokenizer_config.json", "tokenizer.json"))


def _pack(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    packed = dict(tensors)
    for key, table in tensors.items():
        if key.endswith(".table.weight"):
            rows, prefix = table.any(1).nonzero().flatten(), key.removesuffix("weight")
            if 2 * len(rows) < len(table):
                packed |= {prefix + "rows": rows, prefix + "values": packed.pop(key)[rows]}
    return packed


def _publish(draft: Path, target: Path) -> None:
    """Rename, with the contents on disk before and the name after, so that a power cut can't reorder the steps."""
    _flush(draft)
    target.parent.mkdir(exist_ok=True)
    os.replace(draft, target)
    _flush(target.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
