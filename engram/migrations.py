"""What only the files of earlier releases need: release 1's pickled fields, and its exported convolution ops."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engram.kernels.mixer.reference import convolution_gradients, own, short_conv
from engram.kernels.shared.reference import inverse_rms


def upgrade_state(state: Any, conv: Any) -> None:
    """Release 1 pickled the gated value itself, `[B, reach, H, D]`. Only its layer's `eps` can part it in factors."""
    if conv is not None and isinstance(state.gated, Tensor) and state.gated.ndim == 4:
        state.gated = conv.in_factors(state.gated)


def upgrade_mapped_table(state: dict[str, Any]) -> dict[str, Any]:
    """Release 1 pickled the values and the scales, each as its path and key."""
    if "values" in state:
        (path, key), _ = state.pop("values"), state.pop("scales")
        state |= {"path": path, "key": key, "dtype": torch.bfloat16}
    return state


torch.library.define(
    "engram::short_conv_fwd",
    "(Tensor u, Tensor? x, Tensor taps, Tensor? segment, SymInt past, SymInt dilation, float eps, SymInt num_cores) "
    "-> (Tensor, Tensor)",
)
torch.library.define(
    "engram::short_conv_bwd",
    "(Tensor grad_out, Tensor u, Tensor taps, Tensor? segment, Tensor rstd, SymInt dilation, SymInt num_cores) "
    "-> (Tensor, Tensor)",
)


@torch.library.impl("engram::short_conv_fwd", "CompositeImplicitAutograd")
def _forward(
    u: Tensor, x: Tensor | None, taps: Tensor, segment: Tensor | None, past: int, dilation: int, eps: float, _: int
) -> tuple[Tensor, Tensor]:
    rstd = inverse_rms(u, eps, taps.dtype)
    return short_conv(own(u, past), x, u * rstd.unsqueeze(-1), taps, segment, dilation).contiguous(), rstd.detach()


@torch.library.impl("engram::short_conv_bwd", "CompositeImplicitAutograd")
def _backward(
    grad_out: Tensor, u: Tensor, taps: Tensor, segment: Tensor | None, rstd: Tensor, dilation: int, num_cores: int
) -> tuple[Tensor, Tensor]:
    """The gradient of `u`, and `num_cores` partials of that of `taps`."""
    n = u * rstd.unsqueeze(-1)
    grad_n, grad_taps = convolution_gradients(grad_out.to(taps.dtype), n, taps, segment, dilation)
    grad_u = grad_out + rstd.unsqueeze(-1) * (grad_n - n * (grad_n * n).mean(-1, keepdim=True))
    return grad_u.to(u.dtype).contiguous(), F.pad(grad_taps.unsqueeze(0), (0, 0, 0, 0, 0, 0, 0, num_cores - 1))
