"""`table=`: transformers builds and loads the model without its tables, and those are then opened where they stay."""

import contextlib
from typing import Any, NamedTuple

import torch
import transformers
from packaging.version import Version
from safetensors import safe_open
from torch import nn
from transformers.integrations import is_deepspeed_zero3_enabled

from engram.checkpoint import pieces
from engram.checkpoint.files import Locate, SavedTensors
from engram.checkpoint.layouts import LAYOUTS
from engram.checkpoint.opening import find_prefix, open_table
from engram.checkpoint.published import check_config
from engram.checkpoint.saved_memory import LAYER_KEY, MODEL_CONFIG
from engram.hf import qwen_table
from engram.hf.decoder import find_blocks
from engram.hf.model_config import states_memory

PLACES = "host", "disk"
_QWEN = "qwen4_exp", "qwen4_moe", "qwen4_exp_text", "qwen4_moe_text"


class _Site(NamedTuple):
    """A table that was taken out of the model."""

    owner: Any  # an `Engram`, or transformers' n-gram embedding
    key: str
    shape: tuple[int, int]


def load(kind: Any, name: str, locate: Locate, config: Any, place: str | None, **options: Any) -> Any:
    """`kind.from_pretrained`, with the tables in `place`, if there is one."""
    if place is None:
        return kind.from_pretrained(name, config=config, **options)
    is_qwen = config.model_type in _QWEN and bool(config.get_text_config().ple_layer_ids)
    if not (is_qwen or states_memory(config)):
        check_qwen(f"{config.model_type} with no ple_layer_ids", name)
    if Version(transformers.__version__).release < (5, 27):
        raise ImportError(
            f"table needs transformers 5.27, but got {transformers.__version__}: pip install -U transformers"
        )
    if is_deepspeed_zero3_enabled():
        raise ValueError("table can't be used under ZeRO-3, which loads every file whole. Use ZeRO-2, or DDP.")
    check_config(locate(MODEL_CONFIG))
    tensors = SavedTensors.of_weights(name, locate, options.get("variant"))
    qwens, ours = list[_Site](), list[_Site]()

    def post_init(self: Any) -> None:
        kind.post_init(self)
        blocks = find_blocks(self)[1]
        qwens.extend(_take_out_qwens(blocks, tensors, name) if is_qwen else ())
        ours.extend(_take_out_ours(blocks, tensors))
        with torch.device("cpu"):
            for site in *qwens, *ours:  # before the long part
                pieces.find_table(tensors, site.key, *site.shape)

    def load_weights(model: Any, state_dict: Any, files: list[str], *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as opened:
            others = _other_weights(files, [site.key for site in (*qwens, *ours)], opened)
            return kind._load_pretrained_model(model, others, files, *args, **kwargs)

    members = {
        "__module__": kind.__module__,
        "post_init": post_init,
        "_load_pretrained_model": staticmethod(load_weights),
    }
    loader: Any = type(kind.__name__, (kind,), members)
    loaded = loader.from_pretrained(name, config=config, **options)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.__class__ = kind
    for owner, key, shape in qwens:
        owner.ngram_embedding.frozen = qwen_table.FrozenTable(place, tensors.path, key, *shape)
    if qwens:
        qwen_table.prefetch_before(find_blocks(model)[1][0], [site.owner for site in qwens])
    for layer, key, shape in ours:
        layer.table = open_table(tensors, key, *shape, place, layer.projection.weight.dtype).train(layer.training)
        layer.table.sparse = layer.config.sparse
    return loaded


def check_qwen(model_type: str, name: object) -> None:
    if model_type not in _QWEN:
        raise ValueError(
            f"table is for qwen4_exp, qwen4_moe and whole saves with an Engram memory, but the model of {name} is a "
            f"{model_type}. Leave table out."
        )


def _take_out_qwens(blocks: Any, tensors: SavedTensors, name: str) -> list[_Site]:
    sites = []
    for i, block in enumerate(blocks):
        if block.ple is not None:
            owner = block.ple.ple_embedding
            key = find_prefix(tensors, f"layers.{i}.ple.", name) + LAYOUTS["qwen"].table
            weight = owner.ngram_embedding.weight
            owner.ngram_embedding = qwen_table.Rows(weight)
            sites.append(_Site(owner, key, tuple(weight.shape)))
    return sites


def _take_out_ours(blocks: Any, tensors: SavedTensors) -> list[_Site]:
    sites, prefixes = [], {int(found[1]): key[: found.start(2)] for key in tensors if (found := LAYER_KEY.search(key))}
    for layer in (block.engram for block in blocks if hasattr(block, "engram")):
        key = f"{prefixes.get(layer.layer_id, f'{layer.layer_id}.engram.')}table.weight"
        sites.append(_Site(layer, key, (layer.table.num_embeddings, layer.table.embedding_dim)))
        layer.table = nn.Module()
    return sites


def _other_weights(files: list[str], table_keys: list[str], opened: contextlib.ExitStack) -> dict[str, Any]:
    """Not yet read. transformers would map a table's file copy-on-write, which Linux counts against memory."""
    found: dict[str, Any] = {}
    for path in files:
        with safe_open(path, "numpy") as file:
            keys = file.keys()
        others = [key for key in keys if not any(pieces.is_of_table(key, each) for each in table_keys)]
        file = opened.enter_context(safe_open(path, "pt", backend="mmap" if others == keys else "pread"))
        found |= {key: file.get_slice(key) for key in others}
    return found
