"""Sizes that fit in the caches, where arithmetic and Python count, and the AVX2 path."""

import torch

from benchmarks import harness
from benchmarks.harness import Goal, Options, Table
from benchmarks.workload import COMPILED, HEADLINE, TINY, Shape, speedups

IN_CACHE = [
    Shape(512, 4, 768),
    Shape(2048, 1, 768, torch.float32),
    Shape(256, 3, 1001, torch.float16),
    Shape(128, 1, 2047),
    Shape(2048, 1, 64, torch.float32),
]
ONE_TOKEN = [Shape(1, 4, 5120), Shape(1, 4, 2560), Shape(1, 1, 768, torch.float32)]


def run(options: Options) -> list[Table]:
    ratio = f"× {COMPILED}"
    if options.quick:
        return [Table("Without gradients", speedups([TINY], options, training=False))]
    tables = [
        Table("A step that fits in the caches", speedups(IN_CACHE, options), [Goal(ratio, 1.5)]),
        Table("One token without gradients", speedups(ONE_TOKEN, options, training=False), [Goal(ratio, 2)]),
    ]
    if options.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        rows = harness.in_new_process({"ATEN_CPU_CAPABILITY": "avx2"}, speedups, [HEADLINE, *IN_CACHE[:3]], options)
        tables.append(Table("A step, with both held to AVX2", rows, [Goal(ratio, 1.5)]))
    return tables
