"""`prepare_trainer`."""

import functools
import math
from collections import ChainMap
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor, nn

from engram.hf import resuming
from engram.modules.table import Table
from engram.optim import RowAdam, clip_grad_norm_, param_groups, table_parameters
from engram.optim.groups import TABLE_LR_SCALE

if TYPE_CHECKING:
    from transformers import Trainer

AnyTrainer = TypeVar("AnyTrainer", bound="Trainer")


def prepare_trainer(trainer: AnyTrainer, table_lr: float | None = None) -> AnyTrainer:
    """Make a `Trainer`, or one of TRL's, train with `engram.optim.param_groups`, in place, and return it.

    Sparse tables get `RowAdam`, and clipping that takes their gradients. The rest gets the optimizer of `args.optim`.

    Args:
        table_lr: the tables' peak rate. By default 5 × `args.learning_rate`.
    """
    from transformers import Trainer  # slow to import, and needs accelerate

    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a transformers Trainer, but got {type(trainer).__name__}")
    if table_lr is not None and (isinstance(table_lr, bool) or not isinstance(table_lr, (int, float))):
        raise TypeError(f"table_lr must be None or a number, but got {table_lr!r}")
    if table_lr is not None and not 0 <= table_lr < math.inf:
        raise ValueError(f"table_lr must be finite and at least 0, but got {table_lr}")
    if trainer.optimizer is not None:
        raise ValueError("trainer must not have an optimizer yet. Call prepare_trainer before train.")
    if trainer.model is None or not table_parameters(trainer.model):
        raise ValueError("trainer's model must have Engram layers, but has none")
    if _sparse_tables(trainer.model):
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            raise ValueError("DeepSpeed and FSDP take no sparse gradients. Set sparse=False in the EngramConfig.")
        trainer.accelerator.clip_grad_norm_ = functools.partial(_clip, trainer.accelerator)
    vars(trainer)["create_optimizer"] = functools.partial(_create_optimizer, trainer, table_lr)
    vars(trainer)["train"] = functools.partial(resuming.train, trainer)
    return trainer


def _create_optimizer(trainer: Any, table_lr: float | None, model: nn.Module | None = None) -> torch.optim.Optimizer:
    """Only when training starts, because wrapping the model may replace its parameters."""
    if trainer.optimizer is not None:
        return trainer.optimizer
    model, args = trainer.model if model is None else model, trainer.args
    kind, options = trainer.optimizer_cls_and_kwargs or trainer.get_optimizer_cls_and_kwargs(args, model)
    if not issubclass(kind, torch.optim.Optimizer) or options.keys() & {"params", "model", "optimizer_dict"}:
        raise ValueError(f"the trainer's optimizer must take parameter groups, but {kind.__name__} chooses its own")
    lr = options.get("lr") or args.learning_rate
    table_lr = TABLE_LR_SCALE * lr if table_lr is None else table_lr
    groups, tables = param_groups(model, lr, args.weight_decay), set(table_parameters(model))
    for group in groups:
        if group["params"][0] in tables:
            group["lr"] = table_lr
    parts = [kind(groups, **options)] if groups else []
    if sparse := _sparse_tables(model):
        parts.append(RowAdam(sparse, table_lr, (args.adam_beta1, args.adam_beta2), args.adam_epsilon))
    if not parts:
        raise ValueError("trainer's model must have weights to train, but all are frozen")
    trainer.optimizer = parts[0] if len(parts) == 1 else JoinedOptimizer(parts)
    return trainer.optimizer


def _sparse_tables(model: nn.Module) -> list[Tensor]:
    tables = (each for each in model.modules() if isinstance(each, Table) and each.sparse)
    return [table.weight for table in tables if table.weight.requires_grad]


def _clip(accelerator: Any, parameters: Iterable[Tensor], max_norm: float) -> Tensor:
    accelerator.unscale_gradients()
    return clip_grad_norm_(parameters, max_norm)


class JoinedOptimizer(torch.optim.Optimizer):
    """Several optimizers as the one that `Trainer` takes. It shares their groups, so a schedule reaches them all."""

    def __init__(self, parts: list[torch.optim.Optimizer]) -> None:
        self.parts = parts
        super().__init__(self._groups(), {})
        self.defaults = parts[0].defaults  # only now, or they would be written into the other parts' groups
        self._share()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"parts": self.parts}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not any(param_group is group for group in self._groups()):
            self.parts[0].add_param_group(param_group)
        self._share()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = self.parts[0].step(closure)
        for part in self.parts[1:]:
            part.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if len(state_dict.get("parts", ())) != len(self.parts):
            raise ValueError("state_dict must come from a trainer that was prepared alike, with sparse tables")
        for part, saved in zip(self.parts, state_dict["parts"], strict=True):
            part.load_state_dict(saved)
        self._share()  # loading replaces the groups and the state

    def _share(self) -> None:
        self.param_groups = self._groups()
        self.state = cast(Any, ChainMap(*(part.state for part in self.parts)))

    def _groups(self) -> list[dict[str, Any]]:
        return [group for part in self.parts for group in part.param_groups]
