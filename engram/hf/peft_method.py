"""LoRA with a memory, as a method of peft's. Its own code then saves, loads, switches and copies the memory."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import peft
from peft import LoraModel, PeftModel, PeftType
from torch import Tensor, nn

from engram.checkpoint.saved_memory import ADAPTER_PART, LAYER_KEY
from engram.hf import adapters, base_model, hooks, layout, model_class, saving, weights
from engram.hf.decoder import check_fit, find_blocks, find_decoder, find_model, placement, stated_decoder
from engram.hf.model_config import states_memory
from engram.hf.peft_config import EngramLoraConfig, Method, owns_memory
from engram.modules.layer import Engram


class EngramLoraModel(LoraModel):
    def inject_adapter(self, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        config: Any = self.peft_config[adapter_name]
        if not isinstance(config, EngramLoraConfig):
            return super().inject_adapter(model, adapter_name, *args, **kwargs)
        # The user may give the same object to another model.
        config = self.peft_config[adapter_name] = copy.copy(given := config)
        config.memory_record = copy.deepcopy(given.memory_record)
        decoder, layers = _new_layers(model, config, len(self.peft_config) == 1)
        if layers and not owns_memory(config):  # first, because LoRA may adapt them
            hooks.attach(decoder, layers)
            model_class.adopt(model)
        config.peft_type = PeftType.LORA  # peft translates the targets in a mixture of experts for this type alone
        try:
            super().inject_adapter(model, adapter_name, *args, **kwargs)
        finally:
            config.peft_type = Method.ENGRAM_LORA
        if owns_memory(config):
            for name in (name for name, other in self.peft_config.items() if _is_source(other, given, config)):
                _copy_buffers(adapters.layers_of(model, name), layers)
            adapters.place(
                decoder,
                adapter_name,
                config,
                layers,
                adapter_name in self.active_adapters and not config.inference_mode,
            )

    @classmethod
    def _get_adapter_state_dict(
        cls, model: Any, config: Any, adapter_name: str, state_dict: dict[str, Tensor], unwanted_adapter_names: Any
    ) -> dict[str, Tensor]:
        """Each save starts here, so this is also where the config learns of casts."""
        found = super()._get_adapter_state_dict(model, config, adapter_name, state_dict, unwanted_adapter_names)
        layers = adapters.layers_of(model, adapter_name if owns_memory(config) else None)
        state(find_model(model), config, layers, saving.check_layers(model, state_dict, layers))
        if not owns_memory(config):
            for layer in layers:
                path, own = weights.path_of(layer, model), weights.state_of(layer, model, state_dict)
                for key in weights.own_keys(own).values():
                    tensor = weights.whole(own[key], layer, key) if own[key].is_meta else own[key].detach()
                    found[_as_alone(model, path + key, adapter_name)] = tensor
        return found

    @classmethod
    def _remove_adapter_name_from_key(cls, key: str, adapter_name: str) -> str:
        if f".{ADAPTER_PART}." in key:
            return key.replace(f".{ADAPTER_PART}.{adapter_name}.", f".{ADAPTER_PART}.")
        return super()._remove_adapter_name_from_key(key, adapter_name)

    @classmethod
    def _remap_adapter_state_dict_for_load(
        cls, model: Any, config: Any, adapter_name: str, state_dict: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        found = super()._remap_adapter_state_dict_for_load(model, config, adapter_name, state_dict)
        if owns_memory(config):
            _check_holds_memory(model, adapter_name, found)
            return found
        for layer in adapters.layers_of(model, None):
            path, own = weights.path_of(layer, model), layer.state_dict()
            for key in weights.own_keys(own).values():
                if (tensor := found.pop(_as_alone(model, path + key, adapter_name), None)) is not None:
                    found[path + key] = tensor
                    if len(model.peft_config) > 1 and not own[key].equal(tensor.to(own[key])):
                        raise ValueError(
                            "this adapter was saved on a base with another Engram memory than the one that the "
                            "model's adapters share. Load it on its own, with engram.hf.from_pretrained."
                        )
        return found

    @classmethod
    def _convert_state_dict_for_initial_model(cls, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("path_initial_model_for_weight_conversion would leave the Engram memory out. Save without it.")

    def _cast_adapter_dtype(self, *args: Any, **kwargs: Any) -> None:
        with _taken_out(self.model):  # the config states a memory's dtypes
            super()._cast_adapter_dtype(*args, **kwargs)

    def _enable_peft_forward_hooks(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_memories("adapter_names", kwargs.get("adapter_names") and self.peft_config)
        return super()._enable_peft_forward_hooks(*args, **kwargs)

    def add_weighted_adapter(self, adapters: list[str], *args: Any, **kwargs: Any) -> None:
        self._refuse_memories("add_weighted_adapter", adapters)
        super().add_weighted_adapter(adapters, *args, **kwargs)

    def _refuse_memories(self, use: str, names: Any) -> None:
        if owners := [name for name in names or () if owns_memory(self.peft_config.get(name))]:
            raise ValueError(
                f"{use} can't mix adapters beside {owners[0]!r}, which has an Engram memory. Use set_adapter."
            )

    def _unload_and_optionally_merge(
        self, merge: bool = True, progressbar: bool = False, safe_merge: bool = False, adapter_names: Any = None
    ) -> Any:
        """A memory that is merged becomes the model's own."""
        if not (sites := adapters.sites(self.model)):
            return super()._unload_and_optionally_merge(merge, progressbar, safe_merge, adapter_names)
        names = {*next(iter(sites.values())).merged_adapters, *(adapter_names or self.active_adapters) * merge}
        if len(owners := sorted(name for name in names if owns_memory(self.peft_config.get(name)))) > 1:
            raise ValueError(f"a model has one Engram memory, so {owners} can't both be merged. Pass adapter_names.")
        layers = adapters.layers_of(self.model, owners[0]) if owners else []
        with _taken_out(self.model):
            model: Any = super()._unload_and_optionally_merge(merge, progressbar, safe_merge, adapter_names)
        for block in sites:
            del block.engram
        for layer in layers:
            find_blocks(model)[1][layer.layer_id].engram = layer
        if layers:
            model_class.adopt(model)
        else:
            hooks.detach(model)
            model_class.release(model)
        return model


