"""Lowers a TileLang program to C++, and appends the launcher that runs its workers."""

import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import tilelang
import tilelang.cpu.language as T
import torch
from tilelang import tvm
from tilelang.language.eager.builder import Builder
from tvm.script.ir_builder import IRBuilder

from engram.kernels.backends.cpu.simd import scalar_type
from engram.kernels.backends.passes import SkipNeedless
from engram.kernels.contract import Spec

# A program may take these beside its contract's values: its worker's index, their count, and its thread's memory.
_FROM_THE_TEAM = {"worker": "worker", "workers": "call.workers", "scratch": "scratch"}
_C_TYPES = {"P": "void*", "q": "int64_t", "d": "double"}

_LIBRARY = """\
#include "team.h"

static {kernel}
struct Call {{
  const OpenMP* openmp;
  int64_t scratch_bytes, threads, workers;
  struct {{
{fields}
  }} given;
}};

static void work(const Call& call, int64_t worker, void* scratch) {{
  main_kernel({arguments});
}}

extern "C" bool launch(const char* packed) {{ return Team<Call, work>::run(packed); }}
"""


def generate(spec: Spec, entry: Callable[[Any, Any], None], fields: dict[str, str]) -> str:
    """`fields` gives the `struct` code of each value that a launch packs, in order."""
    program = _trace(spec, entry, fields)
    # The op has checked the bounds, and a check per access would halve the speed.
    config = {"tl.disable_safe_memory_legalize": True}
    with tvm.transform.PassContext(opt_level=3, config=config, instruments=[SkipNeedless()]), tvm.target.Target("c"):
        lowered = tilelang.lower(program, target="c").kernel_source
    # What comes before the function declares our templates as plain C functions.
    kernel = lowered[lowered.rindex("int32_t main_kernel(") :].rstrip() + "\n"
    parameters = re.findall(r"(\w+\*?) (\w+)[,)]", kernel[: kernel.index("{")])
    return _LIBRARY.format(
        kernel=kernel,
        fields="\n".join(f"    {_C_TYPES[code]} {name};" for name, code in fields.items()),
        arguments=", ".join(f"({kind}){_FROM_THE_TEAM.get(name, 'call.given.' + name)}" for kind, name in parameters),
    )


def _trace(spec: Spec, entry: Callable[[Any, Any], None], fields: dict[str, str]) -> Any:
    dtypes = {name: each.dtype for name, each in spec.operands().items()}
    dtypes["scratch"] = getattr(spec, "real", torch.uint8)
    kinds = {name: T.float64() if code == "d" else T.int64() for name, code in fields.items() if name not in dtypes}
    # A flat buffer this long is indexed with 64 bits.
    kinds |= {name: T.Tensor((2**62,), scalar_type(dtype)) for name, dtype in dtypes.items()}
    kinds |= {"worker": T.int64(), "workers": T.int64()}
    builder = Builder()
    with builder.prim_func("main"):
        declared = {name: builder.arg(name, kind) for name, kind in kinds.items()}
        with T.Kernel(1):
            entry(spec, SimpleNamespace(**declared))
        # TileLang renames a parameter after the last macro argument that received it. A launch needs its own name.
        for name, parameter in declared.items():
            IRBuilder.name(name, parameter)
    return builder.get()
