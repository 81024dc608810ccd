"""What the table optimizers share: checked groups, and state that is made at once and kept in at least fp32."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from engram import validation
from engram.distributed import local_rows
from engram.functional.embedding import on_huge_pages
from engram.functional.row_sums import counts_without_waiting
from engram.kernels.contract import compute_dtype

Group = dict[str, Any]
State = dict[str, Any]

_KEPT = "row_wise", "stochastic_rounding", "lr_scale"


class TableOptimizer(torch.optim.Optimizer):
    """A table's state is its count of steps, and the tensors that `_new_buffers` makes."""

    # Options of PyTorch's optimizers. Other keys may be a scheduler's notes, so they can't all be refused.
    _unsupported: ClassVar[tuple[str, ...]]

    def _check_options(self, group: Group) -> None:
        raise NotImplementedError

    def _new_buffers(self, table: Tensor, group: Group) -> dict[str, Tensor]:
        raise NotImplementedError

    def _prepare_step(self, table: Tensor, group: Group) -> Callable[[], None]:
        """Check a table that has a gradient, and return what updates it. Nothing is written until all are checked."""
        raise NotImplementedError

    def _state_to_load_into(self, table: Tensor, group: Group, saved: State) -> State:
        return self.state[table]

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        for table in group["params"]:
            validation.check_float_dtype("tables", table.dtype)
            if table.ndim != 2 or table.is_meta:
                raise ValueError(
                    f"tables must be [rows, width] and not on meta, but got {[*table.shape]} on {table.device}"
                )
        # Not at the first step: to create missing state, `torch.distributed.checkpoint` steps with a dense gradient.
        buffers = {table: self._new_buffers(table, group) for table in group["params"]}
        for table in group["params"]:
            self.state[table] = {"step": torch.zeros((), dtype=torch.int64, device=table.device), **buffers[table]}
        self.param_groups.append(group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:  # a loaded or edited one may have changed
            self._check_group(group)
        work = [(table, group) for group in self.param_groups for table in group["params"] if table.grad is not None]
        for table, update in [(table, self._prepare_step(table, group)) for table, group in work]:
            self.state[table]["step"].add_(1)
            update()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As any optimizer's. The step counts are numbers, as `SparseAdam`'s are."""
        saved = super().state_dict()
        saved["state"] = {key: state | {"step": int(state["step"])} for key, state in saved["state"].items()}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load as any optimizer does, but without rounding the state to its table's dtype.

        A group keeps those of `row_wise`, `stochastic_rounding` and `lr_scale` that it was saved without.
        """
        keys = [(key, group) for group in state_dict["param_groups"] for key in group["params"]]
        tables = [(table, group) for group in self.param_groups for table in group["params"]]
        if len(keys) != len(tables):
            raise ValueError(f"state_dict must hold {len(tables)} tables, but got {len(keys)}")
        loads, cure = [], "Build the optimizer with the tables and the options that it was saved with."
        for (key, saved_group), (table, group) in zip(keys, tables, strict=True):
            saved = _saved_state(state_dict["state"], key)
            state = self._state_to_load_into(table, group | saved_group, saved)
            for name, buffer in _buffers(state).items() if saved else ():
                if name not in saved:
                    raise ValueError(f"the state of {type(self).__name__} must hold {name}, but got {[*saved]}. {cure}")
                if (shape := saved[name].shape) != buffer.shape:
                    raise ValueError(f"{name} must have shape {[*buffer.shape]}, but got {[*shape]}. {cure}")
            loads.append((table, state, saved))

        kept = [{name: group[name] for name in _KEPT if name in group} for group in self.param_groups]
        super().load_state_dict({**state_dict, "state": {}})
        for group, own in zip(self.param_groups, kept, strict=True):
            group.update(own | group)
        for table, state, saved in loads:
            self.state[table] = state
            self._step_count(table).fill_(int(saved.get("step", 0)))  # in place, for a captured graph holds these
            for name, buffer in _buffers(state).items():
                if saved:
                    buffer.copy_(saved[name])
                else:
                    buffer.zero_()

    def _step_count(self, table: Tensor) -> Tensor:
        """A pickled optimizer, or the user, may have left a number there."""
        state = self.state[table]
        state["step"] = torch.as_tensor(state["step"], dtype=torch.int64, device=table.device)
        return state["step"]

    def _check_group(self, group: Group) -> None:
        lr = group["lr"]
        if isinstance(lr, Tensor) and lr.numel() != 1:
            raise ValueError(f"lr must be one number, but got a tensor of shape {list(lr.shape)}")
        if not _is_on_accelerator(lr) and not 0 <= lr < math.inf:
            raise ValueError(f"lr must be finite and at least 0, but got {lr}")
        for name in self._unsupported:
            if group.get(name):
                raise ValueError(
                    f"{type(self).__name__} doesn't support {name}, but a parameter group has {name}={group[name]}. "
                    "Remove it from the group, or train a dense table with an optimizer of torch.optim."
                )
        self._check_options(group)


def _saved_state(states: dict[Any, Any], key: Any) -> dict[str, Any]:
    """PyTorch's optimizers have none before a table's first step.

    `torch.distributed.checkpoint.load` fills tensors in place, but puts the step count under the key as a string.
    """
    return {**states.get(key, {}), **states.get(str(key), {})}


def _buffers(state: dict[str, Any]) -> dict[str, Tensor]:
    return {name: buffer for name, buffer in state.items() if name != "step"}


def _is_on_accelerator(lr: Any) -> bool:
    return isinstance(lr, Tensor) and not counts_without_waiting(lr)


def split_lr(lr: float | Tensor, weight: Tensor) -> tuple[float, Tensor | None]:
    """The rate as a number, and a factor that only the device can read without a wait."""
    if isinstance(lr, Tensor) and _is_on_accelerator(lr):
        return 1.0, lr.to(weight.device, compute_dtype(weight.dtype)).reshape(())
    return float(lr), None


def new_moment(table: Tensor) -> Tensor:
    """Zeros in at least fp32, sharded as the table is."""
    moment = torch.empty_like(table, dtype=compute_dtype(table.dtype), memory_format=torch.contiguous_format)
    on_huge_pages(local_rows(moment)[0]).zero_()
    return moment
