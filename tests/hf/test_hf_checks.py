import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from engram.hf.checks import require
from engram.hf.sequences import read_sequences
from tests.pretending import give_traits

pytestmark = pytest.mark.slow


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("has_assert", "check"), [(True, "aten::_assert_async.msg"), (False, "engram::assert_by_scatter")]
)
def test_a_mask_is_checked_without_reading_the_device(has_assert, check, monkeypatch):
    """Reading a value from `meta` raises."""
    give_traits(monkeypatch, "meta", has_assert=has_assert)
    ids, past = torch.ones(1, 4, dtype=torch.int64, device="meta"), torch.tensor(0, device="meta")
    given = {"input_ids": ids, "attention_mask": torch.ones(1, 1, 4, 4, device="meta"), "seq_idx": ids}
    with Ops() as ops:
        read_sequences(given, None, None, past)
    assert ops.names.count(check) == 3


@pytest.mark.parametrize("has_assert", [True, False])
def test_a_graph_reports_the_fault(has_assert, monkeypatch):
    give_traits(monkeypatch, has_assert=has_assert)

    class Checked(torch.nn.Module):
        def forward(self, x):
            require(x > 0, "x must be positive")
            return x + 1

    graph = torch.export.export(Checked(), (torch.ones(2),)).module()
    assert graph(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="x must be positive" if has_assert else "Number of elements of source"):
        graph(torch.tensor([1.0, -1.0]))
