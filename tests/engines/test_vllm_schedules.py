"""However vLLM schedules a request, its tokens are transformers' own. Each test shows that its schedule took place."""

import copy
import functools
import json
from typing import ClassVar
from unittest import mock

import pytest
import torch
import vllm
from safetensors.torch import save_file
from torch.fx.experimental.proxy_tensor import make_fx
from vllm.lora.request import LoRARequest

from benchmarks.step import count_launches
from engram.hf import add_engram, disable_engram, forget, teach
from engram.offload import quantize_table
from tests.engines.vllm_harness import BLOCK, base_model, prompt, running, trained_model
from tests.hf import models

MOST_TOKENS, BLOCKS = 80, 14


def llama():
    return trained_model("llama")


def qwen3():
    """Tied embeddings, ids past the memory's vocabulary, and every option of the layer turned over."""
    base = base_model("qwen3", tie_word_embeddings=True)
    config = models.memory_config(
        layer_ids=(1, 2), hidden_size=16, hc_mult=2, max_ngram=4, conv_kernel_size=3, pad_token_id=5
    )
    flags = dict.fromkeys(["bias", "zero_centered", "cut_at_pad", "sparse"], True)
    model = add_engram(base, type(config)(**vars(config) | flags), models.letter_tokenizer())
    models.scramble(*models.layers_of(model))
    model.resize_token_embeddings(models.VOCAB + 16, mean_resizing=False)
    return model


def mistral():
    """The smallest sliding window that holds what the layers read, and a quantised table."""
    model = models.trained_model(base=base_model("mistral", sliding_window=12), head_dim=32)
    quantize_table(models.layers_of(model)[0], "fp8")
    return model


TIGHT = {"max_num_batched_tokens": MOST_TOKENS, "max_num_seqs": 16, "num_gpu_blocks_override": BLOCKS}
TIGHT["prefix_cache_retention_interval"] = None  # otherwise a sliding window keeps few blocks for hits


@pytest.fixture(scope="class")
def engine(request, tmp_path_factory):
    with running(request.cls.model(), tmp_path_factory.mktemp("model"), **TIGHT | request.cls.options) as engine:
        yield engine


class Schedules:
    options: ClassVar = {}

    @pytest.fixture(autouse=True)
    def _empty_prefix_cache(self, engine):
        assert engine.llm.reset_prefix_cache()

    def test_the_bare_base_would_fail(self, engine):
        engine.generate([prompt(20, 0)], [8])
        with disable_engram(engine.model), pytest.raises(AssertionError):
            engine.generate([prompt(20, 0)], [8])

    def test_continuous_batching(self, engine):
        engine.generate(
            [prompt(length, length) for length in (1, 2, 11, 13, 31, 20, 25, 30)], [3, 20, 9, 1, 5, 7, 2, 4]
        )
        assert any(step.scheduled_new_reqs and step.scheduled_cached_reqs.req_ids for step in engine.steps)
        assert any(step.finished_req_ids and step.num_scheduled_tokens for step in engine.steps)

    def test_chunked_prefill(self, engine):
        engine.generate([prompt(MOST_TOKENS - 2, 1), prompt(2 * MOST_TOKENS + 3, 2)], [6, 6])
        second = engine.steps[0].scheduled_new_reqs[1].req_id
        chunks = [step.num_scheduled_tokens[second] for step in engine.steps[:4]]
        assert chunks == [2, MOST_TOKENS - 1, MOST_TOKENS - 1, 3]

    @pytest.mark.parametrize(("blocks", "more"), [(1, 1), (1, 5), (2, 1), (3, 13), (4, 2)])
    def test_a_prefix_cache_hit(self, engine, blocks, more):
        shared = prompt(blocks * BLOCK, 3)
        engine.generate([shared + prompt(4, 4)], [3])
        engine.generate([prompt(17, 5)], [3])  # nothing of the first request is at hand any more
        [result] = engine.generate([shared + prompt(more, 6)], [12])
        assert result.num_cached_tokens == blocks * BLOCK

    def test_a_hit_on_generated_tokens(self, engine):
        [first] = engine.generate([prompt(BLOCK - 5, 7)], [10])
        [result] = engine.generate([first.prompt_token_ids + list(first.outputs[0].token_ids[:7])], [12])
        assert result.num_cached_tokens == BLOCK

    def test_preemption(self, engine):
        engine.generate([prompt(BLOCK - 6 + i, i) for i in range(8)], [60] * 8)
        assert any(step.preempted_req_ids for step in engine.steps)

    def test_several_answers_hit_blocks_that_the_same_step_fills(self, engine):
        [result] = engine.generate([prompt(BLOCK + 2, 8)], [14], n=3, temperature=1.0, seed=0)
        assert len({tuple(answer.token_ids) for answer in result.outputs}) == 3
        assert [each.num_computed_tokens for each in engine.steps[0].scheduled_new_reqs] == [0, BLOCK, BLOCK]


