"""`python -m engram build`: fills the cache with every kernel that a configuration can ask for."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import torch

from engram.commands.configuration import Configuration
from engram.kernels import cache, contracts, devices


def run(configuration: Configuration, target: str, source_dir: Path | None) -> None:
    configuration.check_device(devices.TARGETS[target])
    if not cache.is_writable(cache.directory()):
        raise ValueError(f"the cache {cache.directory()} is not writable. Set ENGRAM_CACHE_DIR to a folder that is.")
    if source_dir is not None:
        source_dir.mkdir(parents=True, exist_ok=True)
    backend = devices.backend_for(devices.TARGETS[target])
    for spec in specs(configuration):
        source, suffix, outcome = backend.build(spec, target)
        print(f"{_name(spec)}: {outcome}", flush=True)
        if source_dir is not None:
            (source_dir / f"{_name(spec)}-{target}{suffix}").write_text(source)
    print(f"Cache: {cache.directory()}")


def specs(configuration: Configuration) -> Iterator[contracts.Spec]:
    """With and without the residual, frozen or not, and with weights in fp32 or in either activation's dtype."""
    width, hc_mult, dtype, kv_dtype, kernel_size, dilation = configuration
    real = contracts.compute_dtype(dtype, kv_dtype)
    weight_dtypes = [real] if real is torch.float64 else list(dict.fromkeys((real, dtype, kv_dtype)))
    for weight_dtype in weight_dtypes:
        yield contracts.FusedWeightSpec(weight_dtype)
        yield contracts.GradWeightReduceSpec(weight_dtype)
    for residual in True, False:
        for weights in (*weight_dtypes, None):
            yield contracts.GateForwardSpec(width, hc_mult, dtype, kv_dtype, residual, weights)
        yield contracts.GateBackwardSpec(width, hc_mult, dtype, kv_dtype, residual)
        if kernel_size:
            yield contracts.ConvForwardSpec(width, hc_mult, kernel_size, dilation, dtype, residual)
    if kernel_size:
        yield contracts.ConvBackwardSpec(width, hc_mult, kernel_size, dilation, dtype)


def _name(spec: contracts.Spec) -> str:
    words = [type(spec).__name__.removesuffix("Spec")]
    for field, value in dataclasses.asdict(spec).items():
        if field == "residual":
            words.append("residual" if value else "bare")
        else:
            words.append("frozen" if value is None else str(value).removeprefix("torch."))
    return "-".join(words)
