"""A small model around the gate, and its twin in fp64 on the oracle."""

import copy

import torch
from torch import nn

from engram import EngramGate
from tests import oracle

WIDTH, STREAMS = 40, 2


class Model(nn.Module):
    def __init__(self, streams=STREAMS, **options):
        super().__init__()
        self.hidden = nn.Linear(8, streams * WIDTH)
        self.kv = nn.Linear(8, (streams + 1) * WIDTH)
        self.gate = EngramGate(WIDTH, streams, **options)
        self.head = nn.Linear(streams * WIDTH, 1)

    def forward(self, features):
        x, kv = self.hidden(features), self.kv(features)
        # Keys that lean towards the streams keep z away from zero, where the slope is unbounded.
        kv = kv + nn.functional.pad(x, (0, WIDTH)) / 2
        return self.head(self.gate(x, kv, features[..., 0] > -1).tanh())


class OracleGate(nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.weight_hidden, self.weight_embed = gate.weight_hidden, gate.weight_embed

    def forward(self, x, kv, mask):
        x, kv = x.unflatten(-1, (-1, WIDTH)), kv.unflatten(-1, (-1, WIDTH))
        out, _ = oracle.gate(x, kv[..., :-1, :], kv[..., -1, :], self.weight_hidden, self.weight_embed, mask)
        return out.flatten(-2)


def make(seed=0, **options):
    torch.manual_seed(seed)
    model = Model(**options)
    for weight in model.gate.parameters():
        nn.init.normal_(weight, 1, 0.2)
    return model


def exact(model):
    twin = copy.deepcopy(model).double()
    twin.gate = OracleGate(twin.gate)
    return twin


def batch(*tokens, seed=0):
    return torch.randn(*tokens, 8, generator=torch.Generator().manual_seed(seed))


def loss(model, features):
    return (model(features).double() - features[..., 1:2].sin()).square().sum()


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def check_gradients(actual, model, *batches, scale=1, tolerance=None):
    """`actual` must be `scale` times the oracle's gradients of the loss, summed over the batches."""
    twin = exact(model)
    for features in batches:
        (loss(twin, features.double()) * scale).backward()
    for name, expected in gradients(twin).items():
        oracle.assert_close(actual[name], expected, name, tolerance)
