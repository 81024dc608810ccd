"""The model classes that vLLM runs: its Transformers back end, with the memory before some of the blocks."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.models import transformers as backend

from engram import EngramConfig
from engram.checkpoint.saved_memory import LAYER_KEY
from engram.hf.decoder import find_blocks
from engram_vllm.history import History
from engram_vllm.memory import Memory
from engram_vllm.startup import RECORD, check_flags, is_untried, unexpected


class _WithMemory(backend.base.Base):
    _decoder_class: Any = None

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        check_flags(vllm_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        if self._decoder_class is not None:
            (decoder := self.model.get_decoder()).__class__ = self._decoder_class
            self._decoder_class.__init__(decoder)
        config = EngramConfig.from_dict(getattr(self.config, RECORD))
        attention = [module for module in self.modules() if isinstance(module, AttentionLayerBase)]
        self.history = History(config, attention, vllm_config)
        # Not a submodule: vLLM would offload it, and empty it to reload weights.
        self.memory = attention[0].engram_memory = Memory(config, self.history, vllm_config.model_config.dtype)
        blocks = find_blocks(self.model)[1]
        for layer_id in config.layer_ids:
            if is_untried() and not blocks[layer_id].forward.__module__.startswith("transformers."):
                raise unexpected("it has replaced transformers' blocks, which take the whole residual stream")
            hook = functools.partial(_before_block, attention[0].layer_name, layer_id)
            blocks[layer_id].register_forward_pre_hook(hook, with_kwargs=True)

    def _decorate_cls_for_torch_compile(self, cls: type, *args: Any, **kwargs: Any) -> None:
        """vLLM would rewrite transformers' own class, and so break a model that trains in the same process."""
        own = {"__module__": cls.__module__, "__init__": lambda self: None}
        self._decoder_class = type(cls.__name__, (cls,), own)
        super()._decorate_cls_for_torch_compile(self._decoder_class, *args, **kwargs)

    def forward(self, input_ids: Tensor, positions: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not self.memory.layers:
            raise ValueError("the Engram memory was not loaded. Drop --load-format, so that the checkpoint is read.")
        self.history.begin_step(input_ids, positions)
        result = super().forward(input_ids, positions, *args, **kwargs)
        if (ran := self.memory.first_calls) is not None and ran != (wanted := sorted(self.memory.config.layer_ids)):
            raise unexpected(f"a step ran the Engram layers {ran}, and not {wanted}")
        self.memory.first_calls = None
        return result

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


# vLLM knows its Transformers back end by these two names.
class TransformersForCausalLM(_WithMemory, backend.TransformersForCausalLM):
    pass


class TransformersMoEForCausalLM(_WithMemory, backend.TransformersMoEForCausalLM):
    pass


def _before_block(owner: str, layer_id: int, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args:
        return (_add_memory(args[0], owner, layer_id), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": _add_memory(kwargs["hidden_states"], owner, layer_id)}


# An op, because vLLM compiles the decoder before it sizes the KV cache, which the history follows.
@torch.library.custom_op("engram::vllm_add_memory", mutates_args=())
def _add_memory(stream: Tensor, owner: str, layer_id: int) -> Tensor:
    return get_forward_context().no_compile_layers[owner].engram_memory.add(layer_id, stream)


@_add_memory.register_fake
def _(stream: Tensor, owner: str, layer_id: int) -> Tensor:
    return stream.new_empty(stream.shape)
