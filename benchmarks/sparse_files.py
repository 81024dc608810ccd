"""Checkpoints of the released sizes that hold only zeros, and so take no room on a disk with sparse files."""

import json
import os
from pathlib import Path

import torch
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
    torch.int64: "I64",
}
_SHARDS, _FILES = 128, 33


def write_sparse_file(path: Path, likes: dict[str, Tensor]) -> None:
    """Those of `likes` that are on `meta` hold zeros."""
    header, end = {}, 0
    for key, like in likes.items():
        start, end = end, end + like.nbytes
        header[key] = {"dtype": _NAMES[like.dtype], "shape": list(like.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + end)
    with path.open("r+b") as file:
        for key, like in likes.items():
            if not like.is_meta:
                file.seek(8 + len(text) + header[key]["data_offsets"][0])
                file.write(like.reshape(-1).view(torch.uint8).numpy())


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
        write_sparse_file(folder / file, own)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    fields = {"hidden_size": hidden_size, "ngram_vocab_size_base": rows_per_head, "ple_layer_ids": [2]}
    fields |= {"model_type": "qwen4_exp_text", "eos_token_id": config.pad_token_id}
    (folder / "config.json").write_text(json.dumps(fields))


def write_tiny_qwen(folder: Path, rows_per_head: int = 20_000_000, files: int = _FILES) -> None:
    """A whole model of four blocks and width 64, before a bf16 table of Qwen3.8-Flash-Next's size."""
    import transformers

    sizes = {"vocab_size": 1000, "hidden_size": 64, "num_hidden_layers": 4, "head_dim": 16, "hc_lowrank": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 2, "num_experts_per_tok": 2}
    sizes |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "eos_token_id": 1}
    sizes |= {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
    sizes |= {"indexer_n_heads": 1, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 64}
    table = {"ple_layer_ids": [2], "ple_embed_dim": 2560, "split_ngram_parts": _SHARDS, "indexer_compress_ratio": 2}
    config = transformers.AutoConfig.for_model("qwen4_exp_text", **sizes, **table, ngram_vocab_size_base=100)
    tensors = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    config.ngram_vocab_size_base, config.dtype = rows_per_head, torch.float32
    config.save_pretrained(folder)

    ours = EngramConfig.qwen(hidden_size=64, vocab_size=1000, pad_token_id=1, head_dim=160, rows_per_head=rows_per_head)
    layer = Engram(ours, 1, device="meta", dtype=torch.bfloat16)
    layer.hasher.to_empty(device="cpu")
    exported = export_layer(layer, "qwen", shards=_SHARDS)
    del tensors["model.layers.1.ple.ple_embedding.ngram_embedding.weight"]
    tensors |= {f"model.layers.1.ple.{key}": each for key, each in exported.items() if "ple_embedding" in key}
    names = {key: f"{i % files}.safetensors" if files > 1 else "model.safetensors" for i, key in enumerate(tensors)}
    for file in set(names.values()):
        write_sparse_file(folder / file, {key: each for key, each in tensors.items() if names[key] == file})
    if files > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": names}))
