"""`EngramConfig`: everything that tells one family of Engram layers from another. Its JSON is a saved format."""

import dataclasses
import json
import math
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

from engram import validation

FORMAT_VERSION = 1
LONGEST_SUBJECT = 64  # in tokens

_INTEGER_RANGES = {
    "hidden_size": (1, validation.MAX_HIDDEN_SIZE),
    "vocab_size": (1, 2**31),
    "hc_mult": (1, validation.MAX_HC_MULT),
    "max_ngram": (2, validation.MAX_DILATION),
    "heads_per_ngram": (1, 1024),
    "head_dim": (1, 65_536),
    "rows_per_head": (1, 2**36),
    "rows_multiple": (1, 2**36),
    "seed": (0, 2**64 - 1),
    "conv_kernel_size": (0, validation.MAX_KERNEL_SIZE),
}
_WHOLE = {*_INTEGER_RANGES, "pad_token_id", "min_heads", "layer_ids", "format_version", "nodes"}
_FLAGS = ("sparse", "cut_at_pad", "bias", "zero_centered", "zero_init")
_REALS = ("eps", "clamp_value", "conv_eps")
_MOST_TABLE_VALUES = 2**48  # a petabyte in fp32
_MOST_PRIMES = 2**20  # one for each head of each layer


@dataclasses.dataclass(frozen=True)
class EngramConfig:
    """The settings shared by a model's Engram layers. `paper`, `deepseek_v41` and `qwen` give the published ones."""

    hidden_size: int  # D
    vocab_size: int  # the tokenizer's, before any vocabulary map
    hc_mult: int = 1  # H, the number of residual streams
    layer_ids: tuple[int, ...] = (1,)  # counted from 0; each layer gets its own primes and multipliers
    max_ngram: int = 3  # orders 2 to `max_ngram` are hashed
    heads_per_ngram: int = 8
    head_dim: int = 64
    rows_per_head: int = 65536  # at least; each head has a prime number of rows
    rows_multiple: int = 1  # the table is padded to a multiple of this
    sparse: bool = False  # whether the table's gradient is sparse
    multiplier_rule: Literal["numpy", "splitmix"] = "numpy"
    seed: int = 0  # of the multipliers
    pad_token_id: int = 0  # stands in for tokens before the start or behind a cut
    cut_at_pad: bool = False  # whether an earlier pad token cuts the n-gram context
    bias: bool = False  # of the key and value projection
    zero_centered: bool = False  # norm weights start at zero and act as 1 + weight
    eps: float = 1e-6
    clamp_value: float = 1e-6
    conv_kernel_size: int = 4  # 0: no short convolution
    conv_eps: float = 1e-6
    zero_init: bool = True  # the value projection starts at zero, so a new layer is the identity
    min_heads: int = 0  # an n-gram reads zeros unless this many of its heads find a row that is not zero

    _ranges: ClassVar = _INTEGER_RANGES

    def __post_init__(self) -> None:
        for key, (low, high) in self._ranges.items():
            validation.check_count(key, getattr(self, key), high, least=low)
        validation.check_count("pad_token_id", self.pad_token_id, self.vocab_size - 1, least=0)
        validation.check_count("min_heads", self.min_heads, self.heads_per_ngram, least=0)
        if self.min_heads and self.conv_kernel_size:  # an engine may rebuild its history from the bare weights
            raise ValueError(f"conv_kernel_size must be 0 with min_heads, but got {self.conv_kernel_size}")
        validation.check_flags(**{key: getattr(self, key) for key in _FLAGS})
        _check_real("eps", self.eps, may_be_zero=True)
        _check_real("clamp_value", self.clamp_value, may_be_zero=False)
        # A masked token reaches the convolution's norm as zeros.
        _check_real("conv_eps", self.conv_eps, may_be_zero=False)
        if self.multiplier_rule not in ("numpy", "splitmix"):
            raise ValueError(f"multiplier_rule must be 'numpy' or 'splitmix', but got {self.multiplier_rule!r}")
        object.__setattr__(self, "layer_ids", _checked_layer_ids(self.layer_ids, _MOST_PRIMES // self.heads))
        if self.rows_per_head * self.heads * self.head_dim > _MOST_TABLE_VALUES:
            raise ValueError(
                f"rows_per_head must leave the table at most {_MOST_TABLE_VALUES:.1e} values, but got "
                f"{self.rows_per_head} rows for each of {self.heads} heads of width {self.head_dim}"
            )

    @property
    def heads(self) -> int:
        """The number of table rows that one token reads."""
        return (self.max_ngram - 1) * self.heads_per_ngram

    @classmethod
    def paper(cls, **overrides: Any) -> "EngramConfig":
        """The demo that comes with the Engram paper. Its layers take a vocabulary map."""
        settings: dict[str, Any] = {
            "hidden_size": 1024,
            "vocab_size": 129_280,
            "hc_mult": 4,
            "layer_ids": (1, 15),
            "rows_per_head": 646_400,
            "pad_token_id": 2,
            "bias": True,
            "eps": 1.1920929e-07,
            "conv_eps": 1e-5,
            "zero_init": False,
        }
        return cls(**(settings | overrides))

    @classmethod
    def deepseek_v41(cls, **overrides: Any) -> "EngramConfig":
        """DeepSeek-V4.1. Its layers take a vocabulary map."""
        settings: dict[str, Any] = {
            "hidden_size": 5120,
            "vocab_size": 129_280,
            "hc_mult": 4,
            "layer_ids": (1, 14),
            "max_ngram": 4,
            "head_dim": 256,
            "rows_per_head": 16_000_000,
            "pad_token_id": 2,
            "eps": 1e-20,
            "conv_kernel_size": 0,
            "zero_init": False,
        }
        return cls(**(settings | overrides))

    @classmethod
    def qwen(cls, **overrides: Any) -> "EngramConfig":
        """Qwen's PLE, at the defaults of transformers' `qwen4_exp`. `pad_token_id` is the model's EOS id.

        The released Qwen3.8-Flash-Next is reported to have `hidden_size=2560`, which gives 320,001,536 rows of 160.
        """
        settings: dict[str, Any] = {
            "hidden_size": 2048,
            "vocab_size": 248_320,
            "hc_mult": 4,
            "head_dim": 128,
            "rows_per_head": 20_000_000,
            "rows_multiple": 128,
            "multiplier_rule": "splitmix",
            "seed": 1234,
            "pad_token_id": 248_044,
            "cut_at_pad": True,
            "zero_centered": True,
            "zero_init": False,
        }
        config = cls(**(settings | overrides))
        if "head_dim" in overrides:
            return config
        # Qwen's heads together are as wide as the model.
        return dataclasses.replace(config, head_dim=max(1, config.hidden_size // config.heads))

    def to_dict(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        saved = {"format_version": FORMAT_VERSION, **fields, "layer_ids": list(self.layer_ids)}
        if not self.min_heads:  # a release that doesn't know the key refuses it
            del saved["min_heads"]
        return saved

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "EngramConfig":
        """Keys that are left out take their defaults. Any fault is a `ValueError` that names the key."""
        if not isinstance(saved, Mapping):
            raise ValueError(f"an Engram config must be an object of keys and values, but got {type(saved).__name__}")
        if "config" in saved and "hidden_size" not in saved:  # the engram.json of a folder from `save_engram`
            return cls.from_dict(saved["config"])
        if "subjects" in saved and cls is EngramConfig:
            return SubjectsConfig.from_dict(saved)
        settings = {key: _with_whole_numbers(value) if key in _WHOLE else value for key, value in saved.items()}
        version = settings.pop("format_version", FORMAT_VERSION)
        if not _is_integer(version):
            raise ValueError(f"format_version must be an int, but got {version!r}")
        if not 1 <= version <= FORMAT_VERSION:
            raise ValueError(
                f"format_version is {version!r}, but this release of engram-gate reads versions up to {FORMAT_VERSION}"
            )
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [key for key in settings if key not in known]:
            raise ValueError(f"unknown keys in the Engram config: {unknown}. Known keys: {', '.join(known)}")
        if missing := [key for key in ("hidden_size", "vocab_size") if key not in settings]:
            raise ValueError(f"missing keys in the Engram config: {missing}")
        if "format_version" in saved:
            settings |= {key: _within_fp32(key, settings[key]) for key in _REALS if key in settings}
        try:
            return cls(**settings)
        except TypeError as error:
            raise ValueError(str(error)) from None

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> "EngramConfig":
        """Read JSON text, from `to_json`, or the `engram.json` of a folder from `save_engram`."""
        if isinstance(text, str):
            text = text.removeprefix("\ufeff")
        try:
            return cls.from_dict(json.loads(text, object_pairs_hook=_without_repeated_keys))
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ValueError(f"the Engram config is not valid JSON: {error}") from None


class Subject(NamedTuple):
    name: str
    facts: tuple[tuple[str, str], ...]  # prompts and their answers
    aliases: tuple[str, ...]
    unread: int = 0  # of its last tokens. Release 3 read subjects that end alike before their end.


@dataclasses.dataclass(frozen=True)
class SubjectsConfig(EngramConfig):
    """A memory from `engram.hf.teach`, which matches whole subjects in place of a hash. Subject `i` has row `i + 1`."""

    subjects: tuple[Subject, ...] = dataclasses.field(default=(), repr=False)
    nodes: int = 1  # of the tree that holds their spellings

    _ranges: ClassVar = _INTEGER_RANGES | {
        "max_ngram": (2, LONGEST_SUBJECT),
        "conv_kernel_size": (0, 0),
        "min_heads": (0, 0),
        "nodes": (1, 2**31),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "subjects", tuple(map(_checked_subject, self.subjects)))

    @property
    def heads(self) -> int:
        return 1

    def to_dict(self) -> dict[str, Any]:
        subjects = [
            {"name": name, "facts": list(map(list, facts)), "aliases": list(aliases)}
            | ({"unread": unread} if unread else {})
            for name, facts, aliases, unread in self.subjects
        ]
        return super().to_dict() | {"subjects": subjects}


def _checked_subject(given: Any) -> Subject:
    name, facts, aliases, unread = Subject(**given) if isinstance(given, Mapping) else Subject(*given)
    pairs: Any = tuple(tuple(fact) for fact in facts)
    validation.check_count("unread", unread, 2**31, least=0)
    subject = Subject(name, pairs, tuple(aliases), unread)
    texts = name, *subject.aliases, *(text for fact in subject.facts for text in fact)
    if not all(isinstance(text, str) for text in texts) or any(len(fact) != 2 for fact in subject.facts):
        raise TypeError(f"subjects must each have a name, facts of two strings, and aliases, but got {given!r}")
    return subject


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _with_whole_numbers(value: Any) -> Any:
    """JSON has one kind of number: 64.0 and 1e6 are whole. From 2**53 on, a float may not be the one that was typed."""
    if isinstance(value, list):
        return [_with_whole_numbers(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _within_fp32(key: str, value: Any) -> Any:
    """Earlier releases saved any finite number, and such a config must still open."""
    if not (_is_real(value) and 0 < value < math.inf):
        return value
    nearest = min(max(value, validation.FP32_LEAST), validation.FP32_MOST)
    if nearest != value:
        warnings.warn(f"the saved {key}, {value}, doesn't fit in fp32, so {nearest:.2e} takes its place", stacklevel=2)
    return nearest


def _is_real(value: Any) -> bool:
    return isinstance(value, float) or _is_integer(value)


def _check_real(key: str, value: Any, *, may_be_zero: bool) -> None:
    if not _is_real(value):
        raise TypeError(f"{key} must be a number, but got {value!r}")
    if not 0 <= value < math.inf or (value == 0 and not may_be_zero):
        raise ValueError(f"{key} must be finite and {'at least' if may_be_zero else 'above'} 0, but got {value}")
    validation.check_fit_fp32(**{key: value})


def _checked_layer_ids(layer_ids: Any, most: int) -> tuple[int, ...]:
    if isinstance(layer_ids, (tuple, list, range)) and layer_ids[most:]:
        raise ValueError(f"layer_ids must name at most {most} layers with this many heads, but got more")
    if not isinstance(layer_ids, (tuple, list, range)) or not all(map(_is_integer, layer_ids)):
        raise TypeError(f"layer_ids must be a tuple or list of ints, but got {layer_ids!r}")
    if not layer_ids or min(layer_ids) < 0 or len(set(layer_ids)) < len(layer_ids):
        raise ValueError(f"layer_ids must be one or more different ids, counted from 0, but got {layer_ids!r}")
    return tuple(layer_ids)


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    counts = Counter(key for key, _ in pairs)
    if repeated := sorted(key for key, count in counts.items() if count > 1):
        raise ValueError(f"repeated keys in the Engram config: {repeated}")
    return dict(pairs)
