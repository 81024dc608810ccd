"""A sparse table's share of a training step, against the bytes that it must move. Takes 6 GB of memory.

The peer is `fbgemm-gpu-cpu`. Each of its releases loads with one of torch: 1.8 with 2.13.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import Case, Goal, Options, Table, compare, page_faults
from engram import Engram, EngramConfig
from engram.optim import RowAdam, clip_grad_norm_

DTYPES = torch.float32, torch.bfloat16
GROWTH = 10


@dataclasses.dataclass(frozen=True)
class Sizes:
    tokens: int = 4096
    rows_per_head: int = 20_000
    micro_batches: int = 1


class Training:
    """DeepSeek-V4.1's rows, with new ids in each step."""

    def __init__(self, sizes: Sizes, dtype: torch.dtype, device: torch.device, row_wise: bool = False) -> None:
        config = EngramConfig.deepseek_v41(hidden_size=32, rows_per_head=sizes.rows_per_head, sparse=True)
        self.layer = Engram(config, 1, device=device, dtype=dtype)
        self.sizes, self.weight = sizes, self.layer.table.weight
        self.optimizer = RowAdam([self.weight], row_wise=row_wise)
        self.grad = torch.randn_like(self.look_up(self.ids()))

    def ids(self) -> Tensor:
        return torch.randint(self.layer.config.vocab_size, (1, self.sizes.tokens), device=self.weight.device)

    def rows(self) -> Tensor:
        return self.layer.hash(self.ids())

    def look_up(self, ids: Tensor) -> Any:
        """The part of the layer's call that comes before the projection."""
        stored = self.layer.table.stored(self.weight.device)
        return self.layer.hasher.look_up(ids, None, None, None, None, stored).values

    def backward(self) -> None:
        for _ in range(self.sizes.micro_batches):
            self.look_up(self.ids()).backward(self.grad)

    def step(self) -> None:
        self.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def least_bytes(self) -> int:
        """The lookup's read and write, a read of its gradient, and a read and a write of each row with its state."""
        state = self.optimizer.state[self.weight]
        row = sum(each[0].nbytes for each in (self.weight, state["exp_avg"], state["exp_avg_sq"]))
        return 3 * self.grad.nbytes + 2 * len(self.rows().unique()) * row


def run(options: Options) -> list[Table]:
    sizes = Sizes(8, 10) if options.quick else Sizes()
    shape = f"{sizes.tokens:,} tokens × 24 rows of 256"
    full, row_wise = ([step(sizes, dtype, wise, options) for dtype in DTYPES] for wise in (False, True))
    beside_peer = [Goal("FBGEMM / ours", least=1)] if "FBGEMM / ours" in row_wise[0] else []
    goals = [Goal("time / least", most=2.5), Goal("worst / median", most=2), Goal("page faults", most=0)]
    return [
        Table(f"Hash, lookup, backward and RowAdam, {shape}", full, goals),
        Table("The same with row_wise, beside FBGEMM's fused row-wise Adagrad if it imports", row_wise, beside_peer),
        Table("Hash, lookup and backward when one n-gram fills the batch", [one_ngram(sizes, options)]),
        Table(f"clip_grad_norm_ on that gradient, {shape}", [clipping(sizes, dtype, options) for dtype in DTYPES]),
        Table(f"A step in bf16 with {GROWTH} times as much", list(growth(sizes, options)), [Goal("/ goal", most=1.3)]),
    ]


def bandwidth(options: Options) -> tuple[Case, int]:
    """A stream of memory traffic, and its bytes. In place, so no line is read only to be overwritten."""
    first, second = torch.zeros(2, 1 << (8 if options.quick else 25), device=options.device)
    return lambda: first.add_(second), 3 * first.nbytes


