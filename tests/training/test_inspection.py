import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import engram
from engram import EngramGate
from engram.inspection import inspect_memory
from engram.optim import create_optimizer
from tests import oracle
from tests.training.models import VOCAB, WIDTH, Model, assert_same_weights, batch, train

HELD_OUT = [batch(1000 + each, 32) for each in range(4)]


def trained(table_trains=True, **overrides):
    model = Model(**overrides)
    model.memory.table.requires_grad_(table_trains)
    return train(model, create_optimizer(model, 0.02), range(60), 64)


@pytest.fixture(scope="module")
def healthy():
    return trained()


def test_it_tells_a_healthy_memory_from_a_new_an_untrained_and_a_small_one(healthy):
    models = {"healthy": healthy, "new": Model(), "untrained": trained(False), "small": trained(rows_per_head=16)}
    reports = {name: inspect_memory(model, iter(HELD_OUT), model) for name, model in models.items()}
    assert reports["healthy"].advice() == []
    assert "Nothing to mend" in str(reports["healthy"])
    assert reports["healthy"].loss < reports["healthy"].loss_without - 1
    for name, words in ("new", "adds nothing"), ("untrained", "still as it was drawn"), ("small", "Try rows_per_head="):
        (advice,) = reports[name].advice()
        assert words in advice
        assert advice in str(reports[name])


@torch.no_grad()
def test_its_figures_are_those_counted_by_hand(healthy):
    report, layer, ids = inspect_memory(healthy, HELD_OUT, healthy), healthy.memory, torch.cat(HELD_OUT)[:, :-1]
    assert report.loss == pytest.approx(float(healthy(torch.cat(HELD_OUT))), rel=1e-5)
    assert report.loss_without == pytest.approx(float(healthy(torch.cat(HELD_OUT), skip=True)), rel=1e-5)
    found, hidden = report.layers["memory"], healthy.words(ids)
    out, gate = layer(hidden, ids, return_gate=True)
    assert found.tokens == ids.numel()
    assert found.added == pytest.approx(float((out - hidden).norm() / hidden.norm()), rel=1e-4)
    assert found.gate_quantiles == pytest.approx({q: float(gate.quantile(q)) for q in (0.05, 0.5, 0.95)}, abs=0.01)
    assert found.rows_read == len(layer.hash(ids).unique()) / len(layer.table.weight)
    pairs = torch.stack([nn.functional.pad(ids, (1, -1)), ids], -1).flatten(0, 1)
    distinct, which = pairs.unique(dim=0, return_inverse=True)
    assert found.colliding == pytest.approx((1 - (1 - 1 / 8000) ** (len(distinct) - 1)) ** 2, rel=0.02)
    totals = torch.zeros(len(distinct)).index_add_(
        0, which, ((out - hidden).norm(dim=-1) / hidden.norm(dim=-1)).flatten()
    )
    assert [list(each.ids) for each in found.top_ngrams[:3]] == distinct[totals.topk(3).indices].tolist()
    assert [token.gate for token in found.passage] == pytest.approx(gate[0].flatten().tolist(), abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"inplace": True}, {"return_gate": True}])
@pytest.mark.parametrize("residual", [True, False])
def test_a_bare_gate_with_a_mask(options, residual):
    gate, mask = EngramGate(8, 2, residual=residual), torch.arange(40).view(4, 10) % 3 > 0
    x, kv = torch.randn(4, 10, 2, 8), torch.randn(4, 10, 3, 8)

    def loss_fn(_):
        result = gate(given := x.clone(), kv, mask, **options)
        return (given if "inplace" in options else result[0] if options else result).square().mean()

    report = inspect_memory(nn.ModuleDict({"gate": gate}), [None], loss_fn)
    exact = x.double(), kv[..., :2, :].double(), kv[..., 2, :].double(), 1, 1, mask
    added, _ = oracle.gate(*exact, residual=False)
    assert report.loss == pytest.approx(float((added + residual * x).square().mean()), rel=1e-5)
    assert report.loss_without == pytest.approx(residual * float(x.square().mean()), rel=1e-5)
    found = report.layers["gate"]
    assert (found.tokens, found.rows_read) == (int(mask.sum()), None)
    assert found.added == pytest.approx(float(added[mask].norm() / x[mask].norm()), rel=1e-4)


