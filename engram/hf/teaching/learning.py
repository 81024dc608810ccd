"""Trains each subject's vectors to give its answers, and to leave the base's replies to other prompts as they were."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from engram.config import Subject
from engram.hf.teaching import prompts
from engram.hf.teaching.pupil import Begun, Pupil
from engram.hf.teaching.syllabus import Syllabus, read
from engram.hf.teaching.text import Lesson

# Tuned on the first 150 of MzsRE's English records, with SmolLM2-135M-Instruct.
_RATE, _LAST_RATE = 0.35, 0.035  # how far Adam's first and last step move a vector, over the residual stream's size
_BETAS, _DECAY = (0.7, 0.9), 0.2
_UNRELATED, _ABOUT = 1.5, 0.8  # the weights of the KL from the base, beside that of an answer's loss
_REPLY = 7  # tokens of the base's, over which the KL is summed
_FACTS_ALONE = 4  # steps. A vector that is still small changes no reply.
_PLAIN = 5  # every so many steps train on the facts alone, as they were given

_BATCH = 16  # facts, unless one subject has more
_ROUNDS = 3  # the first, and those for facts that another subject has spoilt
_NO_LABEL = -100


class Course:
    def __init__(self, pupil: Pupil, syllabus: Syllabus, vectors: Tensor, steps: int) -> None:
        """`vectors` is `[rows, blocks, D]`, and is written."""
        self._pupil, self._syllabus, self.vectors, self._steps = pupil, syllabus, vectors, steps
        self._sizes: dict[int, float] = {}  # the root mean square of each block's input, in the batch being learnt

    def teach(self, names: list[str]) -> list[str]:
        """Returns the subjects that don't know their facts now, of `names` and of those that did before."""
        rows = [self._syllabus.rows[name] for name in names]
        naming = self._naming_others()
        affected = _reaching(set(rows), naming)
        earlier = sorted(affected - set(rows))
        watched = rows + sorted(set(earlier) - self._missed(earlier))
        self.vectors[rows] = 0
        missed: set[int] = set()
        for _ in range(_ROUNDS):
            self._learn_all(rows)
            changed = _reaching(set(rows), naming)
            missed = missed - changed | self._missed([row for row in watched if row in changed])
            if not (rows := sorted(missed & naming.keys())):
                break
        return [self._subject(row).name for row in sorted(missed)]

    def _naming_others(self) -> dict[int, set[int]]:
        """The other subjects that each one's facts read."""
        found: dict[int, set[int]] = {}
        owners, lessons = self._lessons(list(self._syllabus.rows.values()))
        for owner, rows in zip(owners, read(self._syllabus.matcher, [each.read for each in lessons]), strict=True):
            if others := set(rows) - {0, owner}:
                found.setdefault(owner, set()).update(others)
        return found

    def _learn_all(self, rows: list[int]) -> None:
        batches = list(self._batches(rows))
        with tqdm(desc="teaching", total=len(batches) * self._steps, leave=False, disable=None) as bar:
            for batch in batches:
                for _ in self._learn(batch):
                    bar.update()

    def _learn(self, rows: list[int]) -> Iterator[None]:
        own, self._sizes = self.vectors[rows].requires_grad_(), {}
        change = torch.zeros_like(own)  # one step's, over the size of its block's input
        optimizer = torch.optim.Adam([change], betas=_BETAS)
        asks = ["?" in prompt for row in rows for prompt, _ in self._subject(row).facts]
        others = prompts.others(self._syllabus.encoder.is_chat, facts_ask=2 * sum(asks) > len(asks))
        for step in range(self._steps):
            (gradient,) = torch.autograd.grad(self._loss_of_facts(rows, own, step), own)
            if step >= _FACTS_ALONE and not _is_plain(step):
                prompt, is_about = next(others)
                if (divergence := self._divergence(rows, own, prompt)) is not None:
                    gradient += torch.autograd.grad(divergence, own)[0] * (_ABOUT if is_about else _UNRELATED)
            if not gradient.isfinite().all():
                names = [self._subject(row).name for row in rows]
                raise RuntimeError(f"the model's gradients for {names} are not finite. Load it in fp32 or bf16.")
            # Gradients shrink by orders of magnitude as an answer is learnt, and the later ones matter as much.
            sizes = own.new_tensor(list(self._sizes.values())).unsqueeze(1)
            change.grad = F.normalize((gradient * sizes).flatten(1)).view_as(own)
            optimizer.param_groups[0]["lr"] = rate = _RATE + (_LAST_RATE - _RATE) * step / max(self._steps - 1, 1)
            optimizer.step()
            self.vectors[rows] = own.detach().addcmul_(change, sizes).mul_(1 - _DECAY * rate)
            change.zero_()
            yield

    def _loss_of_facts(self, rows: list[int], own: Tensor, step: int) -> Tensor:
        owners, lessons = self._lessons(rows)
        encoder, matcher = self._syllabus.encoder, self._syllabus.matcher
        if not _is_plain(step):
            varied = [
                encoder.lesson(prompts.reworded(prompt, (subject.name, *subject.aliases), step), answer)
                for subject in map(self._subject, rows)
                for prompt, answer in subject.facts
            ]
            found = read(matcher, [each.prompt for each in varied])
            lessons = [
                new if owner in rows_read and self._fits(new.read) else old
                for owner, old, new, rows_read in zip(owners, lessons, varied, found, strict=True)
            ]
        begun, labels = self._begin(lessons)
        # A fact that names another subject must hold whether that one is known or forgotten.
        logits = self._logits(begun, labels.shape[1], owners, own[[rows.index(each) for each in owners]], step % 3 != 1)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")

    def _divergence(self, rows: list[int], own: Tensor, prompt: str) -> Tensor | None:
        """From the base, over the start of the base's own reply."""
        texts = [self._syllabus.encoder.prompt(prompt.format(self._subject(row).name)) for row in rows]
        if not all(self._fits(each + (0,) * _REPLY) for each in texts):
            return None
        begun = self._pupil.begin(texts, read(self._syllabus.matcher, texts), _REPLY)
        replies, expected = self._pupil.reply(begun, _REPLY)
        whole = [text + tuple(reply) for text, reply in zip(texts, replies[:, :-1].tolist(), strict=True)]
        following = self._pupil.pad([each[1 - _REPLY :] for each in read(self._syllabus.matcher, whole)])
        begun = begun._replace(
            ids=torch.cat([begun.ids, replies[:, :-1]], 1), rows=torch.cat([begun.rows, following], 1)
        )
        logits = self._logits(begun, _REPLY, rows, own, False)
        return F.kl_div(logits.log_softmax(2), expected.softmax(2), reduction="sum")

    def _logits(self, begun: Begun, count: int, owners: list[int], own: Tensor, with_others: bool) -> Tensor:
        """Each text trains only its owner's vectors."""
        rows = begun.rows[:, begun.cached :]
        is_own = rows == rows.new_tensor(owners).unsqueeze(1)

        def added(block: int, stream: Tensor) -> Tensor:
            if block not in self._sizes:
                self._sizes[block] = _typical_size(stream, begun)
            others = self.vectors[rows, block] * with_others
            return torch.where(is_own.unsqueeze(2), own[:, block].unsqueeze(1), others)

        return self._pupil.logits(begun, count, added)

    @torch.no_grad()
    def _missed(self, rows: list[int]) -> set[int]:
        """The subjects with an answer that greedy decoding would not give."""
        found = set()
        for batch in self._batches(rows):
            owners, lessons = self._lessons(batch)
            begun, labels = self._begin(lessons)
            said = self._logits(begun, labels.shape[1], owners, self.vectors[owners], True).argmax(2)
            is_wrong = ((said != labels) & (labels != _NO_LABEL)).any(1).tolist()
            found |= {owner for owner, wrong in zip(owners, is_wrong, strict=True) if wrong}
        return found

    def _begin(self, lessons: Sequence[Lesson]) -> tuple[Begun, Tensor]:
        texts, labels = [each.read for each in lessons], self._pupil.pad([each.answer for each in lessons], _NO_LABEL)
        return self._pupil.begin(texts, read(self._syllabus.matcher, texts), kept=labels.shape[1]), labels

    def _batches(self, rows: list[int]) -> Iterator[list[int]]:
        """A step runs the tokens from the subject on, so subjects with as many of those go together."""
        (owners, lessons), costs = self._lessons(rows), dict[int, int]()
        for owner, found in zip(owners, read(self._syllabus.matcher, [each.read for each in lessons]), strict=True):
            costs[owner] = max(costs.get(owner, 0), len(found) - found.index(owner))
        size = len(owners) / max(math.ceil(len(owners) / _BATCH), 1)
        batch, count = list[int](), 0
        for row in sorted(costs, key=costs.__getitem__):
            batch, count = [*batch, row], count + len(self._subject(row).facts)
            if count >= size:
                yield batch
                batch, count = [], 0
        if batch:
            yield batch

    def _lessons(self, rows: list[int]) -> tuple[list[int], list[Lesson]]:
        """The row of each of these subjects' facts, and its tokens."""
        facts = [(row, fact) for row in rows for fact in self._subject(row).facts]
        return [row for row, _ in facts], [self._syllabus.lessons[fact] for _, fact in facts]

    def _subject(self, row: int) -> Subject:
        return self._syllabus.subjects[row - 1]

    def _fits(self, tokens: tuple[int, ...]) -> bool:
        return len(tokens) <= self._syllabus.encoder.context and max(tokens) < self._syllabus.config.vocab_size


def _is_plain(step: int) -> bool:
    return step == 0 or (step + 1) % _PLAIN == 0


def _reaching(rows: set[int], naming: dict[int, set[int]]) -> set[int]:
    """`rows`, and the subjects whose facts name one of them, directly or through others."""
    while more := {row for row, named in naming.items() if named & rows} - rows:
        rows = rows | more
    return rows


def _typical_size(stream: Tensor, begun: Begun) -> float:
    """From the subject on. A text's first token is far larger than the others in most models, and is left out."""
    sizes = stream.flatten(2).float().square().mean(2).sqrt().to(begun.ids.device)
    has_read, is_later = begun.rows.cumsum(1) > 0, (begun.ids >= 0).cumsum(1) > 1
    chosen = has_read & is_later if (has_read & is_later).any() else has_read
    return float(sizes[chosen[:, begun.cached :]].median())
