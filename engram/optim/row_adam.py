"""Adam on the rows that have a gradient."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from engram import validation
from engram.distributed import local_rows
from engram.functional import row_adam
from engram.optim.gradients import row_gradient
from engram.optim.table_optimizer import Group, State, TableOptimizer, new_moment, split_lr

# A group holds these only if they differ: `torch.distributed.checkpoint` refuses a checkpoint that lacks a group's key.
_FLAGS = {"row_wise": False, "stochastic_rounding": True}


class RowAdam(TableOptimizer):
    """`torch.optim.SparseAdam` for whole or sharded tables, with moments in at least fp32.

    A step reads and writes only the rows that have a gradient, and never waits for the device, so a graph can capture
    it. To change the rate between a graph's replays, give `lr` as a tensor on the table's device.

    The moments are allocated here, sharded as their tables are, so build the optimizer once the tables are on their
    devices. A group may set any of the options, and `maximize`.

    Args:
        row_wise: keep one second moment for each row, that of its mean square. This nearly halves the state. With
            `betas[0] == 0` there is no first moment either. If a schedule raises that later, one starts from zero.
        stochastic_rounding: round a 16-bit table up or down at random, so that small updates add up and aren't lost.
            The noise depends only on the step, the row and the column.
    """

    _unsupported = ("weight_decay", "amsgrad", "momentum", "nesterov", "centered", "capturable", "differentiable")

    def __init__(
        self,
        tables: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        row_wise: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        flags = {"row_wise": row_wise, "stochastic_rounding": stochastic_rounding}
        validation.check_flags(**flags)
        chosen = {name: value for name, value in flags.items() if value != _FLAGS[name]}
        super().__init__(tables, {"lr": lr, "betas": betas, "eps": eps, **chosen})

    def state_dict(self) -> dict[str, Any]:
        for group in self.param_groups:  # a schedule may just have raised beta1
            for table in group["params"]:
                self.state[table] |= self._missing_buffers(table, group, {})
        return super().state_dict()

    def _check_options(self, group: Group) -> None:
        betas, eps = group["betas"], group["eps"]
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, but got {betas}")
        if not eps > 0:
            raise ValueError(f"eps must be above 0, but got {eps}")
        validation.check_fit_fp32(eps=eps)
        validation.check_flags(**{name: _flag(group, name) for name in _FLAGS})

    def _new_buffers(self, table: Tensor, group: Group) -> dict[str, Tensor]:
        squares = table.detach()[:, :1] if _flag(group, "row_wise") else table
        return {**self._missing_buffers(table, group, {}), "exp_avg_sq": new_moment(squares)}

    def _missing_buffers(self, table: Tensor, group: Group, saved: State) -> dict[str, Tensor]:
        is_due = _needs_mean(group) or "exp_avg" in saved
        return {"exp_avg": new_moment(table)} if is_due and "exp_avg" not in self.state.get(table, ()) else {}

    def _state_to_load_into(self, table: Tensor, group: Group, saved: State) -> State:
        state = self.state[table] | self._missing_buffers(table, group, saved)
        if saved and "exp_avg" not in saved and not _needs_mean(group):
            state.pop("exp_avg", None)
        return state

    def _prepare_step(self, table: Any, group: Group) -> Callable[[], None]:
        if not table.grad.is_sparse:
            raise ValueError(
                "RowAdam needs sparse gradients, but got a dense one. Set sparse=True in the EngramConfig, "
                "or train the table with torch.optim.AdamW."
            )
        weight, first = local_rows(table)
        state = self.state[table]
        state |= self._missing_buffers(table, group, {})
        mean, square = (
            local_rows(state["exp_avg"])[0] if "exp_avg" in state else None,
            local_rows(state["exp_avg_sq"])[0],
        )
        validation.check_shape("exp_avg_sq", square, (len(weight), 1) if _flag(group, "row_wise") else weight.shape)
        lr, lr_factor = split_lr(group["lr"], weight)
        tensors = row_adam.Inputs(*row_gradient(table), self._step_count(table), lr_factor, weight, mean, square)
        row_adam.check(tensors)
        beta1, beta2 = map(float, group["betas"])
        flags = bool(group.get("maximize")), _flag(group, "stochastic_rounding")
        return functools.partial(
            row_adam.update, tensors, first, row_adam.Settings(lr, beta1, beta2, float(group["eps"]), *flags)
        )


def _needs_mean(group: Group) -> bool:
    return group["betas"][0] != 0 or not _flag(group, "row_wise")


def _flag(group: Group, name: str) -> bool:
    return group.get(name, _FLAGS[name])
