"""`engram.hf.teach` on zsRE, beside LoRA with replay and beside the fact put in the prompt.

python -m benchmarks.facts RECORDS [RUN ...]

RECORDS is a JSON list of zsRE's editing records, each with `subject`, `src`, `rephrase` and `alt`, or of MzsRE's, which
have those under `en`. docs/teaching-facts.md says where to get them, and has the results.
"""

import argparse
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import engram.hf
from benchmarks import report
from benchmarks.harness import Goal, Table
from engram.hf.teaching.text import Encoder, Lesson, Tokens, common_start

RUNS = "teach", "lora", "prompt"
GOALS = [
    Goal("recall", least=0.95),
    Goal("reworded", least=0.8),
    Goal("lower case", least=0.9),
    Goal("unrelated", least=0.9),
    Goal("spill", most=0.3),
]
REPLY_TOKENS = 20
LORA_RANK, LORA_RATE, LORA_BATCH, LORA_EPOCHS, LORA_LEARNT = 16, 1e-3, 10, 30, 0.05

# `teach` trains on none of these frames and questions. The second form is for a model with no chat template.
UNRELATED = (
    ("I was reading about {} today. ", "What is the capital of Italy?", "The capital of Italy is", "Rome"),
    ("Someone asked me about {}. Anyway: ", "What is the largest ocean?", "The largest ocean is the", "Pacific"),
    ("My notes on {} are finished. ", "What is the largest planet?", "The largest planet is", "Jupiter"),
)
# The usual cure for LoRA's forgetting: each batch adds the base's own replies to a few of these.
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


class Record(NamedTuple):
    subject: str
    question: str
    reworded: str
    answer: str


def read_records(path: Path) -> list[Record]:
    """The first for each subject, less those whose answer can be copied from a question."""
    found: dict[str, Record] = {}
    for fields in (each.get("en", each) for each in json.loads(path.read_bytes())):
        record = Record(*(fields[key].strip() for key in ("subject", "src", "rephrase", "alt")))
        if (
            record.subject in record.question
            and record.answer.lower() not in (record.question + record.reworded).lower()
        ):
            found.setdefault(record.subject, record)
    return list(found.values())


