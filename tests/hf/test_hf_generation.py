import copy
from unittest.mock import patch

import pytest
import torch
from transformers import (
    CLIPVisionConfig,
    DynamicCache,
    EncoderDecoderCache,
    GenerationConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    StaticCache,
)

from engram.hf.history import HistoryState
from engram.kernels.pool.contract import PoolMixSpec
from tests.hf.models import FAMILIES, VOCAB, assert_same, base_model, layers_of, left_padded, tokens, trained_model

pytestmark = pytest.mark.slow

MODES = {
    "greedy": {},
    "sampled": {"do_sample": True, "num_return_sequences": 2},
    "beam": {"num_beams": 3, "num_return_sequences": 2},
}


def generate(model, batch, **options):
    torch.manual_seed(0)
    return model.generate(**batch, max_new_tokens=12, return_dict_in_generate=True, output_logits=True, **options)


def assert_same_generation(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same(actual.logits, expected.logits)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("mode", MODES)
def test_the_cache_changes_no_token(family, mode):
    model, batch = trained_model(family), left_padded(tokens(2, 5))
    expected = generate(model, batch, use_cache=False, **MODES[mode])
    assert not torch.equal(expected.sequences, generate(base_model(family), batch, **MODES[mode]).sequences)
    for kind in ("dynamic", "static"):
        assert_same_generation(generate(model, batch, cache_implementation=kind, **MODES[mode]), expected)


@pytest.mark.parametrize(
    "settings", [{"conv_kernel_size": 0}, {"conv_kernel_size": 1}, {"max_ngram": 4, "cut_at_pad": True}]
)
def test_other_configs_decode(settings):
    model, batch = trained_model(**settings), left_padded(tokens(2, 2), 1)
    expected = generate(model, batch, use_cache=False, num_beams=2)
    for kind in ("dynamic", "static"):
        assert_same_generation(generate(model, batch, cache_implementation=kind, num_beams=2), expected)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"sliding_window": 4}),
        ("qwen3", {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 0}),
        ("qwen3", {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1}),
        ("llama", {"attn_implementation": "eager"}),
    ],
)
def test_other_attention_decodes(family, settings):
    model, batch = trained_model(base=base_model(family, **settings)), left_padded(tokens(2, 17), 11)
    expected = generate(model, batch, use_cache=False)
    for options in (
        {},
        {"cache_implementation": "static"},
        {"cache_implementation": "static", "prefill_chunk_size": 5},
    ):
        assert_same_generation(generate(model, batch, **options), expected)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("options", [*MODES.values(), {"cache_implementation": "static"}])
def test_ids_beside_embeddings(family, options):
    model, batch = trained_model(family), left_padded(tokens(2, 5))
    expected, embeds = generate(model, batch, **options), model.get_input_embeddings()(batch["input_ids"])
    assert_same_generation(generate(model, batch, inputs_embeds=embeds, **options), expected)
    assert not torch.allclose(generate(model, batch, inputs_embeds=-embeds, **options).logits[0], expected.logits[0])


@torch.no_grad()
def test_ids_beside_embeddings_continue_a_cache():
    model, ids = trained_model(), tokens(2, 7)
    batch = {"input_ids": ids, "inputs_embeds": model.get_input_embeddings()(ids), "cache": model(ids[:, :4]).cache}
    assert_same_generation(generate(model, batch), generate(model, {"input_ids": ids}))


def test_recurrent_gemma_is_told_why_it_cannot_use_its_cache():
    cause = "RecurrentGemma's cache: the model keeps its recurrent state in its own modules"
    with pytest.warns(UserWarning, match=cause):
        model = trained_model(base=base_model("recurrent_gemma", lru_width=32, attention_window_size=32))
    with pytest.raises(ValueError, match=cause):
        generate(model, {"input_ids": tokens(2, 5)})
    output = generate(model, {"input_ids": tokens(2, 5)}, use_cache=False)
    assert_same(torch.stack(output.logits, 1), model(output.sequences[:, :-1]).logits[:, 4:])


def test_a_prompt_padded_on_the_right():
    model, batch = trained_model(), left_padded(tokens(2, 6))
    batch["attention_mask"] = batch["attention_mask"].flip(1)
    expected = generate(model, batch, use_cache=False)
    for kind in ("dynamic", "static"):
        assert_same_generation(generate(model, batch, cache_implementation=kind), expected)


def test_a_model_that_embeds_images():
    """Its decoder gets no ids, and its vision tower has as many blocks."""
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 3, "num_attention_heads": 1}
    vision = CLIPVisionConfig(**vision, image_size=8, patch_size=4)
    config = LlavaConfig(text_config=base_model().config, vision_config=vision, image_token_index=1)
    model = trained_model(base=LlavaForConditionalGeneration(config).eval())
    batch = {"input_ids": torch.tensor([[5, 1, 1, 1, 1, 6, 7]]), "pixel_values": torch.randn(1, 3, 8, 8)}
    assert hasattr(model.model.language_model.layers[2], "engram")
    assert_same_generation(generate(model, batch), generate(model, batch, use_cache=False))


def test_continuous_batching_is_refused():
    with pytest.raises(ValueError, match="continuous batching"):
        trained_model().generate_batch([[3, 4, 5]], GenerationConfig(max_new_tokens=2))


