"""Steps of `Sinkhorn` beside its formula, on each back end."""

import importlib
import math

import pytest
import torch
from torch import bfloat16, float16, float32, float64

from engram.dispatch import first_use
from engram.kernels.backends import devices
from engram.kernels.shared import rounding
from engram.kernels.sinkhorn.contract import BalanceSpec, DescendSpec, MomentumSpec
from engram.kernels.sinkhorn.plan import specs
from tests.conftest import MODELS
from tests.sinkhorn.oracle import Training, sparse

SHAPE = 70, 37


@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [(1, 37, float32), (300, 37, float32), (70, 160, float32), (70, 160, bfloat16), (70, 37, float16)],
    ids=str,
)
def test_dense_and_sparse_steps_follow_the_formula(device, rows, width, dtype):
    training = Training((rows, width), device, dtype)
    for seed, is_sparse in enumerate((True, False, True)):
        training.checked_step(training.grad(seed, is_sparse))


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 1100])
def test_the_narrowest_rows_and_wide_ones(device, width):
    training = Training((19, width), device, steps=3)
    for seed in range(2):
        training.checked_step(training.grad(seed, is_sparse=seed == 1))


@pytest.mark.parametrize(
    "options",
    [{"steps": 1}, {"steps": 2}, {"steps": 4, "eps": 0.3}, {"momentum": 0, "scale": 1, "threshold": 0.7, "steps": 3}],
    ids=str,
)
def test_the_options(device, options):
    training = Training(SHAPE, device, **options)
    for seed in range(2):
        training.checked_step(training.grad(seed, is_sparse=seed == 1))


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_a_tall_table_and_many_steps_keep_the_scales_in_range(spy, dtype):
    training = Training((300_000, 3), dtype=dtype, steps=41)
    training.checked_step(training.grad(0))
    assert spy.launches


@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
def test_the_reference_follows_the_formula(monkeypatch, spy, dtype):
    monkeypatch.setenv("ENGRAM_BACKEND", "reference")
    monkeypatch.setattr("engram.kernels.sinkhorn.reference._RUN_ELEMENTS", 1000)
    training = Training(SHAPE, dtype=dtype)
    for seed, is_sparse in enumerate((True, False, True)):
        training.checked_step(training.grad(seed, is_sparse))
    assert not spy.launches


def test_masked_rows_and_a_column_of_zeros_stay_as_they_are(device):
    training = Training(SHAPE, device)
    before, grad = training.table.detach().clone(), training.grad(0)
    grad[::3] *= 1e-5
    grad[:, 5] = 0
    training.checked_step(grad)
    expected = torch.ones(SHAPE, dtype=torch.bool)
    expected[::3] = expected[:, 5] = False
    moved = (training.table != before).cpu()
    assert torch.equal(moved.any(0), expected.any(0)) and torch.equal(moved.any(1), expected.any(1))
    assert training.momentum[::3].any()


def test_the_mean_norm_counts_rows_that_never_had_a_gradient(device):
    training = Training(SHAPE, device, threshold=0.5)
    before, values = training.table.detach().clone(), torch.ones(2, SHAPE[1], device=device)
    values[1] /= 50
    training.checked_step(sparse([3, 60], values, SHAPE[0]))
    assert (training.table != before).any(1).nonzero().flatten().tolist() == [3, 60]


def test_an_empty_gradient_moves_only_rows_that_have_momentum(device):
    training = Training(SHAPE, device, steps=3)
    before, empty = training.table.detach().clone(), sparse([], torch.ones(0, SHAPE[1], device=device), SHAPE[0])
    training.checked_step(empty)
    assert torch.equal(training.table, before)
    training.checked_step(training.grad(0, is_sparse=True))
    training.checked_step(empty)


def test_a_row_keeps_moving_long_after_its_last_gradient(spy):
    training = Training((64, 5), lr=0.01)
    ones, moves = torch.ones(64, 5), 0
    training.step(ones)
    for _ in range(120):
        before = training.table[0].detach().clone()
        training.checked_step(sparse(range(1, 64), ones[1:], 64))
        moves += not torch.equal(training.table[0], before)
    # After k steps, its U is 0.05 · 0.95^(k + 1), and the others' is nearly 1.
    assert moves == 75 and spy.launches


def test_a_faded_row_becomes_zero(device):
    training = Training(SHAPE, device, steps=1)
    training.momentum[:2] = torch.tensor([[1e-21], [1e-15]])
    training.step(sparse([9], torch.ones(1, SHAPE[1], device=device), SHAPE[0]))
    assert not training.momentum[0].any() and training.momentum[1].all()


@pytest.mark.parametrize(
    ("value", "steps", "spoiled_rows"), [(math.nan, 1, 1), (math.nan, 3, SHAPE[0]), (math.inf, 3, 0)]
)
@pytest.mark.parametrize("dtype", [float32, float16], ids=str)
def test_a_bad_number_spreads_as_far_as_the_formula_says(device, value, steps, spoiled_rows, dtype):
    training = Training(SHAPE, device, dtype, steps=steps)
    grad = training.grad(0)
    grad[7, 3], grad[20:] = value, 0
    training.checked_step(grad)
    assert training.table.isnan().any(1).sum() == spoiled_rows
    assert (~training.momentum.isfinite()).nonzero().tolist() == [[7, 3]]


@pytest.mark.parametrize(("width", "dtype", "size"), [(160, bfloat16, 1), (37, float16, 1), (37, float16, 1e-5)])
def test_small_updates_to_16_bits_are_right_on_average_with_the_same_noise_everywhere(device, width, dtype, size):
    spacing = max(size, torch.finfo(dtype).tiny) * torch.finfo(dtype).eps
    training = Training((70, width), device, dtype, lr=spacing, steps=1)
    training.table.detach().sign_().mul_(1.5 * size)
    before = training.table.detach().cpu().double()
    exact, _ = training.step(torch.ones_like(training.table))
    got = training.table.detach().cpu()
    assert (before - got).mean() / spacing == pytest.approx(0.18, abs=0.03)
    same_noise = rounding.round_randomly(exact.float(), rounding.noise(torch.tensor(1), torch.arange(70), width), dtype)
    assert (got != same_noise).float().mean() < 0.002


@pytest.mark.parametrize(("width", "dtype"), [(37, float32), (160, bfloat16), (37, float16)], ids=str)
def test_the_kernels_pass_their_first_use_checks(device, width, dtype):
    backend = devices.backend_for(device.type)
    table = torch.empty(1, width, dtype=dtype)
    for spec in specs(table, table):
        first_use.verify(spec, backend.load(spec, table.to(device).device), device)


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_only_the_first_pass_reads_masked_rows(use_backend, monkeypatch, model):
    backend, read = importlib.import_module(model).make_backend(), {}
    spy = use_backend(backend)
    load = spy.load

    def load_and_count(spec, device):
        def launch(*arguments, kernel=load(spec, device)):  # noqa: B008
            kernel(*arguments)
            read[type(spec)] = backend.traffic.read["momentum"], backend.traffic.read["grad"]

        return launch

    monkeypatch.setattr(spy, "load", load_and_count)
    training, row_bytes = Training(SHAPE, steps=3), 4 * SHAPE[1]
    training.momentum[10:15] = 1
    grad = torch.zeros(SHAPE)
    grad[40:42] = 1
    training.checked_step(grad)
    assert read[MomentumSpec] == (70 * row_bytes, 70 * row_bytes)
    assert read[BalanceSpec] == read[DescendSpec] == (7 * row_bytes, 2 * row_bytes)
