"""From a released model's `config.json` and tokenizer to the arguments of its `Engram` layers."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from engram.checkpoint.files import Locate, read_json
from engram.config import EngramConfig
from engram.kernels.lookup.formats import FORMATS
from engram.vocabulary import compress_vocabulary

# Our fields, with theirs. Where Qwen's file leaves one out, transformers' default holds, which is the preset's.
_QWEN_FIELDS = {
    "hidden_size": "hidden_size",
    "vocab_size": "vocab_size",
    "hc_mult": "hc_count",
    "max_ngram": "ngram_size",
    "heads_per_ngram": "heads_per_ngram",
    "rows_per_head": "ngram_vocab_size_base",
    "rows_multiple": "make_ngram_vocab_size_divisible_by",
    "seed": "seed",
    "eps": "rms_norm_eps",
    "conv_eps": "rms_norm_eps",
    "conv_kernel_size": "ple_conv_kernel_size",
}
_DEEPSEEK_FIELDS = {
    "hidden_size": "hidden_size",
    "hc_mult": "hc_mult",
    "layer_ids": "engram_layer_ids",
    "max_ngram": "engram_max_ngram_size",
    "heads_per_ngram": "engram_n_heads",
    "head_dim": "engram_head_dim",
    "rows_per_head": "engram_vocab_size",
    "pad_token_id": "engram_pad_token_id",
    "eps": "rms_norm_eps",
}
# By `model_type`.
_FAMILIES = {"deepseek_v41": "deepseek_v41", "qwen4_exp": "qwen", "qwen4_moe": "qwen", "qwen4": "qwen"}
_OF_THE_LAYER = re.compile(r"^engram|_engram_|(^|_)(ple|(?<!no_repeat_)ngram)(_|$)")
# After those that are read come those that only say how the table is cut, typed or placed, which its tensors show.
_KNOWN = {
    "qwen": {*_QWEN_FIELDS.values(), "ple_layer_ids", "ple_embed_dim"}
    | {"split_ngram_parts", "ple_embedding_dtype", "ple_offload_embedding", "ple_offload_backend", "ple_offload_dir"},
    "deepseek_v41": {*_DEEPSEEK_FIELDS.values(), "engram_num_embeddings", "engram_compressed_vocab_size"}
    | {"engram_embed_layers"},
}
# With any other value, bytes of the same shape would mean something else.
_STORAGE: dict[str, Any] = {
    "engram_embed_quant": tuple(FORMATS),
    "engram_embed_block_size": (32,),
    "engram_embed_scale_dtype": ("ue8m0",),
}


class Published(NamedTuple):
    layout: str
    module: str  # the layer's name in its block
    config: EngramConfig
    token_map: Tensor | None = None
    rows: Any = None  # of each layer's table, where the file says


def read_model(locate: Locate) -> Published:
    path = locate("config.json")
    family, fields = check_config(path)
    if family is None:
        raise ValueError(
            f"model_type in {path} must be one of {list(_FAMILIES)}, but got {fields.get('model_type')!r}. Another "
            "model's layer may have the same fields and another formula."
        )
    if not fields.get(ids := "ple_layer_ids" if family == "qwen" else "engram_layer_ids"):
        raise ValueError(f"{path} must list the blocks that have an Engram layer in {ids}, but has none")
    token_map = None if family == "qwen" else _read_token_map(locate("tokenizer.json"))
    try:
        return _qwen(fields) if token_map is None else _deepseek(fields, token_map)
    except KeyError as error:
        raise ValueError(f"{path} must have the field {error.args[0]}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} doesn't describe an Engram layer: {error}") from None


def check_config(path: Path) -> tuple[str | None, dict[str, Any]]:
    """The family, if it is a known one, and the fields. Raises for a field of its layer that nothing here follows."""
    outer = read_json(path)
    text = outer["text_config"] if isinstance(outer.get("text_config"), dict) else {}
    family = _FAMILIES.get(str((outer | text).get("model_type")).removesuffix("_text"))
    if family is None:
        return None, outer | text
    for section in outer, text, outer.get("quantization_config"), text.get("quantization_config"):
        for name, value in section.items() if isinstance(section, dict) else ():
            is_known = name in _KNOWN[family] or value in (None, {}, *_STORAGE.get(name, ()))
            if _OF_THE_LAYER.search(name) and not is_known:
                raise ValueError(
                    f"{path} has {name} = {value!r}, which engram-gate doesn't support. Without it the layer could "
                    "give wrong values, so use the model's original release."
                )
    return family, text | outer if family == "deepseek_v41" else outer | text  # as each one's engines do


def _qwen(fields: dict[str, Any]) -> Published:
    ids, eos = fields["ple_layer_ids"], fields["eos_token_id"]
    if not isinstance(ids, list) or not all(type(each) is int and each > 0 for each in ids):
        raise ValueError(f"ple_layer_ids must be a list of ints, counted from 1, but got {ids!r}")
    settings = {ours: fields[theirs] for ours, theirs in _QWEN_FIELDS.items() if theirs in fields}
    settings["layer_ids"] = sorted({each - 1 for each in ids})
    settings["pad_token_id"] = eos[0] if isinstance(eos, list) and eos else eos
    config = EngramConfig.qwen(**settings)
    width = fields.get("ple_embed_dim") or config.hidden_size
    if type(width) is not int or width % config.heads:
        raise ValueError(f"ple_embed_dim must be a multiple of the {config.heads} heads, but got {width!r}")
    return Published("qwen", "ple", EngramConfig.qwen(**settings, head_dim=width // config.heads))


def _deepseek(fields: dict[str, Any], token_map: Tensor) -> Published:
    # Every multiplier depends on this size, and the checkpoint holds none of them.
    if (size := int(token_map.max()) + 1) != fields["engram_compressed_vocab_size"]:
        raise ValueError(
            f"engram_compressed_vocab_size is {fields['engram_compressed_vocab_size']!r}, but tokenizer.json "
            f"compresses to {size} ids. Use the model's own tokenizer."
        )
    settings = {ours: fields[theirs] for ours, theirs in _DEEPSEEK_FIELDS.items()}
    config = EngramConfig.deepseek_v41(**settings, vocab_size=len(token_map))
    rows = fields["engram_num_embeddings"]
    if not isinstance(rows, list) or len(rows) != len(config.layer_ids):
        raise ValueError(f"engram_num_embeddings must have a count for each of engram_layer_ids, but got {rows!r}")
    return Published("deepseek_v41", "engram", config, token_map, dict(zip(config.layer_ids, rows, strict=True)))


def _read_token_map(path: Path) -> Tensor:
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise ImportError("DeepSeek-V4.1's vocabulary map needs tokenizers: pip install tokenizers") from error
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # it has no class of its own
        raise ValueError(f"{path} is truncated, or not a tokenizer: {error}") from None
    return compress_vocabulary(tokenizer)