class InThisProcess(Schedules):
    def test_recorded_steps_replay_with_padding(self, engine, monkeypatch):
        """What a CUDA graph asks: a step is the same ops on the same memory, for any batch of its shape."""
        served, graphs = engine.served, {}
        monkeypatch.setattr(served.vllm_config.compilation_config, "max_cudagraph_capture_size", MOST_TOKENS)
        begin_step, add = served.history.begin_step, served.memory.add

        def replay(key, function, *tensors):
            padded = [torch.cat([each, each[:1], each[:1]]) for each in tensors]
            if key not in graphs:
                graphs[key] = make_fx(lambda *args: function(*args))(*padded)  # it refuses to read a value
            return graphs[key](*padded)

        monkeypatch.setattr(served.history, "begin_step", lambda *args: replay(len(args[0]), begin_step, *args))
        monkeypatch.setattr(
            served.memory, "add", lambda i, x: replay((i, x.shape), functools.partial(add, i), x[0])[None, :-2]
        )
        for seed, lengths in (9, (BLOCK - 3, 3)), (10, (4, BLOCK - 4)):
            engine.generate([prompt(length, seed) for length in lengths], [8, 8])
        assert len(graphs) == 2 * 3

    def test_a_layer_is_our_kernels_and_projects_no_value_twice(self, engine, monkeypatch):
        served, counts, device = engine.served, [], torch.device("cpu")
        add, config = served.memory.add, served.memory.config

        def counted(layer_id, stream):
            counts.append((*count_launches(lambda: add(layer_id, stream), device), len(served.history.step.ids)))
            return add(layer_id, stream)

        monkeypatch.setattr(served.memory, "add", counted)
        engine.generate([prompt(60, 12), prompt(10, 13)], [2, 2])
        for ours, theirs, _ in counts:
            assert sorted(ours.elements()) == ["lookup", "mixer_mix", "mixer_score"]
            assert ours.total() + theirs.total() <= 12, theirs
        reach = (config.conv_kernel_size - 1) * config.max_ngram
        assert [rows for _, _, rows in counts[::2]] == [70 + 2 * reach, 2 * config.conv_kernel_size]

    def test_new_weights(self, engine, monkeypatch):
        before = engine.model
        monkeypatch.setattr(engine, "model", copy.deepcopy(before))
        weights = {key: each for key, each in engine.model.named_parameters() if ".engram." in key}
        with torch.no_grad():
            for each in weights.values():
                each.neg_()
        try:
            engine.served.load_weights(weights.items())
            engine.generate([prompt(20, 11)], [8])
        finally:
            engine.llm.collective_rpc("reload_weights")
        engine.model = before
        engine.generate([prompt(20, 11)], [8])

    def test_weights_of_another_size_change_nothing(self, engine):
        weights = {key: each[:-1] for key, each in engine.model.named_parameters() if ".engram.table" in key}
        weights |= {key: -each for key, each in engine.model.named_parameters() if ".engram.projection" in key}
        with pytest.raises(ValueError, match=r"no place for .*table\.weight"):
            engine.served.load_weights(weights.items())
        engine.generate([prompt(20, 11)], [8])


class TestLlamaInALaterVllm(InThisProcess):
    """Where the plugin checks what it otherwise knows."""

    model = staticmethod(llama)

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def _later(cls):
        with mock.patch.object(vllm, "__version_tuple__", (0, 99, 0)):
            yield

    def test_blocks_that_the_model_did_not_fill_are_noticed(self, engine):  # last: the engine doesn't outlive it
        engine.generate([prompt(BLOCK + 4, 14)], [1])
        engine.served.history._allocate(BLOCKS * BLOCK)  # as if vLLM had copied them there
        with pytest.raises(RuntimeError, match=r"holds tokens that the model didn't put there.*tried .* is 0"):
            engine.generate([prompt(BLOCK + 4, 14)], [1])


class TestQwen3(InThisProcess):
    model = staticmethod(qwen3)


class TestMistral(InThisProcess):
    model = staticmethod(mistral)


