"""A frequent row's gradient is summed in fp32 on every route. In bf16 it would stop growing at 256."""

import pytest
import torch

from engram.functional.lookup import lookup

ROWS = torch.zeros(4096, dtype=torch.long)


def total(weight):
    return lookup(weight, ROWS, sparse=False).float().sum()


ROUTES = {
    "eager": lambda weight: torch.autograd.grad(total(weight), weight)[0],
    "create_graph": lambda weight: torch.autograd.grad(total(weight), weight, create_graph=True)[0],
    "torch.func": torch.func.grad(total),
    "compiled": lambda weight: torch.autograd.grad(torch.compile(total, backend="aot_eager")(weight), weight)[0],
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_frequent_row(route):
    gradient = ROUTES[route](torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True))
    assert gradient.tolist() == [[4096] * 3, [0] * 3]


def test_a_single_row_without_axes():
    weight = torch.ones(2, 3, requires_grad=True)
    lookup(weight, torch.tensor(1), sparse=False).sum().backward()
    assert weight.grad.tolist() == [[0] * 3, [1] * 3]
