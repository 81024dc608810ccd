"""`prepare_trainer`."""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from engram.hf import resuming
from engram.optim import RowAdam, clip_grad_norm_, create_optimizer, table_parameters
from engram.optim.joined import check_numbers, sparse_tables

if TYPE_CHECKING:
    from transformers import Trainer

AnyTrainer = TypeVar("AnyTrainer", bound="Trainer")


def prepare_trainer(trainer: AnyTrainer, table_lr: float | None = None) -> AnyTrainer:
    """Make a `Trainer`, or one of TRL's, train with `engram.optim.create_optimizer`, in place, and return it.

    Sparse tables get `RowAdam`, and clipping that takes their gradients. The rest gets the optimizer of `args.optim`.

    Args:
        table_lr: the tables' peak rate. By default 5 × `args.learning_rate`.
    """
    from transformers import Trainer  # slow to import, and needs accelerate

    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a transformers Trainer, but got {type(trainer).__name__}")
    if table_lr is not None:
        check_numbers(table_lr=table_lr)
    if trainer.optimizer is not None:
        raise ValueError("trainer must not have an optimizer yet. Call prepare_trainer before train.")
    if trainer.model is None or not table_parameters(trainer.model):
        raise ValueError("trainer's model must have Engram layers, but has none")
    if sparse_tables(trainer.model):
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
    row_adam = functools.partial(RowAdam, betas=(args.adam_beta1, args.adam_beta2), eps=args.adam_epsilon)
    trainer.optimizer = create_optimizer(
        model,
        options.get("lr") or args.learning_rate,
        args.weight_decay,
        table_lr=table_lr,
        optimizer=functools.partial(kind, **options),
        table_optimizer=row_adam if sparse_tables(model) else None,
    )
    return trainer.optimizer


def _clip(accelerator: Any, parameters: Iterable[Tensor], max_norm: float) -> Tensor:
    accelerator.unscale_gradients()
    return clip_grad_norm_(parameters, max_norm)
