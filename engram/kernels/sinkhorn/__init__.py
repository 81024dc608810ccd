"""The step of the Sinkhorn optimizer: momentum, the balancing of rows and columns, and the table's update."""

from collections.abc import Iterable

from engram.kernels.contract import compute_dtype
from engram.kernels.declaration import Declaration, Sizes
from engram.kernels.sinkhorn import reference, samples
from engram.kernels.sinkhorn.contract import BalanceSpec, ColumnsSpec, DescendSpec, MomentumSpec, RowsSpec

# That an ahead-of-time build is for: DeepSeek-V4.1's. The CPU's kernels serve every width.
_BUILT_WIDTH = 256


def _declare_pass(name: str, kind: type[RowsSpec], scratch_rows: int) -> None:
    def specs_for(sizes: Sizes) -> Iterable[RowsSpec]:
        """Only the last pass knows the table's dtype."""
        pairs = [(grad, table)[: 1 + (kind is DescendSpec)] for table, grad in sizes.table_and_sum_dtypes()]
        return dict.fromkeys(kind(_BUILT_WIDTH, *dtypes) for dtypes in pairs)

    kernel = Declaration(
        f"sinkhorn_{name}", kind, getattr(reference, f"{name}_kernel"), getattr(samples, name), specs_for
    )
    kernel.cpu(f"{name}:{name}_pass", {"D": "width"}, lambda spec: scratch_rows * spec.width * spec.real.itemsize)
    kernel.cuda(f"{name}:{name}_pass", lambda _, s, sms: s.parts)
    kernel.ascend(f"{name}:{name}_pass")


def _columns_specs(sizes: Sizes) -> Iterable[ColumnsSpec]:
    return dict.fromkeys(ColumnsSpec(compute_dtype(table)) for table, _ in sizes.table_and_sum_dtypes())


_declare_pass("momentum", MomentumSpec, scratch_rows=0)
_declare_pass("balance", BalanceSpec, scratch_rows=2)
_declare_pass("descend", DescendSpec, scratch_rows=1)

COLUMNS = Declaration("sinkhorn_columns", ColumnsSpec, reference.columns_kernel, samples.columns, _columns_specs)
COLUMNS.cpu("balance:column_step")
COLUMNS.cuda("balance:column_step", lambda _, s, sms: 1)
COLUMNS.ascend("balance:column_step")
