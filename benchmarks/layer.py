"""The whole layer beside transformers' Qwen layer, and beside its own matrix products."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.models.qwen4_exp.configuration_qwen4_exp import Qwen4ExpTextConfig
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextPLELayer

from benchmarks.harness import Case, Goal, Options, Table, Timing, compare
from engram import Engram, EngramConfig
from engram.checkpoint import export_layer
from engram.functional import projection
from engram.functional.projection import project

STREAMS, VOCAB, ROWS_PER_HEAD = 4, 50_000, 16_384
DTYPES = torch.bfloat16, torch.float32
# Where PyTorch's own products are slow, one step of transformers' layer on all the tokens takes many minutes.
FEW_TOKENS = 8


def run(options: Options) -> list[Table]:
    tokens, width = (16, 32) if options.quick else (2048, 2560)
    goals = [
        Goal("× transformers", least=5),
        Goal("× compiled", least=1.5),
        Goal("time / products", most=1.4),
        Goal("kept / input", most=4),
    ]
    title = f"Qwen's layer, forward plus backward, {tokens:,} tokens × {STREAMS} × {width:,}"
    tables = [Table(title, [training(tokens, width, dtype, options) for dtype in DTYPES], goals)]
    if slow := [dtype for dtype in DTYPES if is_slow(dtype, options)]:
        title = f"The same on {FEW_TOKENS} tokens, with transformers on PyTorch's own products, which are slow here"
        tables.append(Table(title, [training_as_shipped(width, dtype, options) for dtype in slow], goals[:2]))
    rows = [decoding(each, dtype, options) for each in dict.fromkeys([max(32, width // 5), width]) for dtype in DTYPES]
    return [*tables, Table(f"Qwen's layer, decoding one token × {STREAMS} streams", rows)]


def training(tokens: int, width: int, dtype: torch.dtype, options: Options) -> dict[str, Any]:
    ours, theirs, _ = equal_layers(width, dtype, options)
    widened = is_slow(dtype, options)
    if widened:
        for linear in (theirs.key_proj, theirs.value_proj):
            linear.forward = functools.partial(project, weight=linear.weight, bias=None)
    inputs = random_inputs(tokens, width, dtype, options)
    products = matrix_products(tokens, ours.projection.weight.to(torch.float32 if widened else dtype))
    times = compare(training_steps(ours, theirs, inputs, options) | {"products": products}, options)
    return {
        "dtype": name_of(dtype) + (", all products widened" if widened else ""),
        **speedups(times),
        "time / products": times["engram"].median / times["products"].median,
        "kept / input": kept_bytes(ours, *inputs) / inputs[0].nbytes,
        "transformers keeps": kept_bytes(theirs, *inputs, None) / inputs[0].nbytes,
    }


def training_as_shipped(width: int, dtype: torch.dtype, options: Options) -> dict[str, Any]:
    ours, theirs, _ = equal_layers(width, dtype, options)
    steps = training_steps(ours, theirs, random_inputs(FEW_TOKENS, width, dtype, options), options)
    return {"dtype": name_of(dtype), **speedups(compare(steps, options))}


@torch.inference_mode()
def decoding(width: int, dtype: torch.dtype, options: Options) -> dict[str, Any]:
    ours, theirs, config = equal_layers(width, dtype, options)
    hidden, ids = random_inputs(1, width, dtype, options)
    state, cache = ours.new_state(1), DynamicCache(config=config)
    rows = ours.table(ours.hash(ids)).flatten(2)
    cases = {
        "engram": lambda: ours(hidden, ids, state=state),
        "product": lambda: nn.functional.linear(rows, ours.projection.weight),
        "transformers": lambda: theirs(hidden, ids, cache),
    }
    times = compare(cases, options)
    return {
        "width": width,
        "dtype": name_of(dtype),
        **{f"{name}, µs": timing.median * 1e6 for name, timing in times.items()},
        "× transformers": times["transformers"].median / times["engram"].median,
    }


def equal_layers(width: int, dtype: torch.dtype, options: Options) -> tuple[Engram, Any, Qwen4ExpTextConfig]:
    torch.manual_seed(0)
    config = EngramConfig.qwen(
        hidden_size=width, hc_mult=STREAMS, vocab_size=VOCAB, pad_token_id=0, rows_per_head=ROWS_PER_HEAD
    )
    ours = Engram(config, 1, residual=False, device=options.device, dtype=dtype)
    nn.init.normal_(ours.conv.weight, std=0.3)
    their_config = Qwen4ExpTextConfig(
        vocab_size=VOCAB,
        hidden_size=width,
        hc_count=STREAMS,
        num_hidden_layers=2,
        layer_types=["full_attention", "linear_attention"],
        ple_layer_ids=[2],
        ple_embed_dim=width,
        ngram_vocab_size_base=ROWS_PER_HEAD,
        eos_token_id=0,
    )
    with torch.device("meta"):
        theirs = Qwen4ExpTextPLELayer(their_config, layer_idx=1, ple_layer_index=0)
    theirs.to(dtype).to_empty(device=options.device).load_state_dict(export_layer(ours, "qwen"))
    return ours, theirs, their_config


def random_inputs(tokens: int, width: int, dtype: torch.dtype, options: Options) -> tuple[Tensor, Tensor]:
    hidden = torch.randn(1, tokens, STREAMS * width, dtype=dtype, device=options.device, requires_grad=True)
    return hidden, torch.randint(VOCAB, (1, tokens), device=options.device)


def training_steps(ours: Engram, theirs: Any, inputs: tuple[Tensor, Tensor], options: Options) -> dict[str, Case]:
    grad_out = torch.randn_like(inputs[0])

    def step(layer: Any, *cache: None) -> Case:
        return lambda: torch.autograd.grad(layer(*inputs, *cache), [inputs[0], *layer.parameters()], grad_out)

    torch.compiler.reset()
    compiled = torch.compile(theirs, dynamic=False, backend="eager" if options.quick else "inductor")
    return {"engram": step(ours), "transformers": step(theirs, None), "compiled": step(compiled, None)}


def matrix_products(tokens: int, weight: Tensor) -> Case:
    """The layer's three, into memory that is already there."""
    weight = weight.detach()
    rows, grad = (weight.new_empty(tokens, size).normal_() for size in reversed(weight.shape))
    products = [(left, right, left @ right) for left, right in [(rows, weight.T), (grad, weight), (grad.T, rows)]]
    return lambda: [torch.mm(left, right, out=out) for left, right, out in products]


def kept_bytes(layer: nn.Module, *inputs: Any) -> int:
    """What a forward pass saves for backward, the input included and the parameters not."""
    storages = {}

    def note(tensor: Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        layer(*inputs)
    parameters = {parameter.untyped_storage().data_ptr() for parameter in layer.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in parameters)


def speedups(times: dict[str, Timing]) -> dict[str, float]:
    peers = "transformers", "compiled"
    milliseconds = {f"{name}, ms": timing.median * 1e3 for name, timing in times.items()}
    return milliseconds | {f"× {peer}": times[peer].median / times["engram"].median for peer in peers}


def is_slow(dtype: torch.dtype, options: Options) -> bool:
    return options.device.type == "cpu" and projection.is_slow(dtype)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
