"""Turns a spec into CUDA source. Only a cold cache imports this, and with it TileLang."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import tilelang
import tilelang.cuda.language as T
import torch
from tilelang import tvm
from tilelang.backend.target import determine_target
from tilelang.language.eager.builder import Builder

from engram.kernels import contracts
from engram.kernels.cuda.conv_backward import conv_backward
from engram.kernels.cuda.conv_forward import conv_forward
from engram.kernels.cuda.gate_backward import gate_backward
from engram.kernels.cuda.gate_forward import gate_forward
from engram.kernels.cuda.plan import Plan
from engram.kernels.cuda.signatures import Signature, Variant, signature_of
from engram.kernels.cuda.weights import fused_weight, grad_weight_reduce
from engram.kernels.passes import SkipNeedless

_ROW_PROGRAMS: dict[type, Callable[..., None]] = {
    contracts.GateForwardSpec: gate_forward,
    contracts.GateBackwardSpec: gate_backward,
    contracts.ConvForwardSpec: conv_forward,
    contracts.ConvBackwardSpec: conv_backward,
}
_WEIGHT_PROGRAMS = {contracts.FusedWeightSpec: fused_weight, contracts.GradWeightReduceSpec: grad_weight_reduce}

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

_LOOP_COPYING_PASS = "s_tir.HoistIfThenElse"  # a branch hoisted out of a loop copies the loop


def lower(spec: contracts.Spec, plan: Plan | None, aligned: bool) -> tuple[str, Variant]:
    signature = signature_of(spec)
    builder = Builder()
    with builder.prim_func(signature.name + ("_aligned" if aligned else "")):
        args = SimpleNamespace(**{name: builder.arg(name, declared) for name, declared in _declare(signature).items()})
        if plan is None:
            _WEIGHT_PROGRAMS[type(spec)](args)
        else:
            _ROW_PROGRAMS[type(spec)](spec, plan, aligned, args)
    # Every GPU gets sm_80's instructions, so the host model runs the very source that nvcc compiles.
    target = determine_target({"kind": "cuda", "arch": "sm_80"}, return_object=True)
    with (
        tvm.transform.PassContext(opt_level=3, config=_PASS_CONFIG, instruments=[SkipNeedless(_LOOP_COPYING_PASS)]),
        target,
    ):
        artifact = tilelang.lower(builder.get(), target=target)
    (function,) = artifact.device_mod.functions.values()
    return artifact.kernel_source, Variant(
        name=str(function.attrs["global_symbol"]),
        parameters=[parameter.name for parameter in function.params],
        threads=int(function.attrs["thread_extent"]["threadIdx.x"]),
        shared_bytes=int(function.attrs.get("dyn_shared_memory_buf", 0)),
        stride_multiple=plan.lanes if plan and aligned else 1,
    )


def _declare(signature: Signature) -> dict[str, Any]:
    tensors = {name: T.Tensor((T.int64(_EXTENT),), _dtype_name(dtype)) for name, dtype in signature.tensors.items()}
    return tensors | {name: T.float32() if kind is float else T.int64() for name, kind in signature.scalars.items()}


def _dtype_name(dtype: torch.dtype) -> str:
    return "uint8" if dtype == torch.bool else str(dtype).removeprefix("torch.")
