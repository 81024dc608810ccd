"""A table's stored formats: lookups, opening a released layer, cold files, and the demo's loss. Takes 4 GB of disk."""

import copy
import dataclasses
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file

from benchmarks.harness import Case, Goal, Options, Table, compare, in_new_process
from benchmarks.sparse_files import write_qwen
from benchmarks.tables import process_bytes
from engram import Engram, EngramConfig
from engram.checkpoint import export_layer, open_layer
from engram.functional.embedding import on_huge_pages
from engram.kernels.lookup.formats import FORMATS
from engram.offload import map_table, pages, quantize_table
from examples import train_transformer as demo

STORED = "bf16", *FORMATS
IN_FILES = "bf16", "fp8", "scalar_fp8", "nvfp4"
KEY = "ple_embedding.ngram_embedding.weight"


def run(options: Options) -> list[Table]:
    tokens, rows_per_head = (4, 10) if options.quick else (4096, 200_000)
    # Qwen's rows, in a narrow layer.
    config = EngramConfig.qwen(hidden_size=32, hc_mult=1, head_dim=160, rows_per_head=rows_per_head)
    resident = [lookups(dataclasses.replace(config, head_dim=width), tokens, options) for width in (160, 256)]
    # The temporary folder may be in memory, where no file is ever cold.
    with tempfile.TemporaryDirectory(dir=None if options.quick else ".") as name:
        folder = Path(name)
        layers = layers_by_format(config, options.device)
        for stored in IN_FILES:
            save_file(export_layer(layers[stored], "qwen", shards=128), folder / stored)
        layers.clear()
        files = [from_a_file(config, folder / stored, min(tokens, 512), options) for stored in IN_FILES]
        opening = [
            opening_qwen(folder / f"qwen-{stored}", stored, options)
            for stored in IN_FILES[:: 4 if options.quick else 1]
        ]
    return [
        *resident,
        Table(f"Reading {min(tokens, 512)} tokens from a file, on the CPU", files, [Goal("cold: gain", least=5)]),
        Table(
            "Opening Qwen's layer from sparse files", opening, [Goal("opening, s", most=2), Goal("peak, GB", most=1)]
        ),
        Table("The demo's validation loss, nats per byte", demo_losses(1 if options.quick else 400)),
    ]


def layers_by_format(config: EngramConfig, device: torch.device) -> dict[str, Engram]:
    layer = Engram(config, 1, device="meta", dtype=torch.bfloat16).requires_grad_(False).to_empty(device=device)
    shared = on_huge_pages(layer.table.weight)
    runs = shared.view(-1, config.rows_multiple, config.head_dim)
    runs.copy_(torch.randn(runs.shape[1:]))  # drawing every row would take a minute
    return {"bf16": layer} | {
        stored: quantize_table(copy.deepcopy(layer, {id(shared): shared}), stored) for stored in IN_FILES[1:]
    }


