"""The model class that vLLM runs: its own decoder, with the memory before some of the blocks."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.utils.import_utils import resolve_obj_by_qualname

from engram import EngramConfig
from engram.checkpoint.saved_memory import LAYER_KEY
from engram_vllm.history import History
from engram_vllm.memory import Memory
from engram_vllm.startup import DECODERS, RECORD, check_flags


class EngramDecoderForCausalLM(LlamaForCausalLM):
    """Llama's class only puts a head on a decoder, which may as well be another family's."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        check_flags(vllm_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        config = EngramConfig.from_dict(getattr(self.config, RECORD))
        attention = [module for module in self.modules() if isinstance(module, Attention)]
        self.history = History(config, attention, vllm_config)
        # Not a submodule: vLLM would offload it, and empty it to reload weights.
        self.memory = attention[0].engram_memory = Memory(config, self.history, vllm_config.model_config.dtype)
        for layer_id in config.layer_ids:
            hook = functools.partial(_before_block, attention[0].layer_name, layer_id)
            self.model.layers[layer_id].register_forward_pre_hook(hook)

    def _init_model(self, vllm_config: Any, prefix: str = "", layer_type: Any = None) -> nn.Module:
        base = getattr(self.config, RECORD)["base_class"]
        return resolve_obj_by_qualname(DECODERS[base])(vllm_config=vllm_config, prefix=prefix)

    def forward(self, input_ids: Tensor, positions: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not self.memory.layers:
            raise ValueError("the Engram memory was not loaded. Drop --load-format, so that the checkpoint is read.")
        self.history.begin_step(input_ids, positions)
        return super().forward(input_ids, positions, *args, **kwargs)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        tensors = {}

        def of_base() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                if found := LAYER_KEY.search(name):
                    tensors[".".join(found.groups())] = tensor.to(self.history.device, copy=True)
                else:
                    yield name, tensor

        loaded = super().load_weights(of_base())
        self.memory.load(tensors)
        return loaded


def _before_block(owner: str, layer_id: int, block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    positions, hidden, residual = args
    return positions, _add_memory(hidden if residual is None else hidden + residual, owner, layer_id), None


# An op, because vLLM compiles the decoder before it sizes the KV cache, which the history follows.
@torch.library.custom_op("engram::vllm_add_memory", mutates_args=())
def _add_memory(stream: Tensor, owner: str, layer_id: int) -> Tensor:
    return get_forward_context().no_compile_layers[owner].engram_memory.add(layer_id, stream)


@_add_memory.register_fake
def _(stream: Tensor, owner: str, layer_id: int) -> Tensor:
    return stream.new_empty(stream.shape)
