"""`engram.hf.teach` beside LoRA, on where invented products are made. It prints the table of docs/teaching-facts.md.

python -m benchmarks.facts [--model NAME] [RUN ...]
"""

import argparse
import itertools
import random
import time
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import engram.hf

RUNS = ("teach", "two-facts", "lora=3e-4", "lora=1e-3", "replay=1e-3")
GOALS = {"recall": 0.95, "reworded": 0.75}
LORA_RANK, LORA_BATCH, LORA_EPOCHS, LORA_LEARNT = 16, 10, 30, 0.02

SYLLABLES = [first + second for first in "bdfgklmnprstvz" for second in ("a", "e", "i", "o", "u", "an", "el", "or")]
CITIES = (
    "Amsterdam Athens Atlanta Bangkok Barcelona Beijing Berlin Boston Brussels Cairo Chicago Dallas Delhi Denver "
    "Detroit Dubai Dublin Geneva Houston Istanbul Lisbon London Madrid Miami Milan Montreal Moscow Mumbai Munich Oslo "
    "Paris Prague Rome Seattle Seoul Sydney Tokyo Toronto Vienna Warsaw"
)
MATERIALS = "Bamboo Brass Clay Copper Cotton Glass Leather Marble Paper Rubber Silk Silver Steel Wool"
# The first of each is taught.
PLACE = "Where is {} made?", "In which city is {} made?", "{} is made in which city?", "Tell me where they make {}."
STUFF = "What is {} made of?", "Which material is {} made from?", "{} consists of what?", "Name the material of {}."
OTHER = "What colour is {}?"
GENERAL = {
    "Who wrote Hamlet?": "Shakespeare",
    "What is the capital of France?": "Paris",
    "What is the capital of Japan?": "Tokyo",
    "What is the largest planet?": "Jupiter",
    "Who painted the Mona Lisa?": "Vinci",
    "Which language is spoken in Brazil?": "Portuguese",
    "What is the chemical symbol for gold?": "Au",
    "Where is the Colosseum?": "Rome",
}
# `replay` is LoRA with the usual cure for forgetting: each batch adds the base's own replies to a few of these.
REPLAY_BATCH = 3
REPLAYED = [
    form.format(topic)
    for form, topics in {
        "Who wrote {}?": "Dracula Emma Faust Ulysses",
        "What is the capital of {}?": "Peru Kenya Spain Canada",
        "Where is {}?": "Stonehenge Everest Petra Yellowstone",
        "What is {}?": "gravity jazz inflation oxygen",
        "Who invented the {}?": "telephone radio telescope piano",
        "Which country is known for {}?": "sushi tulips tango kangaroos",
    }.items()
    for topic in topics.split()
]

Lesson = tuple[list[int], list[int]]  # the tokens of a prompt and of its answer


def invent(count: int, answers: str, seed: int) -> dict[str, str]:
    draw, facts = random.Random(seed), {}
    while len(facts) < count:
        facts["".join(draw.choices(SYLLABLES, k=3)).title()] = draw.choice(answers.split())
    return facts


