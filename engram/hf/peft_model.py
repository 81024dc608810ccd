"""Making a `PeftModel` treat the memory as part of its adapter: in saves, in loads, and as TRL's reference.

peft has no hooks for this, and a model can't tell that one is built around it. So these methods of the class are
wrapped. Where neither the model nor the folder has a memory, they do nothing new.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from peft import PeftModel

from engram.checkpoint.saved_memory import read_memory
from engram.dispatch.routing import is_dtensor
from engram.hf import adapters, hooks, saving, weights
from engram.hf.loading import add_saved
from engram.hf.references import frozen_copies

_REFERENCE = "ref"  # TRL adds a copy of the adapter under this name before training, and scores with it

_Method = Callable[..., Any]


def wrap_methods() -> None:
    for method in (save_pretrained, load_state_dict, add_adapter, set_adapter, disable_adapter):
        setattr(PeftModel, method.__name__, _wrapped(getattr(PeftModel, method.__name__), method))
    kind: Any = PeftModel
    kind.load_adapter = _wrapped(kind.load_adapter, load_adapter, always=True)
    kind.from_pretrained = classmethod(_wrapped(kind.from_pretrained.__func__, from_pretrained, always=True))


def _wrapped(original: _Method, ours: _Method, always: bool = False) -> _Method:
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = functools.partial(ours, original) if always or hooks.has_memory(self) else original
        return chosen(self, *args, **kwargs)

    return method


def save_pretrained(original: _Method, model: Any, save_directory: str, *args: Any, **kwargs: Any) -> None:
    folder, is_main_process = Path(save_directory), kwargs.get("is_main_process", True)
    record = saving.save_beside_adapter(model, folder, kwargs.get("state_dict"), is_main_process)
    original(model, save_directory, *args, **kwargs)
    for name in (kwargs.get("selected_adapters") or model.peft_config) if is_main_process else ():
        adapters.mark(folder if name == "default" else folder / name, name, record)


def from_pretrained(original: _Method, kind: Any, model: Any, model_id: Any, *args: Any, **kwargs: Any) -> Any:
    config, locate = adapters.find_saved(model, model_id, kwargs)
    if locate is None:
        return original(kind, model, model_id, *args, **kwargs)
    kwargs |= dict(zip(list(inspect.signature(original).parameters)[3:], args, strict=False))
    saved = read_memory(model_id, locate)
    if not hooks.has_memory(model):
        add_saved(model, saved, model_id, kwargs)
    loaded = original(kind, model, model_id, **kwargs | {"config": kwargs.get("config") or config})
    if kwargs.get("is_trainable"):
        weights.train_as_saved(loaded, saved.record, "trainable")
    return loaded


def load_adapter(original: _Method, model: Any, model_id: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """`Trainer` resumes, and loads its best checkpoint, by loading an adapter that the model has already."""
    config, locate = adapters.find_saved(model, model_id, kwargs)
    with adapters.loading_memory(model, model_id, locate, adapter_name, config):
        if config is not None and adapter_name not in model.peft_config:  # peft can't read this config itself
            config.inference_mode = not (args[0] if args else kwargs.get("is_trainable", False))
            model.add_adapter(adapter_name, config)
            model.set_requires_grad(adapter_name, not config.inference_mode)
        return original(model, model_id, adapter_name, *args, **kwargs)


def load_state_dict(original: _Method, model: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Under FSDP, `Trainer` resumes from a file of accelerate's, which holds only what peft knows."""
    if any(map(is_dtensor, adapters.trained_weights(model))) and not any(".engram." in key for key in state_dict):
        raise ValueError(
            "the state_dict lacks the sharded Engram memory. To resume under FSDP, name it in peft's modules_to_save; "
            "to go on from this checkpoint, load it with engram.hf.from_pretrained(folder, is_trainable=True)."
        )
    return original(model, state_dict, *args, **kwargs)


def add_adapter(original: _Method, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    with adapters.keeping(trained := adapters.trained_weights(model)):
        original(model, adapter_name, *args, **kwargs)
    if adapter_name == _REFERENCE and trained:
        hooks.find_state(model).reference = frozen_copies(adapters.own_layers(model))


def set_adapter(original: _Method, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    original(model, adapter_name, *args, **kwargs)
    state = hooks.find_state(model)
    state.runs_reference = adapter_name == _REFERENCE and bool(state.reference)
    for own in adapters.own_layers(model) if state.runs_reference else ():
        state.reference[own.layer_id].to(own.hasher.primes.device)  # the model may have moved since the copy


@contextlib.contextmanager
def disable_adapter(original: _Method, model: Any) -> Iterator[None]:
    """A memory that trains is part of the adapter. A frozen one is part of the base."""
    with hooks.disable_engram(model) if adapters.trained_weights(model) else contextlib.nullcontext(), original(model):
        yield
