"""A masked token is in no gradient. An optimizer would move a row that a sparse one named, even with zeros."""

import pytest
import torch

from engram.offload import to_host
from engram.optim import RowAdam
from tests.modules.layer_oracle import oracle_rows
from tests.modules.small_layers import PAD, assert_near, fp64_layer, random_inputs
from tests.pretending import give_traits


def hooked(layer):
    layer.table.register_forward_hook(lambda *_: None)
    return layer


WAYS = [
    pytest.param(lambda layer: layer, id="resident"),
    pytest.param(to_host, id="host"),
    pytest.param(hooked, id="hooked"),
]
COMPILED = [
    pytest.param(lambda layer, way=way: torch.compile(way(layer), backend="aot_eager"), id=f"compiled {name}")
    for name, way in (("resident", lambda layer: layer), ("hooked", hooked))
]


def named_rows(layer):
    return set(layer.table.weight.grad.coalesce().indices()[0].tolist())


@pytest.mark.parametrize("way", WAYS + COMPILED)
@pytest.mark.parametrize("may_wait", [True, False])
def test_the_gradient_names_only_the_rows_of_unmasked_tokens(monkeypatch, way, may_wait):
    if not may_wait:
        give_traits(monkeypatch, has_queue=True)
    layer = fp64_layer(sparse=True, rows_per_head=1000)
    hidden, ids, options = random_inputs(dtype=torch.float64, masked=True, packed=True)
    ids = ids % 20 + PAD + 1  # so that only masked tokens read the rows of the pad token
    rows, mask = oracle_rows(layer, ids, **options), options["token_mask"]
    way(layer)(hidden, ids, **options).square().sum().backward()
    assert named_rows(layer) == set(rows[mask].flatten().tolist()) != set(rows.flatten().tolist())


@pytest.mark.parametrize("way", WAYS)
def test_a_batch_of_padding_alone_names_no_row(way):
    layer, (hidden, ids, _) = way(fp64_layer(sparse=True)), random_inputs(dtype=torch.float64)
    out = layer(hidden, ids, token_mask=torch.zeros_like(ids))
    out.sum().backward()
    assert torch.equal(out, hidden)
    assert not named_rows(layer)


@pytest.mark.parametrize("way", WAYS)
def test_padded_and_unpadded_batches_train_alike(way):
    def train(length):
        layer = way(fp64_layer(sparse=True))
        optimizer = RowAdam([layer.table.weight], lr=0.1)
        for seed in range(20):
            hidden, ids, _ = random_inputs(1, 9, seed=seed, dtype=torch.float64)
            mask = None if length == 4 else torch.arange(length)[None] < 4
            layer(hidden[:, :length], ids[:, :length], token_mask=mask)[:, :4].square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return {"table": layer.table.weight}

    assert_near(train(9), train(4), 1e-12)
