"""Random inputs for the short convolution, and the comparison of its results with the oracle's."""

import torch

from engram.functional.conv import short_conv
from tests import oracle


class ConvProblem:
    def __init__(
        self,
        device="cpu",
        batch=2,
        length=23,
        hc_mult=2,
        width=40,
        dtype=torch.float32,
        *,
        kernel_size=4,
        dilation=3,
        past=0,
        packed=False,
        residual=True,
        zero_centered=False,
    ):
        generator = torch.Generator().manual_seed(0)

        def draw(*shape, dtype=torch.promote_types(dtype, torch.float32)):  # noqa: B008
            return torch.randn(*shape, generator=generator).to(device, dtype)

        self.u = draw(batch, past + length, hc_mult, width, dtype=dtype)
        self.x = draw(batch, length, hc_mult, width, dtype=dtype) if residual else None
        self.grad_out = draw(batch, length, hc_mult, width, dtype=dtype)
        self.norm_weight = draw(hc_mult, width) / 4 + (not zero_centered)
        self.conv_weight = draw(hc_mult * width, 1, kernel_size) / 2
        self.segment = (
            ((torch.arange(past + length) + torch.arange(batch)[:, None]) // 8).to(device) if packed else None
        )
        self.options = {"dilation": dilation, "eps": 1e-5, "zero_centered": zero_centered, "past": past}

    def leaves(self):
        tensors = self.u, self.norm_weight, self.conv_weight, self.x
        return [each.detach().requires_grad_() for each in tensors if each is not None]

    def conv(self, u, norm_weight, conv_weight, x=None):
        return short_conv(u, x, norm_weight, conv_weight, segment=self.segment, **self.options)

    def run(self, function=None):
        """The output, then the gradients of `u`, the two weights and `x`."""
        leaves = self.leaves()
        out = (function or self.conv)(*leaves)
        return [out, *torch.autograd.grad(out, leaves, self.grad_out)]

    def check(self, results):
        u, norm_weight, conv_weight, *x = leaves = [oracle.exact(each) for each in self.leaves()]
        segment = None if self.segment is None else self.segment.cpu()
        out = oracle.short_conv(u, x[0] if x else None, norm_weight, conv_weight, segment=segment, **self.options)
        expected = out, *torch.autograd.grad(out, leaves, self.grad_out.cpu().double())
        for i, (actual, want) in enumerate(zip(results, expected, strict=True)):
            oracle.assert_close(actual, want, ("out", "grad_u", "grad_norm", "grad_conv", "grad_x")[i])
