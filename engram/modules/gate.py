"""The gate as a layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from engram import torch_private, validation
from engram.dispatch import routing
from engram.functional import engram_fused_weight
from engram.functional.gate import KeysAndValue, apply_gate
from engram.functional.gate_mean import record_gate_mean
from engram.modules.initialization import SelfInitializing
from engram.modules.outputs import unviewed
from engram.modules.switch import Switchable

_BUFFERS = ("weight_fused", "gate_mean")


class EngramGate(SelfInitializing, Switchable):
    """Adds a looked-up value to each residual stream, as far as the stream agrees with its key.

        z[h]   = RMSNorm(x[h]) · RMSNorm(k[h]) / √D
        out[h] = x[h] + sigmoid(sign(z) · √max(|z|, clamp_value)) · v

    Args:
        hidden_size: `D`, from 1 to 65,536.
        hc_mult: `H`, the number of residual streams, from 1 to 16. A plain transformer has one.
        eps: added to the mean square in both norms.
        clamp_value: the least `|z|` under the root. Inside it no gradient reaches the key.
        residual: without it the output is only what would be added.
        zero_centered: the weights start at zero and act as `1 + weight`. Use this or keep them fp32: bf16 is too
            coarse near 1 for small updates.
        track_gate: keep each stream's mean gate over the last batch in the buffer `gate_mean`.

    Example:
        >>> gate = EngramGate(64, hc_mult=1)
        >>> gate(torch.randn(2, 10, 64), torch.randn(2, 10, 128)).shape
        torch.Size([2, 10, 64])
    """

    weight_fused: Tensor
    gate_mean: Tensor

    def __init__(
        self,
        hidden_size: int,
        hc_mult: int = 4,
        *,
        eps: float = 1e-20,
        clamp_value: float = 1e-6,
        residual: bool = True,
        zero_centered: bool = False,
        track_gate: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        validation.check_count("hidden_size", hidden_size, validation.MAX_HIDDEN_SIZE)
        validation.check_count("hc_mult", hc_mult, validation.MAX_HC_MULT)
        validation.check_eps(eps)
        validation.check_clamp(clamp_value)
        validation.check_fit_fp32(eps=eps, clamp_value=clamp_value)
        validation.check_flags(residual=residual, zero_centered=zero_centered, track_gate=track_gate)
        weight = torch.empty(hc_mult, hidden_size, device=device, dtype=dtype)
        validation.check_floats("dtype", weight)
        self.hidden_size = hidden_size
        self.hc_mult = hc_mult
        self.eps = float(eps)
        self.clamp_value = float(clamp_value)
        self.residual = residual
        self.zero_centered = zero_centered
        self.track_gate = track_gate
        self.weight_hidden = nn.Parameter(weight)
        self.weight_embed = nn.Parameter(torch.empty_like(weight))
        self.register_buffer("weight_fused", torch.empty_like(weight, dtype=torch.float32), persistent=False)
        self.register_buffer("gate_mean", weight.new_empty(hc_mult, dtype=torch.float32), persistent=False)
        self._thawed: tuple[bool, bool] | None = None  # while frozen: each weight's former `requires_grad`
        self.reset_parameters()
        self._mark_if_not_drawn()

    def reset_parameters(self) -> None:
        for weight in (self.weight_hidden, self.weight_embed):
            nn.init.constant_(weight, 0.0 if self.zero_centered else 1.0)
        self.weight_fused.fill_(1)
        self.gate_mean.zero_()
        self._refresh()

    def forward(
        self,
        hidden_states: Tensor,
        kv: KeysAndValue,
        token_mask: Tensor | None = None,
        *,
        return_gate: bool = False,
        inplace: bool = False,
    ) -> Any:
        """
        Args:
            hidden_states: `[*, H, D]` or `[*, H·D]`.
            kv: `[*, (H+1)·D]` or `[*, H+1, D]`, the keys and then the value; or a pair `(keys, value)`.
            token_mask: `[*]`, bool or 0/1. The gate applies where it is true; other tokens pass unchanged.
            return_gate: also return the gate, `[*, H]` in fp32, detached.
            inplace: write into `hidden_states`. For inference only.
        """
        if type(return_gate) is not bool or type(inplace) is not bool:
            validation.check_flags(return_gate=return_gate, inplace=inplace)
        options, save = (self.eps, self.clamp_value, self.residual, self.zero_centered), return_gate or self.track_gate
        # Never `weight_fused`: a write through `.data`, or beside a compiled graph, would leave it stale unnoticed.
        hidden, embed = torch_private.attributes(self, EngramGate, "weight_hidden", "weight_embed")
        if self.is_disabled:
            gate = apply_gate(hidden_states, kv, hidden, embed, token_mask, options, True, False).gate
            out, gate = self.in_place_of((None, gate), hidden_states)
            out = hidden_states.copy_(out) if inplace else out
            return (out, gate) if return_gate else out
        result = apply_gate(hidden_states, kv, hidden, embed, token_mask, options, save, inplace)
        out, gate = result.out, result.gate
        if self.track_gate and not gate.is_meta:
            if self.gate_mean.is_meta:  # a loader has replaced the weights alone
                self.gate_mean = torch.zeros_like(self.gate_mean, device=gate.device)
            record_gate_mean(self.gate_mean, gate, token_mask)
        if not inplace:
            out = unviewed(out)
        return (out, gate) if return_gate else out

    def freeze(self) -> "EngramGate":
        """Stop the weights' gradients, and put their product in `weight_fused`, for `engram_gate_fwd`."""
        weights = self.weight_hidden, self.weight_embed
        if any(map(routing.is_dtensor, weights)):
            raise TypeError("freeze() needs whole weights, but got DTensors. Load the full state_dict into a new gate.")
        if self._thawed is None:
            self._thawed = weights[0].requires_grad, weights[1].requires_grad
        for weight in weights:
            weight.requires_grad_(False)
            weight.grad = None
        self._refresh()
        return self

    def unfreeze(self) -> "EngramGate":
        """Undo `freeze()`."""
        if self._thawed is not None:
            self.weight_hidden.requires_grad_(self._thawed[0])
            self.weight_embed.requires_grad_(self._thawed[1])
            self._thawed = None
        return self

    def extra_repr(self) -> str:
        names = "hc_mult", "eps", "clamp_value", "residual", "zero_centered", "track_gate"
        return ", ".join([str(self.hidden_size), *(f"{name}={getattr(self, name)}" for name in names)])

    def _refresh(self) -> None:
        """Bring the buffers in step with the weights; in place where possible, for the sake of captured graphs."""
        self._place_buffers()
        weights = self.weight_hidden, self.weight_embed
        if self._thawed is not None and weights[0].device == weights[1].device and not weights[0].is_meta:
            with torch.inference_mode():  # the buffer may have been made in it
                self.weight_fused.copy_(engram_fused_weight(*weights, zero_centered=self.zero_centered))

    def _place_buffers(self) -> None:
        """Follow the weights, but not to `meta`: no checkpoint holds these buffers, so no loader brings them back."""
        device = self.weight_hidden.device
        for name in _BUFFERS:
            if (buffer := getattr(self, name)).device != device and device.type != "meta":
                setattr(self, name, torch.zeros_like(buffer, device=device))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "EngramGate":
        self._place_buffers()
        before = {name: getattr(self, name) for name in _BUFFERS}
        super()._apply(fn, recurse)
        for name, buffer in before.items():
            if (after := getattr(self, name)).dtype is not torch.float32:
                setattr(self, name, buffer.to(after.device))
        self._refresh()
        return self

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self._refresh()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._refresh()
