"""NVRTC builds every kernel for each architecture. Run with `-s` to see what they use."""

import itertools
import os
import re
import sys
from pathlib import Path

import pytest
from torch import bfloat16, float16, float32

from engram.kernels.backends.cuda import binaries, nvrtc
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
from tests import processes
from tests.kernels.backends.cuda.specs import gate_specs, mixer_specs, weight_specs

TARGETS = "sm_80", "sm_90a", "sm_100a"
USUAL = [*gate_specs(2560), *mixer_specs(2560), *weight_specs(float16)]
USUAL += [
    next(spec for taps in (4, 0) for spec in each.specs_for(Sizes(2560, 4, bfloat16, bfloat16, taps, 3)))
    for each in DECLARATIONS.values()
    if "cuda" in each.programs and each.spec not in map(type, USUAL)
]
OTHER_GATES = [spec for width in (768, 1001, 4096, 5120, 7168, 16384) for spec in gate_specs(width)]
OTHER_GATES += [*gate_specs(2560, dtype=float32), *gate_specs(2560, dtype=float16)]
QUANTIZED = [*LookupSpec.quantized(bfloat16), DecodeSpec("nvfp4", float32)]
SHARED_BYTES_ON_EVERY_GPU = 99 * 1024


def name_of(spec):
    return f"{declaration_of(spec).name}-{spec.hidden_size}"


def compiled(specs, target):
    """Yield each variant with its resources."""
    for spec in specs:
        entry = binaries.fetch(spec, target, BACKEND.compiler)
        for variant in binaries.variants(entry):
            yield spec, variant, nvrtc.resources(variant.binary(entry))


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_builds_without_spills(target):
    """Hopper is where the block shapes were measured, and it alone gets every width."""
    spilling = []
    for spec, variant, used in compiled([*USUAL, *(OTHER_GATES + QUANTIZED) * (target == "sm_90a")], target):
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


def test_a_build_is_cached_and_then_needs_no_compiler():
    spec = weight_specs()[0]
    build = BACKEND.build(spec, "sm_90a")
    assert build.outcome.startswith("compiled for sm_90a: 256 threads")
    assert "0 bytes spilled" in build.outcome
    assert "fused_weight_kernel" in build.source
    entry = binaries.fetch(spec, "sm_90a", without_nvrtc().compiler)
    assert BACKEND.read_cubin(entry, *binaries.variants(entry)).startswith(b"\x7fELF")


NO_TOOLKIT = """
import shutil
from torch import bfloat16, float16, float32
from engram.kernels.backends.cuda.backend import BACKEND
from tests.kernels.backends.cuda.specs import gate_specs

assert not any(map(shutil.which, ["nvcc", "g++", "gcc", "c++"]))
for dtype in bfloat16, float16, float32:
    print(BACKEND.compiler.version, BACKEND.build(gate_specs(768, dtype=dtype)[0], "sm_90a").outcome)
"""


@pytest.mark.slow
@pytest.mark.parametrize("version", [BACKEND.compiler.version, "12.6"])
def test_the_wheels_that_torch_brings_are_enough(version, tmp_path):
    """`make test` unpacks CUDA 12's beside the environment's own."""
    environment = {"PATH": tmp_path, "CUDA_HOME": None, "CUDA_PATH": None, "ENGRAM_CACHE_DIR": tmp_path}
    if version == "12.6":
        if not (wheels := Path(sys.prefix, "nvrtc-12")).exists():
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{wheels} is missing: run `make test`")
        # A torch for CUDA 12 loads its NVRTC at import, and the bindings take the one that is loaded.
        libraries = wheels / "nvidia/cuda_nvrtc/lib"
        environment |= {"PYTHONPATH": wheels, "LD_LIBRARY_PATH": libraries, "LD_PRELOAD": "libnvrtc.so.12"}
    output = processes.run("-c", NO_TOOLKIT, **environment)
    assert len(re.findall(rf"^{version} compiled for sm_90a.* 0 bytes spilled", output, re.MULTILINE)) == 3, output


def test_a_target_that_nvrtc_does_not_know_is_named_and_leaves_no_entry(monkeypatch, tmp_path):
    monkeypatch.setenv("ENGRAM_CACHE_DIR", str(tmp_path))
    with pytest.raises(KernelUnavailableError, match=r"NVRTC \d+\.\d+ failed for sm_990. Install a torch"):
        BACKEND.build(weight_specs()[0], "sm_990")
    assert not list(tmp_path.glob("*/*/*"))


def without_nvrtc():
    absent = nvrtc.Nvrtc()
    absent.version = None
    return CudaBackend(absent, open_driver)


def test_without_nvrtc_a_build_stops_at_the_source(monkeypatch, tmp_path):
    monkeypatch.setenv("ENGRAM_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    backend, spec = CudaBackend(nvrtc.Nvrtc(), open_driver), weight_specs()[0]
    build = backend.build(spec, "sm_80")
    assert build.outcome == f"lowered; not compiled: {nvrtc.MISSING}"
    assert "fused_weight_kernel" in build.source
    with pytest.raises(KernelUnavailableError, match=r"was not found.*pip install '\.\[cuda\]'"):
        binaries.fetch(spec, "sm_80", backend.compiler)


def test_every_size_has_a_block_that_an_sm_holds():
    for width, itemsize in itertools.product((1, 37, 255, 2049, 4096, 5120, 7168, 8191, 12288, 65536), (2, 4)):
        shape = shape_for(width, itemsize)
        assert resident_blocks(shape.threads, max(shape.forward_registers, shape.backward_registers)) >= 1
        assert (shape.chunks == 1) == (width <= 8192)  # a row of several chunks is read twice


@pytest.mark.slow
def test_the_pools_tensors_are_not_loaded_through_the_read_only_cache():
    """NVRTC may use `ld.global.nc` for a `__restrict__` pointer, and for another whose load it merges with that one."""
    merged = {AppendSpec: ("tokens", "joined"), PoolMixSpec: ("tokens", "joined", "values", "past_values", "kv")}
    for spec in (each for each in USUAL if type(each) in merged):
        source, _ = binaries.generate(spec)
        for name in merged.pop(type(spec)):
            assert re.search(rf"\* {name}[,)]", source), name
            assert not re.search(rf"__restrict__ {name}[,)]", source), name
    assert not merged
