import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers

from engram import compress_vocabulary
from engram.hf import add_engram
from tests.hf.models import (
    FAMILIES,
    VOCAB,
    WIDTH,
    assert_same,
    base_model,
    layers_of,
    left_padded,
    letter_tokenizer,
    memory_config,
    tokens,
    trained_model,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_starts_as_the_base_and_learns(family, dtype, spy):
    model, batch = base_model(family).to(dtype), left_padded(tokens())
    before, keys = model(**batch).logits, list(model.state_dict())
    assert add_engram(model, memory_config(zero_init=False, bias=True), freeze_base=True) is model
    assert torch.equal(model(**batch).logits, before)
    assert [key for key in model.state_dict() if ".engram." not in key] == keys
    for name, parameter in model.named_parameters():
        assert parameter.dtype == (torch.float32 if ".engram." in name else dtype)
    assert spy.launches

    start = copy.deepcopy(dict(model.named_parameters()))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    losses = []
    for _ in range(10):
        losses.append(model(**batch, labels=batch["input_ids"]).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.3
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter, start[name]) != (".engram." in name), name


@pytest.mark.parametrize("family", [*FAMILIES, "opt", "mistral", "qwen4_exp_text"])
def test_each_layer_runs_before_its_block(family):
    model, ids = trained_model(family, hc_mult=2 if "qwen4" in family else 1), tokens()
    by_hand = base_model(family)
    blocks = next(module for module in by_hand.modules() if isinstance(module, torch.nn.ModuleList))
    for layer in layers_of(model):
        blocks[layer.layer_id].register_forward_pre_hook(lambda _, x, layer=layer: (layer(x[0], ids), *x[1:]))
    assert [layer.layer_id for layer in layers_of(model)] == [0, 2]
    assert_same(model(ids).logits, by_hand(ids).logits)
    assert not torch.allclose(model(ids).logits, base_model(family)(ids).logits, atol=0.1)


def test_models_with_another_head_or_none():
    model, ids = trained_model(), tokens()
    bare, classifier = (
        add_engram(auto.from_config(base_model().config), memory_config())
        for auto in (transformers.AutoModel, transformers.AutoModelForSequenceClassification)
    )
    for other in (bare, classifier.model):
        other.load_state_dict(model.model.state_dict())
    hidden = model.model(ids).last_hidden_state
    assert torch.equal(bare(ids).last_hidden_state, hidden)
    assert_same(classifier(ids).logits, classifier.score(hidden[:, -1]))


def test_layers_follow_their_own_block():
    model = base_model().train()
    model.model.layers[2].double().eval()
    first, second = layers_of(add_engram(model, memory_config()))
    assert (first.table.weight.dtype, first.training) == (torch.float32, True)
    assert (second.table.weight.dtype, second.training) == (torch.float64, False)
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(("size", "vocab_size"), [(VOCAB, VOCAB), (60, 60), (60, VOCAB)])
def test_a_tokenizer_turns_the_map_on(size, vocab_size):
    tokenizer = letter_tokenizer(size)
    model = add_engram(base_model(), memory_config(vocab_size=vocab_size), tokenizer)
    layer = layers_of(model)[0]
    lower, upper, other = (torch.tensor([tokenizer.encode(text)]) for text in ("word", "WORD", "ward"))
    assert torch.equal(layer.hash(lower), layer.hash(upper))
    assert not torch.equal(layer.hash(lower), layer.hash(other))
    assert torch.equal(layer.hasher.token_map[:size], compress_vocabulary(tokenizer))
    assert model(torch.tensor([[VOCAB - 1]])).logits.isfinite().all()  # the model can sample a spare row


def t5():
    config = transformers.T5Config(vocab_size=VOCAB, d_model=WIDTH, d_ff=8, num_layers=3, num_heads=1)
    return transformers.T5ForConditionalGeneration(config)


def snapshot(model):
    modules = [(each.training, len(each._forward_pre_hooks), len(each._forward_hooks)) for each in model.modules()]
    return modules, [(name, parameter.requires_grad) for name, parameter in model.named_parameters()]


@pytest.mark.parametrize(
    ("build", "settings", "tokenizer_size", "message"),
    [
        (base_model, {"hidden_size": 48}, None, "width is 32.*hidden_size=48"),
        (base_model, {"hc_mult": 4}, None, "width is 32.*hc_mult=4"),
        (base_model, {"vocab_size": 60}, None, "vocabulary has 64.*vocab_size=60"),
        (base_model, {"vocab_size": 50}, 60, "tokenizer's 60 or the model's 64"),
        (base_model, {}, 68, "tokenizer has 68 tokens"),
        (base_model, {"layer_ids": (0, 3)}, None, "layer_ids must be from 0 to 2"),
        (trained_model, {"layer_ids": (1,)}, None, "already has Engram"),
        (t5, {}, None, "T5ForConditionalGeneration is not supported: it has an encoder"),
        (lambda: base_model("bloom"), {}, None, "BloomForCausalLM is not supported: .* keyword arguments"),
        (lambda: base_model("bert"), {}, None, "BertLMHeadModel is not supported"),
        (lambda: base_model().to("meta"), {}, None, "on meta"),
        (lambda: torch.compile(base_model()), {}, None, "already distributed or compiled"),
        (lambda: torch.nn.Linear(2, 2), {}, None, "must be a transformers model, but got Linear"),
    ],
)
def test_a_refused_model_is_untouched(build, settings, tokenizer_size, message):
    model = build().train()
    before = snapshot(model)
    tokenizer = tokenizer_size and letter_tokenizer(tokenizer_size)
    with pytest.raises((ValueError, TypeError), match=message):
        add_engram(model, memory_config(**settings), tokenizer, freeze_base=True)
    assert snapshot(model) == before


def test_wrong_argument_types():
    with pytest.raises(TypeError, match="config must be an EngramConfig"):
        add_engram(base_model(), memory_config().to_dict())
    with pytest.raises(TypeError, match="tokenizer must be"):
        add_engram(base_model(), memory_config(), "gpt2")
    with pytest.raises(TypeError, match="freeze_base"):
        add_engram(base_model(), memory_config(), freeze_base="no")


@pytest.mark.parametrize("family", FAMILIES)
def test_inputs_embeds_need_ids(family):
    model, ids = trained_model(family), tokens()
    embeds = model.get_input_embeddings()(ids)
    assert torch.equal(model(ids, inputs_embeds=embeds).logits, model(ids).logits)
    assert not torch.allclose(model(ids, inputs_embeds=-embeds).logits, model(ids).logits)
    for call in (model, model.generate):
        with pytest.raises(ValueError, match="pass input_ids, also beside inputs_embeds"):
            call(inputs_embeds=embeds)
        with pytest.raises(ValueError, match=r"an id for each of inputs_embeds' \[2, 14\] tokens, but got \[2, 9\]"):
            call(input_ids=ids[:, :9], inputs_embeds=embeds)


def test_a_call_that_bypasses_the_model_is_refused():
    model = trained_model()
    model(tokens())
    with pytest.raises(RuntimeError, match="Call the model itself"):
        model.model.forward(tokens())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_memory(duplicate):
    model, ids = trained_model(), tokens()
    expected, twin = model(ids).logits, duplicate(model)
    layers_of(model)[0].reset_parameters()
    assert torch.equal(twin(ids).logits, expected)
    assert not torch.allclose(model(ids).logits, expected)
    del model
    beside = twin.generate(ids, inputs_embeds=twin.get_input_embeddings()(ids), max_new_tokens=2)
    assert torch.equal(beside, twin.generate(ids, max_new_tokens=2))


def test_a_deleted_model_is_freed_at_once():
    model = trained_model()
    gc.collect()
    alive = weakref.ref(model)
    del model
    assert alive() is None


def test_a_memory_on_the_inner_decoder_is_in_the_whole_models_save(tmp_path):
    model = base_model()
    trained_model(base=model.model)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(tokens()).logits, trained_model()(tokens()).logits)