def test_drafted_tokens_are_taken_back():
    model, batch = trained_model(), {"input_ids": tokens(1, 4).repeat(1, 3)}
    expected = generate(model, batch, use_cache=False)
    assert_same_generation(generate(model, batch, prompt_lookup_num_tokens=3, eos_token_id=VOCAB), expected)
    assistant = trained_model(layer_ids=(1,))
    assert_same_generation(generate(model, batch, assistant_model=assistant), expected)


@torch.no_grad()
def test_interleaved_generations_do_not_mix():
    model, texts = trained_model(), [tokens(2, seed=1), tokens(2, seed=2)]
    caches, steps = [DynamicCache(), DynamicCache()], [[], []]
    for position in range(texts[0].shape[1]):
        for ids, cache, logits in zip(texts, caches, steps, strict=True):
            logits.append(model(ids[:, position, None], cache=cache).logits)
    for ids, logits in zip(texts, steps, strict=True):
        assert_same(torch.cat(logits, 1), model(ids, use_cache=False).logits)


# An operation's arguments, and what it does to the cached ids.
OPERATIONS = {
    "reorder_cache": ([torch.tensor([1, 1])], lambda ids: ids[[1, 1]]),
    "crop": ([-11], lambda ids: ids[:, :-11]),
    "reset": ([], lambda ids: ids[:, :0]),
    "batch_repeat_interleave": ([2], lambda ids: ids.repeat_interleave(2, 0)),
    "batch_select_indices": ([torch.tensor([1])], lambda ids: ids[1:]),
}


@pytest.mark.parametrize(
    ("static", "operation"), [(False, each) for each in OPERATIONS] + [(True, each) for each in list(OPERATIONS)[:3]]
)
@torch.no_grad()
def test_state_follows_the_cache(static, operation):
    model, ids = trained_model(), tokens()
    cache = StaticCache(model.config, 20) if static else DynamicCache()
    model(ids, cache=cache)
    changed = copy.deepcopy(cache)
    arguments, change = OPERATIONS[operation]
    getattr(changed, operation)(*arguments)
    for each, past in ((changed, change(ids)), (cache, ids)):
        more = tokens(len(past), 3, seed=1)
        expected = model(torch.cat([past, more], 1), use_cache=False).logits[:, -3:]
        assert_same(model(more, cache=each).logits, expected)


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_a_hook_on_the_gate_may_come_and_go_while_decoding(static):
    model, ids = trained_model(hidden_size=16, hc_mult=2), tokens()
    cache = StaticCache(model.config, 20) if static else DynamicCache()
    logits = [model(ids[:, :6], cache=cache).logits]
    with layers_of(model)[0].gate.register_forward_hook(lambda *_: None):
        logits.append(model(ids[:, 6:9], cache=cache).logits)
    logits.append(model(ids[:, 9:], cache=cache).logits)
    assert_same(torch.cat(logits, 1), model(ids, use_cache=False).logits)


def test_a_block_that_is_not_given_the_cache():
    base = base_model()
    last = base.model.layers[2]
    last.forward = lambda hidden_states, **_: last.mlp(hidden_states)
    last.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"cache": None}), with_kwargs=True)
    model, batch = trained_model(base=base), {"input_ids": tokens(2, 5)}
    assert_same_generation(generate(model, batch), generate(model, batch, use_cache=False))


def test_the_old_name_of_the_cache_argument():
    model, ids = trained_model(), tokens()
    with pytest.warns(FutureWarning):
        logits = model.model(ids[:, 9:], past_key_values=model(ids[:, :9]).cache).last_hidden_state
    assert_same(logits, model.model(ids).last_hidden_state[:, 9:])


@torch.no_grad()
def test_caches_that_engram_cannot_follow():
    model, ids = trained_model(), tokens()

    class OwnReorder(DynamicCache):
        def reorder_cache(self, beam_idx):
            pass

    cut_by_hand = model(ids).cache
    for layer in cut_by_hand.layers[:3]:
        layer.crop(-2)
    offloaded = DynamicCache()
    offloaded.offloading = True  # its constructor would make a stream, which torch 2.10 can't without a device
    refused = [
        (base_model()(ids).cache, "filled without Engram"),
        (DynamicCache(iter(model(ids).cache)), "rebuilt from its tensors"),
        (cut_by_hand, "changed other than through its methods"),
        (OwnReorder(), "OwnReorder, which has its own reorder_cache"),
        (EncoderDecoderCache(DynamicCache(), DynamicCache()), "EncoderDecoderCache has none"),
        (offloaded, "offloaded cache"),
        (model(ids[:1]).cache, "holds 1 sequences"),
    ]
    for cache, message in refused:
        length = cache.get_seq_length()
        with pytest.raises(ValueError, match=message):
            model(ids, cache=cache)
        assert cache.get_seq_length() == length


def test_generate_decodes_on_the_serving_kernel_and_reads_its_cache_back_only_after_a_change(spy):
    model, batch = trained_model(FAMILIES[0]), left_padded(tokens(2, 5))
    with patch.object(HistoryState, "_recall", autospec=True, side_effect=HistoryState._recall) as recall:
        generate(model, batch, min_new_tokens=12)
        assert not recall.called
        assert sum(isinstance(spec, PoolMixSpec) for spec, *_ in spy.launches) >= 12
        generate(model, batch, num_beams=2)
        assert recall.called
