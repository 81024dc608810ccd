"""`create_optimizer`: one optimizer for a whole model, since most trainers take no more."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from engram.modules.table import Table
from engram.optim.clipping import clip_grad_norm_
from engram.optim.groups import TABLE_LR_SCALE, param_groups, table_parameters
from engram.optim.row_adam import RowAdam

Group = dict[str, Any]
MakeOptimizer = Callable[..., Optimizer]


def create_optimizer(
    model: nn.Module,
    lr: float,
    weight_decay: float = 0.0,
    *,
    betas: tuple[float, float] | None = None,
    eps: float | None = None,
    table_lr: float | None = None,
    optimizer: MakeOptimizer | None = None,
    table_optimizer: MakeOptimizer | None = None,
    max_grad_norm: float | None = None,
) -> Optimizer:
    """`AdamW` on `param_groups` and `RowAdam` on the sparse tables, as one. Call it once the model is on its devices.

    Args:
        betas, eps: for each part that takes `betas`. By default its own.
        table_lr: by default 5 × `lr`.
        optimizer: in place of `AdamW`. A class or a `functools.partial`, which is called as `optimizer(groups, lr=lr)`.
        table_optimizer: the same for all tables, dense ones too.
        max_grad_norm: each step first clips the joint norm of the gradients, which may be sparse or sharded.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    check_numbers(lr=lr, weight_decay=weight_decay)
    optional = {"eps": eps, "table_lr": table_lr, "max_grad_norm": max_grad_norm}
    check_numbers(**{name: value for name, value in optional.items() if value is not None})
    if max_grad_norm == 0:
        raise ValueError("max_grad_norm must be above 0, or None for no clipping, but got 0")
    for name, given in ("optimizer", optimizer), ("table_optimizer", table_optimizer):
        if given is not None and not callable(given):
            raise TypeError(f"{name} must be a class or a function that makes one, but got a {type(given).__name__}")

    rate = {"lr": TABLE_LR_SCALE * lr, "lr_scale": TABLE_LR_SCALE}
    if table_lr is not None:
        rate = {"lr": table_lr, "lr_scale": table_lr / lr if lr else TABLE_LR_SCALE}
    tables = [each for each in table_parameters(model) if each.requires_grad]
    groups, of_tables = param_groups(model, lr, weight_decay), set(tables)
    if table_optimizer is None:
        groups, tables = (
            [each | rate if each["params"][0] in of_tables else each for each in groups],
            sparse_tables(model),
        )
    else:
        groups = [each for each in groups if each["params"][0] not in of_tables]
    wanted = [(optimizer or _adamw(groups), groups, lr)] if groups else []
    wanted += [(table_optimizer or RowAdam, [{"params": tables, **rate}], rate["lr"])] if tables else []
    if not wanted:
        raise ValueError("model must have weights to train, but all are frozen")

    adams = {name: value for name, value in {"betas": betas, "eps": eps}.items() if value is not None}
    takes = ["betas" in inspect.signature(make).parameters for make, _, _ in wanted]
    if adams and not any(takes):
        raise ValueError(f"{' and '.join(adams)} must be None, because neither optimizer takes betas")
    parts = [
        make(own, lr=first, **adams if fits else {}) for (make, own, first), fits in zip(wanted, takes, strict=True)
    ]
    return parts[0] if len(parts) == 1 and max_grad_norm is None else JoinedOptimizer(parts, max_grad_norm)


def check_numbers(**numbers: Any) -> None:
    for name, value in numbers.items():
        if isinstance(value, bool) or not isinstance(value, (int, float)):
            raise TypeError(f"{name} must be a number, but got {value!r}")
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, but got {value}")


def sparse_tables(model: nn.Module) -> list[nn.Parameter]:
    """Those that train."""
    tables = (each for each in model.modules() if isinstance(each, Table) and each.sparse)
    return list(dict.fromkeys(weight for table in tables for weight in table.parameters() if weight.requires_grad))


def _adamw(groups: list[Group]) -> MakeOptimizer:
    """One launch takes a group's tensors only if they are of one kind, plain or sharded."""
    is_alike = all(len({type(weight) for weight in group["params"]}) == 1 for group in groups)
    weights = [weight for group in groups for weight in group["params"]]
    fits = all(each.is_floating_point() and each.device.type in ("cpu", "cuda", "xpu") for each in weights)
    return functools.partial(torch.optim.AdamW, fused=True) if is_alike and fits else torch.optim.AdamW


