"""nvcc builds every kernel for each architecture. Run with `-s` to see what they use."""

import itertools
import os
import re

import pytest
from torch import bfloat16, float16, float32

from engram.kernels.backends import cache
from engram.kernels.backends.cuda import binaries, nvcc
from engram.kernels.backends.cuda.backend import BACKEND, CudaBackend
from engram.kernels.backends.cuda.driver import open_driver
from engram.kernels.backends.cuda.limits import resident_blocks
from engram.kernels.backends.interface import KernelUnavailableError
from engram.kernels.declaration import Sizes
from engram.kernels.gate.blocks import shape_for
from engram.kernels.lookup.contract import DecodeSpec, LookupSpec
from engram.kernels.mixer.contract import MixBackwardSpec, ScoreSpec
from engram.kernels.pool.contract import AppendSpec, PoolMixSpec
from engram.kernels.registry import DECLARATIONS, declaration_of
from tests.kernels.backends.cuda.specs import gate_specs, mixer_specs, weight_specs

TARGETS = "sm_80", "sm_90a", "sm_100a"
USUAL = [*gate_specs(2560), *mixer_specs(2560), *weight_specs(float16)]
USUAL += [
    next(spec for taps in (4, 0) for spec in each.specs_for(Sizes(2560, 4, bfloat16, bfloat16, taps, 3)))
    for each in DECLARATIONS.values()
    if "cuda" in each.programs and each.spec not in map(type, USUAL)
]
OTHER_GATES = [spec for width in (768, 1001, 4096, 5120, 7168, 16384) for spec in gate_specs(width)]
OTHER_GATES += gate_specs(2560, dtype=float32)
QUANTIZED = [*LookupSpec.quantized(bfloat16), DecodeSpec("nvfp4", float32)]
SHARED_BYTES_ON_EVERY_GPU = 99 * 1024


def name_of(spec):
    return f"{declaration_of(spec).name}-{spec.hidden_size}"


@pytest.fixture
def compiler():
    if BACKEND.compiler.version is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(nvcc.MISSING)
    return BACKEND.compiler


def compile_together(specs, target, compiler):
    """Yield each variant with its resources. One run of nvcc, since it takes longer over the headers than a kernel."""
    generated = [binaries.generate(spec) for spec in specs]
    # In one file, the kernels' names would clash, and so would those of their shared arrays.
    own = re.compile(r"(?=_kernel\()|(?<=[^.\w]shared)\b")
    source = "".join(own.sub(f"_{i}", text) for i, (text, _) in enumerate(generated))

    def build(folder):
        (folder / binaries.SOURCE).write_text(source)
        compiler.compile(folder / binaries.SOURCE, folder / binaries.BINARY, target)

    used = nvcc.resources(cache.fetch("cuda", f"{target}-together", source, compiler.version, build))
    for i, (spec, (_, variants)) in enumerate(zip(specs, generated, strict=True)):
        for variant in variants:
            yield spec, variant, used[variant.name.replace("_kernel", f"_{i}_kernel")]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_builds_without_spills(compiler, target):
    """Hopper is where the block shapes were measured, and it alone gets every width."""
    spilling = []
    for spec, variant, used in compile_together(
        [*USUAL, *(OTHER_GATES + QUANTIZED) * (target == "sm_90a")], target, compiler
    ):
        line = (
            f"{target} {variant.name} at width {getattr(spec, 'hidden_size', 'any')}: {variant.threads} threads, "
            f"{used.registers} registers, {used.spill_bytes} bytes spilled, {variant.shared_bytes} bytes shared"
        )
        print(line)
        assert variant.shared_bytes <= SHARED_BYTES_ON_EVERY_GPU
        if used.spill_bytes or used.stack_bytes:
            spilling.append(line)
    assert not spilling


