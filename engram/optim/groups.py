"""Sorting a model's parameters for its optimizers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from engram.modules.conv import ShortConv
from engram.modules.gate import EngramGate
from engram.modules.table import Table

TABLE_LR_SCALE = 5


class SplitParameters(NamedTuple):
    matrices: list[nn.Parameter]
    tables: list[nn.Parameter]
    rest: list[nn.Parameter]


def table_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The weight of every Engram table in `model`."""
    tables = [module for module in model.modules() if isinstance(module, Table)]
    return list(dict.fromkeys(weight for table in tables for weight in table.parameters()))


def split_parameters(model: nn.Module, *, head: nn.Module | None = None) -> SplitParameters:
    """Each trainable parameter once: `matrices` for an optimizer like Muon, Engram's `tables`, and the `rest`.

    The rest is what isn't a hidden layer's matrix: all without two axes, norm weights, embeddings, and the output
    layer. That can't be told from any other `nn.Linear`, so name it as `head`.
    """
    if head is not None and not any(head is module for module in model.modules()):
        raise ValueError(f"head must be one of the model's modules, but got another {type(head).__name__}")
    embeddings = [module for module in model.modules() if isinstance(module, (nn.Embedding, nn.EmbeddingBag))]
    by_token = {parameter for module in (*embeddings, head) if module is not None for parameter in module.parameters()}
    split = SplitParameters([], [], [])
    for owner, parameter in _trainable(model):
        if isinstance(owner, Table):
            split.tables.append(parameter)
        elif parameter.ndim == 2 and parameter not in by_token and not _is_norm_weight(owner, parameter):
            split.matrices.append(parameter)
        else:
            split.rest.append(parameter)
    return split


def param_groups(model: nn.Module, lr: float, weight_decay: float) -> list[dict[str, Any]]:
    """The paper's recipe, for `torch.optim.AdamW`: tables at 5 × `lr`, and no decay on tables, norms and biases.

    Sparse tables are left out: `create_optimizer` gives those to `RowAdam`. So are
    frozen parameters, and groups that would be empty.
    A group's `lr_scale`, 5 or 1, is already in its `lr`. A schedule that overwrites `lr` must multiply by it.
    """
    decayed, undecayed, tables = [], [], []
    for owner, parameter in _trainable(model):
        if isinstance(owner, Table):
            if not owner.sparse:
                tables.append(parameter)
        elif parameter.ndim < 2 or _is_norm_weight(owner, parameter):
            undecayed.append(parameter)
        else:
            decayed.append(parameter)
    groups = [(decayed, 1, weight_decay), (undecayed, 1, 0.0), (tables, TABLE_LR_SCALE, 0.0)]
    return [
        {"params": params, "lr": lr if scale == 1 else scale * lr, "lr_scale": scale, "weight_decay": decay}
        for params, scale, decay in groups
        if params
    ]


def _trainable(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Parameter]]:
    """Each with the module that holds it."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            yield model.get_submodule(name.rpartition(".")[0]), parameter


def _is_norm_weight(owner: nn.Module, parameter: nn.Parameter) -> bool:
    if isinstance(owner, ShortConv):
        return parameter is owner.norm_weight
    return isinstance(owner, (EngramGate, nn.LayerNorm, nn.RMSNorm))
