"""Lowers a spec's TileLang program to C++, and appends the launcher that runs its workers."""

import re
from collections.abc import Callable
from typing import Any

import tilelang
from tilelang import tvm

from engram.kernels import contracts
from engram.kernels.cpu.conv import conv_backward, conv_forward
from engram.kernels.cpu.gate_backward import gate_backward
from engram.kernels.cpu.gate_forward import gate_forward
from engram.kernels.cpu.weights import fused_weight, grad_weight_reduce
from engram.kernels.passes import SkipNeedless

_PROGRAMS: dict[type, Callable[[Any], Any]] = {
    contracts.FusedWeightSpec: fused_weight,
    contracts.GateForwardSpec: gate_forward,
    contracts.GateBackwardSpec: gate_backward,
    contracts.GradWeightReduceSpec: grad_weight_reduce,
    contracts.ConvForwardSpec: conv_forward,
    contracts.ConvBackwardSpec: conv_backward,
}
_C_TYPES = {"P": "void*", "q": "int64_t", "d": "double"}

_LIBRARY = """\
#include "team.h"

static {kernel}
struct Call {{
  const OpenMP* openmp;
{fields}
}};

static void work(const Call& call, int64_t worker, void* scratch) {{
  main_kernel({arguments});
}}

extern "C" bool launch(const char* packed) {{ return Team<Call, work>::run(packed); }}
"""


def generate(spec: contracts.Spec, fields: dict[str, str]) -> str:
    """`fields` gives the `struct` code of each value that a launch packs, in order."""
    # The launch code has checked the bounds, and a check per access would halve the speed.
    config = {"tl.disable_safe_memory_legalize": True}
    with tvm.transform.PassContext(opt_level=3, config=config, instruments=[SkipNeedless()]), tvm.target.Target("c"):
        lowered = tilelang.lower(_PROGRAMS[type(spec)](spec), target="c").kernel_source
    # What comes before the function declares our templates as plain C functions.
    kernel = lowered[lowered.rindex("int32_t main_kernel(") :].rstrip() + "\n"
    parameters = re.findall(r"(\w+\*?) (\w+)[,)]", kernel[: kernel.index("{")])
    return _LIBRARY.format(
        kernel=kernel,
        fields="\n".join(f"  {_C_TYPES[code]} {name};" for name, code in fields.items()),
        arguments=", ".join(f"({kind}){'call.' if name in fields else ''}{name}" for kind, name in parameters),
    )
