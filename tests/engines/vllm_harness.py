"""Tiny models in a real vLLM engine on the CPU, and their comparison with transformers."""

import contextlib

import torch
import vllm

from tests.hf import models

BLOCK = 32  # the smallest on a CPU
SMALL = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 192, "block_size": BLOCK}
_SETTINGS = {
    "gemma3_text": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_neox": {"num_attention_heads": 1, "num_key_value_heads": 1},  # whose head has another name
}


def base_model(family, **overrides):
    settings = {"head_dim": 32, "num_key_value_heads": 2, "max_position_embeddings": 256}
    return models.base_model(family, **settings | _SETTINGS.get(family, {}) | overrides)


def trained_model(family="llama", **overrides):
    return models.trained_model(base=base_model(family), **overrides)


def prompt(length, seed):
    return models.tokens(1, length, seed)[0].tolist()


@torch.no_grad()
def check(model, given, tokens, logprobs, *, greedy=True, tolerance=2e-4):
    """Hold an answer against one pass of transformers. `logprobs` has some `{id: value}` for each of its tokens."""
    expected = model(torch.tensor([given + tokens])).logits[0, len(given) - 1 : -1].double().log_softmax(1)
    if greedy:
        assert tokens == expected.argmax(1).tolist()
    for found, row in zip(logprobs, expected, strict=True):
        values = torch.tensor(list(found.values()), dtype=torch.float64)
        torch.testing.assert_close(values, row[list(found)], rtol=0, atol=tolerance)


class Engine:
    """Checks every answer against `model`. `steps` has the scheduler's output for each step of the last call."""

    def __init__(self, model, folder, **options):
        self.model, self.steps = model, []
        self.llm = vllm.LLM(str(folder), dtype=model.dtype, **SMALL | options)
        self.core = self.llm.llm_engine.engine_core.engine_core
        schedule = self.core.scheduler.schedule

        def watched(*args, **kwargs):
            self.steps.append(schedule(*args, **kwargs))
            return self.steps[-1]

        self.core.scheduler.schedule = watched

    @property
    def served(self):
        return self.llm.apply_model(lambda model: model)[0]

    def generate(self, prompts, lengths, *, tolerance=2e-4, lora_request=None, **sampling):
        self.steps.clear()
        sampling = {"temperature": 0, "logprobs": 4, "detokenize": False, "ignore_eos": True} | sampling
        params = [vllm.SamplingParams(max_tokens=length, **sampling) for length in lengths]
        inputs = [{"prompt_token_ids": each} for each in prompts]
        results = self.llm.generate(inputs, params, use_tqdm=False, lora_request=lora_request)
        for given, length, result in zip(prompts, lengths, results, strict=True):
            for answer in result.outputs:
                assert len(answer.token_ids) == length
                logprobs = [{i: each.logprob for i, each in found.items()} for found in answer.logprobs]
                greedy = sampling["temperature"] == 0 and tolerance < 1e-3
                check(self.model, given, list(answer.token_ids), logprobs, greedy=greedy, tolerance=tolerance)
        return results


@contextlib.contextmanager
def running(model, folder, **options):
    """Save `model` to `folder`, and serve that."""
    model.save_pretrained(folder)
    engine = Engine(model, folder, **options)
    try:
        yield engine
    finally:
        engine.llm.llm_engine.engine_core.shutdown()
