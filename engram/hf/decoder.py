"""Finding a model's decoder blocks, and the module that passes them their tokens."""

import contextlib
import inspect
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import Cache, PreTrainedModel

from engram import torch_private
from engram.config import EngramConfig
from engram.dispatch.routing import is_dtensor
from engram.modules.switch import evaluating

_PROBE_TOKENS = 3
_PROBE_KEYWORD = "engram_probe"


class Decoder(NamedTuple):
    model: PreTrainedModel
    entry: nn.Module  # the innermost module around the blocks that is called with `input_ids`
    blocks: nn.ModuleList
    token_shape: Any  # of one token's hidden states, if the model has run
    vocab_size: int


def find_model(model: Any) -> PreTrainedModel:
    """The transformers model itself, from inside any wrappers."""
    modules = model.modules() if isinstance(model, nn.Module) else []
    found = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if found is None:
        raise TypeError(f"model must be a transformers model, but got {type(model).__name__}")
    return found


def find_blocks(model: PreTrainedModel) -> tuple[str, nn.ModuleList]:
    """The path and the list of the blocks: the heaviest list in the decoder with one module for each layer."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList) and len(each) == count]
    if not lists:
        raise _unsupported(model, f"it has no list of num_hidden_layers={count} blocks")
    blocks = max(lists, key=lambda each: sum(parameter.numel() for parameter in each.parameters()))
    return next(path for path, module in model.named_modules() if module is blocks), blocks


def find_decoder(wrapped: Any) -> Decoder:
    """Check that Engram can be put into this model, and leave the model as it is."""
    model = find_model(wrapped)
    if (
        isinstance(wrapped, DistributedDataParallel)
        or torch_private.is_compiled(wrapped)
        or any(map(is_dtensor, model.parameters()))
    ):
        raise ValueError("model is already distributed or compiled, which would leave Engram out. Add Engram first.")
    if model.config.is_encoder_decoder:
        raise _unsupported(model, "it has an encoder")
    if model.main_input_name != "input_ids":
        raise _unsupported(model, f"it takes {model.main_input_name}")
    path, blocks = find_blocks(model)
    embeddings = embedding_weight(model)
    device = _running_device(model.get_input_embeddings(), embeddings.device)

    around = _around(model, path)
    args, kwargs = _first_block_arguments(model, around, blocks[0], device)
    if _PROBE_KEYWORD not in kwargs:
        raise _unsupported(model, "it doesn't pass keyword arguments on to its blocks")
    if find_cache(args, kwargs) is None:
        raise _unsupported(model, "it doesn't give its blocks a Cache, as a decoder does")
    hidden_states = args[0] if args else kwargs.get("hidden_states")
    if not isinstance(hidden_states, Tensor) or hidden_states.shape[:2] != (1, _PROBE_TOKENS):
        raise _unsupported(model, "its blocks don't take hidden states [batch, tokens, ...] first")
    return Decoder(model, around[kwargs[_PROBE_KEYWORD]], blocks, tuple(hidden_states.shape[2:]), len(embeddings))


def stated_decoder(model: PreTrainedModel, levels: int | None) -> Decoder:
    """`find_decoder` for a model that can't run yet. Its entry lies `levels` above the module that holds the blocks.

    By default that is the innermost model with the whole config: a multimodal one's text part gets no ids.
    """
    path, blocks = find_blocks(model)
    around = _around(model, path)
    whole = [each for each in around if getattr(each, "config", None) is model.config]
    entry = whole[-1] if levels is None else around[max(len(around) - 1 - levels, 0)]
    return Decoder(model, entry, blocks, None, model.config.get_text_config().vocab_size)


def _around(model: PreTrainedModel, path: str) -> list[nn.Module]:
    names = path.split(".")
    return [model.get_submodule(".".join(names[:depth])) for depth in range(len(names))]


def check_fit(decoder: Decoder, config: EngramConfig, vocab_size: int) -> None:
    streams, width = config.hc_mult, config.hidden_size
    if decoder.token_shape not in (None, (streams, width), (streams * width,)):
        raise ValueError(
            f"the model's width is {' × '.join(map(str, decoder.token_shape))}, but Engram has hidden_size={width} "
            f"and hc_mult={streams}"
        )
    if vocab_size != decoder.vocab_size:
        raise ValueError(
            f"the model's vocabulary has {decoder.vocab_size} tokens, but Engram has vocab_size={vocab_size}"
        )
    if max(config.layer_ids) >= len(decoder.blocks):
        raise ValueError(
            f"layer_ids must be from 0 to {len(decoder.blocks) - 1}, the model's blocks, but got {config.layer_ids}"
        )


def find_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Cache | None:
    """By type, because models pass it under several names."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Cache):
            return value
    return None