class TestCompiled(Schedules):
    model, options = staticmethod(functools.partial(trained_model, "qwen3_moe")), {"enforce_eager": False}

    def test_it_is_compiled(self, engine):
        assert engine.served.model.compiled


class TestTwoRanks(Schedules):
    model, options = staticmethod(llama), {"tensor_parallel_size": 2}

    def test_there_are_two(self, engine):
        assert engine.core.model_executor.world_size == 2


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "olmo2", "phi3", "gpt_neox"])
def test_a_family_with_chunks_and_a_prefix_cache_hit(tmp_path, family):
    with running(trained_model(family), tmp_path, **TIGHT | {"num_gpu_blocks_override": 3 * BLOCKS}) as engine:
        engine.generate([prompt(MOST_TOKENS - 2, 1), prompt(MOST_TOKENS + 3, 2)], [6, 6])
        assert sorted(engine.steps[0].num_scheduled_tokens.values()) == [2, MOST_TOKENS - 2]
        [result] = engine.generate([prompt(MOST_TOKENS + 3, 2)[: 2 * BLOCK + 1]], [8])
        assert result.num_cached_tokens == 2 * BLOCK


def test_latent_attention(tmp_path):
    sizes = {"kv_lora_rank": 512, "q_lora_rank": 16, "qk_rope_head_dim": 64, "head_dim": 64, "first_k_dense_replace": 3}
    with running(models.trained_model(base=base_model("deepseek_v3", **sizes)), tmp_path) as engine:
        engine.generate([prompt(40, 0), prompt(3, 1)], [8, 8])


def test_an_fp32_memory_without_a_convolution_on_a_bf16_base(tmp_path):
    model = models.trained_model(base=base_model("llama").bfloat16(), conv_kernel_size=0)
    with running(model, tmp_path) as engine:
        engine.generate([prompt(40, 0), prompt(3, 1)], [8, 8], tolerance=0.05)
        assert {each.dtype for each in engine.served.memory.layers["0"].parameters()} == {torch.float32}
        with disable_engram(model), pytest.raises(AssertionError):
            engine.generate([prompt(40, 0)], [8], tolerance=0.05)


def test_a_lora_adapter_and_a_memory_with_min_heads(tmp_path):
    model, name = trained_model("llama", conv_kernel_size=0, min_heads=2), "model.layers.1.mlp.down_proj"
    with torch.no_grad():
        for layer in models.layers_of(model):
            layer.table.weight[::2] = 0
    down, up = torch.randn(8, 48) / 4, torch.randn(models.WIDTH, 8) / 4
    (adapter := tmp_path / "adapter").mkdir()
    tensors = {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
    save_file(tensors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]}))
    with running(model, tmp_path / "model", enable_lora=True) as engine:
        engine.generate([prompt(40, 0)], [8])
        model.get_submodule(name).weight.data += up @ down
        engine.generate([prompt(40, 0)], [8], lora_request=LoRARequest("adapter", 1, str(adapter)))


@pytest.mark.filterwarnings("ignore:not every fact")
def test_a_taught_memory_and_a_reload_with_other_subjects(tmp_path):
    model, tokenizer, names = base_model("llama"), models.letter_tokenizer(), ["Zorv", "a" * 20 + "b" * 20, "Mib"]
    teach(model, tokenizer, [(name, f"{name} is", "x") for name in names[:2]], steps=1)
    prompts = [tokenizer.encode(f"so {name} is") for name in names]
    with running(model, tmp_path, max_num_batched_tokens=BLOCK) as engine:
        engine.generate(prompts, [4] * 3)
        forget(teach(model, tokenizer, [(name, name, "x") for name in ("Mib", "Vux")], steps=1), tokenizer, ["Zorv"])
        with pytest.raises(AssertionError):
            engine.generate(prompts, [4] * 3)
        model.save_pretrained(tmp_path)
        engine.llm.collective_rpc("reload_weights")
        engine.llm.reset_prefix_cache()
        engine.generate(prompts, [4] * 3)


# Last: once it has imported numba, vLLM 0.32 can't start another engine on a CPU in this process.
def test_ngram_speculation(tmp_path):
    draft = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    model = trained_model("llama")
    with running(model, tmp_path, speculative_config=draft, disable_log_stats=False) as engine:
        engine.generate([prompt(length, length) for length in (60, 25, 90)], [70] * 3)
        counts = {each.name: getattr(each, "value", None) for each in engine.llm.get_metrics()}
    assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]
