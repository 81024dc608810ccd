"""Outputs and gradients against the fp64 oracle and against transformers' Qwen layer."""

import pytest
import torch
from transformers import DynamicCache
from transformers.models.qwen4_exp.configuration_qwen4_exp import Qwen4ExpTextConfig
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextPLELayer

from engram.checkpoint import load_layer
from engram.functional.embedding import lookup
from tests.modules.layer_oracle import oracle_layer
from tests.modules.small_layers import (
    FAMILIES,
    PAD,
    STREAMS,
    VOCAB,
    WIDTH,
    assert_near,
    empty_layer,
    gradients,
    random_inputs,
    random_layer,
)


def ours_and_oracle(layer, hidden, ids, options):
    weights = {name: parameter.detach().double().requires_grad_() for name, parameter in layer.named_parameters()}
    expected = gradients(lambda x: oracle_layer(layer, weights, x, ids, **options), hidden.double(), weights)
    return gradients(lambda x: layer(x, ids, **options), hidden, layer.named_parameters()), expected


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("residual", [True, False])
@pytest.mark.parametrize(
    ("masked", "packed", "sparse"), [(False, False, False), (True, False, True), (True, True, False)]
)
def test_output_and_gradients_equal_the_oracle(family, residual, masked, packed, sparse):
    layer = random_layer(family, residual=residual, sparse=sparse, dtype=torch.float64)
    assert_near(*ours_and_oracle(layer, *random_inputs(dtype=torch.float64, masked=masked, packed=packed)), 1e-12)
    assert layer.table.weight.grad.is_sparse == sparse


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_frequent_rows_gradient_is_summed_in_fp32(dtype):
    weight = torch.zeros(3, 4, dtype=dtype, requires_grad=True)
    lookup(weight, torch.ones(2, 2048, dtype=torch.int64), sparse=False).sum().backward()
    assert weight.grad[:, 0].tolist() == [0, 4096, 0]


def qwen_pair():
    """transformers' layer with random weights, ours loaded from it, and transformers' config."""
    config = Qwen4ExpTextConfig(
        vocab_size=VOCAB,
        hidden_size=WIDTH,
        hc_count=STREAMS,
        num_hidden_layers=4,
        layer_types=["full_attention", "linear_attention"] * 2,
        ple_layer_ids=[2, 4],
        ple_embed_dim=32,
        heads_per_ngram=2,
        ngram_vocab_size_base=30,
        eos_token_id=PAD,
    )
    theirs = Qwen4ExpTextPLELayer(config, layer_idx=3, ple_layer_index=1)
    generator = torch.Generator().manual_seed(0)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.5, generator=generator)
    ours = empty_layer("qwen", residual=False)
    assert torch.equal(ours.hasher.multipliers, theirs.ple_embedding.layer_multipliers)
    load_layer(ours, theirs.state_dict(), "qwen")
    return theirs, ours, config


def transformers_gradients(theirs, hidden, ids, token_mask=None):
    """Under our parameter names."""
    if token_mask is not None:
        ids = ids.masked_fill(~token_mask, PAD)  # transformers' model does this before it calls the layer

    def run(x):
        return theirs(x.flatten(2), ids, None, conv_mask=token_mask).view_as(x)

    results = gradients(run, hidden, theirs.named_parameters())
    holder = empty_layer("qwen")
    load_layer(holder, theirs.state_dict() | {name: results.pop(name) for name, _ in theirs.named_parameters()}, "qwen")
    return results | dict(holder.named_parameters())


@pytest.mark.parametrize("masked", [False, True])
def test_output_and_gradients_equal_transformers(masked):
    theirs, ours, _ = qwen_pair()
    hidden, ids, options = random_inputs(masked=masked)
    actual = gradients(lambda x: ours(x, ids, **options), hidden, ours.named_parameters())
    assert_near(actual, transformers_gradients(theirs, hidden, ids, **options), 1e-5)


def test_in_bf16_nothing_is_less_accurate_than_in_transformers():
    theirs, ours, _ = qwen_pair()
    hidden, ids, options = random_inputs(dtype=torch.bfloat16, masked=True)
    actual, exact = ours_and_oracle(ours.bfloat16(), hidden, ids, options)
    peer = transformers_gradients(theirs.bfloat16(), hidden, ids, **options)
    for name, wanted in exact.items():
        assert actual[name].dtype == torch.bfloat16
        assert (actual[name] - wanted).norm() <= (peer[name] - wanted).norm(), name


def test_packed_rows_equal_transformers():
    theirs, ours, _ = qwen_pair()
    _, ids, options = random_inputs(packed=True)
    assert torch.equal(ours.table(ours.hash(ids, **options)).flatten(2), theirs.ple_embedding(ids, None, **options))


@torch.no_grad()
def test_decoding_equals_transformers():
    theirs, ours, config = qwen_pair()
    hidden, ids, _ = random_inputs()
    cache, state = DynamicCache(config=config), ours.new_state(len(ids))
    sizes = [11] + [1] * 10
    for x, tokens in zip(hidden.flatten(2).split(sizes, 1), ids.split(sizes, 1), strict=True):
        torch.testing.assert_close(ours(x, tokens, state=state), theirs(x, tokens, cache))
