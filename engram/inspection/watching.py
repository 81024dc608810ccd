"""`inspect_memory`, and what it gathers from each call of a layer."""

import contextlib
import functools
import heapq
import inspect
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from engram.inspection.report import QUANTILES, LayerReport, MemoryReport, Ngram, Token
from engram.modules.hasher import NgramHasher
from engram.modules.layer import Engram
from engram.modules.switch import disabled, evaluating, memories_in
from engram.modules.table import INIT_STD
from engram.sizing import NgramCounter

_BINS = 1000  # of the gate's histogram
_CANDIDATES, _TOP = 8192, 20  # n-grams
_PASSAGE = 256  # tokens


def inspect_memory(
    model: nn.Module, batches: Iterable[Any], loss_fn: Callable[[Any], Any], *, tokenizer: Any = None
) -> MemoryReport:
    """Run `loss_fn(batch)` for each batch, with the memory and without, and report on each layer and bare gate.

    It runs in eval mode with no gradients, and leaves the model as it was.

    Args:
        loss_fn: runs the model, and gives one number.
        tokenizer: anything whose `decode` turns a list of ids into text.
    """
    memories = memories_in(model)
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of one batch, but got {type(loss_fn).__name__}")
    if tokenizer is not None and not hasattr(tokenizer, "decode"):
        raise TypeError(f"tokenizer must have a method decode, but got {type(tokenizer).__name__}")
    if any(each.is_disabled for each in memories.values()):
        raise ValueError("model must have its memory on, but is inside engram.disabled")
    watchers = {
        name: (_LayerWatcher if isinstance(getattr(each, "hasher", None), NgramHasher) else _Watcher)(each)
        for name, each in memories.items()
    }
    count, loss, loss_without = 0, 0.0, 0.0
    with evaluating(model), contextlib.ExitStack() as undo, torch.no_grad():
        if "torch._dynamo" in sys.modules:  # a compiled model would pass over the hooks
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for memory in memories.values():
            undo.callback(setattr, memory, "track_gate", memory.track_gate)
            memory.track_gate = False
        for batch in batches:
            with contextlib.ExitStack() as hooks:
                for watcher in watchers.values():
                    hooks.enter_context(watcher.module.register_forward_pre_hook(watcher.before, with_kwargs=True))
                    after = functools.partial(watcher.module.register_forward_hook, prepend=True, with_kwargs=True)
                    hooks.enter_context(after(watcher.after))
                loss += _number(loss_fn(batch))
            with disabled(model):
                loss_without += _number(loss_fn(batch))
            count += 1
    if not count:
        raise ValueError("batches must hold at least one batch, but got none")
    if not (layers := {name: watcher.report(tokenizer) for name, watcher in watchers.items() if watcher.tokens}):
        raise ValueError("loss_fn must run the model's memory on a token that isn't masked, but never did")
    return MemoryReport(loss / count, loss_without / count, layers)


def _number(loss: Any) -> float:
    if not isinstance(loss, (int, float)) and not (isinstance(loss, Tensor) and loss.numel() == 1):
        came = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"loss_fn must give one number, but gave {came}")
    return float(loss)


