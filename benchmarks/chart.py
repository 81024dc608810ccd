"""Draws the README's chart from the JSON of `python -m benchmarks gate`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.gate import KEEPING
from benchmarks.workload import COMPILED, OURS


def draw(results: dict) -> Figure:
    _, plain, *others = results["suites"]["gate"]["tables"]
    keeping = [table for table in others if table["title"] == KEEPING]
    bars = [(COMPILED, plain, COMPILED, "#b8bec6")]
    bars += [(f"{COMPILED}, under tcmalloc", table, COMPILED, "#6b7580") for table in keeping]
    bars += [(OURS, plain, OURS, "#0b72c9")]

    figure = Figure(figsize=(9, 4), layout="constrained")
    axes, width = figure.subplots(), 0.84 / len(bars)
    for i, (label, table, peer, colour) in enumerate(bars):
        times = [row[f"{peer} ms"] for row in table["rows"]]
        drawn = axes.bar([place + i * width for place in range(len(times))], times, width, label=label, color=colour)
        axes.bar_label(drawn, fmt="%.0f", fontsize=8, padding=1)
    tokens, streams, _ = plain["rows"][0]["shape"].split(" × ")
    names = [row["shape"].split(" × ")[-1].replace(" ", "\n") for row in plain["rows"]]
    axes.set_xticks([place + width * (len(bars) - 1) / 2 for place in range(len(names))], names)
    axes.set(xlabel="width and dtype", ylabel="milliseconds (less is better)")
    machine = results["machine"]
    title = f"Forward plus backward, {tokens} tokens × {streams} streams"
    axes.set_title(
        f"{title}\n{machine['device']}, {machine['instructions']}, {machine['threads']} threads", fontsize=10
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=3, fontsize=9)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("--json", type=Path, default="out/benchmarks.json", help="(default: %(default)s)")
    parser.add_argument("--out", type=Path, default="docs/images/speed.png", help="(default: %(default)s)")
    args = parser.parse_args()
    try:
        figure = draw(json.loads(args.json.read_bytes()))
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"--json must be a file that `python -m benchmarks gate` wrote, but reading it gave {error!r}")
    figure.savefig(args.out, dpi=110)


if __name__ == "__main__":
    main()
