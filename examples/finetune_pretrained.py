"""Adapt a frozen pretrained model to a text with Engram, save and reload the result, and draw what the memory fires on.

python examples/finetune_pretrained.py --text FILE [--adapter lora]
"""

import argparse
import codecs
import itertools
import sys
from pathlib import Path
from typing import Any

import matplotlib
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from engram import EngramConfig
from engram.hf import add_engram, load_engram, save_engram
from engram.inspection import inspect_memory
from engram.optim import create_optimizer

CONTEXT, BATCH, HELD_OUT_WINDOWS = 128, 4, 32
LEARNING_RATE = 3e-3
PICTURE_COLUMNS, PICTURE_LINES = 72, 18


def read_text(path: Path) -> str:
    data = path.read_bytes()
    text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    if "\0" in text:
        raise UnicodeError("it holds zero bytes")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def split_windows(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Windows to train on, and held-out ones that are spread over the last tenth of the text."""
    windows = ids.unfold(0, CONTEXT, CONTEXT)
    training, rest = windows.tensor_split([len(windows) * 9 // 10])
    return training, rest[:: max(1, len(rest) // HELD_OUT_WINDOWS)][:HELD_OUT_WINDOWS]


def add_memory(base: Any, tokenizer: Any) -> Any:
    config = EngramConfig(
        base.config.hidden_size,
        len(tokenizer),
        layer_ids=(1,),
        heads_per_ngram=4,
        head_dim=32,
        rows_per_head=16384,
        pad_token_id=tokenizer.eos_token_id,
    )
    return add_engram(base, config, tokenizer, freeze_base=True)


def add_lora(base: Any) -> Any:
    from peft import LoraConfig, get_peft_model

    return get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))


def next_token_loss(model: Any, windows: Tensor) -> Tensor:
    logits = model(input_ids=windows[:, :-1], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def held_out_loss(model: Any, windows: Tensor) -> float:
    return sum(len(batch) * next_token_loss(model, batch).item() for batch in windows.split(BATCH)) / len(windows)


def train(model: Any, windows: Tensor, steps: int, learning_rate: float) -> None:
    """The model stays in eval mode: in so short a run, dropout only costs time."""
    optimizer = create_optimizer(model, learning_rate, max_grad_norm=1.0)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
    shuffle = torch.Generator().manual_seed(0)
    epochs = (torch.randperm(len(windows), generator=shuffle).split(BATCH) for _ in itertools.count())
    for _, batch in zip(progress := trange(steps), itertools.chain.from_iterable(epochs), strict=False):
        loss = next_token_loss(model, windows[batch])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}")


def draw_gates(tokens: list[str], gates: list[float], path: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    colors = matplotlib.cm.ScalarMappable(matplotlib.colors.Normalize(0, 1), "Oranges")
    column = line = 0
    for token, gate in zip(tokens, gates, strict=True):
        shown = token.replace("\n", "↵").expandtabs(4)
        if column + len(shown) > PICTURE_COLUMNS:
            column, line = 0, line + 1
        if line >= PICTURE_LINES:
            break
        axes.barh(line, len(shown), 0.85, column, color=colors.to_rgba(gate), edgecolor="white")
        ink = "white" if gate > 0.7 else "black"
        for offset, letter in enumerate(shown):
            axes.text(
                column + offset + 0.5, line, letter, color=ink, family="monospace", size=12, ha="center", va="center"
            )
        column, line = (0, line + 1) if token.endswith("\n") else (column + len(shown), line)
    axes.set(xlim=(0, PICTURE_COLUMNS), ylim=(PICTURE_LINES - 0.5, -0.5), title="Engram's gate on held-out text")
    axes.set_axis_off()
    figure.colorbar(colors, ax=axes, label="gate")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder (default: %(default)s)")
    parser.add_argument("--adapter", choices=("engram", "lora"), default="engram", help="lora only prints its loss")
    parser.add_argument("--steps", type=int, default=150, help="(default: %(default)s)")
    parser.add_argument("--lr", type=float, default=LEARNING_RATE, help="(default: %(default)s)")
    parser.add_argument("--out", type=Path, default="out/finetune_pretrained", help="(default: %(default)s)")
    args = parser.parse_args()
    if args.steps < 1 or not args.lr > 0:
        parser.error(f"--steps and --lr must be above 0, but got {args.steps} and {args.lr}")
    try:
        text = read_text(args.text)
        args.out.mkdir(parents=True, exist_ok=True)
        tokenizer = AutoTokenizer.from_pretrained(args.model)
    except UnicodeError as error:
        parser.error(f"--text must be UTF-8, but {args.text} is not: {error}")
    except OSError as error:
        parser.error(str(error))
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(ids) < 2 * CONTEXT:
        parser.error(f"--text must have at least {2 * CONTEXT} tokens, but {args.text} has {len(ids)}")
    training, held_out = split_windows(ids)

    def load_base() -> Any:
        return AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

    torch.manual_seed(0)
    model = (add_memory(load_base(), tokenizer) if args.adapter == "engram" else add_lora(load_base())).eval()
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    print(f"{args.adapter}: {trained:,} trained parameters, {training.numel():,} training tokens")
    print(f"held-out loss before: {held_out_loss(model, held_out):.4f}", flush=True)
    train(model, training, args.steps, args.lr)
    print(f"held-out loss after: {held_out_loss(model, held_out):.4f}", flush=True)
    if args.adapter == "lora":
        return

    save_engram(model, args.out)
    reloaded = load_engram(load_base(), args.out)
    if held_out_loss(reloaded, held_out[:1]) != held_out_loss(model, held_out[:1]):
        raise SystemExit(f"the model reloaded from {args.out} gives another loss")
    print(f"saved to {args.out}, and reloaded with the same loss")

    passage = held_out[0]
    prompt = passage[None, :16]
    options = {"max_new_tokens": 60, "do_sample": True, "top_k": 40, "pad_token_id": tokenizer.eos_token_id}
    sample = reloaded.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    sys.stdout.reconfigure(errors="replace")  # the model may write what the terminal can't show
    print(f"sample:\n{tokenizer.decode(sample[0])}\n")
    batches = held_out.split(BATCH)
    report = inspect_memory(reloaded, batches, lambda batch: next_token_loss(reloaded, batch), tokenizer=tokenizer)
    (layer,) = report.layers.values()
    draw_gates([token.text for token in layer.passage], [token.gate for token in layer.passage], args.out / "gates.png")
    print(f"drew {args.out / 'gates.png'}\n\n{report}")


if __name__ == "__main__":
    main()
