"""Random inputs for the mixer, and the comparison of its results with the oracle's gate and convolution."""

import torch

from engram.functional.gate import count_workers
from engram.functional.mixer import Inputs, Options, mixer
from tests import oracle

WEIGHTS = "hidden", "embed", "norm", "conv"


class MixerProblem:
    """With `past`, a first call on that many tokens makes the history of a second, and gradients flow through both."""

    def __init__(
        self,
        device="cpu",
        batch=2,
        length=23,
        hc_mult=2,
        width=40,
        dtype=torch.float32,
        *,
        kv_dtype=None,
        weight_dtype=None,
        kernel_size=4,
        dilation=3,
        past=0,
        masked=False,
        packed=False,
        residual=True,
        zero_centered=False,
        conv_eps=1e-2,  # large enough for its term of the gate's gradient to show
    ):
        generator = torch.Generator().manual_seed(0)
        weight_dtype = weight_dtype or torch.promote_types(dtype, torch.float32)

        def draw(*shape):
            return torch.randn(*shape, generator=generator)

        tokens = batch, past + length
        x, kv, grad_out = (
            draw(*tokens, hc_mult, width),
            draw(*tokens, hc_mult + 1, width),
            draw(*tokens, hc_mult, width),
        )
        # The slope is unbounded near z = 0, so each key leans towards its stream, or away from it.
        lean = min(1.0, 6 * width**-0.5)
        kv[:, :, :-1] = draw(*tokens, hc_mult, width) * (width > 36) + x * draw(*tokens, hc_mult, 1).sign() * lean
        self.x, self.grad_out = x.to(device, dtype), grad_out.to(device, dtype)
        self.kv = kv.flatten(2).to(device, kv_dtype or dtype)
        self.hidden, self.embed, self.norm = (
            (draw(hc_mult, width) / 8 + (not zero_centered)).to(device, weight_dtype) for _ in range(3)
        )
        self.conv = (draw(hc_mult * width, 1, kernel_size) / 2).to(device, weight_dtype)
        positions = torch.arange(past + length) + torch.arange(batch)[:, None]
        self.mask = (positions % 5 != 1).to(device) if masked else None
        self.segment = (positions // 8).to(device) if packed else None
        self.past, self.dilation, self.residual, self.zero_centered = past, dilation, residual, zero_centered
        # Without a large eps, the score of a narrow row all but ignores the size of x and k.
        self.eps, self.conv_eps = 1e-6 if width > 8 else 1.0, conv_eps

    def leaves(self):
        return [getattr(self, name).detach().requires_grad_() for name in ("x", "kv", *WEIGHTS)]

    def call(self, x, kv, weights, history, tokens):
        mask = None if self.mask is None else self.mask[:, tokens]
        segment = None if self.segment is None else self.segment[:, : tokens.stop]
        kv, value = kv if isinstance(kv, tuple) else (kv, None)
        workers = count_workers(x, kv, weights[0])
        options = Options(self.eps, 1e-6, self.conv_eps, self.dilation, self.residual, self.zero_centered, workers)
        return mixer(Inputs(x, kv, value, *weights, *history, mask, segment), options)

    def mix(self, x, kv, *weights):
        if not self.past:
            return self.call(x, kv, weights, (None, None), slice(None))[0]
        early, late = slice(self.past), slice(self.past, None)
        first, _, scale = self.call(x[:, early], kv[:, early], weights, (None, None), early)
        history = kv[:, early, -self.hidden.shape[1] :], scale
        return torch.cat([first, self.call(x[:, late], kv[:, late], weights, history, late)[0]], 1)

    def run(self, function=None):
        """The output, then the gradients of `x`, `kv` and the four weights."""
        leaves = self.leaves()
        out = (function or self.mix)(*leaves)
        return [out, *torch.autograd.grad(out, leaves, self.grad_out)]

    def expected(self):
        x, kv, hidden, embed, norm, conv = leaves = [oracle.exact(each) for each in self.leaves()]
        mask, segment = (None if each is None else each.cpu() for each in (self.mask, self.segment))
        kv, centring = kv.unflatten(2, (len(hidden) + 1, -1)), {"zero_centered": self.zero_centered}
        u, _ = oracle.gate(
            x, kv[:, :, :-1], kv[:, :, -1], hidden, embed, mask, eps=self.eps, residual=False, **centring
        )
        options = {"dilation": self.dilation, "eps": self.conv_eps, "segment": segment, **centring}
        out = oracle.short_conv(u, x if self.residual else None, norm, conv, **options)
        return [out, *torch.autograd.grad(out, leaves, self.grad_out.cpu().double())]

    def apart(self, results):
        """The value's gradient is far larger than the keys', and would hide a fault in them."""
        out, grad_x, grad_kv, *weights = results
        return out, grad_x, *grad_kv.split(self.hidden.numel(), 2), *weights

    def check(self, results):
        assert [each.dtype for each in results] == [each.dtype for each in (self.x, *self.leaves())]
        names = "out", "x", "keys", "value", *WEIGHTS
        for name, actual, expected in zip(names, self.apart(results), self.apart(self.expected()), strict=True):
            oracle.assert_close(actual, expected, name)
