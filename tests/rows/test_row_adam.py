"""`RowAdam` against an fp64 oracle, and its stochastic rounding."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import bfloat16, float16, float32, float64, nn
from torch.utils.flop_counter import FlopCounterMode

from engram.optim import RowAdam
from tests.oracle import assert_close, assert_same_bits
from tests.rows.problems import DTYPES, ROWS, ExactAdam, exact_sums, give_gradient, launched, lookups, new_table

OPTIONS = {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-2}
MOMENTS = "exp_avg", "exp_avg_sq"
either_moment = pytest.mark.parametrize("row_wise", [False, True], ids=["full", "row-wise"])


def step(table, optimizer, seed):
    rows, values = lookups(table.shape[1], table.dtype, 70, seed)
    give_gradient(table, rows, values)
    optimizer.step()
    return rows


def check_steps(table, row_wise, maximize=False, steps_before=0, **options):
    """Each step from the table as it is, so that a rounding of the table can't hide an error of a later one."""
    options = OPTIONS | options
    group = {"params": [table], "maximize": maximize}
    optimizer = RowAdam([group], **options, row_wise=row_wise, stochastic_rounding=False)
    exact = ExactAdam(table, **options, row_wise=row_wise, maximize=maximize)
    exact.steps = optimizer.state[table]["step"] = steps_before
    for seed in range(3):
        before = table.detach().cpu().clone()
        exact.weight = before.double().clone()
        rows = step(table, optimizer, seed)
        exact.step(rows, table.grad.cpu().to_dense())
        untouched = ~torch.isin(torch.arange(ROWS), rows)
        assert_same_bits(table.cpu()[untouched], before[untouched])
        # Half a unit in the last place, and a relative 1e-5 of the update.
        bound = torch.finfo(table.dtype).eps / 2 * exact.weight.abs() + 1e-5 * options["lr"]
        assert ((table.cpu().double() - exact.weight).abs() <= bound).all()
        for name in MOMENTS[row_wise and options["betas"][0] == 0 :]:
            assert_close(optimizer.state[table][name], getattr(exact, name), name)
    return optimizer


@either_moment
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_steps_follow_the_oracle(as_on_device, dtype, row_wise):
    for width in 1, 37, 160, 516:
        check_steps(new_table(width, dtype, as_on_device), row_wise, maximize=width == 37)
    assert launched(as_on_device).count("RowAdam") == 12


@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
def test_with_no_momentum_the_state_is_four_bytes_a_row(as_on_device, dtype):
    for width in 1, 37, 516:
        table = new_table(width, dtype, as_on_device)
        state = check_steps(table, True, maximize=width == 37, betas=(0, 0.9)).state[table]
        assert {name: each.nbytes for name, each in state.items()} == {"step": 8, "exp_avg_sq": 4 * ROWS}
    assert launched(as_on_device).count("RowAdam") == 9


@pytest.mark.parametrize("schedule", [(0.8, 0, 0, 0.8), (0, 0.8, 0, 0.5), (0, 0, 0, 0.8)], ids=str)
def test_a_schedule_of_betas_with_a_resume_before_each_step(spy, schedule):
    """The first is the optimizer's own. A first moment that was never kept starts from zero."""
    table, options = new_table(8, float64), OPTIONS | {"betas": (schedule[0], 0.9), "row_wise": True}
    optimizer, exact = RowAdam([table], **options), ExactAdam(table, **options)
    for seed, beta1 in enumerate((*schedule[1:], 0.3), start=2):
        exact.betas = optimizer.param_groups[0]["betas"] = beta1, 0.9
        saved, optimizer = optimizer.state_dict(), RowAdam([table], betas=(0.5 * (seed % 2), 0.9), row_wise=True)
        optimizer.load_state_dict(saved)
        exact.step(step(table, optimizer, seed), table.grad.to_dense())
        assert_close(table, exact.weight)
        assert ("exp_avg" in optimizer.state[table]) == any(schedule[:seed])
        exact.exp_avg *= any(schedule[:seed])


