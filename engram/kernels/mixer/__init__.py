"""The layer's gate and short convolution in one, forward and backward."""

from collections.abc import Iterator, Mapping
from typing import Any

from engram.kernels.contract import Spec, compute_dtype
from engram.kernels.declaration import CpuProgram, CudaProgram, Declaration, Program, Sizes
from engram.kernels.gate import blocks as gate_blocks
from engram.kernels.mixer import blocks, contract, reference_kernels, samples
from engram.kernels.mixer.cpu import scratch

_ANY_WIDTH = {"D": "hidden_size"}


def _all_specs(sizes: Sizes) -> Iterator[Spec]:
    rows, kernel_size = sizes[:4], sizes.kernel_size
    for dtype in sizes.weight_dtypes():
        yield contract.ScoreSpec(*rows, kernel_size, dtype)
        for grad_dtype in dict.fromkeys((dtype, compute_dtype(dtype))):
            yield contract.ReduceSpec(kernel_size, dtype, grad_dtype)
    for residual in True, False:
        yield contract.MixSpec(*rows, kernel_size, sizes.dilation, residual)
        yield contract.ScoreBackwardSpec(*rows, residual)
    yield contract.MixBackwardSpec(*rows, kernel_size, sizes.dilation)


def _declare(name: str, kind: type[Spec], reference: Any, programs: Mapping[str, Program]) -> Declaration:
    def specs_for(sizes: Sizes) -> list[Spec]:
        return [spec for spec in _all_specs(sizes) if sizes.kernel_size and isinstance(spec, kind)]

    return Declaration(name, kind, reference, samples.run, specs_for, programs)


KERNELS = (
    _declare(
        "mixer_score",
        contract.ScoreSpec,
        reference_kernels.score,
        {
            "cpu": CpuProgram("mixer.cpu.score:score", _ANY_WIDTH, scratch.score_bytes),
            "cuda": CudaProgram("mixer.cuda.score:mixer_score", blocks.score_blocks, gate_blocks.aligned_lanes),
            "ascend": Program("mixer.ascend.score:mixer_score"),
        },
    ),
    _declare(
        "mixer_mix",
        contract.MixSpec,
        reference_kernels.mix,
        {
            "cpu": CpuProgram("mixer.cpu.mix:mix", _ANY_WIDTH),
            "cuda": CudaProgram("mixer.cuda.mix:mixer_mix", blocks.mix_blocks, blocks.mix_aligned_lanes, {"packed": 0}),
            "ascend": Program("mixer.ascend.mix:mixer_mix"),
        },
    ),
    _declare(
        "mixer_mix_backward",
        contract.MixBackwardSpec,
        reference_kernels.mix_backward,
        {
            "cpu": CpuProgram("mixer.cpu.mix_backward:mix_backward", _ANY_WIDTH, scratch.mix_backward_bytes),
            "cuda": CudaProgram(
                "mixer.cuda.mix_backward:mixer_mix_backward",
                blocks.backward_blocks,
                blocks.backward_aligned_lanes,
                {"packed": 0},
            ),
            "ascend": Program("mixer.ascend.mix_backward:mixer_mix_backward"),
        },
    ),
    _declare(
        "mixer_score_backward",
        contract.ScoreBackwardSpec,
        reference_kernels.score_backward,
        {
            "cpu": CpuProgram("mixer.cpu.score_backward:score_backward", _ANY_WIDTH),
            "cuda": CudaProgram(
                "mixer.cuda.score_backward:mixer_score_backward",
                gate_blocks.backward_blocks,
                gate_blocks.aligned_lanes,
                {"masked": 0, "want_x": 1, "past": 0},
            ),
            "ascend": Program("mixer.ascend.score_backward:mixer_score_backward"),
        },
    ),
    _declare(
        "mixer_reduce",
        contract.ReduceSpec,
        reference_kernels.reduce_weights,
        {
            "cpu": CpuProgram("mixer.cpu.reduce:reduce"),
            "cuda": CudaProgram("mixer.cuda.reduce:mixer_reduce", blocks.reduce_blocks),
            "ascend": Program("mixer.ascend.reduce:mixer_reduce"),
        },
    ),
)
