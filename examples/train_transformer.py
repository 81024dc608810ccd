"""Train a small byte-level transformer without and with an Engram layer, then save it and load it again.

python examples/train_transformer.py [--text FILE]
torchrun --nproc-per-node 2 examples/train_transformer.py [--text FILE]
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import trange

from engram import Engram, EngramConfig
from engram.inspection import inspect_memory
from engram.optim import create_optimizer

BYTES, WIDTH, HEADS, BLOCKS = 256, 64, 4, 2
CONTEXT, BATCH, LEARNING_RATE = 64, 32, 3e-3
MEMORY = EngramConfig(
    WIDTH, BYTES, layer_ids=(1,), max_ngram=4, heads_per_ngram=2, head_dim=16, rows_per_head=8192, sparse=True
)

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, memory: EngramConfig | None, width: int = WIDTH) -> None:
        super().__init__()
        self.bytes = nn.Embedding(BYTES, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(BLOCKS))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, BYTES))
        # Built last, so that with one seed both models start as the same function.
        self.memory = None if memory is None else Engram(memory, layer_id=1)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.bytes(ids) + self.positions.weight[: ids.shape[1]]
        for layer_id, block in enumerate(self.blocks):
            if self.memory is not None and layer_id == self.memory.layer_id:
                x = self.memory(x, ids)
            x = block(x)
        return self.head(x)


def next_byte_loss(model: nn.Module, windows: Tensor) -> Tensor:
    windows = windows.long()
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def train(model: nn.Module, text: Tensor, steps: int, title: str, seed: int = 0, **options: Any) -> Any:
    """Returns the optimizer, which takes `options`."""
    wrapped = DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = create_optimizer(model, LEARNING_RATE, weight_decay=0.1, **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    windows, sampler = text.unfold(0, CONTEXT + 1, 1), torch.Generator().manual_seed(seed)

    progress = trange(steps, desc=f"{title:16}", disable=RANK > 0)
    for _ in progress:
        # All ranks draw the same batch, and each takes its share.
        starts = torch.randint(len(windows), (max(BATCH, RANKS),), generator=sampler)[RANK::RANKS]
        loss = next_byte_loss(wrapped, windows[starts])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    model.eval()
    return optimizer


@torch.no_grad()
def validation_loss(model: nn.Module, text: Tensor) -> float:
    windows = text.unfold(0, CONTEXT + 1, CONTEXT)[:2048]
    return sum(next_byte_loss(model, batch).item() * len(batch) for batch in windows.split(BATCH)) / len(windows)


@torch.no_grad()
def report(models: dict[str, Transformer], text: Tensor, path: Path) -> None:
    print(f"\n{'':16}{'validation loss':>16}{'parameters':>12}")
    for name, trained in models.items():
        print(f"{name:16}{validation_loss(trained, text):16.3f}{count_parameters(trained):12,}")
    model = models["with memory"]
    added, in_table = count_parameters(model.memory), count_parameters(model.memory.table)
    print(f"The memory adds {added:,} parameters, {in_table:,} of them in its table. Losses are in nats per byte.\n")
    windows = text.unfold(0, CONTEXT + 1, CONTEXT)[:2048]
    batches = windows.tensor_split(-(-len(windows) // BATCH))  # of nearly one size, since the report takes their mean
    as_text = SimpleNamespace(decode=lambda ids: bytes(ids).decode("ascii", "backslashreplace"))
    print(inspect_memory(model, batches, lambda batch: next_byte_loss(model, batch), tokenizer=as_text), end="\n\n")

    torch.save(model.state_dict(), path)
    reloaded = Transformer(MEMORY).to(text.device).eval()
    reloaded.load_state_dict(torch.load(path, weights_only=True))
    ids = text.unfold(0, CONTEXT, CONTEXT)[:BATCH].long()
    if not torch.equal(reloaded(ids), model(ids)):
        raise SystemExit(f"The model loaded from {path} gives other logits.")
    print(f"Saved {path}. A new model loaded from it gives equal logits.")


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def read_text(path: Path | None) -> Tensor:
    if path is None:
        # Python's help topics quote each other. A repeated paragraph would leak into the validation text.
        data = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))).encode()
    else:
        data = path.read_bytes()
    if len(data) < (needed := 10 * (CONTEXT + 1)):
        raise ValueError(f"{path} is too short: it has {len(data)} bytes, and training needs at least {needed}")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def split_text(text: Tensor) -> tuple[Tensor, ...]:
    """For training, and the last tenth for validation."""
    return text.tensor_split([len(text) - len(text) // 10])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="any file, read as bytes (default: Python's own help topics)")
    parser.add_argument("--steps", type=int, default=400, help="for each model (default: %(default)s)")
    parser.add_argument("--out", type=Path, default="out/transformer.pt", help="the saved model (default: %(default)s)")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    if args.out.is_dir():
        parser.error(f"--out must be a file, but {args.out} is a folder")
    try:
        text = read_text(args.text)
        args.out.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)))
        text = text.to(accelerator)
    if dist.is_torchelastic_launched():
        dist.init_process_group(dist.get_default_backend_for_device(text.device))

    (training_text, validation_text), models = split_text(text), {}
    for name, memory in ("without memory", None), ("with memory", MEMORY):
        torch.manual_seed(0)
        model = models[name] = Transformer(memory).to(text.device)
        train(model, training_text, args.steps, name)
    if RANK == 0:
        report(models, validation_text, args.out)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