class _Watcher:
    """Asks each call for its gate, and gives the caller what that asked for."""

    def __init__(self, module: Any) -> None:
        self.module, self.tokens = module, 0
        self._signature = inspect.signature(type(module).forward)
        self._histogram, self._added, self._stream = torch.zeros(_BINS, dtype=torch.int64, device="cpu"), 0.0, 0.0

    def before(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._given = self._signature.bind(module, *args, **kwargs).arguments
        return args, kwargs | {"return_gate": True} | ({"inplace": False} if "inplace" in kwargs else {})

    def after(self, module: Any, args: Any, kwargs: Any, result: tuple[Tensor, Tensor]) -> Any:
        (out, gate), hidden, mask = result, self._given["hidden_states"], self._given.get("token_mask")
        if gate.numel():
            shape = gate.shape[:-1]
            stream = hidden.float().reshape(*shape, -1)
            added = out.float().reshape(*shape, -1) - (stream if module.residual else 0)
            live = torch.ones(shape, dtype=torch.bool, device="cpu") if mask is None else mask.bool().cpu()
            self.add(gate.float().cpu(), added.norm(dim=-1).cpu(), stream.norm(dim=-1).cpu(), live)
        out = hidden.copy_(out) if self._given.get("inplace") else out
        return (out, gate) if self._given.get("return_gate") else out

    def add(self, gate: Tensor, added: Tensor, stream: Tensor, live: Tensor) -> None:
        """`added` and `stream` are each token's norms."""
        self.tokens += int(live.sum())
        bins = (gate[live].nan_to_num() * _BINS).long().clamp(max=_BINS - 1)
        self._histogram += bins.flatten().bincount(minlength=_BINS)
        self._added += float(added[live].double().square().sum())
        self._stream += float(stream[live].double().square().sum())

    def report(self, tokenizer: Any, **others: Any) -> LayerReport:
        below = self._histogram.cumsum(0)
        quantiles = {share: (int((below < share * int(below[-1])).sum()) + 0.5) / _BINS for share in QUANTILES}
        return LayerReport(self.tokens, quantiles, math.sqrt(self._added / (self._stream or 1)), **others)


class _LayerWatcher(_Watcher):
    def __init__(self, layer: Engram) -> None:
        super().__init__(layer)
        token_map = layer.hasher.token_map
        self._counter = NgramCounter(layer.config, None if token_map is None else token_map.cpu())
        self._is_read = torch.zeros(layer.hasher.rows, dtype=torch.bool, device="cpu")
        self._squares, self._values = 0.0, 0  # of the distinct rows that were read
        self._ngrams: dict[tuple[int, ...], tuple[float, int]] = {}  # the sum of what each adds, and its count
        self._passage: list[tuple[int, float, float]] = []

    def before(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The rows are found now, because the call advances any state."""
        changed = super().before(module, args, kwargs)
        options = {name: self._given.get(name) for name in ("token_mask", "seq_idx", "state")}
        self._rows = module.hash(self._given["input_ids"], **options)
        return changed

    def add(self, gate: Tensor, added: Tensor, stream: Tensor, live: Tensor) -> None:
        super().add(gate, added, stream, live)
        rows = self._rows.cpu()[live].unique()
        rows = rows[~self._is_read[rows]]
        self._is_read[rows] = True
        values = self.module.table(rows.to(self._rows.device)).float()
        self._squares, self._values = self._squares + float(values.square().sum()), self._values + values.numel()

        ids, seq_idx, sizes = (
            self._given["input_ids"].cpu(),
            self._given.get("seq_idx"),
            added / stream.clamp(min=1e-30),
        )
        self._counter.start_sequences()
        windows = self._counter.add(ids, live, None if seq_idx is None else seq_idx.cpu())
        for ngram, size in zip(map(tuple, windows.flip(1).tolist()), sizes[live].tolist(), strict=True):
            total, times = self._ngrams.get(ngram, (0.0, 0))
            self._ngrams[ngram] = total + size, times + 1
        if len(self._ngrams) > 2 * _CANDIDATES:
            self._ngrams = dict(self._largest(_CANDIDATES))
        if not self._passage:
            first = (each[0][live[0]][:_PASSAGE].tolist() for each in (ids, gate.mean(-1), sizes))
            self._passage = list(zip(*first, strict=True))

    def _largest(self, count: int) -> list[Any]:
        return heapq.nlargest(count, self._ngrams.items(), key=lambda item: item[1][0])

    def report(self, tokenizer: Any, **others: Any) -> LayerReport:
        config = self.module.config
        sizes = self._counter.report(torch.float32, [config.rows_per_head])
        own = next(size for size in sizes.sizes if size.rows_per_head == config.rows_per_head)
        # The spread of n normal values has a relative error of 1 / √(2n). Five of those, and bf16's rounding.
        growth = math.sqrt(self._squares / self._values) / INIT_STD
        return super().report(
            tokenizer,
            rows_read=int(self._is_read.sum()) / len(self._is_read),
            colliding=max(own.colliding_everywhere.values()),
            suggested_rows_per_head=sizes.suggested.rows_per_head,
            is_as_drawn=abs(growth - 1) < 5 / math.sqrt(2 * self._values) + 1e-3,
            top_ngrams=[
                Ngram(ids, None if tokenizer is None else tokenizer.decode(list(ids)), times, total / times)
                for ids, (total, times) in self._largest(_TOP)
                if total
            ],
            passage=[
                Token(f"{token} " if tokenizer is None else tokenizer.decode([token]), *figures)
                for token, *figures in self._passage
            ],
        )
