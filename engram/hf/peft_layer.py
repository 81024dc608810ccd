"""The memories that adapters own, at one block."""

from typing import Any

from peft.tuners.lora import LoraLayer
from torch import nn

from engram.modules.layer import Engram


class Memories(nn.Module, LoraLayer):
    """It is a LoRA layer with no matrices, so that whatever switches a model's LoRA switches it too."""

    adapter_layer_names = ("lora_memory",)
    other_param_names = ()
    weight = bias = None  # type: ignore[assignment]

    def __init__(self, like: Any) -> None:
        """`like` is the model's first LoRA layer."""
        nn.Module.__init__(self)
        self.lora_memory: Any = nn.ModuleDict()
        self.table_only: set[str] = set()
        self.merged_adapters = list(like.merged_adapters)
        self._active_adapter, self._disable_adapters = list(like.active_adapters), like.disable_adapters
        vars(self)["like"] = like  # not as a submodule
        # peft's helpers look into these.
        vars(self).update({name: {} for name in (*LoraLayer.adapter_layer_names, "scaling", "lora_variant")})

    def add(self, name: str, layer: Engram, table_only: bool) -> None:
        self.lora_memory[name] = layer.train(self.training)
        self.table_only |= {name} if table_only else set()

    def forget(self, name: str) -> None:
        self.table_only.discard(name)
        if name in self.lora_memory:
            del self.lora_memory[name]

    def active(self) -> Engram | None:
        names = [name for name in self.merged_adapters or self.active_adapters if name in self.lora_memory]
        if len(names) > 1:
            raise ValueError(f"only one active adapter may have an Engram memory, but {names} do. Call set_adapter.")
        return self.lora_memory[names[0]] if names else None

    def running(self) -> Engram | None:
        if self.disable_adapters and self.merged_adapters:
            self.unmerge()  # as LoRA does
        return None if self.disable_adapters else self.active()

    def merge(self, safe_merge: bool = False, adapter_names: Any = None) -> None:
        """A memory can't be folded into a weight, so it goes on running."""
        self.merged_adapters = list(dict.fromkeys([*self.merged_adapters, *(adapter_names or self.active_adapters)]))

    def unmerge(self) -> None:
        self.merged_adapters = []

    def delete_adapter(self, adapter_name: str) -> None:
        """`like` comes first in peft's walk, and has chosen what is active now."""
        self.forget(adapter_name)
        if adapter_name in self.active_adapters:
            self.set_adapter([name for name in vars(self)["like"].active_adapters if name != adapter_name])

    def _freeze_non_trainable_peft_weights(self, adapter_names: Any = None) -> None:
        for name in self.table_only:
            for part in self.lora_memory[name].children():
                if part is not self.lora_memory[name].table:
                    part.requires_grad_(False)

    def _move_adapter_to_device_of_base_layer(self, adapter_name: str, device: Any = None) -> None:
        if adapter_name in self.lora_memory:  # its buffers were never on meta
            self.lora_memory[adapter_name].to(device or self.lora_memory[adapter_name].hasher.multipliers.device)
