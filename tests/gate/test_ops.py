"""The custom ops under `torch.library.opcheck`, and the derivatives under `gradcheck`."""

import pytest
import torch
from torch.autograd import gradcheck
from torch.autograd.gradcheck import gradgradcheck
from torch.library import opcheck

from engram.functional import engram_fused_weight, engram_gate_fwd
from tests import problems
from tests.conv_problems import ConvProblem

ops = torch.ops.engram
OPTIONS = 1e-20, 1e-6, True, False, 2


@pytest.mark.parametrize("form", ["kv", "pair-fused-masked"])
def test_opcheck_of_the_gate(spy, form):
    problem = problems.make((2, 3), masked=True)
    x, kv, hidden, embed = problem.leaves()
    tensors = x, kv, None, hidden, embed, None
    if form != "kv":
        keys, value = (each.detach().clone().requires_grad_() for each in (kv[..., :-1, :], kv[..., -1, :]))
        tensors = x, keys, value, hidden, None, problem.mask
    opcheck(ops.gate_fwd, (*tensors, *OPTIONS))
    x, kv, value, hidden, embed, mask = tensors = [None if each is None else each.detach() for each in tensors]
    stats = ops.gate_fwd(*tensors, *OPTIONS)[1:]
    wanted = [True, form == "kv", form != "kv", True]
    opcheck(ops.gate_bwd, (problem.grad_out, x, kv, value, hidden, mask, *stats, 1e-6, True, wanted, 2))
    opcheck(ops.gate_fwd_inplace, (None if form == "kv" else stats[1], *tensors, *OPTIONS))
    assert spy.launches


def test_opcheck_of_the_weights_and_the_tracking(spy):
    problem = problems.make(masked=True)
    partial, weights = torch.randn(3, 2, 40), (problem.hidden, problem.embed)
    opcheck(ops.fused_weight, (*problem.leaves()[2:], True, torch.float32))
    opcheck(ops.grad_w, (partial, *weights, False))
    opcheck(ops.grad_w_reduce, (partial, *weights, torch.ones(2, 40), torch.ones(2, 40), True))
    opcheck(ops.record_gate_mean, (torch.zeros(2), torch.rand(11, 2), problem.mask))
    assert spy.launches


def test_opcheck_of_the_convolution(spy):
    problem = ConvProblem(length=6, past=2, packed=True)
    taps = torch.randn(4, 2, 40)
    leaves = [each.detach().requires_grad_() for each in (problem.u, problem.x, taps)]
    opcheck(ops.short_conv_fwd, (*leaves, problem.segment, 2, 3, 1e-5, 2))
    opcheck(
        ops.short_conv_bwd, (torch.randn_like(problem.u), problem.u, taps, problem.segment, torch.rand(2, 8, 2), 3, 2)
    )
    assert spy.launches


EVERY_CHECK = {"check_forward_ad": True, "check_batched_grad": True, "check_batched_forward_grad": True}


@pytest.mark.parametrize("options", [{}, {"masked": True, "zero_centered": True, "eps": 0.1, "clamp_value": 0.3}])
def test_first_and_second_derivatives_of_the_gate(spy, options):
    problem = problems.make((3,), width=5, dtype=torch.float64, **options)
    assert gradcheck(problem.gate, problem.leaves(), **EVERY_CHECK)
    assert any(hasattr(scalars, "want_x") for _, scalars, _ in spy.launches)
    assert gradgradcheck(problem.gate, problem.leaves(), check_fwd_over_rev=True, fast_mode=True)


def test_derivatives_of_the_explicit_steps(spy):
    def gate(x, kv, hidden, embed):
        out, *stats = engram_gate_fwd(x, kv, engram_fused_weight(hidden, embed), 1e-20, 1e-6)
        assert not any(each.requires_grad for each in stats)
        return out

    leaves = problems.make((3,), width=5, dtype=torch.float64).leaves()
    assert gradcheck(gate, leaves, **EVERY_CHECK)
    assert gradgradcheck(gate, leaves, fast_mode=True)
    out, *stats = engram_gate_fwd(*leaves[:3], 1e-20, 1e-6, save_for_backward=False)
    assert (out.requires_grad, stats) == (True, [None] * 4)


def test_derivatives_of_the_convolution(spy):
    problem = ConvProblem(batch=1, length=9, width=3, dtype=torch.float64, past=2, packed=True)
    assert gradcheck(problem.conv, problem.leaves(), **EVERY_CHECK)
    assert gradgradcheck(problem.conv, problem.leaves(), fast_mode=True)
    assert spy.launches
