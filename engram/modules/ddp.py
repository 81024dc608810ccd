"""Tables under `DistributedDataParallel`. NCCL has no sparse all-reduce, so the ranks send each other their rows."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from engram import torch_private
from engram.dispatch import routing
from engram.functional.accumulation import SKIPPED
from engram.functional.row_sums import at_least_fp32, sparse_gradient, sum_by_row, summed_parts
from engram.kernels.shared.reference import starts_run


@functools.cache
def watch_ddp(table_type: type[nn.Embedding]) -> None:
    """From now on, look at each model that DDP wraps. Its constructor takes the model as a child before using it."""

    def on_child(ddp: nn.Module, child_name: str, model: nn.Module | None) -> None:
        if not isinstance(ddp, DistributedDataParallel) or child_name != "module" or model is None:
            return
        tables = {f"{name}.weight": each for name, each in model.named_modules() if isinstance(each, table_type)}
        tables = {name: table for name, table in tables.items() if name not in ddp.parameters_to_ignore}
        for name in [name for name, table in tables.items() if routing.is_dtensor(table.weight)]:
            if tables[name].weight.requires_grad:
                raise ValueError(
                    f"DistributedDataParallel can't replicate {name}, which is sharded. Call "
                    "engram.distributed.ignore_tables_in_ddp(model) first, on the very module that it wraps."
                )
            ddp.parameters_to_ignore.add(name)
        if any(table.sparse and table.weight.requires_grad for table in tables.values()):
            ddp.register_forward_pre_hook(_take_over_reduction)
            ddp.register_forward_hook(functools.partial(_stand_in_for_skipped, table_type))

    nn.modules.module.register_module_module_registration_hook(on_child)


def _take_over_reduction(ddp: DistributedDataParallel, arguments: object) -> None:
    """Before each call: a communication hook needs the finished constructor, and a copy of the wrapper loses it."""
    hook = torch_private.communication_hook_name(ddp)
    if torch_private.divides_by_active_ranks(ddp) and hook in (None, _mean_over_ranks.__name__):
        raise ValueError(
            "a sparse table's communication hook can't tell how many ranks have joined. Call join with "
            "divide_by_initial_world_size=True, or set sparse=False in the EngramConfig."
        )
    if hook is None:
        is_default = ddp.process_group is dist.group.WORLD  # DDP keeps the argument, and a group can't be copied
        ddp.register_comm_hook(None if is_default else ddp.process_group, _mean_over_ranks)
    elif hook != _mean_over_ranks.__name__ and dist.get_backend(ddp.process_group) != "gloo":
        raise ValueError(
            f"a sparse table needs DistributedDataParallel's one communication hook, but that is already {hook}. "
            "Remove your hook, or use engram.distributed.shard_table."
        )


def _stand_in_for_skipped(table_type: type[nn.Embedding], ddp: Any, arguments: object, output: Any) -> None:
    """DDP sends zeros for a dense weight that this rank didn't use, but fails on a sparse one with no gradient."""
    if not (ddp.find_unused_parameters and torch.is_grad_enabled()):
        return

    def as_backward_starts(_: Any) -> None:  # not now, for `zero_grad` may still come
        for name, table in ddp.module.named_modules():
            is_sent = isinstance(table, table_type) and f"{name}.weight" not in ddp.parameters_to_ignore
            if is_sent and table.sparse and (weight := table.weight).requires_grad and weight.grad is None:
                weight.grad = sparse_gradient(
                    weight.new_empty(0).long(), weight.new_empty(0, weight.shape[1]), len(weight)
                )
                setattr(weight.grad, SKIPPED, True)

    outputs = [each for each in torch_private.tensors_in(output) if each.requires_grad]
    torch.autograd.graph.register_multi_grad_hook(outputs, as_backward_starts, mode="any")


def _mean_over_ranks(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    grad, group = bucket.buffer(), dist.group.WORLD if group is None else group
    if not grad.is_sparse:
        return allreduce_hook(group, bucket)
    rows, values = summed_parts(grad)
    is_entry = starts_run(rows) & ~is_of_masked_tokens(rows, values[:1])
    count = is_entry.sum()[None] - int(getattr(grad, SKIPPED, False))
    counts = gather(count, [1] * group.size(), group).tolist()  # the one wait for the device
    setattr(grad, SKIPPED, False)
    if max(counts) < 0:  # no rank used the table, so no optimizer may count a step
        bucket.parameters()[0].grad = None
    counts = [max(each, 0) for each in counts]
    entries = is_entry.to(torch.uint8).argsort(descending=True, stable=True)[: counts[group.rank()]]
    rows, values = (gather(each.index_select(0, entries), counts, group) for each in (rows, values))
    grad.data = sparse_gradient(*sum_by_row(rows, at_least_fp32(values).div_(group.size()), grad.dtype), len(grad))
    done = torch.futures.Future[Tensor]()
    done.set_result(grad)
    return done


def is_of_masked_tokens(rows: Tensor, values: Tensor) -> Tensor:
    """Whether a gradient has only the zeros that `hide_masked` leaves of a batch that is all masked."""
    return ~(rows.any() | values.any())


def gather(own: Tensor, counts: list[int], group: dist.ProcessGroup) -> Tensor:
    """All ranks' entries, in one order on every rank, so that their sums are equal to the bit."""
    parts = own.new_empty(len(counts), max(counts), *own.shape[1:])  # gloo gathers only parts of one size
    if parts.numel():
        parts[group.rank(), : len(own)] = own
        dist.all_gather(list(parts), parts[group.rank()], group)
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
