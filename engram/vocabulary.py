"""The vocabulary map, which gives tokens that differ only in case, accents or spacing the same n-grams."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

__all__ = ["compress_vocabulary"]


def compress_vocabulary(tokenizer: Any) -> Tensor:
    """The `token_map` of an `Engram` layer: int64 `[len(tokenizer)]`, with new ids numbered by first appearance.

    `tokenizer` is a transformers tokenizer or a `tokenizers.Tokenizer`.
    """
    normalize = _normalizer()
    # The wrapper's `decode` may tidy the spaces around punctuation, which would merge other tokens.
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if hasattr(backend, "id_to_token"):
        size, raw_token = backend.get_vocab_size(), backend.id_to_token
    elif hasattr(backend, "convert_ids_to_tokens"):
        size, raw_token = len(backend), backend.convert_ids_to_tokens
    else:
        raise TypeError(
            f"tokenizer must be a transformers tokenizer or a tokenizers.Tokenizer, but got {type(tokenizer).__name__}"
        )

    new_ids: dict[str, int] = {}
    token_map = []
    for token_id in range(size):
        text = backend.decode([token_id], skip_special_tokens=False)
        # All fragments of a UTF-8 character decode to U+FFFD, but they are different tokens.
        key = raw_token(token_id) if "\ufffd" in text else normalize(text) or text
        token_map.append(new_ids.setdefault(key, len(new_ids)))
    return torch.tensor(token_map, dtype=torch.int64, device="cpu")


def _normalizer() -> Callable[[str], str]:
    try:
        from tokenizers import Regex, normalizers
    except ImportError as error:
        raise ImportError("compress_vocabulary needs tokenizers: pip install tokenizers") from error

    steps = [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    fold = normalizers.Sequence([*steps, normalizers.Replace(Regex("[ \t\r\n]+"), " ")])
    strip = normalizers.Strip()

    def normalize(text: str) -> str:
        folded = fold.normalize_str(text)
        return folded if folded == " " else strip.normalize_str(folded)

    return normalize
