"""DeepSeek-V4.1's table optimizer: momentum, with the rows and columns of each update balanced."""

import functools
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from engram import validation
from engram.distributed.rows import by_row, local_rows, shard_group
from engram.functional import sinkhorn
from engram.kernels.sinkhorn.plan import Inputs, Options, Shard
from engram.optim.gradients import row_gradient
from engram.optim.table_optimizer import Group, TableOptimizer, new_moment, split_lr

_MOST_STEPS = 1000


class Sinkhorn(TableOptimizer):
    """The table optimizer of DeepSeek-V4.1, for dense or sparse gradients and whole or sharded tables.

    For a table `W` of `m × n` with the gradient `G`:

        M = momentum·M + (1 - momentum)·G
        U = momentum·M + (1 - momentum)·G
        zero each row of U whose norm is at most `threshold` × the mean norm of all m rows
        for k = 1..steps: divide each row (odd k) or each column (even k) of U by its norm + `eps`
        W -= scale · lr · sqrt(n) · U

    The whole table is balanced, all heads together. `M` is allocated here, in at least fp32 and sharded as its table
    is, so build the optimizer once the tables are on their devices. All ranks of a sharded table must step together.
    A 16-bit table is rounded stochastically, as by `RowAdam`. A group may set any of the options, and `maximize`.
    """

    _unsupported = ("weight_decay", "betas", "dampening", "amsgrad", "centered", "capturable", "differentiable")

    def __init__(
        self,
        tables: Iterable[Any],
        lr: float | Tensor,
        *,
        momentum: float = 0.95,
        steps: int = 11,
        threshold: float = 1e-3,
        eps: float = 1e-20,
        scale: float = 0.18,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "steps": steps, "threshold": threshold, "eps": eps, "scale": scale}
        super().__init__(tables, defaults)

    def _check_options(self, group: Group) -> None:
        validation.check_count("steps", group["steps"], _MOST_STEPS)
        for name, bound in ("momentum", 1), ("threshold", math.inf), ("eps", math.inf), ("scale", math.inf):
            if not isinstance(group[name], numbers.Real):
                raise TypeError(f"{name} must be a float, but got {group[name]!r}")
            if not 0 <= group[name] < bound:
                raise ValueError(f"{name} must be from 0 to below {bound}, but got {group[name]}")
        if group["eps"] == 0:
            raise ValueError(f"eps must be above 0, but got {group['eps']}")
        validation.check_fit_fp32(eps=group["eps"])
        if not group.get("nesterov", True):
            raise ValueError("Sinkhorn's momentum is always Nesterov's, but a parameter group has nesterov=False")

    def _new_buffers(self, table: Tensor, group: Group) -> dict[str, Tensor]:
        if isinstance(table, DTensor) and table.placements != by_row(table.device_mesh):
            raise ValueError(
                f"a sharded table must be split by row over its mesh's last dimension, but got {table.placements}. "
                "Use engram.distributed.shard_table."
            )
        return {"momentum_buffer": new_moment(table)}

    def _prepare_step(self, table: Tensor, group: Group) -> Callable[[], None]:
        weight, first_row = local_rows(table)
        momentum, _ = local_rows(self.state[table]["momentum_buffer"])
        lr, lr_factor = split_lr(group["lr"], weight)
        inputs = Inputs(weight, momentum, *_local_gradient(table), self._step_count(table), lr_factor)
        sinkhorn.check(inputs)
        rate = lr * float(group["scale"]) * (-1 if group.get("maximize") else 1)
        options = Options(
            rate, float(group["momentum"]), group["steps"], float(group["threshold"]), float(group["eps"])
        )
        shard = None
        if isinstance(table, DTensor):
            ranks = shard_group(table.device_mesh)
            shard = Shard(first_row, len(table), functools.partial(dist.all_reduce, group=ranks))
        return functools.partial(sinkhorn.update, inputs, options, shard)


def _local_gradient(table: Any) -> tuple[Tensor, Tensor | None]:
    """This rank's values, and their rows if the gradient is sparse."""
    grad = table.grad
    if grad.is_sparse:
        rows, values = row_gradient(table)
        return values, rows
    if isinstance(grad, DTensor):
        grad = grad.redistribute(placements=table.placements).to_local()
    return grad, None
