"""Who draws our weights inside a transformers model.

`post_init` and `from_pretrained` visit each module. Unless its `_is_hf_initialized` is true, they pass it to the
model's `_init_weights`, which redraws an `nn.Linear` or `nn.Embedding` and leaves any other as it is, even as raw
memory. Then they set that flag. Our layers take the assignment as their turn to draw what has no values.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from engram.dispatch.routing import is_dtensor


class SelfInitializing(nn.Module):
    """Draws its blank tensors with `reset_parameters` when transformers declares it initialised, and keeps the rest.

    In `from_pretrained`, a tensor is blank unless transformers has flagged it as loaded. A weight from `to_empty` or
    `no_init_weights` gets NaN as its first value, and is blank while that lasts: any way of loading overwrites it.
    """

    _awaits_checkpoint = False
    _has_marks = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if _is_in_from_pretrained():
            self._awaits_checkpoint = True

    @property
    def _is_hf_initialized(self) -> bool:
        # `_init_weights` must not see a part that it could take for a layer of its own. The `Engram` answers for it.
        return hasattr(self, "weight") or not any(part._awaits_checkpoint or part._blanks() for part in self._parts())

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_is_hf_initialized":
            super().__setattr__(name, value)
        elif value and _init_is_patched():  # quantizers set it too, before anything is loaded
            for part in self._parts():
                part._draw_blanks()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        on_meta = [name for name, weight in self.named_parameters(recurse=False) if weight.is_meta]
        super()._apply(fn, recurse)
        self._mark(on_meta)
        return self

    def _mark_if_not_drawn(self) -> None:
        """For the end of a constructor, which `no_init_weights` may have kept from drawing."""
        if _init_is_patched() and nn.init.zeros_.__name__ != "zeros_":
            for part in self._parts():
                part._mark([name for name, _ in part.named_parameters(recurse=False)])

    def _mark(self, names: list[str]) -> None:
        for weight in map(self.get_parameter, names):
            if weight.is_floating_point() and not weight.is_meta:
                _first_value(weight).fill_(torch.nan)
                self._has_marks = True

    def _blanks(self) -> list[str]:
        tensors = [*self.named_parameters(recurse=False), *self.named_buffers(recurse=False)]
        return [
            name
            for name, tensor in tensors
            if not (tensor.is_meta or _is_loaded(tensor))
            and (self._awaits_checkpoint or (self._has_marks and _first_value(tensor).isnan().all()))
        ]

    def _draw_blanks(self) -> None:
        if blanks := self._blanks():
            kept = {name: tensor.clone() for name, tensor in self.state_dict().items() if name not in blanks}
            with torch.inference_mode(any(each.is_inference() for each in (*self.parameters(), *self.buffers()))):
                cast(Any, self).reset_parameters()
                self.load_state_dict(kept, strict=False)
        self._awaits_checkpoint = self._has_marks = False

    def _parts(self) -> Iterator["SelfInitializing"]:
        return (module for module in self.modules() if isinstance(module, SelfInitializing))


def was_not_drawn(tensor: Tensor) -> bool:
    """Whether transformers has just kept `nn.init` from writing the tensor, because it loaded it."""
    return _init_is_patched() and _is_loaded(tensor)


def _init_is_patched() -> bool:
    """transformers swaps `nn.init`'s functions for ones that skip loaded tensors or, in `no_init_weights`, all."""
    return getattr(nn.init.zeros_, "__module__", "").startswith("transformers.")


def _is_in_from_pretrained() -> bool:
    """It alone builds a model on `meta` and inside transformers' `no_tie_weights`."""
    models = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return bool(models and models.tie_weights.__module__ == "transformers.initialization" and torch.empty(0).is_meta)


def _is_loaded(tensor: Tensor) -> bool:
    return getattr(tensor, "_is_hf_initialized", False)


def _first_value(tensor: Any) -> Tensor:
    """A view. Of a sharded tensor, it is this rank's first, if it has any."""
    tensor = tensor.detach()
    return (tensor.to_local() if is_dtensor(tensor) else tensor)[(slice(1),) * tensor.ndim]
