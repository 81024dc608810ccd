"""What a sparse table's training step costs: sums, waits for the device, temporaries and bytes."""

from unittest import mock

import pytest
import torch
from torch import bfloat16, float16, float32

from benchmarks.harness import peak_memory
from engram import torch_private
from engram.kernels.backends import devices
from engram.modules.table import Table
from engram.optim import RowAdam, clip_grad_norm_, clipping, for_clipping
from tests.modules.small_layers import random_inputs, random_layer
from tests.oracle import assert_close
from tests.rows.problems import exact_sums, give_gradient, launched, lookups, new_table

CPU = torch.device("cpu")
# How the names begin of ops that read a value or a count from the device.
WAITING = "item", "is_nonzero", "equal", "nonzero", "masked_select", "bincount", "unique", "coalesce"


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "compiled"])
@pytest.mark.parametrize("padded", [False, True], ids=["counted", "padded"])
def test_clipping_and_the_optimizer_reuse_the_backward_s_sum(spy, request, compiled, padded):
    if padded:
        request.getfixturevalue("queued")
    layer = random_layer("deepseek_v41", sparse=True)
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    optimizer = RowAdam([layer.table.weight])
    run(*random_inputs()[:2]).sum().backward()
    assert launched(CPU).count("RowSums") == 2  # the launches of one sum
    spy.launches.clear()
    assert clip_grad_norm_(layer.parameters(), 0.01) > 0.01
    optimizer.step()
    assert launched(CPU) == ["RowAdam"]


def waits(work):
    with torch.autograd.profiler.profile() as profile:
        work()
    # What PyTorch's own ops call differs on an accelerator.
    calls = [each.name for each in profile.function_events if not _is_inside_an_op(each)]
    return [name for name in calls if name.removeprefix("aten::").lstrip("_").startswith(WAITING)]


def _is_inside_an_op(event):
    return event.cpu_parent is not None and event.cpu_parent.name.startswith("aten::")


@pytest.mark.parametrize("backend", ["tilelang", "reference"])
@pytest.mark.parametrize("micro_batches", [1, 3])
def test_only_a_further_micro_batch_waits_for_the_device(monkeypatch, request, backend, micro_batches):
    monkeypatch.setenv("ENGRAM_BACKEND", backend)
    table = Table(90, 8, sparse=True, dtype=bfloat16)
    optimizer, batches = RowAdam([table.weight], torch.tensor(0.1)), [lookups(8, bfloat16, seed=n) for n in range(3)]

    def step():
        for rows, values in batches[:micro_batches]:
            table(rows).backward(values)
        clip_grad_norm_(table.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    assert len(waits(step)) > micro_batches  # the CPU's own branches, so the count works
    request.getfixturevalue("queued")
    assert waits(step) == ["aten::nonzero_numpy"] * (micro_batches - 1)


@pytest.mark.parametrize("padded", [False, True], ids=["counted", "padded"])
@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
def test_nothing_but_the_gradient_has_the_gradient_s_size(spy, request, dtype, padded):
    if padded:
        request.getfixturevalue("queued")
    table, values = new_table(256, dtype, rows=4096), lookups(256, dtype, 2048)[1]
    rows, optimizer = torch.randperm(4096)[:2048], RowAdam([table])
    assert values.nbytes <= peak_memory(lambda: give_gradient(table, rows, values), CPU) < 1.15 * values.nbytes
    assert peak_memory(lambda: (clip_grad_norm_(table, 1.0), optimizer.step()), CPU) < 0.01 * values.nbytes


@pytest.mark.parametrize("device", ["cuda-model", "ascend-model"], indirect=True)
@pytest.mark.parametrize("row_wise", [False, True], ids=["full", "row-wise"])
def test_a_step_reads_and_writes_each_row_once(as_on_device, row_wise):
    table, (rows, values) = new_table(160, bfloat16), lookups(160, bfloat16, 70)
    give_gradient(table, rows, values)
    RowAdam([table], row_wise=row_wise).step()
    traffic, distinct = devices.backends["cpu"].traffic, len(rows.unique())
    for name, row_bytes in {"weight": 320, "mean": 640, "square": 4 if row_wise else 640}.items():
        assert traffic.read[name] == traffic.written[name] == distinct * row_bytes, name


@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
def test_clipping_a_large_padded_gradient(spy, queued, dtype):
    table, (rows, values) = new_table(256, dtype), lookups(256, dtype, 1100)
    give_gradient(table, rows, values)
    before = table.grad.to_dense().double()
    assert_close(before.to(dtype), exact_sums(rows, values))
    assert_close(clip_grad_norm_(table, 2.0), before.norm())
    assert_close(table.grad.to_dense(), before * 2 / before.norm())
    assert "SquareSum" in launched(CPU)


@pytest.mark.parametrize("max_norm", [100, 1e-2])
@pytest.mark.parametrize("dtype", [bfloat16, float16, float32], ids=str)
def test_a_device_clips_in_few_launches_and_copies_little(queued, monkeypatch, dtype, max_norm):
    """In fp16, the smaller factor is a subnormal of a few bits."""
    monkeypatch.setattr(clipping, "_MOST_COPIED", 1000)
    weights = [new_table(10, dtype, rows=rows) for rows in (0, 250, *[10] * 20)]
    for weight in weights:
        weight.grad = weight.detach() * 1000
    before = torch.cat([weight.grad for weight in weights]).double()
    for name in "norm_of_each", "scale_each":
        monkeypatch.setattr(torch_private, name, mock.Mock(wraps=getattr(torch_private, name)))
    assert_close(clip_grad_norm_(weights, max_norm), before.norm())
    after = torch.cat([weight.grad for weight in weights]).double()
    assert after.norm().item() == pytest.approx(max_norm, rel=max(torch.finfo(dtype).eps, 1e-6))
    copied = [sum(map(torch.numel, call.args[0])) for call in torch_private.norm_of_each.call_args_list]
    assert copied == ([4500] if dtype is float32 else [1000] * 4 + [500])
    factors = [call.args[1].dtype for call in torch_private.scale_each.call_args_list]
    assert factors == [dtype] * (2 if dtype is float16 else 1)


@pytest.mark.parametrize("summed", [False, True])
def test_pytorch_s_clipping_takes_a_stand_in(summed):
    table, other, (rows, values) = new_table(8, float32), new_table(3, float32), lookups(8, float32)
    table.grad, other.grad = (
        torch.sparse_coo_tensor(rows[None], values, table.shape, check_invariants=True),
        other.detach().clone(),
    )
    if summed:
        give_gradient(table, rows, values)
    exact = exact_sums(rows, values)
    norm = exact.norm().hypot(other.detach().double().norm())
    assert_close(torch.nn.utils.clip_grad_norm_(for_clipping([table, other]), 2.0), norm)
    assert_close(table.grad.to_dense(), exact * 2 / norm)
