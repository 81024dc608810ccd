"""The host's share of a call: tensors so small that only Python counts, beside two of PyTorch's own layers."""

import itertools
import sys
from typing import Any

import torch
from torch import nn

from benchmarks.harness import Case, Goal, Options, Table, compare
from benchmarks.step import layer_step, step_of
from engram import Engram, EngramConfig, EngramGate

WIDTH, TOKENS, VOCAB = 48, 4, 1000
RATIO, CALLS = "× Linear and LayerNorm", "Python calls"
# Enough that no layout comes back while it is still kept.
_NEW_LAYOUTS = 20_000


def run(options: Options) -> list[Table]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        serving, first, training, gate = serving_rows(options) + training_rows(options)
    finally:
        torch.set_num_threads(threads)
    return [
        Table("A serving step", [serving], [Goal(RATIO, most=2.5), Goal(CALLS, most=60)]),
        Table("A training step of the layer", [training], [Goal(RATIO, most=2.2), Goal(CALLS, most=160)]),
        Table("A training step of the gate", [gate], [Goal(RATIO, most=1.3)]),
        Table("A serving step whose layout is new", [first]),
    ]


def new_layer(device: torch.device) -> Engram:
    return Engram(EngramConfig(WIDTH, VOCAB, heads_per_ngram=2, head_dim=16, rows_per_head=100), 1, device=device)


def yardstick(device: torch.device) -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)).to(device)


@torch.no_grad()
def serving_rows(options: Options) -> list[dict[str, Any]]:
    layer, peer = new_layer(options.device), yardstick(options.device)
    pool, slots = layer.new_pool(TOKENS), torch.arange(TOKENS, device=options.device)
    hidden, ids = torch.randn(TOKENS, WIDTH, device=options.device), slots + 7
    # Other strides make a layout as new as another number of tokens does, and leave the work the same.
    count = 9 if options.quick else _NEW_LAYOUTS
    floats, integers = hidden.new_ones(TOKENS * (WIDTH + count)), ids.new_ones(TOKENS * count)
    new = itertools.cycle(
        [
            (floats.as_strided(hidden.shape, (WIDTH + i, 1)), integers.as_strided(ids.shape, (i,)))
            for i in range(2, count)
        ]
    )
    return [
        measure(step, lambda: peer(hidden), options)
        for step in (lambda: layer.step(hidden, ids, pool, slots), lambda: layer.step(*next(new), pool, slots))
    ]


def training_rows(options: Options) -> list[dict[str, Any]]:
    hidden, kv = (torch.randn(1, TOKENS, width, device=options.device) for width in (WIDTH, 2 * WIDTH))
    peer = step_of(yardstick(options.device), hidden)
    gate = step_of(EngramGate(WIDTH, 1, device=options.device), hidden, kv)
    return [measure(step, peer, options) for step in (layer_step(new_layer(options.device), TOKENS), gate)]


def measure(ours: Case, peer: Case, options: Options) -> dict[str, Any]:
    times = compare({"ours": ours, "Linear and LayerNorm": peer}, options)
    ratio = times["ours"].median / times["Linear and LayerNorm"].median
    return {f"{name}, µs": each.median * 1e6 for name, each in times.items()} | {RATIO: ratio, CALLS: count_calls(ours)}


def count_calls(case: Case) -> int:
    """Of any Python function, PyTorch's and the standard library's too, but for `case` itself."""
    events: list[str] = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        case()
    finally:
        sys.setprofile(None)
    return events.count("call") - 1
