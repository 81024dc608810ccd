"""A serving step's own kernels, and those of the pool that it continues."""

from engram.kernels.declaration import Declaration, Sizes
from engram.kernels.pool import blocks, reference, samples
from engram.kernels.pool.contract import AppendSpec, LocateSpec, MoveSpec, PoolMixSpec


def _append_specs(sizes: Sizes) -> list[AppendSpec]:
    return [] if sizes.kernel_size else [AppendSpec()]


def _mix_specs(sizes: Sizes) -> list[PoolMixSpec]:
    return [PoolMixSpec(*sizes, residual) for residual in (True, False) if sizes.kernel_size]


LOCATE = Declaration("pool_locate", LocateSpec, reference.locate_kernel, samples.locate, lambda sizes: [LocateSpec()])
LOCATE.cpu("locate")
LOCATE.cuda("locate", blocks.locate_blocks)

APPEND = Declaration("pool_append", AppendSpec, reference.append_kernel, samples.append, _append_specs)
APPEND.cpu("append")
APPEND.cuda("append", blocks.append_blocks)

MIX = Declaration("pool_mix", PoolMixSpec, reference.mix_kernel, samples.mix, _mix_specs)
MIX.cpu("mix", {"D": "hidden_size"})
MIX.cuda("mix", blocks.mix_blocks, blocks.aligned_mix_lanes)

MOVE = Declaration("pool_move", MoveSpec, reference.move_kernel, samples.move, lambda sizes: [MoveSpec()])
MOVE.cpu("move")
MOVE.cuda("move", blocks.move_blocks, lambda spec: blocks.MOVE_LANES)