@pytest.mark.slow
@pytest.mark.parametrize("spec", [*gate_specs(2560), *gate_specs(5120), *mixer_specs(2560)[:4]], ids=name_of)
def test_aligned_rows_move_only_in_vectors_with_at_most_one_barrier(spec):
    source, variants = binaries.generate(spec)
    body = source.rpartition(variants[-1].name)[2]
    rows = "|".join(name for name, operand in spec.operands().items() if operand.vectors)
    if isinstance(spec, ScoreSpec):  # it multiplies the weights an element at a time
        rows = "x|keys|value"
    accesses = [line for line in body.splitlines() if re.search(rf"\b({rows})\[", line)]
    sizes = "8|16" if isinstance(spec, MixBackwardSpec) else "16"  # four columns a thread, to save registers
    assert accesses
    assert all(re.match(rf"\s*(load|store)_chunk<({sizes})>", line) for line in accesses)
    assert body.count("__syncthreads") <= 1 + isinstance(spec, MixBackwardSpec)  # its loop has two forms


def test_a_build_is_cached_and_then_needs_no_compiler(compiler):
    spec = weight_specs()[0]
    build = BACKEND.build(spec, "sm_90a")
    assert build.outcome.startswith("compiled for sm_90a: 256 threads")
    assert "0 bytes spilled" in build.outcome
    assert "fused_weight_kernel" in build.source
    cubin = BACKEND.read_cubin(binaries.fetch(spec, "sm_90a", without_nvcc().compiler))
    assert cubin.startswith(b"\x7fELF")


def test_without_a_toolkit_the_wheels_nvcc_builds_against_any_runtime(monkeypatch, tmp_path):
    """The stand-in is laid out as the wheel is, and reports its arguments."""
    script, metadata = tmp_path / "nvidia/cu13/bin/nvcc", tmp_path / "nvidia_cuda_nvcc-13.0.88.dist-info"
    script.parent.mkdir(parents=True)
    script.write_text('#!/bin/sh\necho "$@" > "$0.log"\n')
    script.chmod(0o755)
    metadata.mkdir()
    (metadata / "RECORD").write_text("nvidia/cu13/bin/nvcc,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in "CUDA_HOME", "CUDA_PATH", "PATH":
        monkeypatch.setenv(name, str(tmp_path))
    nvcc.Nvcc().compile(tmp_path / binaries.SOURCE, tmp_path / binaries.BINARY, "sm_80")
    assert "-DCCCL_DISABLE_CTK_COMPATIBILITY_CHECK" in script.with_suffix(".log").read_text().split()


def without_nvcc():
    absent = nvcc.Nvcc()
    absent.path = None
    return CudaBackend(absent, open_driver)


def test_without_nvcc_a_build_stops_at_the_source(monkeypatch, tmp_path):
    monkeypatch.setenv("ENGRAM_CACHE_DIR", str(tmp_path))
    backend, spec = without_nvcc(), weight_specs()[0]
    build = backend.build(spec, "sm_80")
    assert build.outcome == f"lowered; not compiled: {nvcc.MISSING}"
    assert "fused_weight_kernel" in build.source
    with pytest.raises(KernelUnavailableError, match="nvcc was not found"):
        binaries.fetch(spec, "sm_80", backend.compiler)


def test_every_size_has_a_block_that_an_sm_holds():
    for width, itemsize in itertools.product((1, 37, 255, 2049, 4096, 5120, 7168, 8191, 12288, 65536), (2, 4)):
        shape = shape_for(width, itemsize)
        assert resident_blocks(shape.threads, max(shape.forward_registers, shape.backward_registers)) >= 1
        assert (shape.chunks == 1) == (width <= 8192)  # a row of several chunks is read twice


@pytest.mark.slow
def test_the_pools_tensors_are_not_loaded_through_the_read_only_cache():
    """nvcc may use `ld.global.nc` for a `__restrict__` pointer, and for another whose load it merges with that one."""
    merged = {AppendSpec: ("tokens", "joined"), PoolMixSpec: ("tokens", "joined", "values", "past_values", "kv")}
    for spec in (each for each in USUAL if type(each) in merged):
        source, _ = binaries.generate(spec)
        for name in merged.pop(type(spec)):
            assert re.search(rf"\* {name}[,)]", source), name
            assert not re.search(rf"__restrict__ {name}[,)]", source), name
    assert not merged
