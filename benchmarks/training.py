"""What the default layer adds to a training step of a small GPT, under bf16 autocast with `create_optimizer`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness import Case, Goal, Options, Table, compare
from engram import Engram, EngramConfig
from engram.optim import create_optimizer

BLOCKS, HEADS, VOCAB, BATCH = 6, 8, 8192, 8


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, width: int, length: int, memory: EngramConfig | None) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(VOCAB, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(BLOCKS))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCAB, bias=False))
        self.memory = None if memory is None else Engram(memory, 1)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.blocks[0](self.words(ids) + self.places.weight)
        x = x if self.memory is None else self.memory(x, ids)
        for block in self.blocks[1:]:
            x = block(x)
        return self.head(x)


def step_of(model: nn.Module, loss: Any, length: int, device: torch.device) -> Case:
    """With new random ids each time, so nearly every n-gram reads rows of its own."""
    optimizer = create_optimizer(model.to(device), 1e-4, 0.1)

    def step() -> None:
        with torch.autocast(device.type, torch.bfloat16):
            result = loss(torch.randint(VOCAB, (BATCH, length + 1), device=device))
        result.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def run(options: Options) -> list[Table]:
    (width, length), sizes = ((16, 4), {"rows_per_head": 16}) if options.quick else ((512, 256), {})
    configs = {kind: EngramConfig(width, VOCAB, sparse=kind == "sparse", **sizes) for kind in ("sparse", "dense")}

    def whole(config: EngramConfig | None) -> Case:
        model = Gpt(width, length, config)

        def loss(ids: Tensor) -> Tensor:
            return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())

        return step_of(model, loss, length, options.device)

    def alone(config: EngramConfig) -> Case:
        layer, hidden = Engram(config, 1), torch.randn(BATCH, length, width, device=options.device, requires_grad=True)
        return step_of(layer, lambda ids: layer(hidden, ids[:, :-1]).mean(), length, options.device)

    cases = {"none": whole(None)} | {kind: whole(config) for kind, config in configs.items()}
    times = compare(cases | {f"{kind} alone": alone(config) for kind, config in configs.items()}, options)
    base = times["none"].median
    rows: list[dict[str, Any]] = [{"memory": "none", "step ms": base * 1e3}]
    for kind in configs:
        step, own = times[kind].median, times[f"{kind} alone"].median
        rows.append({"memory": f"a {kind} table", "step ms": step * 1e3, f"{kind} adds %": (step / base - 1) * 100})
        rows[-1] |= {"the layer alone, ms": own * 1e3, "that in %": own / base * 100}
    title = f"A step of a GPT of {BLOCKS} blocks and width {width}, on {BATCH * length:,} tokens"
    return [Table(title, rows, [Goal("sparse adds %", most=3)])]
