"""Giving an adapter its memory, finding that, and taking it away."""

from typing import Any

import peft
from peft import PeftModel

from engram.hf import hooks, layout, model_class, peft_config, saving, weights
from engram.hf.decoder import Decoder, find_model
from engram.hf.model_config import states_memory
from engram.hf.peft_config import EngramLoraConfig, owns_memory
from engram.hf.peft_layer import Memories
from engram.modules.layer import Engram


def add_to_adapter(model: Any, decoder: Decoder, layers: list[Engram]) -> None:
    """Make `layers` part of the active adapter."""
    table_only = all(_trained(layer) == ["table.weight"] for layer in layers)
    name, configs = _active_adapter(model), decoder.model.peft_config
    configs[name] = peft_config.with_memory(configs[name], layers[0].config, table_only=table_only)
    _use_our_tuner(model)
    trained = [weight for layer in layers for weight in layer.parameters() if weight.requires_grad]
    place(decoder, name, configs[name], layers, False)
    for weight in trained:
        weight.requires_grad_(True)


def add_to_base(model: Any, decoder: Decoder, layers: list[Engram]) -> None:
    """Make `layers` the base's own, beneath its adapters. No name loads them, so each adapter's save holds them."""
    hooks.attach(decoder, layers)
    model_class.adopt(decoder.model)
    peft_config.carry_memory(decoder.model, decoder.model.peft_config)
    _use_our_tuner(model)


def check_takes_memory(model: Any) -> None:
    base = find_model(model)
    for name in base.peft_config if states_memory(base.config) else [_active_adapter(model)]:
        peft_config.check_lora(base.peft_config[name])


def remove_from_adapters(model: Any) -> None:
    """The active adapter's own memory, or else the base's, is about to go."""
    base = find_model(model)
    for name, config in base.peft_config.items():
        if isinstance(config, EngramLoraConfig) and (not owns_memory(config) or name == _active_adapter(model)):
            base.peft_config[name] = peft_config.without_memory(config)
            for site in sites(base).values():
                site.forget(name)


def place(decoder: Decoder, name: str, config: Any, layers: list[Engram], trains: bool) -> None:
    if not hooks.is_watched(decoder.model):
        hooks.attach(decoder, [])
        decoder.model.__class__ = model_class.with_memory(type(decoder.model))  # for `generate`
    other = next(each for each in decoder.model.modules() if isinstance(each, peft.tuners.lora.LoraLayer))
    for layer in layers:
        block: Any = decoder.blocks[layer.layer_id]
        if not hasattr(block, "engram"):
            block.engram = Memories(other).train(block.training)
        block.engram.add(name, layer, config.memory_record.get("table_only", False))
        block.engram.set_requires_grad(name, trains)
    config.memory_record["layout"] = layout.layout_of(config.memory, saving.tensors_of(decoder.model, None, layers))
    layout.follow(layers, config.memory_record["layout"])


def layers_of(model: Any, adapter: str | None) -> list[Engram]:
    """With `None` the base's own, less the copies that peft makes for `modules_to_save`."""
    if adapter is not None:
        return [site.lora_memory[adapter] for site in sites(find_model(model)).values() if adapter in site.lora_memory]
    return [getattr(site, "original_module", site) for site in weights.sites_of(model).values()]


def sites(model: Any) -> dict[Any, Any]:
    """From each block at which an adapter has a memory to its `Memories`."""
    if not hooks.is_watched(model):
        return {}
    return {block: site for block, site in weights.sites_of(model).items() if isinstance(site, Memories)}


def _trained(layer: Engram) -> list[str]:
    return [name for name, weight in layer.named_parameters() if weight.requires_grad]


def _tuner(model: Any) -> Any:
    return next((each.base_model for each in model.modules() if isinstance(each, PeftModel)), None)


def _use_our_tuner(model: Any) -> None:
    method: Any = peft_config.Method.ENGRAM_LORA
    if (tuner := _tuner(model)) is not None:
        tuner.__class__ = peft.PEFT_TYPE_TO_TUNER_MAPPING[method]


def _active_adapter(model: Any) -> str:
    if (tuner := _tuner(model)) is None and not find_model(model)._hf_peft_config_loaded:
        raise ValueError("model must be the PeftModel itself, but got the model inside it")
    names = find_model(model).active_adapters() if tuner is None else tuner.active_adapters
    if len(names) != 1:
        raise ValueError(f"model must have one active adapter, but has {names}. Call set_adapter first.")
    return names[0]
