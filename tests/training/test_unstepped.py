"""A sparse table that nothing steps raises, and every way of stepping it goes on."""

from unittest import mock

import pytest
import torch

from engram.functional.unstepped import PATIENCE
from engram.optim import RowAdam, create_optimizer, param_groups
from tests.training.models import Model, batch, train


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clears_all", [False, True])
def test_a_table_that_nothing_steps_raises(fused, clears_all):
    optimizer, steps = torch.optim.AdamW(param_groups(model := Model(), 0.01, 0.1), fused=fused), []
    with pytest.raises(RuntimeError, match=r"no optimizer steps it.*create_optimizer"):
        for step in range(48):
            model(batch(step)).backward()
            steps.append(optimizer.step())
            (model if clears_all else optimizer).zero_grad()
    assert len(steps) == PATIENCE


def by_hand(table):
    return mock.Mock(step=lambda: table.data.add_(table.grad, alpha=-0.1))


@pytest.mark.parametrize("every", [1, 2, 30])
@pytest.mark.parametrize("make", [RowAdam, torch.optim.SparseAdam, torch.optim.SGD, lambda tables: by_hand(*tables)])
def test_a_table_that_is_stepped_goes_on(make, every):
    optimizer = torch.optim.AdamW(param_groups(model := Model(), 0.01, 0.1))
    own, before = make([table := model.memory.table.weight]), table.detach().clone()
    for step in range(1, PATIENCE + 25):
        model(batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % every == 0:
            own.step()
            table.grad = None
    assert not torch.equal(table, before)


def test_many_micro_batches_and_gradients_that_are_only_read_go_on():
    optimizer, other = create_optimizer(model := Model(), 0.01), torch.optim.SGD([torch.ones(1, requires_grad=True)])
    for step in range(PATIENCE + 5):
        model(batch(step)).backward()
    for step in range(PATIENCE + 5):
        assert torch.autograd.grad(model(batch(step)), model.memory.table.weight)[0].is_sparse
        other.step()
    optimizer.step()


def test_a_healthy_run_compares_no_values():
    with mock.patch("engram.functional.unstepped._check") as check:
        train(model := Model(), create_optimizer(model, 0.01), range(5))
    assert not check.called