def lookups(config: EngramConfig, tokens: int, options: Options) -> Table:
    """All tables lie in the same memory: in a virtual machine, where one lies can change its time by a third."""
    layer = Engram(config, 1, device="meta", dtype=torch.bfloat16).requires_grad_(False).to_empty(device=options.device)
    weight, rows = on_huge_pages(layer.table.weight), layer.table.num_embeddings
    runs = weight.view(torch.uint8).view(rows // config.rows_multiple, -1)
    runs.copy_(torch.randint(127, runs.shape[1:]))  # no NaN in any format
    scales = on_huge_pages(runs.new_empty(weight.numel() // 16)).fill_(60)

    def case(name: str) -> Case:
        table = layer.table
        if name in FORMATS:
            table = quantize_table(Engram(config, 1, device="meta", dtype=torch.bfloat16), name).table
            for part, like in table.named_buffers():
                memory = runs.view(-1) if part == "codes" else scales
                setattr(table, part, memory[: like.nbytes].view(like.dtype).view(like.shape))

        def look_up() -> object:
            ids = torch.randint(config.vocab_size, (1, tokens), device=options.device)
            return layer.hasher.look_up(ids, None, None, None, None, table.stored(options.device))

        return look_up

    times = compare({name: case(name) for name in (IN_FILES[:2] if options.quick else STORED)}, options)
    found: list[dict[str, Any]] = [
        {"format": name, "ms": each.median * 1e3, "time / bf16's": each.median / times["bf16"].median}
        for name, each in times.items()
    ]
    title = f"Hash and lookup of {tokens:,} tokens × 16 rows of {config.head_dim}"
    return Table(title, found, [Goal("time / bf16's", most=1.15)])


def from_a_file(config: EngramConfig, path: Path, tokens: int, options: Options) -> dict[str, Any]:
    def opened() -> Case:
        table = map_table(Engram(config, 1, device="meta", dtype=torch.bfloat16), path, KEY).table
        return lambda: table(torch.randint(table.num_embeddings, (tokens, config.heads)))

    def cold() -> float:
        with path.open("rb") as file:
            if hasattr(os, "posix_fadvise"):  # it drops only pages that are on the disk, and not mapped
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        look_up, start = opened(), time.perf_counter()
        look_up()
        return time.perf_counter() - start

    announced, plain = [], []
    for _ in range(1 if options.quick else 3):
        announced.append(cold())
        with mock.patch.object(pages.MappedRows, "announce"):
            plain.append(cold())
    with path.open("rb") as file:
        while file.read(1 << 24):
            pass
    look_up = opened()

    def unwatched() -> object:
        with mock.patch.object(pages, "_disk_reads", int):
            return look_up()

    def watched() -> object:
        with mock.patch.object(pages, "_disk_reads", pages._disk_reads):
            return look_up()

    warm = compare(
        {"watched": watched, "unwatched": unwatched}, dataclasses.replace(options, device=torch.device("cpu"))
    )
    return {
        "format": path.name,
        "cold, ms": statistics.median(announced) * 1e3,
        "cold and unannounced, ms": statistics.median(plain) * 1e3,
        "cold: gain": statistics.median(plain) / statistics.median(announced),
        "warm, ms": warm["watched"].median * 1e3,
        "warm and never announced, ms": warm["unwatched"].median * 1e3,
    }


def opening_qwen(folder: Path, stored: str, options: Options) -> dict[str, Any]:
    folder.mkdir()
    write_qwen(folder, stored, *((256, 100) if options.quick else ()))
    size = sum(path.stat().st_size for path in folder.iterdir())
    return {"format": stored, "files, GB": size / 1e9, **in_new_process({}, open_from_disk, folder)}


def open_from_disk(folder: Path) -> dict[str, Any]:
    start = time.perf_counter()
    layer = open_layer(folder, 1, table="disk")
    seconds = time.perf_counter() - start
    # All of the process, PyTorch included.
    return {"rows": layer.table.num_embeddings, "opening, s": seconds, "peak, GB": process_bytes("VmHWM") / 1e9}


def demo_losses(steps: int) -> list[dict[str, Any]]:
    """One training run of `examples/train_transformer.py`, whose table is then stored in each format."""
    training_text, validation_text = demo.split_text(demo.read_text(None))
    torch.manual_seed(0)
    trained = demo.Transformer(demo.MEMORY)
    demo.train(trained, training_text, steps, "the demo")
    rows = []
    for stored in "fp32", "bf16", *(name for name, kind in FORMATS.items() if kind.holds(demo.MEMORY.head_dim)):
        model = copy.deepcopy(trained)
        if stored == "bf16":
            model.memory.table.bfloat16()
        elif stored != "fp32":
            quantize_table(model.memory, stored)
        rows.append({"format": stored, "loss": f"{demo.validation_loss(model, validation_text):.4f}"})
    return rows
