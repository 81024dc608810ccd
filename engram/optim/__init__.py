"""What stock PyTorch lacks for training n-gram tables: sparse, sharded, or both."""

from engram.optim.clipping import clip_grad_norm_, for_clipping
from engram.optim.groups import param_groups, split_parameters, table_parameters
from engram.optim.joined import create_optimizer
from engram.optim.row_adam import RowAdam
from engram.optim.sinkhorn import Sinkhorn

__all__ = [
    "RowAdam",
    "Sinkhorn",
    "clip_grad_norm_",
    "create_optimizer",
    "for_clipping",
    "param_groups",
    "split_parameters",
    "table_parameters",
]
