"""A native model with extra weights that read the token ids, written and registered the usual way."""

import functools

import torch
import transformers
from torch import nn

HEADS = "AutoModel", "AutoModelForCausalLM", "AutoModelForSequenceClassification", "AutoModelForImageTextToText"


def pass_ids(module, args, kwargs):
    return args, kwargs | {"extra_ids": args[0] if args else kwargs["input_ids"]}


def add_extra(block, args, kwargs):
    ids, (hidden, *others) = kwargs.pop("extra_ids"), args
    return (hidden + block.extra(ids % 50).to(hidden.dtype) if hasattr(block, "extra") else hidden, *others), kwargs


class HasExtra:
    def post_init(self):
        blocks = self.base_model.get_decoder().layers
        if not hasattr(blocks[1], "extra"):
            blocks[1].extra = nn.Embedding(50, self.config.extra_width)
            self.base_model.register_forward_pre_hook(pass_ids, with_kwargs=True)
            for block in blocks:
                block.register_forward_pre_hook(add_extra, with_kwargs=True)
        super().post_init()


def subclass(parent, *mixins, **members):
    """Under a name of this module, so that it can be pickled."""
    made = type(f"Twin{parent.__name__}", (*mixins, parent), members | {"__module__": __name__})
    return globals().setdefault(made.__name__, made)


@functools.cache
def registered(parent):
    kind = subclass(parent, model_type=f"twin_{parent.model_type}")
    transformers.AutoConfig.register(kind.model_type, kind)
    for auto in (getattr(transformers, name) for name in HEADS):
        if parent in auto._model_mapping:
            auto.register(kind, subclass(auto._model_mapping[parent], HasExtra, config_class=kind))
    return kind


def twin_of(base):
    fields = {key: value for key, value in base.config.to_dict().items() if key != "model_type"}
    width = base.get_input_embeddings().embedding_dim * getattr(base.config, "hc_count", 1)
    config = registered(type(base.config))(**fields, extra_width=width)
    model = globals()[f"Twin{type(base).__name__}"](config).eval()
    model.load_state_dict(base.state_dict(), strict=False)
    with torch.no_grad():
        model.base_model.get_decoder().layers[1].extra.weight.normal_()
    return model
