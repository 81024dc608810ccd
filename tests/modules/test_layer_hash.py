import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engram import Engram, EngramConfig
from engram.functional.checked_tokens import checked_tokens
from engram.modules import hash_constants
from tests.modules.layer_oracle import oracle_rows
from tests.modules.small_layers import FAMILIES, VOCAB, empty_layer, random_inputs, small_config


def published_hasher(config, layer_id, mapped_size=None):
    """The table stays on meta; only the hash gets values."""
    token_map = None if mapped_size is None else torch.arange(config.vocab_size) % mapped_size
    layer = Engram(config, layer_id, token_map=token_map, device="meta")
    return layer.hasher.to_empty(device="cpu"), len(layer.table.weight)


def test_deepseek_v41_has_the_published_rows_and_multipliers():
    hasher, rows = published_hasher(EngramConfig.deepseek_v41(), 1, 99_092)
    assert rows == 384_006_168
    assert hasher.multipliers.tolist() == [76632096046245, 4839876093313, 35959672319349, 73987337458391]
    assert published_hasher(EngramConfig.deepseek_v41(), 14, 99_092)[1] == 384_016_682


def test_qwen_has_the_published_multipliers_and_a_padded_table():
    hasher, rows = published_hasher(EngramConfig.qwen(layer_ids=(5,)), 5)
    assert hasher.multipliers.tolist() == [23703573157769, 20109073645365, 8052911324071]
    assert rows % 128 == 0 and 0 <= rows - hasher.primes.sum() < 128


def test_primes_start_at_rows_per_head_and_are_used_once():
    config = small_config("paper", rows_per_head=29)
    assert [Engram(config, i).hasher.primes.tolist() for i in (1, 3)] == [[29, 31, 37, 41], [43, 47, 53, 59]]


@pytest.mark.parametrize("start", [1, 2, 4, 65_536, 16_000_000, 2**36])
def test_primes_are_the_successive_ones_also_across_the_sieves_blocks(start):
    assert hash_constants.primes_from(start, 1) == [sympy.nextprime(start - 1)]
    primes = hash_constants.primes_from(start, 7000)
    assert primes == [n for n in range(start, primes[-1] + 1) if sympy.isprime(n)]
    assert hash_constants.primes_from(start, 5, skip=6990) == primes[6990:6995]


def test_forty_layers_share_one_sieve():
    hash_constants._sieved_block.cache_clear()
    config = EngramConfig.deepseek_v41(layer_ids=range(40))
    for layer_id in config.layer_ids:
        Engram(config, layer_id, device="meta")
    assert hash_constants._sieved_block.cache_info().misses == 1


@settings(max_examples=60)
@given(
    st.sampled_from(FAMILIES), st.integers(2, 8), st.integers(0, 12), st.booleans(), st.booleans(), st.integers(0, 99)
)
def test_rows_equal_the_oracle(family, max_ngram, length, masked, packed, seed):
    layer = empty_layer(family, max_ngram=max_ngram)
    _, ids, options = random_inputs(2, length, seed=seed, masked=masked, packed=packed)
    rows = layer.hash(ids, **options)
    assert rows.dtype == torch.int64
    assert torch.equal(rows, oracle_rows(layer, ids, **options))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint16, torch.int32])
def test_any_integer_dtype_and_strides_give_the_same_rows(dtype):
    layer = empty_layer("paper")
    _, ids, options = random_inputs(masked=True, packed=True)
    narrow = {name: tensor.to(dtype) for name, tensor in options.items()}
    assert torch.equal(layer.hash(ids.T.contiguous().T.to(dtype), **narrow), layer.hash(ids, **options))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("bad", [-100, -1, VOCAB, 2**62])
def test_an_id_outside_the_vocabulary_is_an_error_unless_masked(family, bad):
    layer = empty_layer(family)
    _, ids, _ = random_inputs()
    mask = torch.ones_like(ids, dtype=torch.bool)
    spoiled = ids.clone()
    spoiled[1, 4] = bad
    for token_mask in (None, mask):
        with pytest.raises(ValueError, match=rf"outside the vocabulary \(0 to 49\).*: {bad} at \[1, 4\]"):
            layer.hash(spoiled, token_mask=token_mask)
    mask[1, 4] = False
    assert torch.equal(layer.hash(spoiled, token_mask=mask), layer.hash(ids, token_mask=mask))


def test_off_the_cpu_the_id_check_reads_no_value():
    # A meta tensor has no values, so any sync would raise.
    with torch.profiler.profile() as profile:
        checked_tokens(torch.zeros(2, 3, dtype=torch.int64, device="meta"), None, VOCAB)
    assert "aten::_assert_async" in {event.name for event in profile.events()}
    layer = empty_layer("qwen", device="meta")
    ids = torch.zeros(2, 3, dtype=torch.int64, device="meta")
    assert layer.hash(ids, token_mask=ids, seq_idx=ids, state=layer.new_state(2)).shape == (2, 3, 4)


def test_the_id_check_is_a_well_formed_op():
    _, ids, options = random_inputs(masked=True)
    torch.library.opcheck(torch.ops.engram.checked_tokens.default, (ids.T, options["token_mask"].T, VOCAB))


@pytest.mark.parametrize(
    ("token_map", "message"),
    [
        (torch.arange(VOCAB - 1), r"shape \[50\].*got \[49\]"),
        (range(10**12), r"shape \[50\].*got \[1000000000000\]"),
        (torch.arange(VOCAB) - 1, "got -1 to 48"),
        (torch.arange(VOCAB) + 1, "got 1 to 50"),
        (torch.rand(VOCAB), "integers"),
        (torch.arange(VOCAB, device="meta"), "meta"),
    ],
)
def test_a_bad_token_map_is_refused(token_map, message):
    with pytest.raises((TypeError, ValueError), match=f"token_map.*{message}"):
        Engram(small_config("paper"), 1, token_map=token_map)
