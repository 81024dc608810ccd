"""Specs at the options that users meet first."""

from torch import bfloat16, float32

from engram.kernels import contracts


def gate_specs(width, hc_mult=4, dtype=bfloat16, kv_dtype=None, residual=True):
    shared = width, hc_mult, dtype, kv_dtype or dtype, residual
    return [contracts.GateForwardSpec(*shared, float32), contracts.GateBackwardSpec(*shared)]


def conv_specs(width, hc_mult=4, dtype=bfloat16, kernel_size=4, dilation=3):
    shared = width, hc_mult, kernel_size, dilation, dtype
    return [contracts.ConvForwardSpec(*shared, True), contracts.ConvBackwardSpec(*shared)]


def weight_specs(dtype=float32):
    return [contracts.FusedWeightSpec(dtype), contracts.GradWeightReduceSpec(dtype)]