def placement(block: nn.Module, off_meta: str = "meta") -> tuple[torch.device, torch.dtype]:
    """The device and dtype of most of the block's weights, quantized ones aside. `off_meta` is for empty ones."""
    sizes: Counter[tuple[torch.device, torch.dtype]] = Counter()
    for parameter in block.parameters():
        if parameter.is_floating_point() and parameter.itemsize > 1:
            sizes[parameter.device, parameter.dtype] += parameter.numel()
    if not sizes:
        raise ValueError("the blocks in layer_ids must have floating-point weights")
    device, dtype = sizes.most_common(1)[0][0]
    return _running_device(block, device, off_meta), dtype


def _running_device(module: nn.Module, device: torch.device, off_meta: str = "meta") -> torch.device:
    """accelerate keeps an offloaded weight on meta, and brings it to its hook's device for each call."""
    hooks = (getattr(each, "_hf_hook", None) for each in module.modules()) if device.type == "meta" else ()
    devices = (getattr(hook, "execution_device", None) for each in hooks for hook in getattr(each, "hooks", [each]))
    device = torch.device(
        next((each for each in devices if each is not None), off_meta if device.type == "meta" else device)
    )
    if device.type == "meta":
        raise ValueError(f"model must have its weights, but those of its {type(module).__name__} are on meta")
    return device


def embedding_weight(model: Any) -> Tensor:
    """`[vocabulary, width]`. Ask anew each time: `resize_token_embeddings` changes it."""
    return model.get_input_embeddings().weight


def positional_names(module: nn.Module) -> tuple[str, ...]:
    parameters = inspect.signature(module.forward).parameters.values()
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)


class _ReachedBlock(Exception):
    pass


def _first_block_arguments(
    model: PreTrainedModel, around: list[nn.Module], block: nn.Module, device: torch.device
) -> tuple[Any, ...]:
    """Run the model up to its first block. No block runs: its attention may need a device that it isn't on yet."""

    def mark(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict(zip(positional_names(module), args, strict=False)) | kwargs
        has_ids = given.get("input_ids") is not None and given.get("inputs_embeds") is None
        takes_any = inspect.getfullargspec(inspect.unwrap(module.forward)).varkw is not None
        return (args, kwargs | {_PROBE_KEYWORD: around.index(module)}) if has_ids and takes_any else None

    def stop(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _ReachedBlock(args, kwargs)

    with evaluating(model), contextlib.ExitStack() as undo, torch.no_grad():
        for module in around:
            undo.enter_context(module.register_forward_pre_hook(mark, with_kwargs=True))
        undo.enter_context(block.register_forward_pre_hook(stop, with_kwargs=True))
        ids = torch.ones(1, _PROBE_TOKENS, dtype=torch.int64, device=device)
        try:
            model(input_ids=ids, attention_mask=ids, use_cache=True)
        except _ReachedBlock as reached:
            return reached.args
        except Exception as error:
            raise _unsupported(model, f"a call with input_ids fails with {error!r}") from error
    raise _unsupported(model, "it doesn't call its blocks as modules")


def _unsupported(model: PreTrainedModel, reason: str) -> ValueError:
    return ValueError(f"model must be a decoder of text, but {type(model).__name__} is not supported: {reason}")
