"""From text to the tokens that the model reads."""

import itertools
import math
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from engram.config import Subject

Tokens = tuple[int, ...]

_SPACE, _NEW_LINE = "a ", "a\n"  # what a word is put after, to be tokenised as it is there
_FOLLOWING = "?.,!:"


class Lesson(NamedTuple):
    prompt: Tokens
    answer: Tokens

    @property
    def read(self) -> Tokens:
        return self.prompt + self.answer[:-1]


def common_start(texts: Sequence[Tokens]) -> Tokens:
    return tuple(each[0] for each in itertools.takewhile(lambda each: len(set(each)) == 1, zip(*texts, strict=False)))


class Encoder:
    def __init__(self, tokenizer: Any, config: Any) -> None:
        if not hasattr(tokenizer, "encode") or not hasattr(tokenizer, "chat_template"):
            raise TypeError(f"tokenizer must be a transformers tokenizer, but got {type(tokenizer).__name__}")
        self.tokenizer, self.is_chat = tokenizer, bool(tokenizer.chat_template)
        self.context = getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf
        self._starts = {each: self._encode(each) for each in (_SPACE, _NEW_LINE)}

    def prompt(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(self._asking(text), add_special_tokens=not self.is_chat, verbose=False))

    def lesson(self, prompt: str, answer: str) -> Lesson:
        """A chat's answer includes the end of its turn."""
        asking = self._asking(prompt)
        if self.is_chat:
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
            whole = self.tokenizer.apply_chat_template(turns, tokenize=False).rstrip()
            answer = whole[len(asking) :] if whole.startswith(asking) else whole[whole.rfind(answer) :]
        elif not prompt[-1].isspace():
            answer = f" {answer}"
        start, both = self._encode(asking), self._encode(asking + answer)
        return Lesson(self.prompt(prompt), both[len(start) :] if both[: len(start)] == start else self._encode(answer))

    def forms(self, name: str) -> list[Tokens]:
        """The tokens of `name` after a space, and at a line's start."""
        return [self._after(each, name) for each in (_SPACE, _NEW_LINE)]

    def spellings(self, name: str) -> set[Tokens]:
        """Its `forms`, also where its last mark makes one token with the next, as in ")?" and "+."."""
        forms = self.forms(name)
        if name[-1].isalnum():
            return set(forms)
        merged = {
            (form, longer)
            for mark in _FOLLOWING
            for form, longer in zip(forms, self.forms(name + mark), strict=True)
            if longer[: len(form)] != form
        }
        # A closing bracket adds nothing to a name, but "C" is not "C++".
        is_bracket = unicodedata.category(name[-1]) == "Pe" and self.tokenizer.decode(forms[0][-1]) == name[-1]
        if merged and is_bracket and min(map(len, forms)) > 2:
            return {each[:-1] for each in forms}
        return {*forms, *(self._covering(longer, name) for _, longer in merged)}

    def spellings_of(self, subject: Subject) -> set[Tokens]:
        """Of its name. One from release 3 has no facts, and answers only if it is read at the token where it was."""
        if subject.facts:
            return self.spellings(subject.name)
        return {each[: len(each) - subject.unread] for each in self.forms(subject.name)}

    def spelling_in(self, text: str, name: str, known: set[Tokens]) -> set[Tokens]:
        """The tokens that hold `name` in `text`, if none of `known` is there. In Chinese, neighbours often merge."""
        tokens = self._after(_NEW_LINE, text)
        if name not in text or any(tokens[i : i + len(each)] == each for each in known for i in range(len(tokens))):
            return set()
        return {self._covering(tokens, name)}

    def is_one_token(self, name: str) -> bool:
        return any(len([each for each in form if self.tokenizer.decode(each) != " "]) == 1 for form in self.forms(name))

    def _covering(self, tokens: Tokens, name: str) -> Tokens:
        while name in self.tokenizer.decode(tokens[:-1]):
            tokens = tokens[:-1]
        while name in self.tokenizer.decode(tokens[1:]):
            tokens = tokens[1:]
        return tokens

    def _asking(self, text: str) -> str:
        if not self.is_chat:
            return text
        turns = [{"role": "user", "content": text}]
        return self.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)

    def _after(self, before: str, text: str) -> Tokens:
        whole = self._encode(before + text)
        return whole[len(common_start([self._starts[before], whole])) :]

    def _encode(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
