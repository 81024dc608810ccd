"""The kernels that sum a table's gradient by row."""

import pytest
import torch
from torch import bfloat16, float16, float32, float64
from torch.library import opcheck

from engram.dispatch import first_use
from engram.dispatch.selection import find
from engram.functional import row_adam
from engram.functional.row_sums import dense_sums, summed_parts, table_gradient
from engram.functional.square_sum import square_sum
from engram.kernels.backends.interface import KernelUnavailableError
from engram.kernels.contract import READ
from engram.kernels.plan import Plan
from engram.kernels.row_adam.contract import RowAdamSpec
from engram.kernels.row_sums import plan
from engram.kernels.row_sums.contract import CHUNK, AddRowsSpec, RowSumsSpec
from engram.kernels.square_sum.contract import PART, SquareSumSpec
from engram.modules.table import Table
from tests.oracle import assert_close, assert_same_bits
from tests.rows.problems import DTYPES, ROWS, exact_sums, launched, lookups

ops = torch.ops.engram


def check_sums(device, rows, values, dtype, size=ROWS):
    """Both layouts of the result."""
    expected, on_device = exact_sums(rows, values, size), (rows.to(device), values.to(device))
    dense = dense_sums(*on_device, size, dtype).cpu()
    assert_close(dense, expected)
    padded_rows, sums = (each.cpu() for each in ops.padded_row_sums(*on_device, dtype))
    assert torch.equal(padded_rows, rows.sort().values)
    is_padding = torch.cat([torch.tensor([False]), padded_rows.diff() == 0])
    assert_same_bits(sums[~is_padding], dense[rows.unique()])
    assert sums[is_padding].eq(0).all()


@pytest.mark.parametrize(("dtype", "sum_dtype"), [*zip(DTYPES, DTYPES, strict=True), (bfloat16, float32)], ids=str)
def test_sums_follow_the_oracle(device, dtype, sum_dtype):
    for width in 1, 37, 160, 516:
        check_sums(device, *lookups(width, dtype), sum_dtype)


def test_runs_may_begin_and_end_anywhere_in_a_chunk(device):
    for lengths in [1], [CHUNK], [CHUNK + 1], [CHUNK - 1, 2, CHUNK - 1, CHUNK, 1], [1, 3 * CHUNK - 1, 35 * CHUNK + 1]:
        rows = torch.repeat_interleave(torch.tensor(lengths)).flip(0)
        check_sums(device, rows, lookups(4, float32, len(rows))[1], float32)


@pytest.mark.parametrize("device", ["cpu", "cuda-model"], indirect=True)
@pytest.mark.parametrize("width", [3, 160])
def test_a_run_is_summed_in_order_within_each_chunk_and_then_by_chunk(device, width):
    rows = torch.repeat_interleave(torch.tensor([3, 1, 7, 9, 20, 30, 10 * CHUNK, 2, 5]))
    values, expected = lookups(width, float32, len(rows))[1], torch.zeros(9, width)
    for chunk_rows, chunk_values in zip(rows.split(CHUNK), values.split(CHUNK), strict=True):
        parts = torch.zeros_like(expected)
        for row, value in zip(chunk_rows, chunk_values, strict=True):
            parts[row] += value
        expected += parts
    assert_same_bits(dense_sums(rows, values, 9, float32), expected)


def test_sums_in_fp64(spy):
    check_sums("cpu", *lookups(37, float64), float64)
    assert spy.launches


@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
def test_the_reference_s_sums(reference, dtype):
    check_sums("cpu", *lookups(37, dtype), dtype)


def test_one_row_that_fills_the_batch_is_shared_out_and_rounded_once(device):
    """The last launch, in which one worker has the row, needs only a chunk of the values."""
    entries = 64 * CHUNK
    values, rows = torch.ones(entries, 8, dtype=bfloat16, device=device), torch.full((entries,), 3, device=device)
    sums, items = torch.zeros(4, 8, dtype=bfloat16, device=device), []

    def find_and_spoil(spec, device):
        def kernel(tensors, scalars):
            find(spec, device)(tensors, scalars)
            items.append(spec.grid(scalars).items)
            values[CHUNK:] = torch.nan

        return kernel

    plan.sum_runs(Plan(values.device, find_and_spoil), values, rows, torch.arange(entries, device=device), rows, sums)
    assert items == [64, 64]
    assert sums.tolist() == [[0] * 8] * 3 + [[entries] * 8]


def test_no_thread_count_changes_a_sum(spy):
    rows, values = lookups(64, float32, 5000)
    before, results = torch.get_num_threads(), []
    try:
        for threads in 1, 2, 3:
            torch.set_num_threads(threads)
            results.append((dense_sums(rows, values, ROWS, float32), square_sum(values)))
    finally:
        torch.set_num_threads(before)
    assert_close(results[0][0], exact_sums(rows, values))
    for sums, squares in results[1:]:
        assert torch.equal(sums, results[0][0]) and squares == results[0][1]


