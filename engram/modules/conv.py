"""The short convolution's parameters, and what it reads."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from engram.config import EngramConfig
from engram.kernels.contract import compute_dtype
from engram.kernels.mixer.reference import short_conv, taps_of
from engram.kernels.shared.reference import inverse_rms, select
from engram.modules.initialization import SelfInitializing
from engram.modules.outputs import unviewed


class Gated(NamedTuple):
    """What the convolution reads of some tokens, `RMSNorm(g·v)`, in two factors."""

    value: Tensor  # [B, T, D]; or [B, T, H·D] from a gate with a hook, which may give each stream a value of its own
    scale: Tensor  # [B, T, H]; zero for a token that is left out

    def normed(self, width: int) -> Tensor:
        """`[B, T, H, D]`."""
        return select(self.scale != 0, self.scale.unsqueeze(-1) * self.value.unflatten(2, (-1, width)), 0)

    def then(self, later: "Gated") -> "Gated":
        value, width = self.value.to(later.value.dtype), later.value.shape[2]
        if value.shape[2] != width:
            value = value.repeat(1, 1, width // value.shape[2])
        return Gated(torch.cat([value, later.value], 1), torch.cat([self.scale.to(later.scale.dtype), later.scale], 1))


class ShortConv(SelfInitializing):
    """`x + u + SiLU(conv(RMSNorm(u)))`, with a depthwise causal convolution that starts at zero."""

    def __init__(self, config: EngramConfig, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        self.dilation = config.max_ngram
        self.eps = config.conv_eps
        self.zero_centered = config.zero_centered
        self.reach = (config.conv_kernel_size - 1) * self.dilation  # how many tokens it looks back
        streams, width = config.hc_mult, config.hidden_size
        self.weight = nn.Parameter(torch.empty(streams * width, 1, config.conv_kernel_size, device=device, dtype=dtype))
        self.norm_weight = nn.Parameter(torch.empty(streams, width, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.constant_(self.norm_weight, 0.0 if self.zero_centered else 1.0)

    def forward(self, u: Tensor, x: Tensor | None, segment: Tensor | None, history: Gated | None) -> Tensor:
        """`u`, `x` and the result are `[B, S, H, D]`.

        The layer calls this only beside a hook. Otherwise the mixer reads these weights.
        """
        real = compute_dtype(u.dtype)
        n = u * inverse_rms(u, self.eps, real).unsqueeze(-1)
        if history is not None:
            n = torch.cat([history.normed(u.shape[3]).to(real), n], 1)
        taps = taps_of(self.norm_weight, self.weight, self.zero_centered, real)
        return unviewed(short_conv(u, x, n, taps, segment, self.dilation))

    def in_factors(self, u: Tensor) -> Gated:
        return Gated(u.flatten(2), inverse_rms(u, self.eps, compute_dtype(u.dtype)))

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, kernel_size={self.weight.shape[2]}, dilation={self.dilation}, eps={self.eps}"
