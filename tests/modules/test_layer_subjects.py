"""A layer that matches whole subjects, beside a plain search."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engram import Engram, EngramConfig
from engram.config import LONGEST_SUBJECT, Subject, SubjectsConfig
from engram.modules.subjects import tree_of
from engram.sizing import size_table
from tests.modules.test_layer_min_heads import stepped

WIDTH, VOCAB = 8, 4
SPELLINGS = [(1,), (2, 1), (0, 0, 3), (3, 2) * 32]


def layer_for(spellings):
    tree = tree_of({each: row for row, each in enumerate(spellings, 1)}, VOCAB)
    subjects = [Subject(str(each), (("a", "b"),), ()) for each in spellings]
    sizes = {"max_ngram": LONGEST_SUBJECT, "head_dim": WIDTH, "conv_kernel_size": 0, "nodes": len(tree["sums"])}
    layer = Engram(SubjectsConfig(WIDTH, VOCAB, subjects=subjects, **sizes), 1).requires_grad_(False)
    layer.hasher.load_state_dict(tree)
    layer.projection.weight.fill_(2)
    layer.table.weight[0] = 0
    return layer


def search(spellings, text):
    ending = [[each for each in spellings if tuple(text[: end + 1][-len(each) :]) == each] for end in range(len(text))]
    return [spellings.index(max(each, key=len)) + 1 if each else 0 for each in ending]


TOKENS = st.integers(0, VOCAB - 1)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.lists(TOKENS, min_size=1, max_size=5).map(tuple), max_size=12, unique=True),
    st.lists(TOKENS, min_size=2, max_size=40),
    st.integers(0, 38),
)
def test_the_longest_spelling_wins_and_none_spans_a_cut(spellings, text, cut):
    layer, ids, cut = layer_for(spellings), torch.tensor([text]), cut % len(text)
    assert layer.hash(ids).flatten().tolist() == search(spellings, text)
    at, before = torch.arange(len(text))[None], search(spellings, text[:cut])
    assert layer.hash(ids, seq_idx=(at >= cut).int()).flatten().tolist() == before + search(spellings, text[cut:])
    assert layer.hash(ids, token_mask=at != cut).flatten().tolist() == [*before, 0, *search(spellings, text[cut + 1 :])]


def test_a_text_with_a_spellings_sum_is_not_taken_for_it():
    layer = layer_for([(1, 2)])
    layer.hasher.multipliers.fill_(1)
    layer.hasher.sums[:2] = torch.tensor([3, 5])
    assert layer.hash(torch.tensor([[1, 2], [2, 1], [0, 3]])).flatten(1).tolist() == [[0, 1], [0, 0], [0, 0]]


def decoded(layer, hidden, ids):
    state = layer.new_state(len(ids))
    return torch.cat(
        [layer(x, part, state=state) for x, part in zip(hidden.split(9, 1), ids.split(9, 1), strict=True)], 1
    )


def rebuilt(layer):
    new = Engram(EngramConfig.from_json(layer.config.to_json()), 1, device="meta").to_empty(device="cpu")
    new.load_state_dict(layer.state_dict())
    assert new.config == layer.config
    return new


WAYS = {
    "forward": lambda layer, *inputs: layer(*inputs),
    "state": decoded,
    "step": stepped,
    "saved": lambda layer, *inputs: rebuilt(layer)(*inputs),
    "cast": lambda layer, *inputs: layer.type(torch.float32)(*inputs),
    "compiled": lambda layer, *inputs: torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs),
    "exported": lambda layer, *inputs: torch.export.export(layer, inputs).module()(*inputs),
}


def check(way, device="cpu"):
    layer, text = layer_for(SPELLINGS), [0, 0, 3, 1, 2, 1, *SPELLINGS[-1], 1, 0]
    hidden, rows = torch.randn(1, len(text), WIDTH), search(SPELLINGS, text)
    assert set(rows) == {0, 1, 2, 3, 4}
    expected = hidden + layer.table.weight[rows]
    assert torch.equal(
        WAYS[way](layer.to(device), hidden.to(device), torch.tensor([text], device=device)).cpu(), expected
    )


@pytest.mark.parametrize("way", WAYS)
def test_a_subjects_row_is_added_as_it_is(way):
    check(way)


def test_a_pool_holds_the_longest_subject(device):
    check("step", device)


def test_what_would_read_wrong_rows_is_refused():
    layer = layer_for(SPELLINGS)
    for change in torch.Tensor.float, lambda each: each.float().long():
        with pytest.raises(ValueError, match="cast or averaged"):
            layer.load_state_dict({key: change(each) for key, each in layer.state_dict().items()})
    with pytest.raises(ValueError, match="no size to choose"):
        size_table(layer, torch.ones(1, 3, dtype=torch.int64))
    with pytest.raises(ValueError, match="subjects must each have"):
        EngramConfig.from_dict(layer.config.to_dict() | {"subjects": [{"name": 3, "facts": [], "aliases": []}]})
