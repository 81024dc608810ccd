"""Preference tuning compares the model with a reference: itself, as it was before training.

Without peft, TRL loads that anew from the base's name, and offers no hook. But it then tags the model, before it shards
the reference. This is the one place that reads the stack: to get from that call to the trainer.
"""

import copy
import inspect

from torch import nn

from engram.hf import hooks
from engram.hf.decoder import check_fit, find_decoder, placement
from engram.hf.weights import find_layers


def complete_reference(model: nn.Module) -> None:
    """If a trainer of TRL's is being built, and has loaded a reference, give that a copy of `model`'s memory."""
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name == "__init__" and frame.f_globals.get("__name__", "").startswith("trl.")):
        frame = frame.f_back
    given = frame.f_locals if frame else {}
    reference = getattr(given.get("self"), "ref_model", None)
    if reference is None or given.get("ref_model") is not None:
        return
    layers = [copy.deepcopy(layer).requires_grad_(False).eval() for layer in find_layers(model)]
    try:
        if hooks.is_watched(reference):  # the one that its folder holds, which may no longer be the model's
            hooks.detach(reference)
        decoder = find_decoder(reference)
        check_fit(decoder, layers[0].config, decoder.vocab_size)
        hooks.attach(decoder, [layer.to(placement(decoder.blocks[layer.layer_id])[0]) for layer in layers])
    except ValueError as error:
        raise ValueError(
            "TRL's reference must have the model's Engram memory, but can't take it. Pass "
            f"ref_model=copy.deepcopy(model), or train through peft. The cause: {error}"
        ) from error
