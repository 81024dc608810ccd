"""Small random Qwen models, as transformers runs them and after `fuse`; and what a fingerprint costs."""

import copy
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import transformers

from benchmarks.harness import Case, Goal, Options, Table, compare, peak_memory
from engram import EngramConfig
from engram.hf import add_engram, from_pretrained, fuse, load_engram, save_engram

VOCAB = 1024


def run(options: Options) -> list[Table]:
    width, tokens = (32, 16) if options.quick else (512, 512)
    ids = torch.randint(VOCAB, (2, tokens), device=options.device)
    rows = []
    for family in ("qwen4_exp", "qwen4_moe"):
        plain = _model(family, width).to(options.device)
        models = {"unfused": plain, "fused": fuse(copy.deepcopy(plain))}
        for work, make_case in WORK.items():
            cases = {name: make_case(model, ids) for name, model in models.items()}
            seconds = {name: timing.median for name, timing in compare(cases, options).items()}
            rows.append(
                {"model": family, "work": work}
                | {f"{name} ms": 1e3 * each for name, each in seconds.items()}
                | {"speedup": seconds["unfused"] / seconds["fused"]}
                | {f"{name} peak MiB": peak_memory(case, options.device) / 2**20 for name, case in cases.items()}
            )
    return [
        Table(f"fuse: 2 blocks, one with PLE, {width} × 4 streams, 2 × {tokens} tokens, float32", rows),
        _saves(options),
    ]


def _saves(options: Options) -> Table:
    """The memory is tiny, so all of a save's time counts. The base's files are in the page cache."""
    width, blocks = (32, 2) if options.quick else (1024, 16)
    sizes = {"hidden_size": width, "vocab_size": 32 * width}
    config = transformers.LlamaConfig(**sizes, intermediate_size=4 * width, num_hidden_layers=blocks, head_dim=16)
    memory, rows = EngramConfig(**sizes, head_dim=4, rows_per_head=100), []
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(f"{folder}/base")
        for dtype in (torch.bfloat16, torch.float32):

            def base(dtype: torch.dtype = dtype) -> Any:
                return transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/base", dtype=dtype)

            model = add_engram(base().to(options.device), memory)
            cases = {
                "save": lambda model=model: save_engram(model, f"{folder}/memory"),
                "checked": lambda: from_pretrained(f"{folder}/memory"),
                "unchecked": lambda base=base: load_engram(base(), f"{folder}/memory"),
            }
            save, checked, unchecked = (timing.median for timing in compare(cases, options).values())
            size = model.get_memory_footprint() / 1e9
            figures = {"GB": size, "save_engram s/GB": save / size, "check s/GB": (checked - unchecked) / size}
            rows.append({"loaded as": str(dtype)} | figures)
    goals = [Goal("save_engram s/GB", most=1), Goal("check s/GB", most=1)]
    return Table("fingerprint of a Llama whose files are bf16", rows, goals)


def _model(family: str, width: int) -> Any:
    config = transformers.AutoConfig.for_model(
        f"{family}_text",
        vocab_size=VOCAB,
        eos_token_id=1,
        hidden_size=width,
        num_hidden_layers=2,
        layer_types=["linear_attention", "indexed_attention"],
        ple_layer_ids=[1],
        ngram_vocab_size_base=4096,
        hc_lowrank=width // 8,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=width // 4,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=width // 8,
        linear_value_head_dim=width // 8,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=width // 4,
        shared_expert_intermediate_size=width // 4,
        indexer_n_heads=1,
        indexer_kv_heads=1,
        indexer_head_dim=width // 4,
        indexer_budget=128,
        indexer_compress_ratio=4,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def _training_step(model: Any, ids: torch.Tensor) -> Case:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _ple_step(model: Any, ids: torch.Tensor) -> Case:
    layer = model.model.layers[0].ple
    hidden = torch.randn(*ids.shape, layer.hc_count * layer.hidden_size, device=ids.device, requires_grad=True)
    grad = torch.randn_like(hidden)
    return lambda: torch.autograd.grad(layer(hidden, ids, None), [hidden, *layer.parameters()], grad)


def _generation(model: Any, ids: torch.Tensor) -> Case:
    prompt = ids[:, :16]
    return lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=8, max_new_tokens=8)


WORK: dict[str, Callable[[Any, torch.Tensor], Case]] = {
    "training step": _training_step,
    "PLE layer alone, forward and backward": _ple_step,
    "generate 8 tokens": _generation,
}
