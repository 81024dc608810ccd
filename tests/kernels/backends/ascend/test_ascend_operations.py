"""PyTorch's own operations on an NPU's branches. torch_npu doesn't fall back where CANN lacks one."""

import functools

import pytest
import torch

from engram.kernels.registry import DECLARATIONS
from engram.offload import quantize_table
from engram.optim import RowAdam, Sinkhorn, clip_grad_norm_
from tests.modules.small_layers import random_inputs, random_layer
from tests.pretending import give_traits, off_the_cpu

# torch_npu 2.13 implements each, and CANN's reference lists it for the Ascend 950 and the dtypes that we give it.
# Look a new one up in both before adding it. `scatter_reduce` is in torch_npu, and still fails.
LOOKED_UP = """
_foreach_mul _foreach_norm _local_scalar_dense _to_copy add addmm all any arange argmax bitwise_and bitwise_not
bitwise_or bitwise_xor cat clamp clamp_min clone constant_pad_nd copy cumsum div embedding eq fill full ge gt index
index_put index_select le lt masked_fill masked_scatter max mm mul ne nonzero pow reciprocal remainder rsub scatter
searchsorted silu sort sqrt stack sub sum where zero zeros
_indices _sparse_coo_tensor_with_dims_and_tensors _values is_coalesced sparse_dim
"""
# These only allocate, fill or make a view.
ON_ANY_DEVICE = """
_reshape_alias _unsafe_view alias detach empty empty_like expand full_like new_empty new_ones new_zeros ones_like
scalar_tensor select slice t unbind unsqueeze view zeros_like
"""


def train_and_serve(trained, served, hidden, ids, options):
    for layer, optimizers in trained.items():
        for _ in range(2):
            layer(hidden, ids, **options).sum().backward()
        clip_grad_norm_(layer.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
        layer.zero_grad()
    slots, bounds = torch.arange(2), torch.arange(0, 6, 2)
    with torch.no_grad():
        for layer in *trained, served:
            layer(hidden, ids, state=(state := layer.new_state(len(ids))), **options)
            state.reorder(slots)
            pool = layer.new_pool(4, max_draft=2)
            layer.step(hidden[0, :4], ids[0, :4], pool, slots, bounds, commit=False)
            pool.commit(slots, slots)
            pool.copy(slots, slots)
            pool.reset(slots)


@functools.cache
def reaches_the_device(name):
    """A composite operation calls others before any device sees it."""
    if not name.startswith("aten::"):
        return False
    overloads = [each for each in torch._C._dispatch_get_all_op_names() if each.partition(".")[0] == name]
    return not any(
        torch._C._dispatch_has_kernel_for_dispatch_key(each, "CompositeImplicitAutograd") for each in overloads
    )


def outermost(events):
    for event in events:
        yield from [event.name] if reaches_the_device(event.name) else outermost(event.cpu_children)


@pytest.mark.slow
def test_each_operation_has_been_looked_up(spy, monkeypatch):
    for declaration in DECLARATIONS.values():
        if "ascend" not in declaration.programs:
            monkeypatch.delitem(declaration.programs, "cpu", raising=False)
    give_traits(monkeypatch, backend="ascend", has_queue=True, has_assert=False)
    sparse, dense = random_layer("deepseek_v41", sparse=True), random_layer("qwen")
    trained = {layer: [Sinkhorn([layer.table.weight], 0.1)] for layer in (sparse, dense)}
    trained[sparse].append(RowAdam([sparse.table.weight]))
    work = trained, quantize_table(random_layer("qwen"), "fp8"), *random_inputs(masked=True, packed=True)
    with off_the_cpu():
        train_and_serve(*work)
        with torch.autograd.profiler.profile() as profile:
            train_and_serve(*work)

    roots = [event for event in profile.function_events if event.cpu_parent is None]
    called = {name.removeprefix("aten::").removesuffix("_") for name in outermost(roots)}
    assert {"remainder", "scatter", "masked_scatter"} <= called
    assert not called - {*LOOKED_UP.split(), *ON_ANY_DEVICE.split()}