def test_a_state_that_lost_its_first_moment_is_refused():
    """As `torch.distributed.checkpoint` gives it, which loads only what the new optimizer has."""
    optimizer = RowAdam([new_table(8, float32)], betas=(0, 0.9), row_wise=True)
    saved = optimizer.state_dict()
    saved["param_groups"][0]["betas"] = 0.8, 0.9
    with pytest.raises(ValueError, match=r"must hold exp_avg.*options that it was saved with"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize("betas", [(0.0, 0.0), (0.9, 0.999), (0.999, 0.999999)], ids=str)
def test_the_bias_correction_early_and_late(as_on_device, betas):
    for steps_before in 0, 1234, 5_000_000_000:
        # With empty moments, a late step is larger than its rate.
        check_steps(new_table(8, float32, as_on_device), False, steps_before=steps_before, betas=betas, eps=0.5)


@either_moment
def test_fp64_and_transposed_tables(spy, row_wise):
    check_steps(new_table(37, float64), row_wise)
    assert "RowAdam" in launched(torch.device("cpu"))
    check_steps(nn.Parameter(new_table(ROWS, bfloat16, rows=37).detach().T), row_wise)


@either_moment
def test_the_reference_s_steps(reference, queued, row_wise):
    check_steps(new_table(37, bfloat16), row_wise, maximize=True)
    with FlopCounterMode(display=False):  # which sees ops
        check_steps(new_table(37, bfloat16), row_wise, maximize=True, betas=(0, 0.9))


def test_a_gradient_from_elsewhere_is_summed_and_not_rounded(as_on_device):
    table = new_table(37, bfloat16, as_on_device)
    optimizer, (rows, values) = RowAdam([table], **OPTIONS), lookups(37, bfloat16)
    table.grad = torch.sparse_coo_tensor(rows[None], values, table.shape, check_invariants=True).to(as_on_device)
    optimizer.step()
    assert_close(optimizer.state[table]["exp_avg"], 0.2 * exact_sums(rows, values))


def test_a_rate_on_the_device_is_read_at_each_step(device, queued):
    ours, theirs = (new_table(8, float32, device) for _ in range(2))
    lr = torch.tensor(0.0, device=device)
    optimizer, plain = RowAdam([ours], lr), RowAdam([theirs])
    for seed, rate in enumerate([0.5, 0.125]):
        lr.fill_(rate)
        plain.param_groups[0]["lr"] = rate
        step(ours, optimizer, seed)
        step(theirs, plain, seed)
    assert_close(ours, theirs)


@either_moment
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_nan_spreads_only_as_the_formula_says(as_on_device, row_wise, bad):
    table = new_table(37, bfloat16, as_on_device)
    optimizer, exact = RowAdam([table], **OPTIONS, row_wise=row_wise), ExactAdam(table, **OPTIONS, row_wise=row_wise)
    rows, values = lookups(37, bfloat16, 70)
    values[(rows == 7).nonzero()[0], 36] = bad
    give_gradient(table, rows, values)
    optimizer.step()
    exact.step(rows, exact_sums(rows, values))
    assert torch.equal(table.isnan().cpu(), exact.weight.isnan()) and table.isnan().any()
    for name in MOMENTS:
        assert torch.equal(optimizer.state[table][name].isfinite().cpu(), getattr(exact, name).isfinite())


def descend(table, steps, lr, **options):
    """With a constant gradient, each of Adam's steps is `lr`."""
    optimizer = RowAdam([table], lr, **options)
    give_gradient(table, torch.arange(len(table)), torch.ones_like(table))
    for _ in range(steps):
        optimizer.step()
    return table.detach().cpu().double()


@either_moment
def test_small_steps_add_up_in_bf16(spy, row_wise):
    def ones():
        return nn.Parameter(torch.ones(32, 64, dtype=bfloat16))

    assert (descend(ones(), 500, 2e-4, row_wise=row_wise, stochastic_rounding=False) == 1).all()
    table = descend(ones(), 500, 2e-4, row_wise=row_wise)
    # Each step goes down by 1/256 with a chance of 0.0512. Noise shared by steps, rows or columns would show here.
    spread = (500 * 0.0512 * (1 - 0.0512)) ** 0.5 / 256
    assert abs(table.mean() - 0.9) < 4 * spread / table.numel() ** 0.5
    assert 0.9 < table.std() / spread < 1.1
    for axis in 0, 1:
        assert table.mean(axis).std() < 1.5 * spread / table.shape[axis] ** 0.5


@pytest.mark.parametrize(
    ("dtype", "value", "spacing"),
    [(bfloat16, 1.5, 2**-7), (bfloat16, -3, 2**-6), (float16, 1.5, 2**-10), (float16, -(2**-20), 2**-24)],
    ids=str,
)
def test_rounding_picks_a_neighbour_without_bias_and_alike_everywhere(device, monkeypatch, dtype, value, spacing):
    def run(device):
        table = nn.Parameter(torch.full((32, 260), value, dtype=dtype, device=device))
        return descend(table, 1, spacing / 4, eps=1e-20)

    table = run(device)
    assert table.unique().tolist() == [value - spacing, value]
    assert abs((table < value).double().mean() - 0.25) < 0.02  # four standard deviations
    monkeypatch.setenv("ENGRAM_BACKEND", "reference")
    assert (table != run("cpu")).sum() <= 2  # a last bit of the fp32 update can tip one


@either_moment
def test_a_resumed_run_and_a_replica_are_bit_equal_whatever_the_random_state(as_on_device, row_wise):
    table, replica = (new_table(37, bfloat16, as_on_device) for _ in range(2))
    optimizer, other = (RowAdam([each], 1e-3, row_wise=row_wise) for each in (table, replica))
    for seed in range(4):
        if seed == 2:
            file = io.BytesIO()
            torch.save(other.state_dict(), file)
            replica = copy.deepcopy(replica)
            other = RowAdam([replica], row_wise=row_wise)
            other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        if seed == 3:
            replica, other = pickle.loads(pickle.dumps((replica, other)))
        random_state = torch.get_rng_state()
        step(table, optimizer, seed)
        assert torch.equal(torch.get_rng_state(), random_state)
        torch.rand(3)
        step(replica, other, seed)
    assert_same_bits(replica, table)
    for name in MOMENTS:
        assert_same_bits(other.state[replica][name], optimizer.state[table][name])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_step_count_survives_a_checkpoint_of_the_plain_state_dict(spy, tmp_path):
    table = new_table(8, float32)
    optimizer, resumed = RowAdam([table]), RowAdam([table])
    step(table, optimizer, 0)
    dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path)
    dcp.load(state := resumed.state_dict(), checkpoint_id=tmp_path)
    resumed.load_state_dict(state)
    torch.testing.assert_close(resumed.state[table], optimizer.state[table], rtol=0, atol=0)


