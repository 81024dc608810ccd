"""All of a memory's subjects, and which tokens read which. That depends only on the subjects, not on their order."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from engram.config import LONGEST_SUBJECT, Subject, SubjectsConfig
from engram.hf.teaching.text import Encoder, Tokens
from engram.kernels.lookup.contract import NO_TOKEN
from engram.modules.subjects import SubjectMatcher, tree_of

_TEXTS_AT_ONCE = 256


def read_subjects(facts: Any, aliases: Any) -> tuple[dict[str, Subject], list[str]]:
    """The subjects of `teach`'s arguments, and what is wrong with their text."""
    if not isinstance(facts, Iterable):
        raise TypeError(f"facts must be a list of (subject, prompt, answer), but got {type(facts).__name__}")
    facts, aliases = list(facts), {} if aliases is None else aliases
    if unfit := [fact for fact in facts if not (are_strings(fact) and len(fact) == 3)]:
        raise TypeError(f"facts must each be three strings, (subject, prompt, answer), but got {unfit}")
    if not (isinstance(aliases, Mapping) and are_strings(list(aliases)) and all(map(are_strings, aliases.values()))):
        raise TypeError(f"aliases must map each subject to a list of strings, but got {aliases!r}")
    if not facts:
        raise ValueError("facts must hold at least one (subject, prompt, answer), but got none")
    others = {name.strip(): tuple(dict.fromkeys(each.strip() for each in own)) for name, own in aliases.items()}
    found: dict[str, dict[tuple[str, str], None]] = {}
    problems = [f"the aliases of {name!r} must not be blank" for name, own in others.items() if not all(own)]
    for fact in facts:
        name, prompt, answer = fact[0].strip(), fact[1], fact[2].strip()
        if name and prompt and answer:
            found.setdefault(name, {})[prompt, answer] = None
        else:
            problems.append(f"a fact must have a subject, a prompt and an answer, but got {fact!r}")
    problems += [f"aliases must be of subjects in facts, but got {name!r}" for name in others if name not in found]
    kept = {name: tuple(each for each in others.get(name, ()) if each) for name in found}
    return {name: Subject(name, tuple(own), kept[name]) for name, own in found.items()}, problems


def are_strings(values: Any) -> bool:
    return isinstance(values, (tuple, list)) and all(isinstance(each, str) for each in values)


class Syllabus:
    def __init__(self, subjects: Iterable[Subject], encoder: Encoder, config: SubjectsConfig) -> None:
        """`config` gives the sizes. Whatever can't be matched is left out, and named in `problems`."""
        self.subjects, self.encoder, self.problems = tuple(subjects), encoder, list[str]()
        self.rows = {subject.name: row for row, subject in enumerate(self.subjects, 1)}
        tree = tree_of(self._assign_spellings(config.vocab_size), config.vocab_size)
        self.config = dataclasses.replace(config, subjects=self.subjects, nodes=len(tree["sums"]))
        self.matcher = SubjectMatcher(self.config, "cpu")
        self.matcher.load_state_dict(tree)

    def check_facts(self) -> None:
        """Add to `problems`. An earlier fact counts too: a new subject may hide its own."""
        answers: dict[str, str] = {}
        facts = [(subject, *fact) for subject in self.subjects for fact in subject.facts]
        self.lessons = {fact[1:]: self.encoder.lesson(*fact[1:]) for fact in facts}
        lessons = [self.lessons[fact[1:]] for fact in facts]
        for (subject, prompt, answer), lesson, rows in zip(
            facts, lessons, read(self.matcher, [each.prompt for each in lessons]), strict=True
        ):
            if answers.setdefault(prompt, answer) != answer:
                self.problems.append(f"{prompt!r} must have one answer, but got {answers[prompt]!r} and {answer!r}")
            if max(lesson.prompt + lesson.answer) >= self.config.vocab_size:
                self.problems.append(
                    f"tokenizer must be the model's, but gives {prompt!r} or {answer!r} ids beyond its "
                    f"{self.config.vocab_size} tokens"
                )
            elif len(lesson.read) > self.encoder.context:
                self.problems.append(
                    f"a fact must fit the model's context of {self.encoder.context} tokens, but one about "
                    f"{subject.name!r} has {len(lesson.read)}"
                )
            elif self.rows[subject.name] not in rows:
                others = sorted({self.subjects[row - 1].name for row in rows if row})
                cause = f", which names only {others}" if others else ""
                self.problems.append(
                    f"the subject {subject.name!r} must stand in its prompt, but got {prompt!r}{cause}"
                )

    def _assign_spellings(self, vocab_size: int) -> dict[Tokens, int]:
        """A spelling as given goes before one in lower case. Two subjects that share the latter both lose it."""
        given: dict[Tokens, int] = {}
        lowered: dict[Tokens, int] = {}
        for row, subject in enumerate(self.subjects, 1):
            for name in subject.name, *subject.aliases:
                own = self.encoder.spellings_of(subject._replace(name=name))
                for prompt, _ in subject.facts:
                    own |= self.encoder.spelling_in(prompt, name, own)
                if faults := {fault for each in own if (fault := self._fault(each, vocab_size))}:
                    self.problems.append(f"the subject {name!r} {min(faults)}")
                    continue
                for other in sorted({given.setdefault(each, row) for each in own} - {row}):
                    self.problems.append(
                        f"{subject.name!r} and {self.subjects[other - 1].name!r} must have different tokens, but "
                        f"{name!r} reads both"
                    )
                if not subject.unread and not self.encoder.is_one_token(name.lower()):  # one token is a common word
                    for each in self.encoder.spellings(name.lower()):
                        if not self._fault(each, vocab_size):
                            lowered[each] = row if lowered.get(each, row) == row else 0
        return {each: row for each, row in (lowered | given).items() if row}

    def _fault(self, spelling: Tokens, vocab_size: int) -> str | None:
        if not 1 <= len(spelling) <= LONGEST_SUBJECT:
            return f"must have from 1 to {LONGEST_SUBJECT} tokens, but has {len(spelling)}"
        if self.encoder.tokenizer.unk_token_id in spelling:
            return "must be in a script that the tokenizer knows, but holds its unknown token"
        if max(spelling) >= vocab_size:
            return f"has ids beyond the model's {vocab_size} tokens, so tokenizer must be the model's"
        return None


def read(matcher: Any, texts: Sequence[Tokens]) -> list[Tokens]:
    """The row that each token of each text reads."""
    found: list[Tokens] = []
    config, device = matcher.config, matcher.multipliers.device
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        part = texts[start : start + _TEXTS_AT_ONCE]
        ids = pad_sequence([torch.tensor(each, dtype=torch.int64, device=device) for each in part], True, NO_TOKEN)
        ids = F.pad(ids.masked_fill(ids >= config.vocab_size, NO_TOKEN), (config.max_ngram - 1, 0), value=NO_TOKEN)
        found += [
            tuple(rows[: len(each)]) for rows, each in zip(matcher(ids, None)[..., 0].tolist(), part, strict=True)
        ]
    return found
