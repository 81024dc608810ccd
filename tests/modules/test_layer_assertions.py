import pytest
import torch

from engram.functional.assertions import assert_on_device
from tests.pretending import give_traits


@pytest.fixture(params=["has an assert", "has none"])
def message(request, monkeypatch):
    """What a false condition reports on each kind of device. The CPU plays both."""
    if request.param == "has an assert":
        return "must be positive"
    give_traits(monkeypatch, has_assert=False)
    return "number of ones in mask"


@pytest.mark.parametrize("backend", [None, pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_false_condition_is_reported_although_nothing_reads_it(message, backend):
    def double(x):
        assert_on_device(x > 0, "x must be positive")
        return 2 * x

    torch.compiler.reset()
    run = torch.compile(double, fullgraph=True, backend=backend) if backend else double
    assert run(torch.tensor([1.0, 2.0], requires_grad=True)).tolist() == [2, 4]
    with pytest.raises(RuntimeError, match=message):
        run(torch.tensor([1.0, -2.0], requires_grad=True))
