"""What `fuse` puts in place: Qwen's PLE layers on our kernels."""

from typing import Any

from torch import Tensor, nn
from transformers import Cache
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextPLELayer, Qwen4ExpTextRMSNorm
from transformers.models.qwen4_moe.modeling_qwen4_moe import Qwen4MoeTextPLELayer, Qwen4MoeTextRMSNorm

from engram import torch_private, validation
from engram.functional import engram_gate
from engram.functional.gate import count_workers, split_kv
from engram.functional.mixer import Inputs, Options, mixer
from engram.kernels.lookup.reference import number_segments
from engram.modules.conv import Gated

# Both are fixed in transformers' code.
_CLAMP_VALUE = 1e-6
_CONV_STATE = 1


def fuse_layers(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a transformers model, but got {type(model).__name__}")
    layers = [module for module in model.modules() if isinstance(module, tuple(_FUSED))]
    if not layers:
        raise ValueError(
            f"model must have PLE layers, as qwen4_exp and qwen4_moe do with ple_layer_ids, but this "
            f"{type(model).__name__} has none. To give it a memory, use add_engram."
        )
    layers = [layer for layer in layers if type(layer) not in _FUSED.values()]
    for layer in layers:
        _check_layer(layer)
    for layer in layers:
        layer.__class__ = _FUSED[type(layer)]
        if hasattr(layer, "_old_forward"):  # what accelerate's device hook calls
            layer._old_forward = _forward.__get__(layer)


def _check_layer(layer: Any) -> None:
    if type(layer) not in _FUSED:
        raise ValueError(f"fuse can't stand in for {type(layer).__name__}, a subclass of transformers' PLE layer")
    validation.check_count("hc_count", layer.hc_count, validation.MAX_HC_MULT)
    validation.check_count("hidden_size", layer.hidden_size, validation.MAX_HIDDEN_SIZE)
    validation.check_count("ple_conv_kernel_size", layer.conv1d.kernel_size[0], validation.MAX_KERNEL_SIZE)
    validation.check_count("ngram_size", layer.conv1d.dilation[0], validation.MAX_DILATION)
    for part in (layer.norm_query, layer.norm_key, layer.norm_conv, layer.conv1d):
        if part.weight.is_meta and hasattr(part, "_hf_hook"):
            raise ValueError("fuse needs a PLE layer's norms and convolution in memory, but they are offloaded")


def _is_plain(part: Any) -> bool:
    """Whether the kernels may read its weight in place of a call. accelerate's hook on a resident part does no more."""
    return (
        type(part) in (Qwen4ExpTextRMSNorm, Qwen4MoeTextRMSNorm, nn.Conv1d)
        and ("forward" not in vars(part) or hasattr(part, "_hf_hook"))
        and not (torch_private.has_hooks(part) or part.weight.is_meta)
        and getattr(part, "bias", None) is None
    )


def _forward(
    self: Any,
    hidden_states: Tensor,
    input_ids: Tensor,
    cache: Cache | None,
    conv_mask: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    if not all(map(_is_plain, (self.norm_query, self.norm_key, self.norm_conv, self.conv1d))):
        return self.unfused_forward(hidden_states, input_ids, cache, conv_mask, **kwargs)
    streams = self.hc_count, self.hidden_size
    # Called as modules, so that LoRA, quantization and a table on another device keep working.
    memory = self.ple_embedding(input_ids, cache, **kwargs)
    keys, value = self.key_proj(memory), self.value_proj(memory)
    query, key, norm = (each.weight.view(streams) for each in (self.norm_query, self.norm_key, self.norm_conv))
    mask, eps = None if conv_mask is None else conv_mask.bool(), self.norm_key.eps
    if cache is not None and (
        cache.has_previous_state(self.layer_idx, _CONV_STATE) or cache.is_recording_past(self.layer_idx)
    ):
        # transformers' cache holds the product of a token's value, scale and weight, which the mixer can't start from.
        gated = engram_gate(
            hidden_states,
            (keys, value),
            query,
            key,
            token_mask=mask,
            eps=eps,
            clamp_value=_CLAMP_VALUE,
            residual=False,
            zero_centered=True,
        )
        return gated + self._short_conv(self.norm_conv(gated), cache, **kwargs)

    seq_idx = kwargs.get("seq_idx")
    segment = None if seq_idx is None else number_segments(seq_idx, None)
    inputs = Inputs(
        hidden_states, *split_kv((keys, value)), query, key, norm, self.conv1d.weight, mask=mask, segment=segment
    )
    workers = count_workers(hidden_states, keys, query)
    out, _, scale = mixer(
        inputs, Options(eps, _CLAMP_VALUE, self.norm_conv.eps, self.conv1d.dilation[0], False, True, workers)
    )
    if cache is not None:
        reach = self.short_conv_state_len
        last = Gated(value[:, -reach:], scale[:, -reach:]).normed(self.hidden_size) * (1 + norm.to(scale.dtype))
        last = last.flatten(2).transpose(1, 2).to(out.dtype)
        cache.update_conv_state(last, self.layer_idx, state_idx=_CONV_STATE, conv_kernel_size=reach)
    return out


class FusedQwen4ExpPLELayer(Qwen4ExpTextPLELayer):
    forward, unfused_forward = _forward, Qwen4ExpTextPLELayer.forward


class FusedQwen4MoePLELayer(Qwen4MoeTextPLELayer):
    forward, unfused_forward = _forward, Qwen4MoeTextPLELayer.forward


_FUSED = {Qwen4ExpTextPLELayer: FusedQwen4ExpPLELayer, Qwen4MoeTextPLELayer: FusedQwen4MoePLELayer}
