"""Random inputs for the gate, and the comparison of its results with the oracle's."""

import math
from dataclasses import dataclass, field, replace

import torch

from engram import EngramGate
from engram.functional import engram_gate
from tests import oracle

NAMES = "out", "grad_x", "grad_k", "grad_v", "grad_weight_hidden", "grad_weight_embed"


@dataclass
class Problem:
    x: torch.Tensor  # [*, H, D]
    kv: torch.Tensor  # [*, H + 1, D]
    hidden: torch.Tensor
    embed: torch.Tensor
    grad_out: torch.Tensor
    mask: torch.Tensor | None = None
    options: dict = field(default_factory=dict)

    def to(self, device):
        return replace(self, **{name: value.to(device) for name, value in vars(self).items() if torch.is_tensor(value)})

    def leaves(self):
        return [each.detach().requires_grad_() for each in (self.x, self.kv, self.hidden, self.embed)]

    def module(self, **options):
        hc_mult, width = self.hidden.shape
        gate = EngramGate(width, hc_mult, device=self.x.device, dtype=self.hidden.dtype, **self.options, **options)
        gate.load_state_dict({"weight_hidden": self.hidden, "weight_embed": self.embed})
        return gate

    def gate(self, x, kv, hidden, embed, **options):
        return engram_gate(x, kv, hidden, embed, token_mask=self.mask, **self.options, **options)

    def oracle(self, x, kv, hidden, embed):
        mask = None if self.mask is None else self.mask.cpu()
        return oracle.gate(x, kv[..., :-1, :], kv[..., -1, :], hidden, embed, mask, **self.options)[0]

    def run(self, function=None):
        """The output, then the gradients of `x`, `kv` and the two weights."""
        leaves = self.leaves()
        out = (function or self.gate)(*leaves)
        return [out, *torch.autograd.grad(out, leaves, self.grad_out)]

    def run_module(self, gate, call=None):
        x, kv, _, _ = self.leaves()
        out = (gate if call is None else call)(x, kv, self.mask)
        out.backward(self.grad_out)
        return [out, x.grad, kv.grad, gate.weight_hidden.grad, gate.weight_embed.grad]

    def expected(self):
        leaves = [oracle.exact(each) for each in self.leaves()]
        out = self.oracle(*leaves)
        return [out, *torch.autograd.grad(out, leaves, self.grad_out.cpu().double())]

    def check(self, results):
        assert [each.dtype for each in results] == [each.dtype for each in (self.x, *self.leaves())]
        for name, actual, expected in zip(NAMES, apart(results), apart(self.expected()), strict=True):
            oracle.assert_close(actual, expected, name)


def apart(results):
    """The value's gradient is far larger than the keys', and would hide a fault in them."""
    out, grad_x, grad_kv, *weights = results
    return out, grad_x, grad_kv[..., :-1, :], grad_kv[..., -1, :], *weights


def make(
    tokens=(11,),
    hc_mult=2,
    width=40,
    dtype=torch.float32,
    kv_dtype=None,
    weight_dtype=None,
    *,
    masked=False,
    seed=0,
    **options,
):
    generator = torch.Generator().manual_seed(seed)
    x, kv, grad_out = (
        torch.randn(*tokens, rows, width, generator=generator) for rows in (hc_mult, hc_mult + 1, hc_mult)
    )
    weights = torch.randn(2, hc_mult, width, generator=generator) / 4 + (not options.get("zero_centered"))
    hidden, embed = (each.to(weight_dtype or torch.promote_types(dtype, torch.float32)).clone() for each in weights)
    mask = (torch.arange(math.prod(tokens)) % 3 != 1).reshape(tokens) if masked else None
    return away_from_zero(
        Problem(x.to(dtype), kv.to(kv_dtype or dtype), hidden, embed, grad_out.to(dtype), mask, options)
    )


def away_from_zero(problem):
    """The slope grows as `|z|^-½`, so the accuracy bounds hold with no gradient in rows where `|z| < 0.01`."""
    x, kv, hidden, embed = (each.detach().double() for each in problem.leaves())
    shift = problem.options.get("zero_centered", False)
    z = oracle.score(x, kv[..., :-1, :], (hidden + shift) * (embed + shift), problem.options.get("eps", 1e-20))
    return replace(problem, grad_out=problem.grad_out.masked_fill(z.abs()[..., None] < 0.01, 0))
