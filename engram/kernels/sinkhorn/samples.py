"""One launch of each Sinkhorn kernel on random inputs, for its first-use check."""

from typing import Any

import torch
from torch import Tensor

from engram.kernels.samples import WORKERS, Samples
from engram.kernels.sinkhorn import contract as c

_ENTRIES = 20
_EPS = 1e-3


def _draw_update(spec: c.RowsSpec, draw: Samples) -> dict[str, Any]:
    """What U is made of: many rows with a sparse gradient, or one row with a dense one."""
    rows, entries, parts = (141, _ENTRIES, WORKERS) if draw.many else (1, 1, 1)
    momentum, grad = draw.floats(spec.real, rows, spec.width), draw.floats(spec.grad_dtype, entries, spec.width)
    slots = draw.integers(torch.int32, rows, below=2 * entries).sub_(entries).clamp_(min=-1 if draw.many else 0)
    given = {"momentum": momentum, "grad": grad, "slots": slots, "row_scale": draw.floats(spec.real, rows, mean=2)}
    return given | {"rows": rows, "parts": parts, "dense": not draw.many, "beta": 0.75, "rest": 0.25}


def _draw_matrix(spec: c.RowsSpec, draw: Samples) -> dict[str, Any]:
    """What X is made of. Of many rows, a quarter get masked."""
    given = _draw_update(spec, draw) | {"column_scale": draw.floats(spec.real, spec.width + 1, mean=2)}
    norm_sum = torch.full((), 3.0, dtype=spec.real, device=draw.device)
    return given | {"norm_sum": norm_sum, "first": draw.many, "cutoff": 0.5, "eps": _EPS}


def momentum(spec: c.MomentumSpec, draw: Samples) -> list[Tensor]:
    given = _draw_update(spec, draw)
    given["grad"][1::4] = 0
    new_slots, partial = draw.like(given["slots"]), draw.floats(spec.real, given["parts"])
    draw.launch(spec, new_slots=new_slots, partial=partial, **given)
    return [given["momentum"], new_slots, given["row_scale"], partial.sum()]


def balance(spec: c.BalanceSpec, draw: Samples) -> list[Tensor]:
    given = _draw_matrix(spec, draw)
    new_row_scale, partial = draw.like(given["row_scale"]), draw.floats(spec.real, given["parts"], spec.width)
    draw.launch(spec, new_row_scale=new_row_scale, partial=partial, **given)
    return [new_row_scale, partial.sum(0)]


def columns(spec: c.ColumnsSpec, draw: Samples) -> list[Tensor]:
    parts, width = (37, 300) if draw.many else (1, 1)
    partial, scale = draw.floats(spec.real, parts, width, mean=1), draw.floats(spec.real, width + 1, mean=2)
    draw.launch(spec, partial=partial, column_scale=scale, width=width, parts=parts, eps=_EPS)
    return [scale[:-1], scale[-1]]


def descend(spec: c.DescendSpec, draw: Samples) -> list[Tensor]:
    given = _draw_matrix(spec, draw) | {"row_step": draw.many, "step_size": spec.width**0.5, "first_row": 2**32 - 5}
    step, lr_factor = draw.integers(torch.int64, below=100), draw.floats(spec.real, mean=2) if draw.many else None
    table = draw.floats(spec.table_dtype, given["rows"], spec.width)
    draw.launch(spec, step=step, lr_factor=lr_factor, table=table, **given)
    return [table]
