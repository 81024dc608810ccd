"""What a training step of the layer costs beside its arithmetic: launches, the host's time, and growth with tokens."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from benchmarks.harness import Case, Goal, Options, Table, compare
from engram import Engram, EngramConfig, EngramGate
from engram.kernels.backends import devices
from engram.kernels.registry import declaration_of

VOCAB, GROWTH = 50_000, 10
PRODUCTS = {"aten::mm", "aten::addmm"}
# These only allocate, make a view, or call other ops.
_NO_KERNEL = {
    f"aten::{name}"
    for name in """
    empty empty_like empty_strided new_empty new_empty_strided resize_ set_ view _unsafe_view view_as reshape
    _reshape_alias flatten unflatten as_strided t transpose permute expand select slice narrow squeeze unsqueeze detach
    detach_ alias linear matmul to _to_copy contiguous clone zeros new_zeros zeros_like resolve_conj _indices _values
    _nnz sparse_dim dense_dim is_coalesced _coalesced_ sparse_coo_tensor _sparse_coo_tensor_unsafe promote_types
    _sparse_coo_tensor_with_dims_and_tensors result_type
    """.split()  # noqa: SIM905
}


def run(options: Options) -> list[Table]:
    rows_per_head, tokens = (10, 4) if options.quick else (65_536, 2048)
    launches = [launch_counts(sparse, options) for sparse in (False, True)]
    return [
        Table("Launches in a step of the default layer", launches, [Goal("ours", most=12)]),
        Table(
            "The host's share: a step on 8 tokens of width 64",
            [host_share(sparse, options) for sparse in (False, True)],
            [Goal("layer / gate", most=2.5)],
        ),
        Table(
            f"{tokens:,} tokens of width 64, and {GROWTH} times as many",
            growth(tokens, rows_per_head, options),
            [Goal("many / few", most=1.3 * GROWTH)],  # the fewer fit in the caches
        ),
    ]


def step_of(module: nn.Module, *inputs: torch.Tensor) -> Case:
    """Forward and backward, into gradients that start empty."""
    leaves = [*module.parameters(), *(each.requires_grad_() for each in inputs if each.is_floating_point())]
    grad_out = torch.randn_like(inputs[0])

    def step() -> None:
        for leaf in leaves:
            leaf.grad = None
        module(*inputs).backward(grad_out)

    return step


def layer_step(layer: Engram, tokens: int) -> Case:
    hidden = layer.projection.weight.new_empty(1, tokens, layer.config.hc_mult * layer.config.hidden_size).normal_()
    return step_of(layer, hidden, torch.randint(layer.config.vocab_size, (1, tokens), device=hidden.device))


def launch_counts(sparse: bool, options: Options) -> dict[str, Any]:
    layer = Engram(EngramConfig(64, VOCAB, rows_per_head=100, sparse=sparse), 1, device=options.device)
    ours, theirs = count_launches(layer_step(layer, 64), options.device)
    products = sum(theirs.pop(name, 0) for name in PRODUCTS)
    return {
        "gradient": "sparse" if sparse else "dense",
        "ours": ours.total(),
        "products": products,
        "PyTorch's other ops": ", ".join(f"{n} {name.removeprefix('aten::')}" for name, n in theirs.items()) or "none",
    }


def count_launches(step: Case, device: torch.device) -> tuple[Counter[str], Counter[str]]:
    """Our kernels, and PyTorch's ops that compute something, by name."""
    with _counting(device) as ours:
        step()  # builds the kernels
        step()  # makes the lists
        ours.clear()
        with torch.autograd.profiler.profile() as profile:
            step()
    theirs: Counter[str] = Counter()
    for event in profile.function_events:
        outer = event.cpu_parent
        while outer is not None and not _computes(outer):
            outer = outer.cpu_parent
        if _computes(event) and outer is None:
            theirs[event.name] += 1
    return ours, theirs


def _computes(event: Any) -> bool:
    return event.name.startswith("aten::") and event.name not in _NO_KERNEL


@contextlib.contextmanager
def _counting(device: torch.device) -> Iterator[Counter[str]]:
    backend, launches = devices.backend_for(device.type), Counter[str]()

    class Counting:
        def __getattr__(self, name: str) -> Any:
            return getattr(backend, name)

        def load(self, spec: Any, device: torch.device) -> Any:
            kernel = backend.load(spec, device)
            return lambda *arguments: (launches.update([declaration_of(spec).name]), kernel(*arguments))

    with mock.patch.dict(devices.backends, {device.type: Counting()}):
        yield launches


def host_share(sparse: bool, options: Options) -> dict[str, Any]:
    """The table and the rows are so small that neither zeroing a dense gradient nor the products take any time."""
    config = EngramConfig(64, VOCAB, heads_per_ngram=2, head_dim=16, rows_per_head=100, sparse=sparse)
    hidden, kv = (torch.randn(1, 8, width, device=options.device) for width in (64, 128))
    cases = {
        "layer": layer_step(Engram(config, 1, device=options.device), 8),
        "gate": step_of(EngramGate(64, 1, device=options.device), hidden, kv),
    }
    times = compare(cases, options)
    return {
        "gradient": "sparse" if sparse else "dense",
        **{f"{name}, µs": timing.median * 1e6 for name, timing in times.items()},
        "layer / gate": times["layer"].median / times["gate"].median,
    }


def growth(tokens: int, rows_per_head: int, options: Options) -> list[dict[str, Any]]:
    layer = Engram(EngramConfig(64, VOCAB, rows_per_head=rows_per_head, sparse=True), 1, device=options.device)

    def packed_hash(count: int) -> Case:
        ids = torch.randint(VOCAB, (1, count), device=options.device)
        seq_idx = torch.arange(count, device=options.device)[None] // 500
        return lambda: layer.hash(ids, seq_idx=seq_idx)

    rows = []
    for name, make in ("a step", lambda count: layer_step(layer, count)), ("the hash, packed", packed_hash):
        times = compare({"few": make(tokens), "many": make(GROWTH * tokens)}, options)
        milliseconds = {f"{size}, ms": timing.median * 1e3 for size, timing in times.items()}
        rows.append({"work": name, **milliseconds, "many / few": times["many"].median / times["few"].median})
    return rows
