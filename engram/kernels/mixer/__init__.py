"""The layer's gate and short convolution in one, forward and backward."""

from collections.abc import Iterator
from typing import Any

from engram.kernels.contract import Spec, compute_dtype
from engram.kernels.declaration import Declaration, Sizes
from engram.kernels.gate import blocks as gate_blocks
from engram.kernels.mixer import blocks, contract, reference, samples
from engram.kernels.mixer.cpu import scratch

_ANY_WIDTH = {"D": "hidden_size"}
_UNPACKED, _USUAL = {"packed": 0}, {"masked": 0, "want_x": 1, "past": 0}


def _all_specs(sizes: Sizes) -> Iterator[Spec]:
    rows, kernel_size = sizes.streams(), sizes.kernel_size
    for dtype in sizes.weight_dtypes():
        yield contract.ScoreSpec(*rows, kernel_size, dtype)
        for grad_dtype in dict.fromkeys((dtype, compute_dtype(dtype))):
            yield contract.ReduceSpec(kernel_size, dtype, grad_dtype)
    for residual in True, False:
        yield contract.MixSpec(*rows, kernel_size, sizes.dilation, residual)
        yield contract.ScoreBackwardSpec(*rows, residual)
    yield contract.MixBackwardSpec(*rows, kernel_size, sizes.dilation)


def _declare(name: str, kind: type[Spec], formula: Any) -> Declaration:
    def specs_for(sizes: Sizes) -> list[Spec]:
        return [spec for spec in _all_specs(sizes) if sizes.kernel_size and isinstance(spec, kind)]

    return Declaration(name, kind, formula, samples.run, specs_for)


SCORE = _declare("mixer_score", contract.ScoreSpec, reference.score_kernel)
SCORE.cpu("score:score", _ANY_WIDTH, scratch.score_bytes)
SCORE.cuda("score:mixer_score", blocks.score_blocks, gate_blocks.aligned_lanes)
SCORE.ascend("score:mixer_score")

MIX = _declare("mixer_mix", contract.MixSpec, reference.mix_kernel)
MIX.cpu("mix:mix", _ANY_WIDTH)
MIX.cuda("mix:mixer_mix", blocks.mix_blocks, blocks.mix_aligned_lanes, _UNPACKED)
MIX.ascend("mix:mixer_mix")

MIX_BACKWARD = _declare("mixer_mix_backward", contract.MixBackwardSpec, reference.mix_backward_kernel)
MIX_BACKWARD.cpu("mix_backward:mix_backward", _ANY_WIDTH, scratch.mix_backward_bytes)
MIX_BACKWARD.cuda("mix_backward:mixer_mix_backward", blocks.backward_blocks, blocks.backward_aligned_lanes, _UNPACKED)
MIX_BACKWARD.ascend("mix_backward:mixer_mix_backward")

SCORE_BACKWARD = _declare("mixer_score_backward", contract.ScoreBackwardSpec, reference.score_backward_kernel)
SCORE_BACKWARD.cpu("score_backward:score_backward", _ANY_WIDTH)
SCORE_BACKWARD.cuda(
    "score_backward:mixer_score_backward", gate_blocks.backward_blocks, gate_blocks.aligned_lanes, _USUAL
)
SCORE_BACKWARD.ascend("score_backward:mixer_score_backward")

REDUCE = _declare("mixer_reduce", contract.ReduceSpec, reference.reduce_kernel)
REDUCE.cpu("reduce:reduce")
REDUCE.cuda("reduce:mixer_reduce", blocks.reduce_blocks)
REDUCE.ascend("reduce:mixer_reduce")

KERNELS = SCORE, MIX, MIX_BACKWARD, SCORE_BACKWARD, REDUCE