def state(model: Any, config: Any, layers: list[Engram], tensors: dict[str, Tensor]) -> None:
    """Write into `config` what builds the memory and the base as they are now."""
    base = saving.describe(model, layers)
    identity = base_model.identify(model, base.base_name)
    base = base._replace(base_name="", trainable=[], base_trainable=[], fingerprint=identity)  # peft keeps the name
    config.memory_record |= {"layout": layout.layout_of(config.memory, tensors), "base": base._asdict()}
    config.tokenizer = hooks.find_state(model).tokenizer
    if owns_memory(config):
        layout.follow(layers, config.memory_record["layout"])


def _new_layers(model: Any, config: Any, is_first: bool) -> tuple[Any, list[Engram]]:
    """Those that `config` states and `model` lacks."""
    record, has_own = config.memory_record, states_memory(model.config)
    if has_own and not owns_memory(config) and weights.find_layers(model)[0].config == config.memory:
        stated, own = record.get("layout"), model.config.added_engram["layout"]
        if stated is None or all({**own[key], "dtypes": 0} == {**each, "dtypes": 0} for key, each in stated.items()):
            return None, []
    if has_own or not (is_first or owns_memory(config)):
        raise ValueError(
            "this adapter has an Engram memory, which doesn't go with the base's or its other adapters'. Start from "
            "the base alone, or call remove_engram. To train a base's own memory, use modules_to_save=['engram']."
        )
    on_meta = any(each.is_meta for each in model.parameters())
    decoder = stated_decoder(model, None) if on_meta else find_decoder(model)
    check_fit(decoder, config.memory, decoder.vocab_size if "layout" in record else config.memory.vocab_size)
    if "layout" not in record:
        config.memory = dataclasses.replace(config.memory, zero_init=True)
    layers = []
    for layer_id in config.memory.layer_ids:
        device, dtype = placement(decoder.blocks[layer_id], off_meta="cpu")
        if "layout" in record:
            stated, saved_on = record["layout"][str(layer_id)], record.get("base", {}).get("base_dtype", str(dtype))
            layers.append(layout.build(config.memory, layer_id, stated, device, saved_on, dtype))
        else:
            layers.append(Engram(config.memory, layer_id, device=device, dtype=layout.new_dtype(dtype)))
    return decoder, layers


