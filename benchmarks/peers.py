"""Other projects' GPU kernels, behind the signatures of ours. Each joins a comparison where it is installed."""

import functools
import importlib.metadata
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from torch import Tensor


@functools.cache
def _import_alone(distribution: str, file: str) -> ModuleType:
    """These files need only Triton, while their packages would import a whole engine. So `--no-deps` will do."""
    path = Path(str(importlib.metadata.distribution(distribution).locate_file(file)))
    spec = importlib.util.spec_from_file_location(f"peer_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def is_installed(distribution: str) -> bool:
    return any(importlib.metadata.distributions(name=distribution))


def sglang_gate(x: Tensor, kv: Tensor, hidden: Tensor, embed: Tensor) -> Tensor:
    """As of SGLang 0.5.23 and 1.0.1. It has no backward."""
    module = _import_alone("sglang", "sglang/kernels/ops/embeddings/engram_gate.py")
    return module.fused_engram_gate(x, kv.flatten(1), hidden, embed, 1e-20, 1e-6)


def mcore_bridge_mixer(x: Tensor, keys: Tensor, value: Tensor, *weights: Tensor, dilation: int, eps: float) -> Tensor:
    """As of mcore-bridge 1.6.5: one sequence, zero-centred norm weights, and no residual."""
    module = _import_alone("mcore-bridge", "mcore_bridge/model/modules/kernels/ple_kernels.py")
    hidden, embed, norm, conv = weights
    norms = embed.flatten(), hidden.flatten(), norm.flatten()
    rows = (each.squeeze(0) for each in (x, keys, value))  # the backward of `[0]` would copy each gradient
    return module.ple_gate_conv_triton(*rows, *norms, conv, len(hidden), eps, dilation, x.shape[1])