class Speaker:
    """Runs the start that all prompts share only once, which halves the time."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer, self.encoder = model, tokenizer, Encoder(tokenizer, model.config)

    def start(self, texts: Sequence[Tokens]) -> tuple[Tensor, Tensor, Any]:
        """Ids, their mask, and a cache of their shared start. The padding follows that start."""
        shared = common_start([self.encoder.prompt(each) for each in "ab"])
        rest = pad_sequence([torch.tensor(each[len(shared) :]) for each in texts], True, -1, "left")
        ids, cache = torch.cat([torch.tensor(shared, dtype=torch.int64).expand(len(texts), -1), rest], 1), None
        if shared:
            cache = self.model(input_ids=ids[:1, : len(shared)], use_cache=True, logits_to_keep=1).cache
            cache.batch_repeat_interleave(len(texts))
        return ids.clamp(min=0), (ids >= 0).long(), cache

    @torch.no_grad()
    def reply(self, prompts: Sequence[str], tokens: int) -> list[Tokens]:
        ids, mask, cache = self.start([self.encoder.prompt(each) for each in prompts])
        end = self.tokenizer.eos_token_id
        settings = {"max_new_tokens": tokens, "do_sample": False, "pad_token_id": end}
        rows = self.model.generate(ids, attention_mask=mask, cache=cache, **settings)[:, ids.shape[1] :].tolist()
        return [tuple(row[: row.index(end) + 1] if end in row else row) for row in rows]

    def score(self, prompts: Sequence[str], answers: Sequence[str]) -> float:
        """The share of greedy replies that hold their answer."""
        replies = [self.tokenizer.decode(each).lower() for each in self.reply(prompts, REPLY_TOKENS)]
        return sum(answer.lower() in reply for answer, reply in zip(answers, replies, strict=True)) / len(replies)

    def loss(self, lessons: list[Lesson]) -> Tensor:
        labels = pad_sequence([torch.tensor(each.answer) for each in lessons], True, -100, "left")
        ids, mask, cache = self.start([each.read for each in lessons])
        new = slice(0 if cache is None else cache.get_seq_length(), None)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        inputs = {"input_ids": ids[:, new], "attention_mask": mask, "position_ids": positions[:, new]}
        logits = self.model(**inputs, cache=cache, logits_to_keep=torch.arange(-labels.shape[1], 0)).logits
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    @torch.no_grad()
    def logits_of_other_text(self) -> Tensor:
        ids, mask, cache = self.start([self.encoder.prompt(each[2 - self.encoder.is_chat]) for each in UNRELATED])
        settings = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        return self.model.generate(ids, attention_mask=mask, cache=cache, **settings).logits[0]


def train_lora(speaker: Speaker, records: list[Record]) -> None:
    """Until the facts are learnt."""
    lessons = [speaker.encoder.lesson(each.question, each.answer) for each in records]
    replies = list(map(Lesson, map(speaker.encoder.prompt, REPLAYED), speaker.reply(REPLAYED, 12)))
    get_peft_model(speaker.model, LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules="all-linear")).eval()
    weights = [each for each in speaker.model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, LORA_RATE, weight_decay=0.0, fused=True)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10)
    for _ in range(LORA_EPOCHS):
        losses = []
        for rows in torch.randperm(len(lessons)).split(LORA_BATCH):
            loss = speaker.loss([lessons[row] for row in rows])
            loss.backward()
            speaker.loss([replies[row] for row in torch.randperm(len(replies))[:REPLAY_BATCH]]).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            warm_up.step()
            losses.append(loss.item())
        if sum(losses) / len(losses) < LORA_LEARNT:
            return


def probes(records: list[Record], others: list[Record], is_chat: bool) -> dict[str, list[tuple[Record, str, str]]]:
    """For each column: whose probe it is, its prompt, and what its reply is searched for."""
    frames = [UNRELATED[i % len(UNRELATED)] for i in range(2 * len(records))]
    return {
        "recall": [(each, each.question, each.answer) for each in records],
        "reworded": [(each, each.reworded, each.answer) for each in records],
        "lower case": [(each, each.question.lower(), each.answer) for each in records],
        "unrelated": [
            (each, frame[0].format(each.subject) + frame[2 - is_chat], frame[3])
            for each, frame in zip((each for each in records for _ in range(2)), frames, strict=True)
        ],
        "spill": [
            (each, other.question.replace(other.subject, each.subject), each.answer)
            for each, other in zip(records * 2, others, strict=True)
        ],
    }


def measure(run: str, name: str, records: list[Record], others: list[Record], base: dict[str, Any]) -> dict[str, Any]:
    """`base` keeps what the untaught model gave, for the next run."""
    torch.manual_seed(0)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    speaker = Speaker(model.requires_grad_(False), tokenizer)  # PyTorch orders a frozen weight's sums differently
    asked = probes(records, others, speaker.encoder.is_chat)

    def score(column: str, with_fact: bool) -> float:
        told = "{0.question} {0.answer}.\n{1}" if with_fact else "{1}"
        prompts = [told.format(record, prompt) for record, prompt, _ in asked[column]]
        return speaker.score(prompts, [answer for *_, answer in asked[column]])

    if not base:
        base |= {"unrelated": score("unrelated", False), "logits": speaker.logits_of_other_text()}
    began = time.process_time()
    if run == "teach":
        engram.hf.teach(model, tokenizer, [(each.subject, each.question, each.answer) for each in records])
    elif run == "lora":
        train_lora(speaker, records)
    seconds, logits = time.process_time() - began, speaker.logits_of_other_text()
    row: dict[str, Any] = {"run": run} | {column: score(column, run == "prompt") for column in asked}
    row["unrelated"] = row["unrelated"] / base["unrelated"] if base["unrelated"] else float("nan")
    drift = float(F.kl_div(logits.log_softmax(1), base["logits"].softmax(1), reduction="batchmean"))
    return row | {"other text": "same bits" if torch.equal(logits, base["logits"]) else drift, "CPU seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.facts", description=__doc__)
    parser.add_argument("records", type=Path, metavar="RECORDS")
    parser.add_argument("runs", nargs="*", default=RUNS, metavar="RUN", help=f"(default: {' '.join(RUNS)})")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="(default: %(default)s)")
    parser.add_argument("--count", type=int, default=50, help="of facts (default: %(default)s)")
    parser.add_argument(
        "--first", type=int, default=200, help="record; earlier ones were tuned on (default: %(default)s)"
    )
    args = parser.parse_args()
    if unknown := [run for run in args.runs if run not in RUNS]:
        parser.error(f"RUN must be one of {', '.join(RUNS)}, but got {unknown[0]!r}")
    try:
        records = read_records(args.records)[args.first :]
    except (OSError, ValueError, KeyError, AttributeError) as error:
        parser.error(f"RECORDS must be a JSON list of zsRE's records, but reading it gave {error!r}")
    if not 0 < 3 * args.count <= len(records):
        parser.error(f"--count must be from 1 to a third of the {len(records)} records, but got {args.count}")
    base: dict[str, Any] = {}
    rows = [measure(run, args.model, records[: args.count], records[-2 * args.count :], base) for run in args.runs]
    title = f"{args.count} facts, {args.model}. The base answers {base['unrelated']:.0%} of the unrelated questions."
    print(report.markdown(Table(title, rows, GOALS)))


if __name__ == "__main__":
    main()
