"""A small language model with a memory, and text in which the last two tokens decide the next."""

import torch
import torch.nn.functional as F
from torch import nn

from engram import Engram, EngramConfig

VOCAB, WIDTH = 24, 16


class Model(nn.Module):
    def __init__(self, seed=0, **overrides):
        super().__init__()
        torch.manual_seed(seed)
        sizes = {"max_ngram": 2, "heads_per_ngram": 2, "head_dim": 8, "rows_per_head": 8000, "sparse": True}
        self.words, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.memory = Engram(EngramConfig(WIDTH, VOCAB, **sizes | overrides), 1)

    def forward(self, ids, skip=False):
        hidden = self.words(ids[:, :-1])
        hidden = hidden if skip else self.memory(hidden, ids[:, :-1])
        return F.cross_entropy(self.head(hidden).flatten(0, 1), ids[:, 1:].flatten())


def batch(seed, size=8, length=12):
    following = torch.randint(VOCAB, (VOCAB, VOCAB), generator=torch.Generator().manual_seed(0))
    ids = list(torch.randint(VOCAB, (2, size), generator=torch.Generator().manual_seed(1 + seed)))
    while len(ids) < length:
        ids.append(following[ids[-2], ids[-1]])
    return torch.stack(ids, 1)


def train(model, optimizer, steps, size=8):
    for step in steps:
        model(batch(step, size)).backward()
        optimizer.step()
        model.zero_grad()
    return model


def assert_same_weights(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=tolerance)
