"""Reading what a model was taught, and giving it another memory in that one's place."""

import json
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from engram.config import LONGEST_SUBJECT, Subject, SubjectsConfig
from engram.hf import adding, layout, weights
from engram.hf.decoder import Decoder, placement
from engram.hf.teaching.syllabus import Syllabus, read
from engram.hf.teaching.text import Encoder
from engram.modules.layer import Engram, resident_table

_GATE = 0.5  # for keys of zero
_DEPTHS = 0.37, 0.57  # two vectors hold a fact apart from other questions better than one
_RELEASE_3 = {"max_ngram": 5, "heads_per_ngram": 16, "head_dim": 32, "min_heads": 10, "conv_kernel_size": 0}


class Known(NamedTuple):
    subject: Subject
    vectors: Tensor  # [blocks, D]


def subjects_of(layers: list[Engram]) -> tuple[Subject, ...]:
    """Release 3 kept no facts."""
    if layers and isinstance(layers[0].config, SubjectsConfig):
        return layers[0].config.subjects
    if _is_release_3(layers):
        return tuple(Subject(name, (), ()) for name in _owners_in_release_3(layers[0]))
    return ()


@torch.no_grad()
def knowledge_of(layers: list[Engram], encoder: Encoder) -> dict[str, Known]:
    is_from_teach = _is_release_3(layers) or all(isinstance(layer.config, SubjectsConfig) for layer in layers)
    tables = [resident_table(layer).weight for layer in layers]
    if not is_from_teach and (layers[0].config.bias or any(table.any() for table in tables)):
        raise ValueError("model must have a memory from teach, but has another. Call remove_engram first.")
    if not (subjects := subjects_of(layers)):
        return {}
    layer = layers[0]
    if _is_release_3(layers):
        found = [_known_in_release_3(layer, encoder, *each) for each in _owners_in_release_3(layer).items()]
    else:
        spellings = [min(encoder.spellings_of(subject)) for subject in subjects]
        added = (table * (each.projection.weight * _GATE) for each, table in zip(layers, tables, strict=True))
        values = torch.stack([each.cpu() for each in added], 1)
        rows = [each[-1] if each else 0 for each in read(layer.hasher, spellings)]
        found = [Known(subjects[row - 1], values[row]) if row == own else None for own, row in enumerate(rows, 1)]
    known = {each.subject.name: each for each in found if each is not None}
    if lost := [each.name for each in subjects if each.name not in known]:
        raise ValueError(f"tokenizer must be the one that taught the model, but its {lost[0]!r} reads no such subject")
    return known


def config_for(decoder: Decoder, layers: list[Engram]) -> SubjectsConfig:
    """With no subjects yet. A memory that is there keeps its blocks."""
    *streams, width = decoder.token_shape
    blocks = {layer.layer_id for layer in layers} or {int(share * len(decoder.blocks)) for share in _DEPTHS}
    sizes: Any = {"max_ngram": LONGEST_SUBJECT, "heads_per_ngram": 1, "head_dim": width, "rows_per_head": 1}
    return SubjectsConfig(
        width, decoder.vocab_size, math.prod(streams), tuple(sorted(blocks)), conv_kernel_size=0, sparse=True, **sizes
    )


def install(model: nn.Module, decoder: Decoder, syllabus: Syllabus, vectors: Tensor) -> None:
    """`vectors` is `[rows, blocks, D]`."""
    layers, old = [], next((layer.table.weight for layer in weights.find_layers(model)), None)
    for block, values in zip(syllabus.config.layer_ids, vectors.unbind(1), strict=True):
        device, dtype = placement(decoder.blocks[block])
        dtype = layout.new_dtype(dtype) if old is None else old.dtype
        layer = Engram(syllabus.config, block, device="meta", dtype=dtype).to_empty(device=device).requires_grad_(False)
        layer.gate.reset_parameters()
        layer.hasher.load_state_dict(syllabus.matcher.state_dict())
        layer.projection.weight.fill_(1 / _GATE)
        layer.table.weight.copy_(values).requires_grad_(old is None or old.requires_grad)
        layers.append(layer)
    adding.replace(model, decoder, layers, syllabus.encoder.tokenizer)


def _is_release_3(layers: list[Engram]) -> bool:
    return len(layers) == 1 and all(getattr(layers[0].config, key) == value for key, value in _RELEASE_3.items())


def _owners_in_release_3(layer: Engram) -> dict[str, list[int]]:
    """Each subject's rows. The table's spare rows list them as JSON, with a byte, over 256, in each value."""
    codes = 256 * resident_table(layer).weight.detach()[layer.hasher.rows :].flatten()
    try:
        return json.loads(bytes(codes[codes != 0].byte().tolist()) or "{}")
    except ValueError:
        raise ValueError("the table's list of subjects was damaged, as by weight decay or averaging") from None


def _known_in_release_3(layer: Engram, encoder: Encoder, name: str, rows: list[int]) -> Known | None:
    """What the layer adds where the subject reads its own rows, which is usually at its last token. Moved elsewhere,
    that would no longer give the answer.
    """
    weight, config = layer.table.weight, layer.config
    ids = torch.tensor(encoder.forms(name)[:1], device=weight.device).clamp(max=config.vocab_size - 1)
    own = torch.isin(layer.hash(ids), ids.new_tensor(rows)).sum(2)[0]
    added = layer(weight.new_zeros(*ids.shape, config.hc_mult, config.hidden_size), ids)[0, :, 0]
    at = int(own.argmax())
    subject = Subject(name, (), (), unread=len(own) - 1 - at)
    return Known(subject, added[at, None].cpu()) if own[at] >= config.min_heads else None