def test_a_state_loads_only_with_its_row_wise_and_keeps_the_new_options():
    table = new_table(8, bfloat16)
    with pytest.raises(ValueError, match=r"exp_avg_sq must have shape \[90, 1\], but got \[90, 8\]"):
        RowAdam([table], row_wise=True).load_state_dict(RowAdam([table]).state_dict())
    optimizer, saved = (
        RowAdam([{"params": table, "lr_scale": 5}], stochastic_rounding=False),
        RowAdam([table]).state_dict(),
    )
    assert saved["param_groups"][0].keys() == {"params", "lr", "betas", "eps"}  # as in release 1
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["stochastic_rounding"] is False and optimizer.param_groups[0]["lr_scale"] == 5


def with_rows(*rows):
    def spoil(table, optimizer):
        table.grad = torch.sparse_coo_tensor([rows], torch.ones(len(rows), 8), table.shape, check_invariants=False)

    return spoil


FAULTS = {
    "rows from 0 to 89, but got rows from 3 to 90": with_rows(3, ROWS),
    "rows from 0 to 89, but got rows from -1 to 3": with_rows(3, -1),
    "needs sparse gradients": lambda table, _: setattr(table, "grad", table.grad.to_dense()),
    "sparse in its rows only": lambda table, _: setattr(table, "grad", table.grad.to_dense().to_sparse()),
    "exp_avg must be torch.float32": lambda table, o: o.state[table].update(exp_avg=table.detach().half()),
    "exp_avg must have the shape": lambda table, o: o.state[table].update(exp_avg=torch.zeros(3, 8)),
    "must not overlap": lambda table, o: o.state[table].update(exp_avg=torch.zeros(8).expand(ROWS, 8)),
    r"exp_avg_sq must have the shape \[90, 1\]": lambda _, o: o.param_groups[1].update(row_wise=True),
    "stochastic_rounding must be a bool": lambda _, o: o.param_groups[1].update(stochastic_rounding="no"),
    "lr must be finite": lambda _, o: o.param_groups[1].update(lr=float("nan")),
    "eps must fit in fp32": lambda _, o: o.param_groups[1].update(eps=1e-50),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_of_the_last_table_is_refused_before_the_first_is_written(message):
    tables = [new_table(8, float32) for _ in range(2)]
    optimizer = RowAdam([{"params": [table]} for table in tables])
    for table in tables:
        give_gradient(table, *lookups(8, float32))
    FAULTS[message](tables[1], optimizer)
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step()
    for table in tables:
        assert torch.equal(table, new_table(8, float32))
        assert not any(each.any() for name, each in optimizer.state[table].items() if name != "exp_avg")


def test_a_step_between_forward_and_backward_is_noticed():
    table = new_table(8, float32)
    loss = table.square().sum()
    step(table, RowAdam([table]), 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