def _is_source(other: Any, given: Any, new: Any) -> bool:
    """Whether `given` is `other`, or a shallow copy of it."""
    return other is not new and owns_memory(other) and other.memory_record is given.memory_record


def _copy_buffers(sources: list[Engram], layers: list[Engram]) -> None:
    """Whoever copies an adapter, as TRL does, copies its parameters alone. The hash and a quantised table are not."""
    for source, layer in zip(sources, layers, strict=True):
        parameters = dict(source.named_parameters())
        layer.load_state_dict({key: each for key, each in source.state_dict().items() if key not in parameters}, False)


def _check_holds_memory(model: Any, name: str, state_dict: dict[str, Tensor]) -> None:
    """peft would only warn, and leave the memory as it was drawn."""
    given = {match.groups() for match in map(LAYER_KEY.search, state_dict) if match}
    for layer in adapters.layers_of(model, name):
        for key in layer.state_dict():
            if (str(layer.layer_id), f"{ADAPTER_PART}.{name}.{key}") not in given:
                raise ValueError(
                    f"the adapter {name!r} has an Engram memory, but the weights lack layer {layer.layer_id}'s {key}. "
                    "If an earlier release saved them, call engram.hf.from_pretrained(folder).save_pretrained(folder)."
                )


def _as_alone(model: nn.Module, key: str, adapter: str) -> str:
    """The key that a base's weight would have if `adapter` were the only one. Others may have wrapped its module."""
    parts, kept = key.split("."), []
    for i, part in enumerate(parts):
        is_wrapped = part in ("base_layer", "original_module")
        if not is_wrapped or any(adapter in getattr(each, "_modules", ()) for each in _children(model, parts[:i])):
            kept.append(part)
    return ".".join(kept)


def _children(model: nn.Module, path: list[str]) -> Iterator[nn.Module]:
    return model.get_submodule(".".join(path)).children()


@contextlib.contextmanager
def _taken_out(model: Any) -> Iterator[None]:
    """Hide the memories from a walk of peft's over the modules."""
    sites = adapters.sites(model)
    try:
        for block in sites:
            del block.engram
        yield
    finally:
        for block, site in sites.items():
            block.engram = site


def register() -> None:
    # `register_peft_method` takes only the names in peft's own enum.
    method: Any = Method.ENGRAM_LORA
    peft.PEFT_TYPE_TO_CONFIG_MAPPING[method] = EngramLoraConfig
    peft.PEFT_TYPE_TO_TUNER_MAPPING[method] = EngramLoraModel
    peft.mapping.PEFT_TYPE_TO_PREFIX_MAPPING[method] = EngramLoraModel.prefix
    add_adapter, both = PeftModel.add_adapter, (PeftType.LORA, Method.ENGRAM_LORA)

    @functools.wraps(add_adapter)
    def add_either(self: Any, adapter_name: str, peft_config: Any, *args: Any, **kwargs: Any) -> None:
        """peft takes one method for each model, but LoRAs with and without a memory go together."""
        if self.peft_type in both and peft_config.peft_type in both:
            self.peft_type = peft_config.peft_type
            if isinstance(peft_config, EngramLoraConfig):
                self.base_model.__class__ = EngramLoraModel
        add_adapter(self, adapter_name, peft_config, *args, **kwargs)
        if isinstance(base := self.get_base_model(), model_class.WithMemory) and hasattr(base, "peft_config"):
            base.peft_config = self.peft_config  # as peft does for the first adapter

    PeftModel.add_adapter = add_either  # type: ignore[method-assign]
