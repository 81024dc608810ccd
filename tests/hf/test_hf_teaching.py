import copy
import runpy
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks import facts as benchmark
from engram.hf import add_engram, forget, from_pretrained, load_engram, save_engram, teach, teaching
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
    backend.train_from_iterator([" Paris Rome Oslo Z M in is of the .? x.?"], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=template)


TOKENIZER = small_tokenizer()


def base(family="llama", **overrides):
    return base_model(family, vocab_size=SIZE, initializer_range=0.2, **overrides)


def empty(model=None, rows=10):
    """A small table is quick to copy and to save, and has collisions."""
    config = memory_config(vocab_size=SIZE, layer_ids=(1,), rows_per_head=rows)
    return add_engram(model or base(), config, table_only=True)


@pytest.fixture(scope="module")
def taught_once():
    return teach(empty(), TOKENIZER, FACTS)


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


def table(model):
    return layers_of(model)[0].table.weight.detach()


def written(model):
    return table(model)[: layers_of(model)[0].hasher.rows].any(1)


def test_a_model_without_a_memory_gets_one_and_learns():
    model = base().train()
    assert not any(knows(model, fact) for fact in FACTS)
    with torch.inference_mode(), warnings.catch_warnings():
        warnings.filterwarnings("error", "not every fact")
        assert teach(model, TOKENIZER, iter(FACTS)) is model
    assert all(knows(model, fact) for fact in FACTS)
    assert [name for name, each in model.named_parameters() if each.requires_grad] == [
        "model.layers.1.engram.table.weight"
    ]
    assert all(module.training for module in model.modules())
    assert all(each.grad is None for each in model.parameters())


@torch.no_grad()
def test_other_text_keeps_the_bases_bits_although_it_reads_taught_rows(model):
    ids = torch.randint(SIZE, (8, 100), generator=torch.Generator().manual_seed(0))
    assert written(model)[layers_of(model)[0].hash(ids)].sum() > 50
    assert torch.equal(model(ids).logits, base()(ids).logits)
    assert is_base(model, "we make Zor in the home of Keltibora, and Mi is")


@pytest.mark.parametrize("text", ["a Zorv", "Zorv", "a\nZorv", '"Zorv', "a Mib", "Mib"])
def test_each_spelling_is_taught_and_only_at_its_last_token(model, text):
    changed = (logits(model, text) != logits(base(), text)).any(2)[0].tolist()
    assert changed == [False] * (len(changed) - 1) + [True]


def test_teaching_again_replaces_one_subject_alone(model):
    others = written(forget(copy.deepcopy(model), TOKENIZER, ["Zorv"]))
    before, moved, new = table(model).clone(), (*ZORV[:2], "Rome"), ("Vux", "Vux", "Paris")
    teach(model, TOKENIZER, [moved, new])
    assert all(knows(model, fact) for fact in (moved, new, KELTIBORAN, MIB))
    assert others.any()
    assert torch.equal(table(model)[others.nonzero()], before[others.nonzero()])


@pytest.mark.parametrize("way", ["live", "save_engram", "save_pretrained", "bf16"])
def test_a_forgotten_subject_is_the_bases_again(model, tmp_path, way):
    if way == "save_engram":
        save_engram(model, tmp_path)
        model = load_engram(base(), tmp_path)
    if way == "save_pretrained":
        model.save_pretrained(tmp_path)
        model = from_pretrained(tmp_path)
        assert (tmp_path / "tokenizer.json").exists()
    if way == "bf16":
        layers_of(model)[0].table.bfloat16()
    before = table(model).clone()
    assert forget(model, TOKENIZER, ["Zorv", " Zorv"]) is model
    assert is_base(model, "Zorv, we make Zorv in")
    assert knows(model, KELTIBORAN)
    assert torch.equal(table(model)[written(model).nonzero()], before[written(model).nonzero()])
    assert knows(teach(model, TOKENIZER, [ZORV]), ZORV)
    assert not table(forget(model, TOKENIZER, ["Mib", "Zorv", "Keltiboran"])).any()