def step(sizes: Sizes, dtype: torch.dtype, row_wise: bool, options: Options) -> dict[str, Any]:
    training, (stream, stream_bytes) = Training(sizes, dtype, options.device, row_wise), bandwidth(options)
    peer = fbgemm_step(training) if row_wise else None
    times = compare({"ours": training.step, "stream": stream} | ({"FBGEMM": peer} if peer else {}), options)
    ours, speed = times["ours"].median, stream_bytes / times["stream"].median
    least = training.least_bytes() / speed
    row = {"table": _name(dtype), "ours, ms": ours * 1e3, "bandwidth, GB/s": speed / 1e9}
    row |= {"least, ms": least * 1e3, "time / least": ours / least}
    row |= {"worst / median": times["ours"].worst / ours, "page faults": page_faults(training.step)}
    if peer:
        row |= {"FBGEMM, ms": times["FBGEMM"].median * 1e3, "FBGEMM / ours": times["FBGEMM"].median / ours}
    return row


def one_ngram(sizes: Sizes, options: Options) -> dict[str, Any]:
    training = Training(sizes, DTYPES[1], options.device)

    def case(ids: Tensor) -> Case:
        return lambda: torch.autograd.grad(training.look_up(ids), training.weight, training.grad)

    times = compare({"random ids": case(training.ids()), "one id": case(torch.full_like(training.ids(), 5))}, options)
    return {f"{name}, ms": time.median * 1e3 for name, time in times.items()}


def fbgemm_step(training: Training) -> Case | None:
    """With our hash. It has no bf16 table, so fp16 stands in. `None` unless it imports."""
    try:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops
        from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
    except (ImportError, OSError):
        return None
    weight = training.weight
    if not weight.is_cpu:
        return None
    table = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(*weight.shape, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        weights_precision=SparseType.FP32 if weight.itemsize == 4 else SparseType.FP16,
    )
    grad = training.grad.view(-1, weight.shape[1]).float()
    offsets = torch.arange(len(grad) + 1)  # on the CPU it always pools, so each row is a bag of its own
    return lambda: table(training.rows().flatten(), offsets).backward(grad)


def clipping(sizes: Sizes, dtype: torch.dtype, options: Options) -> dict[str, Any]:
    training, (stream, stream_bytes) = Training(sizes, dtype, options.device), bandwidth(options)
    training.backward()
    weight: Any = training.weight
    norm = float(clip_grad_norm_(weight, float("inf")))
    # Each call has a little to clip. bf16 may round that away, which leaves the work the same.
    limits = (norm * 0.999**call for call in itertools.count(1))
    cases = {
        "clips": lambda: clip_grad_norm_(weight, next(limits)),
        "norm": lambda: clip_grad_norm_(weight, float("inf")),
        "stream": stream,
    }
    times = compare(cases, options)
    one_pass = weight.grad.coalesce().values().nbytes * times["stream"].median / stream_bytes
    return {
        "table": _name(dtype),
        "nothing to clip, ms": times["norm"].median * 1e3,
        "/ a read": times["norm"].median / one_pass,
        "clipping, ms": times["clips"].median * 1e3,
        "/ two reads and a write": times["clips"].median / (3 * one_pass),
    }


def growth(sizes: Sizes, options: Options) -> Iterator[dict[str, Any]]:
    """The smaller case of each pair is already too large for the caches."""
    tokens, rows = sizes.tokens // 4, sizes.rows_per_head
    for name, small, goal in (
        ("tokens", Sizes(tokens, rows), GROWTH),
        ("micro_batches", Sizes(tokens, rows, micro_batches=2), GROWTH),
        ("rows_per_head", Sizes(tokens, rows // 4), 1),
    ):
        large = dataclasses.replace(small, **{name: GROWTH * getattr(small, name)})
        pair = {"small": small, "large": large}
        times = compare({key: Training(each, DTYPES[1], options.device).step for key, each in pair.items()}, options)
        ratio = times["large"].median / times["small"].median
        row = {"more": name, "from": getattr(small, name), **{f"{key}, ms": times[key].median * 1e3 for key in pair}}
        yield row | {"large / small": ratio, "/ goal": ratio / goal}


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
