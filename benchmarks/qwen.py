"""A whole Qwen with `table="disk"`: a tiny model, so that the table's share of the time is at its largest."""

import functools
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import engram.hf
from benchmarks import harness, sparse_files
from benchmarks.harness import Goal, Options, Table

NEW_TOKENS = 16


def run(options: Options) -> list[Table]:
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as real, tempfile.TemporaryDirectory() as small:
        sparse_files.write_tiny_qwen(Path(real), 1000 if options.quick else 20_000_000)
        sparse_files.write_tiny_qwen(Path(small), 1000 if options.quick else 100_000)
        opened = harness.in_new_process({}, _open, real)
        resident = transformers.AutoModelForCausalLM.from_pretrained(small)
        models = {"resident": resident, "disk": engram.hf.from_pretrained(real, table="disk")}
        models["host"] = engram.hf.from_pretrained(small, table="host")
        rows = [_decode(models, batch, options) for batch in (1, 16)]
    return [
        Table("Opening it, after the imports", [opened], [Goal("seconds", most=5), Goal("peak GB", most=1)]),
        Table(
            "Decoding with the rows in the page cache. A resident or host table is a 200th of the size.",
            rows,
            [Goal("disk / resident", most=1.05)],
        ),
    ]


def _open(folder: str) -> dict[str, Any]:
    start = time.perf_counter()
    model = engram.hf.from_pretrained(folder, table="disk")
    seconds = time.perf_counter() - start
    (peak,) = (line.split()[1] for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    table = sum(each.nbytes for key, each in model.state_dict().items() if "ngram_embedding" in key)
    return {"table GB": table / 1e9, "seconds": seconds, "peak GB": int(peak) * 1024 / 1e9}


def _decode(models: dict[str, Any], batch: int, options: Options) -> dict[str, Any]:
    ids, count = torch.randint(2, 1000, (batch, 4)), 2 if options.quick else NEW_TOKENS
    settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    settings["attention_mask"] = torch.ones_like(ids, device=options.device)
    cases = {
        name: functools.partial(model.to(options.device).generate, ids.to(options.device), **settings)
        for name, model in models.items()
    }
    times = {name: timing.median for name, timing in harness.compare(cases, options).items()}
    ratios = {f"{name} / resident": times[name] / times["resident"] for name in ("disk", "host")}
    return {"sequences": batch, "resident, ms a step": 1e3 * times["resident"] / count} | ratios