@may_not_learn
def test_a_row_that_two_subjects_hash_to_stays_with_the_first():
    names = [f"{a}{b}{c}" for a in "QVW" for b in "uy" for c in "bcd"]
    model, facts = empty(rows=800), [(name, f"{name} is", "Rome") for name in names]
    teach(model, TOKENIZER, facts[:9], steps=1)
    first, before = written(model).nonzero(), table(model).clone()
    teach(model, TOKENIZER, facts[9:], steps=1)
    assert written(model).sum() - len(first) < 9 * 16, "the test needs a collision"
    assert torch.equal(table(model)[first], before[first])
    assert torch.equal(table(forget(model, TOKENIZER, names[9:])), before)


@may_not_learn
def test_a_fact_leaves_no_trace_in_a_subject_that_it_names():
    def vector_of_mib(answer):
        model = teach(empty(), TOKENIZER, [MIB, ("Zorv", "Mib and Zorv in", answer)], steps=3)
        return table(forget(model, TOKENIZER, ["Zorv"]))

    assert torch.equal(vector_of_mib("Paris"), vector_of_mib("Rome"))


@may_not_learn
def test_long_subjects_that_end_alike_get_different_ngrams():
    model = teach(empty(), TOKENIZER, [(f"{a} Company", f"{a} Company is", "Rome") for a in ("Vux", "Wab")], steps=1)
    assert is_base(forget(model, TOKENIZER, ["Vux Company"]), "Vux Company is")
    assert not is_base(model, "Wab Company is")


def test_a_quantised_table_keeps_the_promise_and_is_not_written(model):
    quantize_table(layers_of(model)[0], "fp8")
    assert knows(model, ZORV)
    assert is_base(model, "the home of the others is in Rome, and we make them in Paris")
    for call in lambda: teach(model, TOKENIZER, [MIB]), lambda: forget(model, TOKENIZER, ["Mib"]):
        with pytest.raises(ValueError, match="quantised"):
            call()


@may_not_learn
@pytest.mark.parametrize("family", ["gpt2", "qwen3", "lfm2", "peft"])
def test_the_cache_changes_nothing(family, monkeypatch):
    def taught():
        if family == "peft":
            return table(
                teach(get_peft_model(empty(), LoraConfig(target_modules=["q_proj"])), TOKENIZER, FACTS, steps=2)
            )
        options = {"full_attn_idxs": [0, 2]} if family == "lfm2" else {}
        return table(teach(empty(base(family, **options)), TOKENIZER, FACTS, steps=2))

    cached = taught()
    monkeypatch.setattr(teaching, "_cache_of", lambda *_: None)
    assert (cached - taught()).norm() < 0.01 * cached.norm()


@may_not_learn
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_base_of_another_dtype_learns_and_keeps_its_bits(dtype):
    model, other = teach(empty(base().to(dtype)), TOKENIZER, [ZORV], steps=10), "we make Zor in Rome"
    assert knows(model, ZORV)
    assert torch.equal(logits(model, other), logits(base().to(dtype), other))


@may_not_learn
def test_a_chat_model_learns_the_answer_and_the_end_of_its_turn():
    model, tokenizer, seen = empty(), small_tokenizer(TEMPLATE), []
    model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["input_ids"][0]), with_kwargs=True)
    teach(model, tokenizer, [ZORV], steps=1)
    assert [tokenizer.decode(ids) for ids in seen[-3:-1]] == [
        "Be brief.<user>\nwe make Zor",
        "v<end>\n<assistant>\nOslo",
    ]


def test_a_fact_that_was_not_learnt_is_named(model):
    with pytest.warns(UserWarning, match=r"not every fact about \['Vux'\]"):
        teach(model, TOKENIZER, [("Vux", "Vux is", "a long answer that one step can't teach")], steps=1)


