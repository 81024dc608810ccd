"""What each rank checks of `context_parallel`, in the job of `tests.tables.sharded_checks`."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from engram.distributed import context_parallel, shard_table
from engram.kernels.mixer.reference import Formula
from engram.modules.conv import ShortConv
from tests.modules.layer_oracle import oracle_layer, oracle_rows
from tests.modules.small_layers import assert_near, fp64_layer, random_inputs, random_layer

# Each rank's length of chunk. The halo has 9 tokens.
LONG = {2: (12, 10), 3: (10, 12, 9)}
SHORT = {2: [(2, 5), (0, 4), (4, 0)], 3: [(11, 1, 3), (4, 0, 7), (0, 2, 1)]}


def own_tokens(layout, lengths):
    """This rank's positions, and the length of the whole sequence."""
    lengths, rank = [*lengths, *(reversed(lengths) if layout == "zigzag" else ())], dist.get_rank()
    chunks = torch.arange(sum(lengths)).split(lengths)
    return torch.cat([chunks[rank], chunks[-1 - rank]]) if layout == "zigzag" else chunks[rank], sum(lengths)


def call(layer, hidden, ids, **options):
    return layer(hidden, ids, **options)


def compare(mesh, layout, lengths, layer, *, run=call, sharded=False, tolerance=1e-9, **kinds):
    """With the oracle on the whole sequence: each rank's outputs and input gradients, and the weights' summed ones."""
    own, length = own_tokens(layout, lengths)
    hidden, ids, options = random_inputs(2, length, seed=length, dtype=layer.projection.weight.dtype, **kinds)
    grad_out = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(2)).to(hidden.dtype)
    weights = {name: each.detach().double().requires_grad_() for name, each in layer.named_parameters()}
    whole = hidden.to(torch.float64, copy=True).requires_grad_()
    out = oracle_layer(layer, weights, whole, ids, **options)
    out.backward(grad_out.double())
    expected = {"out": out.detach(), "hidden": whole.grad, **{name: each.grad for name, each in weights.items()}}

    layer = context_parallel(copy.deepcopy(layer), mesh, layout=layout)
    if sharded:
        shard_table(layer, mesh)
    part, own_options = hidden[:, own].requires_grad_(), {name: each[:, own] for name, each in options.items()}
    assert torch.equal(layer.hash(ids[:, own], **own_options), oracle_rows(layer, ids, **options)[:, own])
    out, given = run(layer, part, ids[:, own], **own_options), grad_out[:, own]
    out.backward(given)
    assert torch.equal(given, grad_out[:, own])
    found = {"out": out.detach(), "hidden": part.grad}
    found = {name: torch.zeros_like(hidden).index_copy(1, own, each) for name, each in found.items()}
    found |= {name: each.grad for name, each in layer.named_parameters()}
    for name, each in found.items():
        if isinstance(each, DTensor):
            found[name] = each.full_tensor() * mesh.size()  # FSDP2 and a sharded table have taken the mean
        else:
            found[name] = each.to_dense().double()
            dist.all_reduce(found[name])
    assert_near(found, expected, tolerance)


def check_every_split_on_the_fused_kernels(mesh):
    splits = itertools.product(("contiguous", "zigzag"), [LONG[mesh.size()], *SHORT[mesh.size()]], (False, True))
    with mock.patch.object(ShortConv, "in_factors", None), mock.patch.object(Formula, "__init__", None):
        for layout, lengths, extras in splits:
            compare(mesh, layout, lengths, fp64_layer(), masked=extras, packed=extras)


def check_other_layers(mesh):
    hooked = fp64_layer()
    hooked.gate.register_forward_hook(lambda *_: None)
    for layer in hooked, fp64_layer("qwen"), fp64_layer("deepseek_v41", sparse=True):
        compare(mesh, "zigzag", SHORT[mesh.size()][1], layer, masked=True)
        compare(mesh, "contiguous", LONG[mesh.size()], layer, packed=True)
    hooked = fp64_layer(conv_kernel_size=1, residual=False)
    hooked.conv.register_forward_hook(lambda *_: None)
    compare(mesh, "zigzag", SHORT[mesh.size()][0], hooked)
    compare(mesh, "zigzag", LONG[mesh.size()], random_layer("paper"), masked=True, tolerance=1e-4)


