"""`engram size`: how large a table a text file needs."""

import argparse
import codecs
import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from engram.commands.configuration import DTYPES
from engram.config import EngramConfig
from engram.sizing import NgramCounter
from engram.vocabulary import compress_vocabulary

_BLOCK_BYTES = 1 << 18
_SETTINGS = "max_ngram", "heads_per_ngram", "head_dim"


def add_options(parser: argparse.ArgumentParser) -> None:
    default = "default: %(default)s"
    parser.add_argument("text", type=Path, help="any file; in UTF-8 for a tokenizer")
    parser.add_argument("--tokenizer", help="a tokenizer.json, its folder or a Hub id (default: a token is a byte)")
    parser.add_argument("--compress-vocabulary", action="store_true", help="count for a layer with a token_map")
    parser.add_argument("--hidden-size", type=int, default=1024, metavar="D", help=f"for the config only ({default})")
    for name in _SETTINGS:
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=int, default=getattr(EngramConfig, name), metavar="N", help=default)
    parser.add_argument("--rows-per-head", type=int, nargs="+", default=[], metavar="N", help="more sizes to show")
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help=f"of the table ({default})")


def run(args: argparse.Namespace) -> None:
    if args.compress_vocabulary and args.tokenizer is None:
        raise ValueError("--compress-vocabulary needs --tokenizer")
    with args.text.open("rb") as file:
        tokenizer = None if args.tokenizer is None else _load_tokenizer(args.tokenizer)
        vocab_size = 256 if tokenizer is None else max(tokenizer.get_vocab().values()) + 1
        config = EngramConfig(args.hidden_size, vocab_size, **{name: getattr(args, name) for name in _SETTINGS})
        for rows in args.rows_per_head:  # refused now, and not after the whole file
            dataclasses.replace(config, rows_per_head=rows)
        counter = NgramCounter(config, compress_vocabulary(tokenizer) if args.compress_vocabulary else None)
        with tqdm.wrapattr(file, "read", total=args.text.stat().st_size or None, desc=args.text.name) as watched:
            blocks = iter(lambda: watched.read(_BLOCK_BYTES), b"")
            for ids in map(_as_ids, blocks) if tokenizer is None else _tokenized(blocks, tokenizer):
                counter.add(ids[None])
    print(counter.report(getattr(torch, args.dtype), args.rows_per_head))
    if args.compress_vocabulary:
        print("Build the layer with token_map=compress_vocabulary(tokenizer).")


def _as_ids(block: bytes) -> Tensor:
    return torch.frombuffer(bytearray(block), dtype=torch.uint8)


def _tokenized(blocks: Iterable[bytes], tokenizer: Any) -> Iterator[Tensor]:
    for text in _whole_words(codecs.iterdecode(blocks, "utf-8-sig")):
        yield torch.tensor(tokenizer.encode(text, add_special_tokens=False).ids, dtype=torch.int64)


def _whole_words(texts: Iterable[str]) -> Iterator[str]:
    """The same text, cut in front of spaces, where tokenizers cut it too. A block that has none is left as it is."""
    rest = ""
    try:
        for text in texts:
            start, space, word = text.rpartition(" ")
            yield rest + (start if space else word)
            rest = space + word if space else ""
    except UnicodeDecodeError as error:
        raise ValueError(f"text must be UTF-8 for a tokenizer, but has an {error.reason}") from None
    yield rest


def _load_tokenizer(name: str) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise ValueError("--tokenizer needs tokenizers: pip install tokenizers") from None
    path = Path(name) / "tokenizer.json" if Path(name).is_dir() else Path(name)
    try:
        is_local = path.suffix == ".json" or path.exists()
        tokenizer = Tokenizer.from_file(str(path)) if is_local else Tokenizer.from_pretrained(name)
    except Exception as error:  # tokenizers raises nothing narrower
        raise ValueError(f"--tokenizer must be a tokenizer.json, its folder or a Hub id, but {name}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
