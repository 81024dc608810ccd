"""`RowAdam`'s step."""

from engram.kernels.declaration import CpuProgram, CudaProgram, Declaration, Program
from engram.kernels.row_adam import reference, samples
from engram.kernels.row_adam.contract import RowAdamSpec
from engram.kernels.row_sums import table_and_sum_dtypes, warps

_STATES = (False, True), (True, True), (True, False)  # `row_wise` and `keeps_mean`

KERNELS = (
    Declaration(
        "row_adam",
        RowAdamSpec,
        reference.row_adam_kernel,
        samples.row_adam,
        lambda sizes: [RowAdamSpec(*each, *state) for each in table_and_sum_dtypes(sizes) for state in _STATES],
        {
            "cpu": CpuProgram("row_adam.cpu:row_adam"),
            "cuda": CudaProgram("row_adam.cuda:row_adam", warps.one_for_each_entry, warps.aligned_lanes),
            "ascend": Program("row_adam.ascend:row_adam"),
        },
    ),
)