def check_with_a_sharded_table_prefetching_and_checkpointing(mesh):
    def recomputed(layer, hidden, ids, context_fn=noop_context_fn, **options):
        layer.prefetch(ids, **options)
        return checkpoint(layer, hidden, ids, use_reentrant=False, context_fn=context_fn, **options)

    def selective(layer, hidden, ids):
        return recomputed(
            layer, hidden, ids, lambda: create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])
        )

    def reentrant(layer, hidden, ids):
        return checkpoint(layer, hidden, ids, use_reentrant=True)

    def compiled(layer, hidden, ids):
        return torch.compile(layer, backend="eager")(hidden, ids)

    def under_fsdp_flat_and_written(layer, hidden, ids):
        return fully_shard(layer, mesh=mesh)(hidden.flatten(2), ids).add_(0).view(hidden.shape)

    for layout, lengths in ("zigzag", LONG[mesh.size()]), ("contiguous", SHORT[mesh.size()][1]):
        compare(mesh, layout, lengths, fp64_layer(), run=recomputed, sharded=True, masked=True, packed=True)
        compare(mesh, layout, lengths, fp64_layer(), run=reentrant)
    compare(mesh, "zigzag", LONG[mesh.size()], fp64_layer(), run=selective, sharded=True)
    for run in compiled, under_fsdp_flat_and_written:
        compare(mesh, "zigzag", LONG[mesh.size()], fp64_layer(), run=run)


def check_the_gate_without_gradients(mesh):
    alone, (own, length) = fp64_layer(), own_tokens("zigzag", (20,) * mesh.size())
    layer = context_parallel(copy.deepcopy(alone), mesh, layout="zigzag")
    layer.track_gate = True
    hidden, ids, _ = random_inputs(2, length, dtype=torch.float64)
    with torch.inference_mode():
        out, gate = layer(hidden[:, own], ids[:, own], return_gate=True)
        torch.testing.assert_close([out, gate], [each[:, own] for each in alone(hidden, ids, return_gate=True)])
    torch.testing.assert_close(layer.gate_mean, gate.mean((0, 1)).float())


def check_only_the_halo_travels(mesh):
    layer = context_parallel(fp64_layer(), mesh)
    for length in 10, 200:
        hidden, ids, _ = random_inputs(1, length, dtype=torch.float64)
        with torch.profiler.profile(record_shapes=True) as profile:
            layer(hidden, ids).sum().backward()
        sent = [torch.Size(each.input_shapes[0]).numel() for each in profile.events() if each.name.startswith("gloo")]
        assert sent == [9 * 3, 9 * (24 + 2), mesh.size() * 9 * (24 + 2)]


def check_refusals(mesh):
    layer, (hidden, ids, options) = random_layer("paper"), random_inputs(6, 7, masked=True)
    arguments = {"hidden_states": hidden, "input_ids": ids, **options}
    for name, axis in itertools.product(arguments, (0, 1)):
        with pytest.raises(TypeError, match=rf"{name} must be a plain tensor.*to_local\(\).*context_parallel"):
            layer(**arguments | {name: distribute_tensor(arguments[name], mesh, [Shard(axis)])})
    with pytest.raises(TypeError, match="must be an Engram"):
        context_parallel(layer.gate, mesh)
    with pytest.raises(TypeError, match="must be a DeviceMesh"):
        context_parallel(layer, mesh.get_group())
    with pytest.raises(ValueError, match="one dimension"):
        context_parallel(layer, init_device_mesh("cpu", (1, mesh.size())))
    with pytest.raises(ValueError, match="layout must be"):
        context_parallel(layer, mesh, layout="striped")
    context_parallel(layer, mesh, layout="zigzag")
    with pytest.raises(ValueError, match="two equal chunks"):
        layer(hidden, ids)
    with pytest.raises(ValueError, match="state must be None"):
        layer(hidden, ids, state=layer.new_state(6))


def check_context_parallel(mesh):
    check_every_split_on_the_fused_kernels(mesh)
    check_other_layers(mesh)
    check_with_a_sharded_table_prefetching_and_checkpointing(mesh)
    check_the_gate_without_gradients(mesh)
    check_only_the_halo_travels(mesh)
    check_refusals(mesh)
