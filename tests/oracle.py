"""The formulas in fp64, written apart from the package. Autograd gives their gradients."""

import torch
import torch.nn.functional as F
from einops import rearrange

# The largest relative L2 error of an output or a gradient.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 4e-4, torch.bfloat16: 2.5e-3}


def score(x, k, w, eps=1e-20):
    """`z`, from `x` and `k` as `[*, H, D]`."""
    width = x.shape[-1]
    return (F.rms_norm(x, (width,), eps=eps) * F.rms_norm(k, (width,), eps=eps) * w).sum(-1) / width**0.5


def gate(x, k, v, hidden, embed, mask=None, *, eps=1e-20, clamp_value=1e-6, residual=True, zero_centered=False):
    """Return the output and the gate."""
    w = (1 + hidden) * (1 + embed) if zero_centered else hidden * embed
    z = score(x, k, w, eps)
    g = torch.sigmoid(z.sign() * z.abs().clamp(min=clamp_value).sqrt())
    if mask is not None:
        g = g * mask[..., None]
    return g[..., None] * v[..., None, :] + (x if residual else 0), g


def short_conv(u, x, norm_weight, conv_weight, *, dilation, eps, zero_centered=False, segment=None, past=0):
    """Each run of one segment goes through `conv1d` alone."""
    normed = F.rms_norm(u, u.shape[-1:], eps=eps) * (norm_weight + zero_centered)
    padding = (conv_weight.shape[-1] - 1) * dilation
    rows = []
    for b, row in enumerate(rearrange(normed, "b s h d -> b (h d) s")):
        lengths = [row.shape[1]] if segment is None else segment[b].unique_consecutive(return_counts=True)[1].tolist()
        runs = [F.pad(run, (padding, 0)) for run in row.split(lengths, 1)]
        rows.append(torch.cat([F.conv1d(run, conv_weight, dilation=dilation, groups=len(run)) for run in runs], 1))
    out = (u + F.silu(rearrange(rows, "b (h d) s -> b s h d", h=u.shape[2])))[:, past:]
    return out if x is None else x + out


def exact(tensor):
    """An fp64 leaf on the CPU."""
    return None if tensor is None else tensor.detach().cpu().double().requires_grad_()


def assert_close(actual, expected, name="tensor", tolerance=None):
    assert actual.shape == expected.shape, name
    expected = expected.detach().cpu().double()
    error, size = (actual.detach().cpu().double() - expected).norm(), expected.norm()
    assert error <= (tolerance or TOLERANCE[actual.dtype]) * size, f"{name} is off by {error / size:.2e}"


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.itemsize]
    assert torch.equal(actual.detach().cpu().view(integers), expected.detach().cpu().view(integers))