@pytest.mark.parametrize(
    ("fact", "error", "message"),
    [
        (("Vux", "it is", "Rome"), ValueError, "'Vux' must stand in its prompt"),
        (("Paris", "in Paris is", "Rome"), ValueError, "'Paris' must have two tokens"),
        (("Zor", "Zor is", "Rome"), ValueError, r"'Zor' has no n-gram of its own.*\['Zorv'\]"),
        (("Vux.", "is it Vux.?", "Rome"), ValueError, "'Vux.' must stand in its prompt as whole tokens"),
        ((*ZORV[:2], "Rome"), ValueError, "must have one answer"),
        (("Vux", "Vux is", " "), ValueError, "a subject and an answer"),
        (("Vux is", "Rome"), TypeError, "three strings"),
        ("Vux", TypeError, "three strings"),
    ],
)
def test_a_bad_fact_is_refused_before_anything_changes(model, fact, error, message):
    before, bare = table(model).clone(), base()
    for each in model, bare:
        with pytest.raises(error, match=message):
            teach(each, TOKENIZER, [ZORV, fact])
    assert torch.equal(table(model), before)
    assert not layers_of(bare)
    assert all(each.requires_grad for each in bare.parameters())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: teach(model, TOKENIZER, []), ValueError, "at least one"),
        (lambda model: teach(model, TOKENIZER, FACTS, steps=0), ValueError, "steps"),
        (lambda model: teach(model, None, FACTS), TypeError, "tokenizer"),
        (lambda model: teach(model, TOKENIZER, [("tibo", "tibo is", "Rome")]), ValueError, "Keltiboran"),
        (lambda model: teach(model, TOKENIZER, [(f"Q{i}q", f"Q{i}q", "x") for i in range(99)]), ValueError, "no room"),
        (lambda _: teach(base_model(), TOKENIZER, FACTS), ValueError, "tokenizer must be the model's"),
        (lambda _: teach(add_engram(base(), memory_config(vocab_size=SIZE)), TOKENIZER, FACTS), ValueError, "another"),
        (lambda model: forget(model, TOKENIZER, ["Mib", "zorv"]), ValueError, r"\['zorv'\]"),
        (lambda model: forget(model, TOKENIZER, "Mib"), TypeError, "list of strings"),
        (lambda _: forget(base(), TOKENIZER, ["Mib"]), ValueError, "has none"),
    ],
)
def test_a_bad_call_is_refused(model, call, error, message):
    before = table(model).clone()
    with pytest.raises(error, match=message):
        call(model)
    assert torch.equal(table(model), before)


def test_the_saved_list_of_subjects_keeps_its_format(model):
    rows, listed = table(model).zero_(), b'{"Z\\u00f6rv": [3, 5], "Mib": [4]}'
    rows[3:6] = 1
    rows[layers_of(model)[0].hasher.rows :].view(-1)[: len(listed)] = torch.tensor(list(listed)) / 256
    assert written(forget(model, TOKENIZER, ["Zörv"])).nonzero().tolist() == [[4]]


def test_a_damaged_list_of_subjects_is_refused(model):
    table(model).mul_(0.9)
    with pytest.raises(ValueError, match="list of subjects was damaged"):
        forget(model, TOKENIZER, ["Mib"])


def test_an_interrupted_call_leaves_what_the_model_knew(model, monkeypatch):
    def interrupt(*_):
        if (table(model) != before).any(1)[~was_written].any():  # the first batch is in the table
            raise KeyboardInterrupt

    before, was_written = table(model).clone(), table(model).any(1)
    monkeypatch.setattr(teaching, "_BATCH", 1)
    with model.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        teach(model, TOKENIZER, [("Vux", "Vux", "Rome"), (*ZORV[:2], "Rome")], steps=1)
    assert torch.equal(table(model), before)
    assert knows(model, ZORV)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(teaching, "_FEWEST_ROWS", 10)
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
def test_the_benchmark_tells_teach_from_lora(folder, monkeypatch, capsys):
    small_tokenizer(TEMPLATE).save_pretrained("model")
    monkeypatch.setattr(benchmark, "LORA_EPOCHS", 1)
    monkeypatch.setattr("sys.argv", ["facts", "--model=model", "--count=2", "two-facts", "replay=0.1"])
    benchmark.main()
    *_, taught, lora = capsys.readouterr().out.splitlines()
    assert taught.startswith("| two-facts | 2 |") and "same bits" in taught
    assert lora.startswith("| replay=0.1, 1 epochs | 2 |") and "same bits" not in lora
