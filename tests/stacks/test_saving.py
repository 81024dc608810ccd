"""The ways of saving and copying a gate."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

from engram import EngramGate
from tests import problems
from tests.oracle import assert_close
from tests.stacks import models


def through_torch_save(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def loaded(state, **options):
    gate = EngramGate(40, 2, track_gate=True, device="meta" if options else "cpu")
    gate.load_state_dict(state, **options)
    return gate


COPIES = {
    "torch.save": lambda gate: loaded(through_torch_save(gate.state_dict())),
    "safetensors": lambda gate: loaded(safetensors.torch.load(safetensors.torch.save(gate.state_dict()))),
    "assign": lambda gate: loaded(gate.state_dict(), assign=True),
    "deepcopy": copy.deepcopy,
    "pickle": lambda gate: pickle.loads(pickle.dumps(gate)),
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("way", COPIES)
def test_a_copy_serves_and_trains(way, frozen):
    problem = problems.make()
    gate = problem.module(track_gate=True)
    twin = COPIES[way](gate.freeze() if frozen else gate)
    assert_close(twin(problem.x, problem.kv), problem.expected()[0])
    assert twin.gate_mean.min() > 0
    problem.check(problem.run_module(twin.unfreeze()))
    assert gate.weight_hidden.grad is None


def test_resumed_training_continues_bit_for_bit():
    def train(steps, saved=None, seed=0):
        model = models.make(seed)
        optimizer = torch.optim.AdamW(model.parameters())
        for part, state in zip((model, optimizer), saved or (), strict=False):
            part.load_state_dict(state)
        for step in steps:
            optimizer.zero_grad()
            models.loss(model, models.batch(1200, seed=step)).backward()
            optimizer.step()
        return through_torch_save([model.state_dict(), optimizer.state_dict()])

    torch.testing.assert_close(train(range(3, 6), train(range(3)), seed=1)[0], train(range(6))[0], rtol=0, atol=0)


def test_a_checkpoint_of_another_shape_gets_torchs_error():
    with pytest.raises(RuntimeError, match="size mismatch for weight_hidden"):
        EngramGate(40, 2).freeze().load_state_dict(EngramGate(40, 4).state_dict())


def test_the_first_saved_format_still_opens():
    gate = EngramGate(3, 2)
    gate.load_state_dict(safetensors.torch.load_file(Path(__file__).parents[1] / "fixtures" / "gate_v1.safetensors"))
    assert gate.weight_hidden.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert gate.weight_embed.tolist() == [[7, 8, 9], [10, 11, 12]]
