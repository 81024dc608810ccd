"""The short convolution's kernels against the oracle, on every device and host model."""

import math

import pytest
import torch
from torch import bfloat16, float16

from engram import set_num_cores
from tests.conv_problems import ConvProblem
from tests.oracle import assert_same_bits

CASES = {
    "fp32-2x40": {},
    "packed": {"packed": True},
    "history": {"past": 9, "length": 2, "packed": True},
    "shorter-than-the-taps": {"batch": 5, "length": 2},
    "bf16-4x2560": {"hc_mult": 4, "width": 2560, "dtype": bfloat16, "length": 13, "zero_centered": True},
    "fp16-1x1001-no-residual": {
        "hc_mult": 1,
        "width": 1001,
        "dtype": float16,
        "residual": False,
        "kernel_size": 2,
        "dilation": 4,
    },
    "bf16-1x16384": {"batch": 1, "hc_mult": 1, "width": 16384, "dtype": bfloat16, "length": 12, "packed": True},
    "one-tap": {"hc_mult": 3, "width": 5, "kernel_size": 1, "dilation": 1},
    "widest-reach": {"hc_mult": 1, "width": 24, "kernel_size": 8, "dilation": 8, "length": 70},
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(device, case):
    problem = ConvProblem(device, **CASES[case])
    problem.check(problem.run())


def test_strided_and_misaligned_inputs(device):
    problem = ConvProblem(device)
    problem.x = problem.x[:, :, :1].transpose(0, 1).contiguous().transpose(0, 1).expand_as(problem.x)
    problem.u = torch.cat([problem.u.new_zeros(1), problem.u.flatten()])[1:].view_as(problem.u)
    problem.grad_out = problem.grad_out[:1, :1, :1, :1].expand_as(problem.x)
    problem.check(problem.run())


def test_zero_rows_and_large_activations(device):
    problem = ConvProblem(device)
    problem.u[:, 3:7] = 0
    problem.conv_weight *= 200
    problem.check(problem.run())


def test_nan_stays_in_its_sequence(device):
    problem = ConvProblem(device, packed=True)
    clean = problem.run()
    spoiled = problem.segment == 1
    spoiled[1] = False
    problem.u[spoiled] = problem.grad_out[spoiled] = math.nan
    for actual, expected in zip(problem.run()[:2], clean, strict=False):
        assert actual[spoiled].isnan().all()
        assert torch.equal(actual[~spoiled], expected[~spoiled])


def test_the_same_bits_on_any_cores(device):
    problem = ConvProblem(device, packed=True)
    whole = problem.run()
    for cores in 1, 5, 64:
        set_num_cores(cores)
        results = problem.run()
        problem.check(results)
        for actual, expected in zip(results, whole[:2] + problem.run()[2:], strict=True):
            assert_same_bits(actual, expected)


def test_zero_tokens(device):
    ConvProblem(device).run()
    out, grad_u, *weights, grad_x = ConvProblem(device, length=0).run()
    assert out.shape == grad_u.shape == grad_x.shape == (2, 0, 2, 40)
    assert not any(grad.any() for grad in weights)
