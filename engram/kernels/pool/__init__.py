"""A serving step's own kernels, and those of the pool that it continues."""

from engram.kernels.declaration import CpuProgram, CudaProgram, Declaration, Sizes
from engram.kernels.pool import blocks, reference, samples
from engram.kernels.pool.contract import AppendSpec, LocateSpec, MoveSpec, PoolMixSpec


def _mix_specs(sizes: Sizes) -> list[PoolMixSpec]:
    return [PoolMixSpec(*sizes, residual) for residual in (True, False) if sizes.kernel_size]


KERNELS = (
    Declaration(
        "pool_locate",
        LocateSpec,
        reference.locate_kernel,
        samples.locate,
        lambda sizes: [LocateSpec()],
        {"cpu": CpuProgram("pool.cpu:locate"), "cuda": CudaProgram("pool.cuda:locate", blocks.locate_blocks)},
    ),
    Declaration(
        "pool_append",
        AppendSpec,
        reference.append_kernel,
        samples.append,
        lambda sizes: [] if sizes.kernel_size else [AppendSpec()],
        {"cpu": CpuProgram("pool.cpu:append"), "cuda": CudaProgram("pool.cuda:append", blocks.append_blocks)},
    ),
    Declaration(
        "pool_mix",
        PoolMixSpec,
        reference.mix_kernel,
        samples.mix,
        _mix_specs,
        {
            "cpu": CpuProgram("pool.cpu:mix", {"D": "hidden_size"}),
            "cuda": CudaProgram("pool.cuda:mix", blocks.mix_blocks, blocks.aligned_mix_lanes),
        },
    ),
    Declaration(
        "pool_move",
        MoveSpec,
        reference.move_kernel,
        samples.move,
        lambda sizes: [MoveSpec()],
        {
            "cpu": CpuProgram("pool.cpu:move"),
            "cuda": CudaProgram("pool.cuda:move", blocks.move_blocks, lambda spec: blocks.MOVE_LANES),
        },
    ),
)
