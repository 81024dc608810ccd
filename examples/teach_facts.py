"""Teach a pretrained model the facts of a file, save them, and ask the saved model.

FILE is CSV or TSV in UTF-8. Its header names the columns subject, prompt and answer, and any others are ignored.
"""

import argparse
import csv
import io
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import engram.hf

COLUMNS = "subject", "prompt", "answer"
ASKED = 10


def read_facts(path: Path) -> list[tuple[str, ...]]:
    try:
        text = path.read_text(encoding="utf-8-sig").replace("\N{NO-BREAK SPACE}", " ")  # nobody would type it
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be saved as UTF-8: {error}") from None
    for delimiter in ",\t;":
        for row in (rows := csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)):
            header = [cell.strip().lower() for cell in row]
            if all(header.count(name) == 1 for name in COLUMNS):
                return read_rows(path, text, delimiter, header, rows.line_num)
    raise ValueError(f"{path} must have a header that names each of the columns {', '.join(COLUMNS)} once")


def read_rows(path: Path, text: str, delimiter: str, header: list[str], skipped: int) -> list[tuple[str, ...]]:
    rows = csv.reader(io.StringIO(text).readlines()[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    facts, width = [], max(place for place, name in enumerate(header, 1) if name)
    try:
        for row in rows:
            row = [cell.strip() for cell in row]
            fact = tuple(dict(zip(header, row, strict=False)).get(name, "") for name in COLUMNS)
            if any(row[width:]):
                raise csv.Error(f"it has more cells than the header. Put quotes around one that holds {delimiter!r}")
            if any(row) and not all(fact):
                raise csv.Error(f"it must have a subject, a prompt and an answer, but got {row}")
            if any(row):
                facts.append(fact)
    except csv.Error as error:
        raise ValueError(f"line {skipped + rows.line_num} of {path}: {error}") from None
    return facts


def ask(model: Any, tokenizer: Any, prompt: str) -> str:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=16, do_sample=False)
    return tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    invented = Path(__file__).with_name("facts.csv")
    parser.add_argument(
        "--facts", type=Path, default=invented, metavar="FILE", help="(default: four invented products)"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="(default: %(default)s)")
    parser.add_argument("--steps", type=int, default=30, help="(default: %(default)s)")
    parser.add_argument("--out", type=Path, default="out/teach_facts", help="(default: %(default)s)")
    args = parser.parse_args()
    try:
        facts = read_facts(args.facts)
        args.out.mkdir(parents=True, exist_ok=True)
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        engram.hf.teach(model, tokenizer, facts, steps=args.steps)
    except (OSError, ValueError, csv.Error) as error:
        parser.error(str(error))
    engram.hf.save_engram(model, args.out)
    print(f"saved {len(facts)} facts to {args.out}")

    model = engram.hf.from_pretrained(args.out, dtype=torch.float32)
    for _, prompt, _ in facts[:ASKED]:
        print(prompt, ask(model, tokenizer, prompt))


if __name__ == "__main__":
    main()