def test_text_is_escaped_in_a_notebook(healthy):
    tokenizer = SimpleNamespace(decode=lambda ids: "".join(f"<b>{each}&" for each in ids))
    report = inspect_memory(healthy, HELD_OUT, healthy, tokenizer=tokenizer)
    first = report.layers["memory"].top_ngrams[0]
    assert first.text == tokenizer.decode(first.ids)
    assert first.text in str(report)
    assert "<b>" not in report._repr_html_()
    assert report._repr_html_().count("&amp;</span>") == HELD_OUT[0].shape[1] - 1


@pytest.mark.parametrize("fails_at", [None, 2, 3])
def test_the_model_is_left_as_it_was(healthy, fails_at):
    model, calls = copy.deepcopy(healthy).train(), []
    model.head.eval()
    model.memory.track_gate = True
    expected, mean = model(HELD_OUT[0]), model.memory.gate_mean.clone()

    def loss_fn(ids):
        calls.append((model.training, torch.is_grad_enabled()))
        return model(ids + VOCAB * (len(calls) == fails_at))

    try:
        inspect_memory(model, HELD_OUT[1:], loss_fn)
    except IndexError:
        assert len(calls) == fails_at
    assert set(calls) == {(False, False)}
    assert (model.training, model.head.training, model.memory.track_gate) == (True, False, True)
    assert not (model.memory._forward_hooks or model.memory._forward_pre_hooks)
    assert torch.equal(model.memory.gate_mean, mean)
    assert torch.equal(model(HELD_OUT[0]), expected)
    assert_same_weights(model, healthy)


@pytest.mark.slow
def test_a_compiled_model_is_inspected_and_follows_the_switch(healthy):
    compiled, ids = torch.compile(healthy, backend="eager", fullgraph=True), HELD_OUT[0]
    with torch.no_grad():
        before = compiled(ids)
        with engram.disabled(compiled):
            assert torch.equal(compiled(ids), healthy(ids, skip=True))
        assert torch.equal(compiled(ids), before)
    (found,) = inspect_memory(compiled, HELD_OUT, compiled).layers.values()
    assert found == inspect_memory(healthy, HELD_OUT, healthy).layers["memory"]


@pytest.mark.slow
def test_a_transformers_model():
    from tests.hf.models import base_model, left_padded, tokens, trained_model

    model, base, given = trained_model(), base_model(), left_padded(tokens())
    report = inspect_memory(model, [given], lambda each: model(**each, labels=each["input_ids"]).loss)
    assert report.loss_without == base(**given, labels=given["input_ids"]).loss.item() != report.loss
    assert [layer.tokens for layer in report.layers.values()] == [int(given["attention_mask"].sum())] * 2
    with engram.disabled(model):
        assert torch.equal(*(each.generate(**given, max_new_tokens=4) for each in (model, base)))


@torch.no_grad()
def test_the_switch_nests_is_not_copied_and_lets_states_and_pools_go_on(healthy):
    layer, ids, hidden = healthy.memory, HELD_OUT[0], torch.randn(32, 12, WIDTH)
    expected, state, pool, slots = layer(hidden, ids), layer.new_state(32), layer.new_pool(32), torch.arange(32)
    with engram.disabled(healthy):
        with engram.disabled(layer):
            copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
        assert torch.equal(layer(hidden[:, :1], ids[:, :1], state=state), hidden[:, :1])
        assert torch.equal(layer.step(hidden[:, 0], ids[:, 0], pool, slots), hidden[:, 0])
        assert all(torch.equal(each(hidden, ids), expected) for each in copies)
    torch.testing.assert_close(layer(hidden[:, 1:], ids[:, 1:], state=state), expected[:, 1:], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(layer.step(hidden[:, 1], ids[:, 1], pool, slots), expected[:, 1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": nn.Linear(2, 2)}, "must have an Engram or an EngramGate"),
        ({"batches": []}, "at least one batch"),
        ({"loss_fn": None}, "loss_fn must be a function"),
        ({"loss_fn": lambda ids: ids.float()}, r"one number, but gave a tensor of shape \[32, 12\]"),
        ({"loss_fn": lambda ids: 1.0}, "must run the model's memory"),
        ({"tokenizer": "gpt2"}, "tokenizer must have a method decode"),
    ],
)
def test_bad_input(healthy, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        inspect_memory(**{"model": healthy, "batches": HELD_OUT, "loss_fn": healthy} | options)
