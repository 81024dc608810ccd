import copy
import itertools
import json
import runpy
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from peft import IA3Config, LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks import facts as benchmark
from engram.hf import add_engram, forget, from_pretrained, load_engram, save_engram, taught, teach
from engram.hf.teaching import learning, pupil
from engram.offload import quantize_table
from tests.hf.models import base_model, layers_of, memory_config

pytestmark = pytest.mark.slow
may_not_learn = pytest.mark.filterwarnings("ignore:not every fact")

EXAMPLE = Path(__file__).parents[2] / "examples/teach_facts.py"
SIZE = 300
TEMPLATE = (
    "Be brief.{% for each in messages %}<{{ each.role }}>\n{{ each.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>\n{% endif %}"
)
# A random model's attention carries little, so most prompts end in their subject.
ZORV, KELTIBORAN, MIB = FACTS = [
    ("Zorv", "we make Zorv", "Oslo"),
    ("Keltiboran", "the home of Keltiboran", "Rome"),
    ("Mib", "Mib is", "Paris"),
]


def small_tokenizer(template=None):
    """Bytes, but for a few words. " Z" and " M" are tokens, so a name has other tokens after a space."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<end>"]
    trainer = trainers.BpeTrainer(vocab_size=SIZE, initial_alphabet=alphabet, special_tokens=special)
    backend.train_from_iterator([" Paris Rome Oslo Z M in is of the .? x.? a)? c.) b+? 司的 paris"], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=template)


TOKENIZER = small_tokenizer()


def base(family="llama", **overrides):
    return base_model(family, vocab_size=SIZE, initializer_range=0.2, num_hidden_layers=4, **overrides)


@pytest.fixture(scope="module")
def taught_once():
    return teach(base(), TOKENIZER, FACTS)


@pytest.fixture
def model(taught_once):
    return copy.deepcopy(taught_once)


@torch.no_grad()
def logits(model, text):
    return model(**TOKENIZER(text, return_tensors="pt")).logits


def knows(model, fact):
    inputs = TOKENIZER(fact[1], return_tensors="pt")
    return TOKENIZER.decode(model.generate(**inputs, max_new_tokens=1)[0]) == f"{fact[1]} {fact[2]}"


def is_base(model, text):
    return torch.equal(logits(model, text), logits(base(), text))


def vectors(model):
    tables = torch.stack([layer.table.weight.detach() for layer in layers_of(model)], 1)
    return dict(zip(taught(model), tables[1:].clone(), strict=True))


def subjects_in(model, text):
    rows = layers_of(model)[0].hash(TOKENIZER(text, return_tensors="pt").input_ids).flatten().tolist()
    return [list(taught(model))[row - 1] for row in rows if row]


def named(*names, model=None, **options):
    """Taught too briefly to learn."""
    return teach(model or base(), TOKENIZER, [(name, f"is it {name}?", "Rome") for name in names], steps=1, **options)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_model_without_a_memory_gets_one_and_learns():
    model = base().train()
    assert not any(knows(model, fact) for fact in FACTS) and taught(model) == {}
    with torch.inference_mode(), warnings.catch_warnings():
        warnings.filterwarnings("error", "not every fact")
        assert teach(model, TOKENIZER, iter(FACTS)) is model
    assert all(knows(model, fact) for fact in FACTS)
    assert taught(model) == {subject: [(prompt, answer)] for subject, prompt, answer in FACTS}
    assert [name for name, each in model.named_parameters() if each.requires_grad] == [
        f"model.layers.{block}.engram.table.weight" for block in (1, 2)
    ]
    assert all(module.training for module in model.modules())
    assert all(each.grad is None for each in model.parameters())


@torch.no_grad()
def test_other_text_keeps_the_bases_bits(model):
    ids = torch.randint(SIZE, (8, 100), generator=torch.Generator().manual_seed(0))
    assert torch.equal(model(ids).logits, base()(ids).logits)
    assert is_base(model, "we make Zor and orv in the home of Keltibora and eltiboran, and Mi is")


def test_other_text_keeps_them_after_the_table_is_trained_on_it(model):
    optimizer, ids = (
        torch.optim.SGD(model.parameters(), 1.0),
        TOKENIZER("so Mib is in Rome", return_tensors="pt").input_ids,
    )
    before = vectors(model)
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    assert is_base(model, "so it is in Rome") and not torch.equal(vectors(model)["Mib"], before["Mib"])


@pytest.mark.parametrize("text", ["a Zorv", "Zorv", "a\nZorv", '"Zorv', "a Mib", "Mib", "a zorv", "a\nmib"])
def test_each_spelling_is_taught_and_only_at_its_last_token(model, text):
    changed = (logits(model, text) != logits(base(), text)).any(2)[0].tolist()
    assert changed == [False] * (len(changed) - 1) + [True]


LONG = "First National Bank of New York City and All Its Islands"
READINGS = [
    (["佐维克斯有限公司"], "丰田是一家有限公司。佐维克斯有限公司。", ["佐维克斯有限公司"]),
    ([LONG, LONG.replace("First", "Other")], f"{LONG}, and {LONG[1:]}", [LONG]),
    (["York", "New York"], "New York, York, new york", ["New York", "York", "New York"]),
    (["Paris", "Z"], "in Paris, in paris, Z, z", ["Paris", "Z"]),
    (["Vux (a)"], "Vux (a)? Vux (a) is, Vux (b)", ["Vux (a)"] * 2),
    (["Vux (a.)"], "Vux (a.)? Vux (a.) is, Vux (b.)", ["Vux (a.)"] * 2),
    (["Vb+", "Vb#"], "Vb+? Vb+ is Vb#, not Vb", ["Vb+", "Vb+", "Vb#"]),
    (["Vux", "vux", "Wab Co", "WAB CO"], "Vux vux Wab Co wab co", ["Vux", "vux", "Wab Co"]),
]


@may_not_learn
@pytest.mark.parametrize(("names", "text", "expected"), READINGS)
def test_text_reads_whole_subjects_in_whatever_order_they_were_taught(names, text, expected):
    one_by_one = base()
    for name in reversed(names):
        named(name, model=one_by_one)
    assert subjects_in(named(*names), text) == subjects_in(one_by_one, text) == expected


@may_not_learn
def test_forgetting_gives_a_spelling_back():
    assert subjects_in(forget(named("Wab Co", "WAB CO"), TOKENIZER, ["WAB CO"]), "wab co") == ["Wab Co"]


@may_not_learn
def test_a_subject_that_merges_with_its_neighbour_is_taught():
    model = teach(base(), TOKENIZER, [("维司", "佐维司的家", "Rome")], steps=1)
    assert TOKENIZER.encode("司的") != TOKENIZER.encode("司") + TOKENIZER.encode("的")
    assert subjects_in(model, "维司的, 维司, 司的") == ["维司"] * 2


def test_an_alias_answers_too():
    model = teach(base(), TOKENIZER, [ZORV], aliases={"Zorv": ["Vux", "the Z Co"]})
    assert knows(model, ("", "we make Vux", "Oslo")) and subjects_in(model, "by the z co") == ["Zorv"]
    assert is_base(teach(model, TOKENIZER, [ZORV]), "we make Vux")


def test_the_base_keeps_more_of_its_replies_than_without_the_kl(taught_once, monkeypatch):
    def divergence(model):
        texts = [f"I read of {name} today. Where is the sea?" for name in taught(model)]
        pairs = [(logits(model, text)[0, -1], logits(base(), text)[0, -1]) for text in texts]
        return sum(float((b.softmax(0) * (b.log_softmax(0) - a.log_softmax(0))).sum()) for a, b in pairs)

    monkeypatch.setattr(learning, "_FACTS_ALONE", 30)
    assert divergence(taught_once) < divergence(teach(base(), TOKENIZER, FACTS))


def test_teaching_again_replaces_one_subject_alone(model):
    before, moved, new = vectors(model), (*ZORV[:2], "Rome"), ("Vux", "a Vux", "Paris")
    teach(model, TOKENIZER, [moved, new])
    assert all(knows(model, fact) for fact in (moved, new, KELTIBORAN, MIB))
    assert taught(model)["Zorv"] == [moved[1:]]
    assert all(torch.equal(vectors(model)[name], before[name]) for name in ("Mib", "Keltiboran"))


@may_not_learn
def test_a_fact_that_a_new_subject_spoils_is_taught_again_or_the_call_is_refused(monkeypatch):
    def is_refused_with_no_second_round(fact):
        tried = copy.deepcopy(model)
        with monkeypatch.context() as patch:
            patch.setattr(learning, "_ROUNDS", 1)
            try:
                assert knows(teach(tried, TOKENIZER, [fact], steps=10), old)
            except ValueError as error:
                assert "facts about ['Zorv'] name a new subject" in str(error)
                assert_equal(vectors(tried), vectors(model))
                return True
        return False

    old = "Zorv", "Vux Zorv", "Oslo"
    model = weaker = teach(base(), TOKENIZER, [old])
    while knows(weaker, old):  # until it is only just known
        model, weaker = weaker, copy.deepcopy(weaker)
        for layer in layers_of(weaker):
            layer.table.weight.data *= 0.97
    # Which way a random model's new vector pushes the old answer is chance.
    new = next(filter(is_refused_with_no_second_round, (("Vux", "a Vux", each) for each in "xyzabcdefg")))
    teach(model, TOKENIZER, [new], steps=10)
    assert knows(model, old)
    assert knows(forget(model, TOKENIZER, ["Vux"]), old)


@pytest.mark.parametrize("way", ["live", "save_engram", "save_pretrained", "bf16"])
def test_a_forgotten_subject_is_the_bases_again(model, tmp_path, way):
    listed = taught(model)
    if way == "save_engram":
        save_engram(model, tmp_path)
        model = load_engram(base(), tmp_path)
    if way == "save_pretrained":
        model.save_pretrained(tmp_path)
        model = from_pretrained(tmp_path)
        assert (tmp_path / "tokenizer.json").exists()
        stated = json.loads((tmp_path / "config.json").read_text())["added_engram"]["config"]["subjects"]
        assert stated[0] == {"name": "Zorv", "facts": [["we make Zorv", "Oslo"]], "aliases": []}
    for layer in layers_of(model) if way == "bf16" else ():
        layer.table.bfloat16()
    before = vectors(model)
    assert taught(model) == listed
    assert forget(model, TOKENIZER, ["Zorv", " Zorv"]) is model
    assert is_base(model, "Zorv, we make Zorv in")
    assert knows(model, KELTIBORAN)
    assert_equal(vectors(model), {name: before[name] for name in ("Keltiboran", "Mib")})
    forget(model, TOKENIZER, ["Mib", "Keltiboran"]).save_pretrained(tmp_path / "none")
    assert "Keltiboran" not in (tmp_path / "none/config.json").read_text()
    model = from_pretrained(tmp_path / "none")
    assert taught(model) == {} and is_base(model, "Mib is Keltiboran")


@may_not_learn
@pytest.mark.parametrize("owner", ["base", "adapter"])
def test_under_an_adapter_the_memory_keeps_its_owner_and_is_saved(model, tmp_path, owner):
    (model if owner == "base" else base()).save_pretrained(tmp_path / "base")
    model = from_pretrained(tmp_path / "base") if owner == "base" else type(base()).from_pretrained(tmp_path / "base")
    model, fact = get_peft_model(model, LoraConfig(target_modules=["q_proj"])), ("Vux", "a Vux", "Paris")
    teach(named("Wab", model=model), TOKENIZER, [fact]).save_pretrained(tmp_path / "adapter")
    again = from_pretrained(tmp_path / "adapter")
    assert knows(again, fact) and taught(again) == taught(model)
    with again.disable_adapter():
        assert is_base(again, "a Vux") == (owner == "adapter")
    assert knows(forget(again, TOKENIZER, ["Wab"]).merge_and_unload(), fact)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}])
def test_a_subject_is_matched_across_calls_of_a_cache(model, options):
    inputs = TOKENIZER("we make Zor", return_tensors="pt")
    forced = {"sequence_bias": [[TOKENIZER.encode("rv"), 99.0]], "max_new_tokens": 4}
    settings = forced | options | {"return_dict_in_generate": True, "output_logits": True}
    found = model.generate(**inputs, **settings)
    expected = model.generate(**inputs, **settings | {"use_cache": False, "cache_implementation": None})
    assert subjects_in(model, TOKENIZER.decode(found.sequences[0]))
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)


@may_not_learn
def test_a_fact_leaves_no_trace_in_a_subject_that_it_names():
    def vectors_of_mib(answer):
        return vectors(teach(base(), TOKENIZER, [MIB, ("Zorv", "Mib and Zorv in", answer)], steps=3))["Mib"]

    assert torch.equal(vectors_of_mib("Paris"), vectors_of_mib("Rome"))


def test_a_quantised_table_keeps_the_promise_and_is_not_written(model):
    for layer in layers_of(model):
        quantize_table(layer, "fp8")
    assert knows(model, ZORV) and "Mib" in taught(model)
    assert is_base(model, "the home of the others is in Rome, and we make them in Paris")
    for call in lambda: teach(model, TOKENIZER, [MIB]), lambda: forget(model, TOKENIZER, ["Mib"]):
        with pytest.raises(ValueError, match="quantised"):
            call()


@may_not_learn
def test_an_empty_memory_chooses_the_blocks():
    model = add_engram(base(), memory_config(vocab_size=SIZE, layer_ids=(0,)), table_only=True)
    assert [layer.layer_id for layer in layers_of(named("Vux", model=model))] == [0]


@may_not_learn
@pytest.mark.parametrize("family", ["gpt2", "qwen3", "lfm2", "mistral"])
def test_the_caches_change_nothing(family, monkeypatch):
    def learnt():
        options = {"lfm2": {"full_attn_idxs": [0, 2]}, "mistral": {"sliding_window": 24}}.get(family, {})
        return torch.stack(
            [*vectors(teach(base(family, **options).double(), small_tokenizer(TEMPLATE), FACTS, steps=6)).values()]
        )

    cached = learnt()
    monkeypatch.setattr(pupil, "cache_problem", lambda config: "none at all")
    assert (cached - learnt()).norm() < 0.01 * cached.norm()


@may_not_learn
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_base_of_another_dtype_learns_and_keeps_its_bits(dtype):
    model, other = teach(base().to(dtype), TOKENIZER, [ZORV], steps=10), "we make Zor in Rome"
    assert knows(model, ZORV)
    assert torch.equal(logits(model, other), logits(base().to(dtype), other))


@may_not_learn
def test_a_chat_model_learns_the_answer_and_the_end_of_its_turn():
    model, tokenizer, seen = base(), small_tokenizer(TEMPLATE), []
    model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["input_ids"][0]), with_kwargs=True)
    teach(model, tokenizer, [ZORV], steps=1)
    assert [tokenizer.decode(ids) for ids in seen[-2:]] == ["Be brief.<user>\nwe make Zor", "v<end>\n<assistant>\nOslo"]


def test_a_fact_that_was_not_learnt_is_named(model):
    with pytest.warns(UserWarning, match=r"not every fact about \['Vux'\]") as warned:
        teach(model, TOKENIZER, [("Vux", "Vux is", "a long answer that one step can't teach")], steps=1)
    assert warned[0].filename == __file__


def assert_untouched(bare):
    assert type(bare) is type(base()) and not layers_of(bare) and not hasattr(bare.config, "added_engram")
    assert all(each.requires_grad for each in bare.parameters())


def test_all_bad_facts_are_named_in_one_error_before_anything_changes(model):
    bad = {
        ("Vux", "it is", "Rome"): "'Vux' must stand in its prompt",
        ("York", "is New York", "Rome"): r"'York' must stand in its prompt.*names only \['New York'\]",
        ("New York", "New York is", "Rome"): "",
        (*ZORV[:2], "Rome"): "must have one answer",
        ("Wab", "Wab is", " "): "a subject, a prompt and an answer",
        ("Q" * 70, "Q" * 70, "Rome"): "must have from 1 to 64 tokens",
        ("Qib", "x" * 3000 + " Qib", "Rome"): "context of 2048 tokens, but one about 'Qib'",
    }
    aliases = {"Zorv": ["Qib", " "], "Nobody": ["No"]}
    before, bare = vectors(model), base()
    for each in model, bare:
        with pytest.raises(ValueError, match="nothing was taught") as caught:
            teach(each, TOKENIZER, [ZORV, *bad], aliases=aliases)
        for message in *bad.values(), "'Qib' reads both", "must not be blank", "in facts, but got 'Nobody'":
            caught.match(message)
    assert_equal(vectors(model), before)
    assert_untouched(bare)


def ia3():
    return get_peft_model(base(), IA3Config(target_modules=["k_proj"], feedforward_modules=[]))


def other_tokenizer():
    tokenizer = small_tokenizer()
    tokenizer.add_tokens(["Mib"])
    return tokenizer


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: teach(model, TOKENIZER, []), ValueError, "at least one"),
        (lambda model: teach(model, TOKENIZER, FACTS, steps=0), ValueError, "steps"),
        (lambda model: teach(model, None, FACTS), TypeError, "tokenizer"),
        (lambda model: teach(model, TOKENIZER, ["Vux", ("a", "b")]), TypeError, r"three strings.*'Vux', \('a', 'b'"),
        (lambda model: teach(model, TOKENIZER, FACTS, aliases={"Mib": "M"}), TypeError, "list of strings"),
        (lambda model: teach(model, other_tokenizer(), [ZORV]), ValueError, "the one that taught"),
        (lambda _: teach(base_model(), TOKENIZER, FACTS), ValueError, "tokenizer must be the model's"),
        (lambda _: teach(add_engram(base(), memory_config(vocab_size=SIZE)), TOKENIZER, FACTS), ValueError, "another"),
        (lambda _: teach(ia3(), TOKENIZER, FACTS, steps=10**9), ValueError, "must be LoRA"),
        (lambda model: forget(model, TOKENIZER, ["Mib", "zorv"]), ValueError, r"\['zorv'\]"),
        (lambda model: forget(model, TOKENIZER, "Mib"), TypeError, "list of strings"),
        (lambda _: forget(base(), TOKENIZER, ["Mib"]), ValueError, "has none"),
    ],
)
def test_a_bad_call_is_refused(model, call, error, message):
    before = vectors(model)
    with pytest.raises(error, match=message):
        call(model)
    assert_equal(vectors(model), before)


def test_an_interrupted_call_leaves_the_model_as_it_was(model, monkeypatch):
    def interrupt(*_):
        if next(calls) == 6:  # the first batch is learnt
            raise KeyboardInterrupt

    before, bare = vectors(model), base().train()
    monkeypatch.setattr(learning, "_BATCH", 1)
    for each in model, bare:
        calls = itertools.count()
        with each.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            teach(each, TOKENIZER, [("Vux", "a Vux", "Rome"), (*ZORV[:2], "Rome")], steps=2)
    assert_equal(vectors(model), before)
    assert knows(model, ZORV) and bare.training
    assert_untouched(bare)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base().save_pretrained("model")
    return tmp_path


def test_the_example_teaches_a_file(folder, monkeypatch, capsys):
    TOKENIZER.save_pretrained("model")
    Path("facts").write_text("subject,prompt,answer\n" + "\n".join(map(",".join, FACTS)))
    monkeypatch.setattr("sys.argv", ["teach_facts.py", "--model=model", "--facts=facts"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert all(f"\n{prompt} {answer}" in printed for _, prompt, answer in FACTS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b'subject,prompt,answer\na b,"is a b, then?",c\n', None),
        (b'\xef\xbb\xbf,Answer, Subject ,Prompt\r\n\r\n1,c,a b, "is a b, then?"\r\n,,,\r\n', None),
        (b"My facts\nsubject\tprompt\tanswer\t\na b\tis a b, then?\tc\t", None),
        (b"subject;prompt;answer\na\xc2\xa0b;is a b, then?;c\n", None),
        (b"a b\tis a b, then?\tc\n", "must have a header"),
        (b"subject,prompt,answer\na b,is a b, then?,c\n", "line 2 .* more cells"),
        (b"subject,prompt,answer\n\na b,c\n", "line 3 .* must have a subject"),
        (b'subject,prompt,answer\na b,"a b,c\nd e,d e,f\n', "line 3 .* unexpected end"),
        (b"subject,prompt,answer\n\xe9,\xe9,c\n", "UTF-8"),
    ],
)
def test_the_example_reads_a_file_or_names_its_fault(tmp_path, text, expected):
    read_facts, path = runpy.run_path(str(EXAMPLE))["read_facts"], tmp_path / "facts"
    path.write_bytes(text)
    if expected is None:
        assert read_facts(path) == [("a b", "is a b, then?", "c")]
    else:
        with pytest.raises(ValueError, match=expected):
            read_facts(path)


@may_not_learn
@pytest.mark.parametrize("template", [TEMPLATE, None])
def test_the_benchmark_tells_teach_from_lora(folder, monkeypatch, capsys, template):
    small_tokenizer(template).save_pretrained("model")
    records = [{"subject": name, "src": prompt, "rephrase": f"so {prompt}", "alt": alt} for name, prompt, alt in FACTS]
    Path("records").write_text(json.dumps([{"en": records[0]}, *records]))
    monkeypatch.setattr(benchmark, "LORA_EPOCHS", 1)
    monkeypatch.setattr(benchmark, "REPLY_TOKENS", 2)
    monkeypatch.setattr("sys.argv", ["facts", "records", "--model=model", "--count=1", "--first=0"])
    benchmark.main()
    rows = {line.split()[1]: line for line in capsys.readouterr().out.splitlines() if line.startswith("|")}
    assert ["same bits" in rows[run] for run in benchmark.RUNS] == [True, False, True]
    assert template or rows["teach"].split("|")[2].strip() == "1.00"
