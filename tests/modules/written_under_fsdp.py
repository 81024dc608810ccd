"""`fully_shard(layer)`, then `h += 1`. In a process of its own: a backward pass on freed weights can crash."""

import itertools
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

from tests.modules.layer_oracle import oracle_layer
from tests.modules.small_layers import assert_near, fp64_layer, random_inputs
from tests.oracle import exact
from tests.strict_group import refuse_what_nccl_refuses


def train(family, mesh):
    hidden, ids, _ = random_inputs(dtype=torch.float64)
    plain = fp64_layer(family)
    weights = {name: exact(parameter) for name, parameter in plain.named_parameters()}
    (oracle_layer(plain, weights, hidden, ids) + 1).square().sum().backward()

    layer = fully_shard(fp64_layer(family), mesh=mesh, reshard_after_forward=True)
    out = layer(hidden.flatten(2).requires_grad_(), ids)
    out += 1
    out.square().sum().backward()
    actual = {name: parameter.grad.full_tensor() for name, parameter in layer.named_parameters()}
    assert_near(actual, {name: weight.grad for name, weight in weights.items()}, 1e-12)


if __name__ == "__main__":
    refuse_what_nccl_refuses()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    cases = list(itertools.product(["tilelang", "reference"], ["paper", "deepseek_v41"]))
    for backend, family in cases:
        os.environ["ENGRAM_BACKEND"] = backend
        train(family, init_device_mesh("cpu", (1,)))
    dist.destroy_process_group()
    print(len(cases), "trained")
