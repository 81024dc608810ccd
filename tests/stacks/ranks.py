"""What each rank checks under `torchrun`. Gradients must equal those of the oracle on the whole batch."""

import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from tests import oracle, problems
from tests.stacks import models
from tests.strict_group import refuse_what_nccl_refuses

BATCHES = {"even": [models.batch(6), models.batch(6, seed=1)], "one rank idle": [models.batch(9), models.batch(0)]}


def ddp(mesh):
    for batches in BATCHES.values():
        model = models.make(track_gate=True)
        wrapped = DistributedDataParallel(model, broadcast_buffers=False)
        for _ in range(2):
            model.zero_grad()
            models.loss(wrapped, batches[dist.get_rank()]).backward()
        models.check_gradients(models.gradients(model), models.make(), *batches, scale=1 / 2)
        assert bool(model.gate.gate_mean.any()) == bool(len(batches[dist.get_rank()]))


def sharded_from_meta(mesh, streams, **options):
    with torch.device("meta"):
        model = models.Model(streams, track_gate=True)
    for module in model.gate, model:
        fully_shard(module, mesh=mesh, **options)
    model.to_empty(device="cpu")
    model.gate.reset_parameters()
    assert model.gate.weight_hidden.full_tensor().eq(1).all()
    state = models.make(streams=streams).state_dict()
    set_model_state_dict(model, state, options=StateDictOptions(full_state_dict=True))
    return model


def whole_gradients(model):
    return {name: grad.full_tensor() for name, grad in models.gradients(model).items()}


def fsdp(mesh):
    for streams in 2, 1:  # with one stream, a rank holds no row of the weights
        for batches in BATCHES.values():
            model = sharded_from_meta(mesh, streams)
            models.loss(model, batches[dist.get_rank()]).backward()
            models.check_gradients(whole_gradients(model), models.make(streams=streams), *batches, scale=1 / 2)
    with pytest.raises(TypeError, match="DTensors"):
        model.gate.freeze()


def fsdp_in_mixed_precision(mesh):
    """A single process in bf16 rounds alike, so the two differ only in how the ranks' gradients are summed."""
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model, batches = sharded_from_meta(mesh, 4, mp_policy=policy), [each.bfloat16() for each in BATCHES["even"]]
    models.loss(model, batches[dist.get_rank()]).backward()
    singles = [models.make(streams=4).bfloat16() for _ in batches]
    for single, features in zip(singles, batches, strict=True):
        models.loss(single, features).backward()
    for name, actual in whole_gradients(model).items():
        oracle.assert_close(actual, sum(models.gradients(single)[name].float() for single in singles) / 2, name)
    assert model.gate.gate_mean.dtype is torch.float32


def dtensor(mesh):
    cases = [((5, 3), 0, False), ((2, 7), 1, False), ((1, 3), 0, False), ((4, 3), 0, True)]
    for tokens, axis, compiled in cases:
        problem = problems.make(tokens, masked=True)
        tracks = not compiled or torch.__version__ >= "2.11"  # 2.10 can't compile any write to a DTensor input
        gate = distribute_module(problem.module(track_gate=tracks), mesh)
        inputs = problem.x, problem.kv, problem.mask, problem.grad_out
        x, kv, mask, grad_out = (distribute_tensor(each, mesh, [Shard(axis)]) for each in inputs)
        call = torch.compile(gate, backend="aot_eager", fullgraph=True) if compiled else gate
        out = call(x.requires_grad_(), kv.requires_grad_(), mask)
        out.backward(grad_out)
        if tokens[axis] > 1:  # DTensor moves a tensor whose axis is shorter than the mesh
            assert out.placements == x.grad.placements == (Shard(axis),)
        results = out, x.grad, kv.grad, gate.weight_hidden.grad, gate.weight_embed.grad
        problem.check([each.full_tensor() for each in results])
        if tokens[axis] > 1 and tracks:
            whole = problem.gate(*problem.leaves(), return_gate=True)[1]
            local = [each.chunk(2, axis)[dist.get_rank()] for each in (whole, problem.mask)]
            oracle.assert_close(gate.gate_mean.to_local(), local[0][local[1]].mean(0))
        torch.optim.SGD(gate.parameters(), 1.0).step()
        oracle.assert_close(gate.weight_hidden.to_local(), problem.hidden - problem.expected()[3])


def dtensor_in_other_placements(mesh):
    """A sharded width can't be gated locally, so DTensor must move the data."""
    problem = problems.make((4,))
    placements = Shard(2), Replicate(), Shard(1), Shard(0)
    leaves = [distribute_tensor(each, mesh, [where]) for each, where in zip(problem.leaves(), placements, strict=True)]
    out = problem.gate(*leaves)
    grads = torch.autograd.grad(out, leaves, distribute_tensor(problem.grad_out, mesh, out.placements))
    problem.check([each.full_tensor() for each in (out, *grads)])


if __name__ == "__main__":
    refuse_what_nccl_refuses()
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    mesh = init_device_mesh("cpu", (2,))
    for check in ddp, fsdp, fsdp_in_mixed_precision, dtensor, dtensor_in_other_placements:
        check(mesh)
    dcp.save(sharded_from_meta(mesh, 2).state_dict(), checkpoint_id=sys.argv[1])
    dist.destroy_process_group()