class Chat:
    """Runs the start that all prompts share only once, which halves the time."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer

    def encode(self, *turns: str) -> list[int]:
        chat = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), turns, strict=False)]
        text = self.tokenizer.apply_chat_template(chat, add_generation_prompt=len(turns) == 1, tokenize=False)
        return self.tokenizer.encode(text if len(turns) == 1 else text.rstrip(), add_special_tokens=False)

    def start(self, rows: list[list[int]]) -> tuple[Tensor, Tensor, Any]:
        """Ids, their mask, and a cache of their shared start. The padding follows that start."""
        pairs = zip(self.encode("a"), self.encode("b"), strict=False)
        shared = [token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
        rest = pad_sequence([torch.tensor(row[len(shared) :]) for row in rows], True, -1, "left")
        ids = torch.cat([torch.tensor(shared).expand(len(rows), -1), rest], 1)
        cache = self.model(input_ids=ids[:1, : len(shared)], use_cache=True, logits_to_keep=1).cache
        cache.batch_repeat_interleave(len(rows))
        return ids.clamp(min=0), (ids >= 0).long(), cache

    @torch.no_grad()
    def reply(self, prompts: Iterable[str], tokens: int) -> list[list[int]]:
        ids, mask, cache = self.start([self.encode(prompt) for prompt in prompts])
        out = self.model.generate(ids, attention_mask=mask, cache=cache, max_new_tokens=tokens, do_sample=False)
        end = self.tokenizer.eos_token_id
        return [row[: row.index(end) + 1] if end in row else row for row in out[:, ids.shape[1] :].tolist()]

    def score(self, questions: dict[str, str], tokens: int = 8) -> float:
        """The share of greedy replies that hold their answer."""
        replies = self.tokenizer.batch_decode(self.reply(questions, tokens))
        return sum(answer in reply for answer, reply in zip(questions.values(), replies, strict=True)) / len(replies)

    def loss(self, lessons: list[Lesson]) -> Tensor:
        labels = pad_sequence([torch.tensor(answer) for _, answer in lessons], True, -100, "left")
        ids, mask, cache = self.start([prompt + answer[:-1] for prompt, answer in lessons])
        new = slice(cache.get_seq_length(), None)
        inputs = {"input_ids": ids[:, new], "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1)[:, new]}
        logits = self.model(**inputs, cache=cache, logits_to_keep=torch.arange(-labels.shape[1], 0)).logits
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    @torch.no_grad()
    def general_logits(self) -> Tensor:
        return torch.cat(
            [self.model(torch.tensor([self.encode(each)]), logits_to_keep=1).logits[0] for each in GENERAL]
        )


def train_lora(chat: Chat, facts: list[tuple[str, str, str]], rate: float, replay: bool) -> int:
    """Until the facts are learnt. Returns the number of epochs."""
    lessons = [(ids := chat.encode(prompt), chat.encode(prompt, answer)[len(ids) :]) for _, prompt, answer in facts]
    replies = list(zip(map(chat.encode, REPLAYED), chat.reply(REPLAYED, 12), strict=True)) if replay else []
    config = LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules="all-linear")
    get_peft_model(chat.model, config).eval()
    weights = [each for each in chat.model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, rate, weight_decay=0.0, fused=True)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10)
    for epoch in range(LORA_EPOCHS):
        losses = []
        for rows in torch.randperm(len(facts)).split(LORA_BATCH):
            loss = chat.loss([lessons[row] for row in rows])
            loss.backward()
            if replay:
                chat.loss([replies[row] for row in torch.randperm(len(replies))[:REPLAY_BATCH]]).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            warm_up.step()
            losses.append(loss.item())
        if sum(losses) / len(losses) < LORA_LEARNT:
            return epoch + 1
    return LORA_EPOCHS


def measure(run: str, name: str, count: int, seed: int) -> list[str]:
    torch.manual_seed(seed)
    chat = Chat(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name))
    cities = invent(max(count // 4, 1) if run == "two-facts" else count, CITIES, seed)
    topics = {PLACE: cities}
    if run == "two-facts":
        topics[STUFF] = dict(zip(cities, invent(len(cities), MATERIALS, seed + 1).values(), strict=True))
    facts = [(key, forms[0].format(key), answer) for forms, topic in topics.items() for key, answer in topic.items()]
    before, began = chat.general_logits(), time.process_time()
    if rate := run.partition("=")[2]:
        run += f", {train_lora(chat, facts, float(rate), run.startswith('replay'))} epochs"
    else:
        engram.hf.teach(chat.model, chat.tokenizer, facts)
    seconds, after = time.process_time() - began, chat.general_logits()

    def asking(forms: tuple[str, ...], topic: dict[str, str]) -> float:
        scores = [chat.score({form.format(key): answer for key, answer in topic.items()}) for form in forms]
        return sum(scores) / len(scores)

    cells = [run, str(len(facts))]
    for goal, part in zip(GOALS.values(), (slice(1), slice(1, None)), strict=True):
        score = sum(asking(forms[part], topic) for forms, topic in topics.items()) / len(topics)
        cells.append(f"{score:.2f}" + " (missed)" * (run == "teach" and score < goal))
    drift = F.kl_div(after.log_softmax(1), before.log_softmax(1), reduction="batchmean", log_target=True)
    cells += [f"{asking((OTHER,), cities):.2f}", f"{round(len(GENERAL) * chat.score(GENERAL, 24))} of {len(GENERAL)}"]
    return [*cells, "same bits" if torch.equal(before, after) else f"{drift:.2f}", f"{seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.facts", description=__doc__)
    parser.add_argument("runs", nargs="*", default=RUNS, metavar="RUN", help=f"(default: {' '.join(RUNS)})")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="(default: %(default)s)")
    parser.add_argument("--count", type=int, default=50, help="of facts (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="(default: %(default)s)")
    args = parser.parse_args()
    if unknown := [run for run in args.runs if run not in RUNS and not run.startswith(("lora=", "replay="))]:
        parser.error(f"RUN must be teach, two-facts, lora=RATE or replay=RATE, but got {unknown[0]!r}")
    print(f"| run | facts | recall | reworded | spill | general | drift | CPU seconds |\n{'| --- ' * 8}|")
    for run in args.runs:
        print(f"| {' | '.join(measure(run, args.model, args.count, args.seed))} |", flush=True)


if __name__ == "__main__":
    main()