def test_a_nan_stays_in_its_row_and_column(device):
    rows, values = lookups(37, bfloat16)
    values[(rows == 7).nonzero()[-1], 5] = values[(rows != 7).nonzero()[0], 36] = torch.nan
    sums = dense_sums(rows.to(device), values.to(device), ROWS, bfloat16)
    assert torch.equal(sums.isnan().cpu(), exact_sums(rows, values).isnan()) and sums.isnan().sum() == 2


def test_strided_misaligned_and_empty_gradients(as_on_device):
    rows, values = (each.to(as_on_device) for each in lookups(41, bfloat16))
    for grad in values[:, 1:], values[:1, :40].expand(300, 40), values.flatten()[1:12001].view(300, 40), values[:0]:
        expected = exact_sums(rows[: len(grad)].cpu(), grad.cpu())
        for sparse in False, True:
            with torch.no_grad():
                assert_close(
                    table_gradient(rows[: len(grad)], grad, ROWS, grad.shape[1], sparse).cpu().to_dense(), expected
                )


@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
def test_micro_batches_add_up_exactly(as_on_device, dtype):
    table, expected = Table(ROWS, 260, sparse=True, dtype=dtype, device=as_on_device), 0
    for seed in range(6):
        rows = lookups(1, dtype, 20 + seed, seed)[0]
        # One micro-batch's sums fit bf16, and their totals don't.
        values = torch.randint(1, 8, (len(rows), 260), generator=torch.Generator().manual_seed(seed)) / 2**seed
        table(rows.to(as_on_device)).backward(values.to(as_on_device, dtype))
        expected = expected + exact_sums(rows, values)
        assert torch.equal(table.weight.grad.cpu().to_dense(), expected.to(dtype))
    assert "AddRows" in launched(as_on_device)
    rows = summed_parts(table.weight.grad)[0].cpu()
    assert rows.unique_consecutive().sort().values.tolist() == expected.any(1).nonzero().flatten().tolist()


@pytest.mark.parametrize("dtype", [bfloat16, float16, float32, float64], ids=str)
def test_the_sum_of_squares(spy, dtype):
    for size in 1, PART - 1, 3 * PART + 5:
        values = 300 * lookups(1, dtype, size)[1]  # whose squares overflow fp16
        assert_close(square_sum(values), values.double().square().sum())
    assert len(spy.launches) == 3


SPECS = [
    RowSumsSpec(bfloat16, bfloat16),
    AddRowsSpec(bfloat16, bfloat16),
    RowAdamSpec(bfloat16, bfloat16, row_wise=False),
    RowAdamSpec(bfloat16, bfloat16, row_wise=True),
]


def check_first_use(spec, device):
    kernel = find(spec, device)
    first_use.verify(spec, kernel, device)

    def spoiled(tensors, scalars):
        kernel(tensors, scalars)
        written = [name for name, each in spec.operands().items() if each.access is not READ]
        [getattr(tensors, name) for name in written if getattr(tensors, name) is not None][-1].mul_(1.1)

    with pytest.raises(KernelUnavailableError, match="differs from the reference"):
        first_use.verify(spec, spoiled, device)


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_the_first_use_check_tells_right_from_wrong(device, spec):
    check_first_use(spec, device)


def test_the_first_use_check_of_the_sum_of_squares(spy):
    check_first_use(SquareSumSpec(bfloat16), torch.device("cpu"))


@pytest.mark.slow
def test_opcheck(spy):
    rows, values = lookups(8, bfloat16)
    opcheck(ops.padded_row_sums, (rows, values, float32))
    opcheck(ops.dense_row_sums, (rows, values, ROWS, bfloat16))
    opcheck(ops.square_sum, (values,))
    state = torch.ones(ROWS, 8, dtype=bfloat16), torch.ones(ROWS, 8), torch.ones(ROWS, 1)
    tensors = *ops.padded_row_sums(rows, values, bfloat16), torch.tensor(2), torch.tensor(0.5), *state
    opcheck(row_adam._op.custom, (*tensors, 0, 0.1, 0.9, 0.99, 1e-8, False, True))
    assert set(launched(torch.device("cpu"))) == {"RowSums", "SquareSum", "RowAdam"}


def test_the_ops_refuse_bad_input(spy):
    rows, values = lookups(8, float32)
    for arguments, error, message in (
        ((rows[1:], values), ValueError, r"rows must have the shape \[300\], but got \[299\]"),
        ((rows.int(), values), TypeError, "rows must be torch.int64, but got torch.int32"),
        ((rows, values[0]), ValueError, r"values must have shape \[entries, width\], but got \[8\]"),
        ((rows, values.long()), TypeError, "values must be bfloat16"),
    ):
        with pytest.raises(error, match=message):
            ops.padded_row_sums(*arguments, float32)
        with pytest.raises(error, match=message):
            ops.dense_row_sums(*arguments, ROWS, float32)
    assert not spy.launches
