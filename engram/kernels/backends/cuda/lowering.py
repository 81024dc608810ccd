"""Turns a spec into CUDA source. Only a cold cache imports this, and with it TileLang."""

import functools
import re
import threading
from types import SimpleNamespace
from typing import Any

import tilelang
import tilelang.cuda.language as T
import torch
from tilelang import tvm
from tilelang.backend.target import determine_target
from tilelang.language.eager.builder import Builder
from tvm.script.ir_builder import IRBuilder

from engram.kernels.backends.passes import SkipNeedless
from engram.kernels.contract import FLOAT, Spec
from engram.kernels.registry import declaration_of

# Tensors are flat and indexed by their strides. This extent makes TileLang keep every index in 64 bits.
_EXTENT = 1 << 60

_PASS_CONFIG = {
    # The programs place their own guards and barriers, and the host model checks them.
    "tl.disable_safe_memory_legalize": True,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_shared_memory_reuse": True,  # reuse would need the barriers that are off
    "tl.disable_buffer_init_check": True,
    "tl.disable_loop_unswitching": True,
    "arith.z3_rlimit": 1,  # nothing here needs a proof
}

_SKIPPED: tuple[Any, ...] = (
    "s_tir.HoistIfThenElse",  # a branch hoisted out of a loop copies the loop
    *(("tl.Simplify", run) for run in (2, 3, 7)),  # these follow passes that leave our programs as they are
)

# As in TileLang's own `par_compile`, only the passes run side by side.
_tracing = threading.Lock()


@functools.lru_cache(maxsize=256)  # a process may build for several GPUs
def lower(
    spec: Spec, suffix: str, aligned_lanes: int | None, constants: tuple[tuple[str, int], ...]
) -> tuple[str, Any]:
    """The source of one variant, and the fields of its `binaries.Variant`."""
    with _tracing:
        program = _trace(spec, suffix, aligned_lanes is not None, dict(constants))
    # Every GPU gets sm_80's instructions, so the host model runs the very source that NVRTC compiles.
    target = determine_target({"kind": "cuda", "arch": "sm_80"}, return_object=True)
    with (
        tvm.transform.PassContext(opt_level=3, config=_PASS_CONFIG, instruments=[SkipNeedless(*_SKIPPED)]),
        target,
    ):
        artifact = tilelang.lower(program, target=target)
    (function,) = artifact.device_mod.functions.values()
    name, parameters = str(function.attrs["global_symbol"]), [parameter.name for parameter in function.params]
    threads, shared = function.attrs["thread_extent"]["threadIdx.x"], function.attrs.get("dyn_shared_memory_buf", 0)
    source = '#include "prelude.h"\n' + re.sub(r"#include <.*>\n", "", artifact.kernel_source)
    # For Blackwell, NVRTC would keep these offsets in two registers each, and `mix_backward` has none to spare.
    for array in re.findall(r"__shared__ .* (\w+)\[\];", source):
        source = source.replace(f"({array} + (", f"({array} + (int)(")
    return source, (name, parameters, int(threads), int(shared), aligned_lanes, dict(constants))


def _trace(spec: Spec, suffix: str, aligned: bool, constants: dict[str, int]) -> Any:
    builder, entry = Builder(), declaration_of(spec).programs["cuda"].resolve()
    with builder.prim_func(declaration_of(spec).name + suffix):
        declared = {name: builder.arg(name, kind) for name, kind in _declare(spec).items()}
        entry(spec, aligned, SimpleNamespace(**declared | constants))
        # TileLang renames a parameter after each local that it is assigned to, and the launcher finds them by name.
        for name, parameter in declared.items():
            IRBuilder.name(name, parameter)
    return builder.get()


def _declare(spec: Spec) -> dict[str, Any]:
    tensors = {name: T.Tensor((T.int64(_EXTENT),), _dtype_name(each.dtype)) for name, each in spec.operands().items()}
    scalars = {name: T.float32() if kind is FLOAT else T.int64() for name, kind in spec.scalar_kinds.items()}
    return tensors | scalars | {"blocks": T.int32()}


def _dtype_name(dtype: torch.dtype) -> str:
    return "uint8" if dtype == torch.bool else str(dtype).removeprefix("torch.")
