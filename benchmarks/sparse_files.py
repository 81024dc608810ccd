"""Checkpoints of the released sizes that hold only zeros, and so take no room on a disk with sparse files."""

import json
import os
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from engram import Engram, EngramConfig
from engram.checkpoint import export_layer
from engram.offload import quantize_table

_NAMES = {
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.uint8: "U8",
}
_SHARDS, _FILES = 128, 33


def write_sparse_file(path: Path, likes: dict[str, Tensor]) -> None:
    """In the shapes and dtypes of `likes`, which may be on `meta`."""
    header, end = {}, 0
    for key, like in likes.items():
        start, end = end, end + like.nbytes
        header[key] = {"dtype": _NAMES[like.dtype], "shape": list(like.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + end)


def write_qwen(folder: Path, stored: str, hidden_size: int = 2560, rows_per_head: int = 20_000_000) -> None:
    """Layer 1 of Qwen3.8-Flash-Next. `stored` is "bf16" or a quantised format."""
    config = EngramConfig.qwen(hidden_size=hidden_size, rows_per_head=rows_per_head)
    layer = Engram(config, 1, device="meta", dtype=torch.bfloat16)
    layer.hasher.to_empty(device="cpu")
    exported = export_layer(layer if stored == "bf16" else quantize_table(layer, stored), "qwen", shards=_SHARDS)
    tensors = {f"model.layers.1.ple.{key}": each for key, each in exported.items()}
    files = {key: f"{i % _FILES if tensors[key].is_meta else 'hash'}.safetensors" for i, key in enumerate(tensors)}
    for file in set(files.values()):
        own = {key: each for key, each in tensors.items() if files[key] == file}
        save_file(own, folder / file) if file.startswith("hash") else write_sparse_file(folder / file, own)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    fields = {"hidden_size": hidden_size, "ngram_vocab_size_base": rows_per_head, "ple_layer_ids": [2]}
    fields |= {"model_type": "qwen4_exp_text", "eos_token_id": config.pad_token_id}
    (folder / "config.json").write_text(json.dumps(fields))
