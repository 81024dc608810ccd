"""The step of the Sinkhorn optimizer: momentum, the balancing of rows and columns, and the table's update."""

from typing import Any

from engram.kernels.contract import compute_dtype
from engram.kernels.declaration import CpuProgram, CudaProgram, Declaration, Program, Sizes
from engram.kernels.sinkhorn import reference, samples
from engram.kernels.sinkhorn.contract import BalanceSpec, ColumnsSpec, DescendSpec, MomentumSpec

# That an ahead-of-time build is for: DeepSeek-V4.1's. The CPU's kernels serve every width.
_BUILT_WIDTH = 256


def _pass_programs(name: str, scratch_rows: int) -> dict[str, Program]:
    def scratch_bytes(spec: Any) -> int:
        return scratch_rows * spec.width * spec.real.itemsize

    return {
        "cpu": CpuProgram(f"sinkhorn.cpu.{name}:{name}_pass", {"D": "width"}, scratch_bytes),
        "cuda": CudaProgram(f"sinkhorn.cuda.{name}:{name}_pass", lambda _, s, sms: s.parts),
        "ascend": Program(f"sinkhorn.ascend.{name}:{name}_pass"),
    }


def _by_gradient(spec: Any, sizes: Sizes) -> list[Any]:
    return list(dict.fromkeys(spec(_BUILT_WIDTH, grad) for _, grad in sizes.table_and_sum_dtypes()))


KERNELS = (
    Declaration(
        "sinkhorn_momentum",
        MomentumSpec,
        reference.momentum_kernel,
        samples.momentum,
        lambda sizes: _by_gradient(MomentumSpec, sizes),
        _pass_programs("momentum", 0),
    ),
    Declaration(
        "sinkhorn_balance",
        BalanceSpec,
        reference.balance_kernel,
        samples.balance,
        lambda sizes: _by_gradient(BalanceSpec, sizes),
        _pass_programs("balance", 2),
    ),
    Declaration(
        "sinkhorn_columns",
        ColumnsSpec,
        reference.columns_kernel,
        samples.columns,
        lambda sizes: dict.fromkeys(ColumnsSpec(compute_dtype(table)) for table, _ in sizes.table_and_sum_dtypes()),
        {
            "cpu": CpuProgram("sinkhorn.cpu.balance:column_step"),
            "cuda": CudaProgram("sinkhorn.cuda.balance:column_step", lambda _, s, sms: 1),
            "ascend": Program("sinkhorn.ascend.balance:column_step"),
        },
    ),
    Declaration(
        "sinkhorn_descend",
        DescendSpec,
        reference.descend_kernel,
        samples.descend,
        lambda sizes: [DescendSpec(_BUILT_WIDTH, grad, table) for table, grad in sizes.table_and_sum_dtypes()],
        _pass_programs("descend", 1),
    ),
)
