"""vLLM's throughput with a memory, beside its base's. Run it in an environment that has vLLM, with nothing else."""

import argparse
import os
import statistics
import time
from typing import Any

import torch
import transformers

from benchmarks import report
from benchmarks.harness import Goal, Table
from engram import Engram, EngramConfig
from engram.hf import add_engram

# Both engines run in this process, on loopback, with telemetry off.
SETTINGS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "GLOO_SOCKET_IFNAME": "lo",
}
LONG = 2048
CASES = (1, 32, 32), (32, 32, 32), (1, LONG, 1)  # requests, and the tokens of each one's prompt and answer


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm_throughput", description=__doc__)
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="(default: %(default)s)")
    parser.add_argument("--folder", default="out/vllm", help="for the model with a memory (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=40.0, help="for each row (default: %(default)s)")
    parser.add_argument("--dtype", default="float32", help="of the base; the memory is fp32 (default: %(default)s)")
    parser.add_argument("--eager", action="store_true", help="don't compile")
    args = parser.parse_args()
    os.environ.update(SETTINGS | os.environ)
    import vllm

    layer = _save_with_memory(args.base, args.folder)
    options = {"skip_tokenizer_init": True, "enforce_eager": args.eager, "max_model_len": LONG + 1}
    engines = {
        name: vllm.LLM(model, dtype=args.dtype, max_num_batched_tokens=LONG, **options).llm_engine
        for name, model in (("base", args.base), ("memory", args.folder))
    }
    rows = []
    for requests, prompt, answer in CASES:
        params = vllm.SamplingParams(temperature=0, max_tokens=answer, ignore_eos=True, detokenize=False)
        _race(engines, layer, params, min(requests, 2), prompt)
        rounds, end = [], time.perf_counter() + args.seconds
        while len(rounds) < 4 or time.perf_counter() < end:
            engines = dict(reversed(engines.items()))
            rounds.append(_race(engines, layer, params, requests, prompt))
        shares = [100 * (each["base"] + each["product"]) / each["memory"] for each in rounds]
        rows.append(
            {"requests": requests, "prompt": prompt, "answer": answer, "rounds": len(rounds)}
            | {f"{name}, ms": 1e3 * statistics.mean(each[name] for each in rounds) for name in sorted(rounds[0])}
            | {"% of base plus product": statistics.mean(shares)}
            | {"its standard error": statistics.stdev(shares) / len(shares) ** 0.5}
        )
    print(", ".join(f"{name}: {value}" for name, value in report.machine(layer.gate_mean.device).items()))
    title = f"vLLM {vllm.__version__}, {args.base} in {args.dtype}"
    print(report.markdown(Table(title, rows, [Goal("% of base plus product", least=95)])))


def _save_with_memory(base: str, folder: str) -> Engram:
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    add_engram(model, EngramConfig(hidden_size=model.config.hidden_size, vocab_size=model.config.vocab_size))
    layer = model.model.layers[1].engram.requires_grad_(False)
    for weight in layer.projection.weight, layer.conv.weight:
        weight.normal_(std=0.02)
    model.save_pretrained(folder)
    return layer.to(torch.accelerator.current_accelerator() or "cpu")


def _race(engines: dict[str, Any], layer: Engram, params: Any, requests: int, prompt: int) -> dict[str, float]:
    """Seconds to answer new prompts. The engines step in turns, so a drifting machine affects both alike."""
    for number, ids in enumerate(torch.randint(layer.config.vocab_size, (requests, prompt)).tolist()):
        for engine in engines.values():
            engine.add_request(str(number), {"prompt_token_ids": ids}, params)
    seconds, order = dict.fromkeys([*engines, "product"], 0.0), list(engines)
    while any(engine.has_unfinished_requests() for engine in engines.values()):
        order.reverse()
        for name in order:
            start = time.perf_counter()
            engines[name].step()
            seconds[name] += time.perf_counter() - start
    weight = layer.projection.weight
    batches = [weight.new_ones(count, weight.shape[1]) for count in (requests * prompt, requests)]
    start = time.perf_counter()
    for rows in [batches[0]] + [batches[1]] * (params.max_tokens - 1):
        result = layer.projection(rows)
    result[0, 0].item()  # waits for an accelerator
    return seconds | {"product": time.perf_counter() - start}


if __name__ == "__main__":
    main()
