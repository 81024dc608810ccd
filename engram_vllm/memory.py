"""A model's Engram layers, run on the windows of `History`."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engram import Engram, EngramConfig
from engram.offload.quantizing import quantize_as_saved
from engram_vllm.history import History


class Memory:
    def __init__(self, config: EngramConfig, history: History, dtype: torch.dtype) -> None:
        self.config, self.history, self.dtype = dataclasses.replace(config, sparse=False), history, dtype
        self.layers: dict[str, Engram] = {}

    def load(self, tensors: dict[str, Tensor]) -> None:
        """`tensors` are named `LAYER_ID.KEY`. A later call updates some of them in place, where graphs read them."""
        if self.layers:
            if unknown := nn.ModuleDict(self.layers).load_state_dict(tensors, strict=False).unexpected_keys:
                raise ValueError(f"the Engram memory has no tensors {unknown}")
            return
        layers = {str(i): self._empty_layer(i, tensors) for i in self.config.layer_ids}
        try:
            nn.ModuleDict(layers).eval().requires_grad_(False).load_state_dict(tensors, assign=True)
        except RuntimeError as error:
            raise ValueError(f"the checkpoint doesn't hold the Engram memory of its config.json: {error}") from None
        for layer in layers.values():  # as in transformers, an fp32 memory stays fp32 on a 16-bit base
            dtype = torch.promote_types(layer.projection.weight.dtype, self.dtype)
            for part in filter(None, (layer.projection, layer.gate, layer.conv)):
                part.to(dtype)
        self.layers = layers

    def _empty_layer(self, layer_id: int, tensors: dict[str, Tensor]) -> Engram:
        if (weight := tensors.get(f"{layer_id}.projection.weight")) is None:
            raise ValueError(
                f"config.json records Engram layer {layer_id}, but the checkpoint doesn't hold it. If the model has no "
                "memory, delete `added_engram` there."
            )
        token_map = tensors.get(f"{layer_id}.hasher.token_map")
        layer = Engram(self.config, layer_id, token_map=token_map, residual=False, device="meta", dtype=weight.dtype)
        return quantize_as_saved(layer, tensors, f"{layer_id}.")

    def add(self, layer_id: int, stream: Tensor) -> Tensor:
        """`stream`, `[T, H·D]`, after the layer.

        The convolution reads every `max_ngram`th token. Each one's value follows from the ids, so it is computed
        again rather than kept. Its scales depend on its hidden state, and are kept.
        """
        layer, config, count = self.layers[str(layer_id)], self.config, len(stream)
        projection, conv, width = layer.projection, layer.conv, config.hidden_size
        taps = slice(config.max_ngram - 1, None, config.max_ngram)
        ids = self.history.window_ids[:count]
        memory = layer.table(layer.hash(ids, token_mask=ids >= 0)[:, taps]).flatten(2).to(projection.weight.dtype)
        kv = projection(memory[:, -1])
        x = stream.view(count, config.hc_mult, width).float()
        u, gate = layer.gate(x, kv, return_gate=True)
        if conv is not None:
            slots, scales = self.history.window_slots[:count, taps], self.history.scales[layer_id]
            scales[slots[:, -1]] = gate * u.square().mean(2).add_(config.conv_eps).rsqrt_()
            bias = None if projection.bias is None else projection.bias[-width:]
            values = torch.cat([F.linear(memory[:, :-1], projection.weight[-width:], bias), kv[:, None, -width:]], 1)
            normed = scales[slots].unsqueeze(3) * values.unsqueeze(2)  # [T, K, H, D]
            y = normed.mul_(conv.weight.view(config.hc_mult, width, -1).permute(2, 0, 1)).sum(1)
            u += F.silu(y.mul_(conv.norm_weight.float() + 1 if config.zero_centered else conv.norm_weight))
        return u.add_(x).view(stream.shape).to(stream.dtype)
