"""Train the model of train_transformer.py with each optimizer for its table, and print their losses and state.

python examples/compare_optimizers.py [--steps 400] [--seeds 3]
"""

import argparse
import dataclasses
import functools
import statistics

import torch
import train_transformer as demo
from torch import Tensor

from engram.optim import RowAdam, Sinkhorn, table_parameters

# AdamW trains the rest of each model, and a dense table too. All tables get the same rate.
SPARSE_OPTIMIZERS = {
    "dense AdamW": None,
    "RowAdam": RowAdam,
    "row-wise RowAdam": functools.partial(RowAdam, row_wise=True),
    "Sinkhorn": Sinkhorn,
}


def run(name: str, text: Tensor, steps: int, seed: int) -> tuple[float, int]:
    """The validation loss, and the bytes of the table's state."""
    torch.manual_seed(seed)
    sparse_optimizer = SPARSE_OPTIMIZERS[name]
    model = demo.Transformer(dataclasses.replace(demo.MEMORY, sparse=sparse_optimizer is not None)).to(text.device)
    (table,) = table_parameters(model)
    training_text, validation_text = demo.split_text(text)
    state = demo.train(model, training_text, steps, name, seed, table_optimizer=sparse_optimizer).state[table]
    return demo.validation_loss(model, validation_text), sum(state[key].nbytes for key in state if key != "step")


def parse_options(description: str, seeds: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=400, help="for each run (default: %(default)s)")
    parser.add_argument("--seeds", type=int, default=seeds, help="runs for each row (default: %(default)s)")
    args = parser.parse_args()
    if min(args.steps, args.seeds) < 1:
        parser.error(f"--steps and --seeds must be at least 1, got {args.steps} and {args.seeds}")
    return args


def row_of(name: str, runs: list[tuple[float, int]]) -> str:
    """A line of a Markdown table, from each run's loss and size."""
    losses, sizes = zip(*runs, strict=True)
    return f"| {name} | {', '.join(f'{loss:.3f}' for loss in losses)} | {statistics.mean(losses):.3f} | {sizes[0]:,} |"


def main() -> None:
    args = parse_options(__doc__, seeds=3)
    text = demo.read_text(None).to(torch.accelerator.current_accelerator(check_available=True))
    lines = ["| optimizer | validation loss for each seed | mean | bytes of state |", "| --- | --- | ---: | ---: |"]
    for name in SPARSE_OPTIMIZERS:
        lines.append(row_of(name, [run(name, text, args.steps, seed) for seed in range(args.seeds)]))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
