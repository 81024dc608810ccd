"""What the pool's kernels are tried on before their first use."""

from collections.abc import Iterable

import torch
from torch import Tensor

from engram.kernels.contract import compute_dtype
from engram.kernels.mixer.plan import Options
from engram.kernels.pool import contract, plan
from engram.kernels.pool.contract import Move
from engram.kernels.pool.plan import Located, Slots
from engram.kernels.samples import WORKERS, Samples

_SLOTS, _MAX_DRAFT, _CONTEXT, _VOCAB = 5, 2, 3, 11


def _draw_pool(
    draw: Samples, reach: int = 10, streams: int = 3, width: int = 40, dtype: torch.dtype = torch.bfloat16
) -> Slots:
    rows = _SLOTS, reach + _MAX_DRAFT if reach else 0
    return Slots(
        draw.integers(torch.int64, _SLOTS, _CONTEXT + _MAX_DRAFT, below=_VOCAB),
        draw.integers(torch.int64, _SLOTS, below=1) + _MAX_DRAFT,
        draw.floats(dtype, *rows, width, mean=1.5),
        draw.floats(compute_dtype(dtype), *rows, streams, mean=1.5, scale=0.5),
    )


def _locate(draw: Samples, pool: Slots, commit: bool) -> tuple[Located, Tensor]:
    """And the ids, as the lookup joins them to their history. Requests are long, padding, empty and short."""
    reach = max(pool.scales.shape[1] - _MAX_DRAFT, 0)
    slots, boundaries, mask, count = torch.tensor([3], device=draw.device), None, None, 1
    if draw.many:
        lengths = torch.tensor([0, reach + 11 if commit else _MAX_DRAFT, 3, 0, 1], device=draw.device)
        slots, boundaries = torch.tensor([4, -1, 2, 0], device=draw.device), lengths.cumsum(0, dtype=torch.int32)
        count = reach + 18
        mask = torch.arange(count, device=draw.device) % 5 != 1
    ids = draw.strided(draw.integers(torch.int64, count, below=_VOCAB), axis=0)
    requests = plan.Requests(ids, mask, slots, boundaries, pool.tokens, pool.scales)
    located = plan.locate(draw, requests, plan.Limits(_CONTEXT, reach, commit), True)
    return located, torch.cat([located.history, ids.unsqueeze(1)], 1)


def locate(spec: contract.LocateSpec, draw: Samples) -> Iterable[Tensor]:
    return _locate(draw, _draw_pool(draw), True)[0]


def append(spec: contract.AppendSpec, draw: Samples) -> Iterable[Tensor]:
    for commit in True, False:
        pool = _draw_pool(draw)
        located, joined = _locate(draw, pool, commit)
        plan.append(draw, plan.Appended(located.spans, joined, pool.tokens, pool.drafted), commit)
        yield from (pool.tokens, pool.drafted)


def mix(spec: contract.PoolMixSpec, draw: Samples) -> Iterable[Tensor]:
    streams, width, real = spec.hc_mult, spec.hidden_size, spec.real
    options = Options(1e-6, 1e-6, 1.0, spec.dilation, spec.residual, False, WORKERS)
    # Positive inputs keep every sum clear of cancellation, where two right answers could differ.
    weights = [draw.floats(real, streams, width, mean=1.5, scale=scale) for scale in (width**-0.5, 1, 1)]
    weights.append(draw.floats(real, streams * width, 1, spec.kernel_size, mean=1.5, scale=0.5 / spec.kernel_size))
    for commit in True, False:
        pool = _draw_pool(draw, spec.reach, streams, width, spec.kv_dtype)
        pool = pool._replace(scales=pool.scales.to(real))
        (_, live, positions, spans, past_scales), joined = _locate(draw, pool, commit)
        x = draw.strided(draw.floats(spec.dtype, len(live), streams, width, mean=1.5), axis=1)
        kv = draw.floats(spec.kv_dtype, len(live), 1, (streams + 1) * width, mean=1.5)
        kept = pool.values, past_scales, pool.scales, positions, spans, joined, pool.tokens, pool.drafted
        step = plan.Step._make((x, kv, *weights, live, *kept))
        yield plan.mix(draw, step, options, commit)[0]
        yield from pool
    past = pool.values[:1, : spec.reach], past_scales[:1]
    step = plan.Step(x[None, :2], kv[None, :2, 0], *weights, None, *past)  # type: ignore[call-arg]
    yield from plan.mix(draw, step, options, True)


def move(spec: contract.MoveSpec, draw: Samples) -> Iterable[Tensor]:
    count = 4 if draw.many else 1
    slots, others = (torch.tensor(each[:count], device=draw.device) for each in ([2, -1, 0, 1], [1, 2, 2, 0]))
    for kind in Move.COMMIT, Move.RESET, Move.GATHER:
        pool, given = _draw_pool(draw), None if kind is Move.RESET else others.int()
        plan.move(draw, slots, given, pool, kind, _MAX_DRAFT, True)
        yield from pool