class JoinedOptimizer(Optimizer):
    """Several optimizers as one. It shares their groups, so a schedule reaches them all."""

    grad_norm: Tensor | None = None  # before the last step's clipping

    def __init__(self, parts: list[Optimizer], max_grad_norm: float | None) -> None:
        self.parts, self.max_grad_norm = parts, max_grad_norm
        super().__init__(self._groups(), {})
        self.defaults = parts[0].defaults  # only now, or they would be written into the other parts' groups
        self.state: Any = _JoinedState(parts)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"parts": self.parts, "max_grad_norm": self.max_grad_norm}

    def add_param_group(self, param_group: Group) -> None:
        """A new one goes to the first part, and to the end of `param_groups`, where a scheduler expects it."""
        if not any(param_group is group for group in self._groups()):
            self.parts[0].add_param_group(param_group)
        self.param_groups.append(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        def gradients() -> Any:
            loss = None if closure is None else closure()
            if self.max_grad_norm is not None:
                weights = (weight for group in self.param_groups for weight in group["params"])
                self.grad_norm = clip_grad_norm_(weights, self.max_grad_norm)
            return loss

        first, *others = self.parts
        if closure is None:
            gradients()
        loss = first.step() if closure is None else first.step(gradients)
        for part in others:
            if not _only_makes_state(part):
                part.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        merged: dict[str, Any] = {"state": {}, "param_groups": [None] * len(self.param_groups)}
        starts = [0, *itertools.accumulate(len(group["params"]) for group in self.param_groups)]
        for part, places in zip(self.parts, self._places(), strict=True):
            saved, numbers = part.state_dict(), dict[Any, int]()
            for place, group in zip(places, saved["param_groups"], strict=True):
                numbers |= dict(zip(group["params"], range(starts[place], starts[place + 1]), strict=True))
                merged["param_groups"][place] = group | {"params": [numbers[key] for key in group["params"]]}
            merged["state"] |= {numbers.get(key, key): each for key, each in saved["state"].items()}
            merged = saved | merged  # whatever else a part saves
        return merged

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        places = self._places()
        shares = state_dict.get("parts") or self._shares(state_dict, places)  # release 3 saved each part's own
        if len(shares) != len(self.parts):
            raise ValueError(f"state_dict must come from {len(self.parts)} optimizers, but has {len(shares)}")
        # A table's optimizer checks the most, and does so before it writes.
        for part, own, share in reversed(list(zip(self.parts, places, shares, strict=True))):
            part.load_state_dict(share)
            for place, group in zip(own, part.param_groups, strict=True):  # loading replaces them
                self.param_groups[place] = group

    def _shares(self, state_dict: dict[str, Any], places: list[list[int]]) -> list[dict[str, Any]]:
        saved, own = (
            [len(group["params"]) for group in each] for each in (state_dict["param_groups"], self.param_groups)
        )
        if saved != own:
            raise ValueError(
                f"state_dict must have groups of {own} weights, but got {saved}. Create the optimizer as it was then."
            )
        shares = []
        for groups in ([state_dict["param_groups"][place] for place in each] for each in places):
            keys = {str(key) for group in groups for key in group["params"]}
            state = {key: each for key, each in state_dict["state"].items() if str(key) in keys}
            shares.append(state_dict | {"state": state, "param_groups": groups})
        return shares

    def _groups(self) -> list[Group]:
        return [group for part in self.parts for group in part.param_groups]

    def _places(self) -> list[list[int]]:
        """Of each part's groups in `param_groups`."""
        places = {id(group): place for place, group in enumerate(self.param_groups)}
        return [[places[id(group)] for group in part.param_groups] for part in self.parts]


def _only_makes_state(part: Optimizer) -> bool:
    """`torch.distributed.checkpoint` has an optimizer make its state by a step on dense zeros, at a rate of 0."""
    return bool(part.state) and all(
        each.grad is not None and not each.grad.is_sparse and not torch.is_tensor(group["lr"]) and group["lr"] == 0
        for group in part.param_groups
        for each in group["params"]
    )


class _JoinedState(MutableMapping[Any, Any]):
    """Each weight's state stays in its own part."""

    def __init__(self, parts: list[Optimizer]) -> None:
        self._parts = parts

    def _of(self, weight: Any) -> Any:
        first, *others = self._parts
        owners = (part for part in others for group in part.param_groups if any(weight is p for p in group["params"]))
        return next(owners, first).state

    def __getitem__(self, weight: Any) -> Any:
        return self._of(weight)[weight]

    def __setitem__(self, weight: Any, state: Any) -> None:
        self._of(weight)[weight] = state

    def __delitem__(self, weight: Any) -> None:
        del self._of(weight)[weight]

    def __contains__(self, weight: Any) -> bool:
        return weight in self._of(weight)

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(part.state for part in self._parts)

    def __len__(self) -> int:
        return sum(len(part.state) for part in self._parts)

    def __bool__(self) -> bool:
        """`torch.distributed.checkpoint` asks this before it makes state to load into. A table's is there at once."""
        return all(part.state for part in self._parts)

    def get(self, weight: Any, default: Any = None) -> Any:
        return self._of(weight).get(weight, default)
