"""Measure speed and memory beside the peers, print the tables, and write them as JSON. Run nothing else meanwhile."""

import argparse
import importlib
import json
import os
from pathlib import Path

import torch

from benchmarks import harness, report

ON_A_GPU = ("gpu", "mixer")
SUITES = (
    "gpu",
    "kernels",
    "gate",
    "mixer",
    "small",
    "startup",
    "layer",
    "training",
    "step",
    "host",
    "tables",
    "formats",
    "rows",
    "sinkhorn",
    "hf",
    "qwen",
    "serving",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    defaults = f"{' and '.join(ON_A_GPU)} on CUDA, and elsewhere all but gpu"
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: {defaults})")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or npu (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=3.0, help="for each comparison (default: %(default)s)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to see that the suites run")
    parser.add_argument("--json", type=Path, default="out/benchmarks.json", help="(default: %(default)s)")
    args = parser.parse_args()
    if unknown := [suite for suite in args.suites if suite not in SUITES]:
        parser.error(f"SUITE must be one of {', '.join(SUITES)}, but got {unknown[0]!r}")
    try:
        device = torch.empty(0, device=args.device).device
    except (RuntimeError, AssertionError) as error:
        parser.error(f"--device {args.device} can't be used: {error}")

    if device.type == "cuda":
        torch.cuda.set_device(device)  # graphs, streams and events use the current one
    os.environ["ENGRAM_BACKEND"] = "tilelang"  # never time the fallback by mistake
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler would announce each start and stop
    options = harness.Options(device, args.quick, 0.0 if args.quick else args.seconds)
    results = {"machine": report.machine(device), "quick": args.quick, "suites": {}}
    print(", ".join(f"{name}: {value}" for name, value in results["machine"].items()))
    args.json.parent.mkdir(parents=True, exist_ok=True)
    for suite in args.suites or (ON_A_GPU if device.type == "cuda" else SUITES[1:]):
        harness.timings.clear()
        tables = importlib.import_module(f"benchmarks.{suite}").run(options)
        for table in tables:
            print(f"\n{report.markdown(table)}", flush=True)
        results["suites"][suite] = {
            "tables": [{"title": table.title, "rows": table.rows} for table in tables],
            "seconds": [{name: timing._asdict() for name, timing in each.items()} for each in harness.timings],
        }
        args.json.write_text(json.dumps(results, indent=1, ensure_ascii=False), encoding="utf-8")
    print(f"\nWrote {args.json}.")


if __name__ == "__main__":
    main()
