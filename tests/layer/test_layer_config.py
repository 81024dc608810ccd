import dataclasses
import json
from pathlib import Path

import pytest

from engram import EngramConfig

FIXTURES = Path(__file__).parents[1] / "fixtures"

BAD_VALUES = [
    ("hidden_size", 0),
    ("hidden_size", 65_537),
    ("hidden_size", "64"),
    ("vocab_size", 1.5),
    ("hc_mult", 17),
    ("hc_mult", True),
    ("layer_ids", []),
    ("layer_ids", [1, 1]),
    ("layer_ids", [-1]),
    ("layer_ids", 1),
    ("layer_ids", "12"),
    ("max_ngram", 1),
    ("max_ngram", 9),
    ("heads_per_ngram", 0),
    ("head_dim", None),
    ("rows_per_head", -5),
    ("rows_multiple", 0),
    ("sparse", "false"),
    ("multiplier_rule", "md5"),
    ("seed", -1),
    ("pad_token_id", 100),
    ("pad_token_id", None),
    ("cut_at_pad", 1),
    ("eps", -1e-6),
    ("eps", float("nan")),
    ("eps", "1e-6"),
    ("clamp_value", 0),
    ("conv_kernel_size", 9),
    ("conv_eps", 0.0),
]


@pytest.mark.parametrize(("key", "value"), BAD_VALUES)
def test_a_bad_value_is_refused_by_key(key, value):
    settings = {"hidden_size": 64, "vocab_size": 100, key: value}
    with pytest.raises((TypeError, ValueError), match=f"^{key} must"):
        EngramConfig(**settings)
    with pytest.raises(ValueError, match=f"^{key} must"):
        EngramConfig.from_json(json.dumps(settings))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"hidden_size": 8, "vocab_size": 9, "hiden": 1}', "unknown keys.*'hiden'"),
        ('{"hidden_size": 8}', "missing keys.*'vocab_size'"),
        ('{"hidden_size": 8, "vocab_size": 9, "seed": 1, "seed": 2}', "repeated keys.*'seed'"),
        ('{"hidden_size": 8, "vocab_size": 9, "format_version": 2}', "format_version is 2"),
        ('{"hidden_size": 8, "vocab_size": 9, "format_version": "1"}', "format_version must be an int"),
        ('{"hidden_size": 8, "voc', "not valid JSON"),
        ("[8, 9]", "must be an object"),
    ],
)
def test_bad_json_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        EngramConfig.from_json(text)


@pytest.mark.parametrize("config", [EngramConfig.paper(), EngramConfig.deepseek_v41(), EngramConfig.qwen(sparse=True)])
def test_json_round_trips_in_the_encodings_that_editors_save(config):
    text = config.to_json()
    for saved in (text, "\ufeff" + text, text.encode("utf-8-sig"), text.encode("utf-16")):
        assert EngramConfig.from_json(saved) == config


def test_the_first_saved_format_still_opens():
    config = EngramConfig.from_json((FIXTURES / "config_v1.json").read_bytes())
    assert (config.hidden_size, config.layer_ids, config.bias, config.conv_eps) == (24, (1, 3), True, 1e-5)


def test_a_config_is_a_frozen_value():
    config = EngramConfig(8, 9, layer_ids=[1, 2])
    assert {config} == {EngramConfig(8, 9, layer_ids=(1, 2))}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.seed = 1


def test_qwen_heads_are_together_as_wide_as_the_model():
    assert EngramConfig.qwen(hidden_size=2560).head_dim == 160
    assert EngramConfig.qwen(hidden_size=2560, head_dim=7).head_dim == 7
