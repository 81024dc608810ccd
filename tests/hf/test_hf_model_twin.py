"""Whatever transformers does with a native model that has extra weights, it does with ours.

Each workflow runs on both, and says what it saw. The two must agree, and the twin must see what is asserted here.
"""

import contextlib
import copy
import pickle

import pytest
import torch
import transformers
from accelerate import Accelerator, init_empty_weights
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, Trainer, TrainingArguments

from engram.hf import add_engram
from tests import processes
from tests.hf.models import base_model, layers_of, letter_tokenizer, llava, memory_config, scramble, tokens
from tests.hf.twin import twin_of

pytestmark = pytest.mark.slow

IDS = tokens(2, 8)
BASES = {
    "dense": base_model,
    "experts": lambda: base_model("qwen3_moe", num_experts=2, num_experts_per_tok=1, moe_intermediate_size=8),
    "hybrid": lambda: base_model("lfm2", layer_types=["conv", "full_attention", "conv"], block_multiple_of=8),
    "multimodal": llava,
}
WORKFLOWS = []


def workflow(function):
    WORKFLOWS.append(function)
    return function


def ours(base):
    model = add_engram(base, memory_config(), letter_tokenizer())
    scramble(*layers_of(model))
    return model


def auto(model):
    is_multimodal = hasattr(model.config, "vision_config")
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


@torch.no_grad()
def same(one, other):
    return torch.equal(one.eval()(IDS).logits, other.eval()(IDS).logits)


def extras(model):
    return [each for name, each in model.named_parameters() if ".engram." in name or ".extra." in name]


@workflow
def saving_whole_in_shards_and_as_a_variant(model, folder):
    for i, options in enumerate([{}, {"max_shard_size": "10KB"}, {"variant": "small"}]):
        model.save_pretrained(folder / str(i), **options)
        chosen = {"variant": options.get("variant"), "output_loading_info": True}
        loaded, report = auto(model).from_pretrained(folder / str(i), **chosen)
        yield same(loaded, model), not any(report.values()), type(loaded) is type(model)


@workflow
def saving_weights_and_a_copied_config_apart(model, folder):
    Accelerator(cpu=True).save_model(model, folder)
    for config in copy.deepcopy(model.config), pickle.loads(pickle.dumps(model.config)):
        config.save_pretrained(folder)
        yield same(auto(model).from_pretrained(folder), model)
    model.config.to_json_file(folder / "config.json", use_diff=False)
    yield same(auto(model).from_pretrained(folder), model)


@workflow
def editing_the_config(model, folder):
    model.save_pretrained(folder)
    config = AutoConfig.from_pretrained(folder)
    config.note = "edited"
    config.save_pretrained(folder)
    given = auto(model).from_pretrained(folder, config=config)
    for loaded in given, auto(model).from_pretrained(folder), type(model).from_pretrained(folder, device_map="cpu"):
        yield same(loaded, model), loaded.config.note == "edited"


@workflow
def building_from_the_config(model, folder):
    model.config.save_pretrained(folder)
    kind, fields = type(model.config), model.config.to_dict()
    for config in (
        model.config,
        AutoConfig.from_pretrained(folder),
        kind.from_dict(fields),
        kind.from_pretrained(folder),
    ):
        for built in auto(model).from_config(config), type(model)(config):
            built.save_pretrained(folder / "new")
            yield same(auto(model).from_pretrained(folder / "new"), built), not same(built, model)
            built.load_state_dict(model.state_dict())
            yield same(built, model)


@workflow
def building_on_meta(model, folder):
    with torch.device("meta"):
        built = auto(model).from_config(model.config)
    yield all(each.is_meta for each in built.parameters()), built.state_dict().keys() == model.state_dict().keys()


@workflow
def loading_the_bases_weights_alone(model, folder):
    bare = {key: each for key, each in model.state_dict().items() if ".engram." not in key and ".extra." not in key}
    loaded = type(model).from_pretrained(None, config=model.config, state_dict=bare)
    yield len(extras(loaded)) == len(extras(model)), bool(loaded(IDS).logits.isfinite().all())


@workflow
def copying(model, folder):
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        twin.save_pretrained(folder)
        yield same(twin, model), same(auto(model).from_pretrained(folder), model)
        extras(twin)[0].data += 1
        yield not same(twin, model)


@workflow
def other_heads(model, folder):
    model.save_pretrained(folder / "whole")
    expected = model.base_model(IDS).last_hidden_state
    autos = transformers.AutoModel, transformers.AutoModelForSequenceClassification
    for each in (each for each in autos if type(model.config) in each._model_mapping):
        each.from_pretrained(folder / "whole").save_pretrained(folder / "other")
        other = each.from_pretrained(folder / "other")
        yield torch.equal(other.base_model(IDS).last_hidden_state, expected), len(extras(other)) == len(extras(model))


@workflow
def casting(model, folder):
    for dtype in torch.float16, torch.float64:
        cast = copy.deepcopy(model).to(dtype)
        cast.save_pretrained(folder)
        loaded = auto(model).from_pretrained(folder)
        yield {each.dtype for each in loaded.parameters()} == {dtype}
        yield all(map(torch.equal, loaded.parameters(), cast.parameters()))


@workflow
def resizing_the_embeddings(model, folder):
    model.resize_token_embeddings(70, mean_resizing=False)
    model.save_pretrained(folder)
    loaded, new = auto(model).from_pretrained(folder), IDS.index_fill(1, torch.tensor(3), 66)
    yield same(loaded, model), torch.equal(loaded(new).logits, model(new).logits)


@workflow
def loading_what_was_frozen(model, folder):
    merged = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"])).merge_and_unload()
    merged.save_pretrained(folder)
    loaded = auto(model).from_pretrained(folder)
    yield same(loaded, merged), all(each.requires_grad for each in loaded.parameters())


@workflow
def training_resuming_and_loading_the_best(model, folder):
    def train(model, output, checkpoint=None):
        options = {"max_steps": 4, "save_steps": 2, "eval_steps": 2, "eval_strategy": "steps", "learning_rate": 0.01}
        options |= {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}
        args = TrainingArguments(output, use_cpu=True, disable_tqdm=True, report_to=[], **options)
        data = [{"input_ids": ids, "labels": ids} for ids in IDS]
        Trainer(model, args, train_dataset=data, eval_dataset=data).train(checkpoint)

    start, second = copy.deepcopy(model), folder / "run" / "checkpoint-2"
    train(model, folder / "run")
    yield not torch.equal(extras(model)[0], extras(start)[0])
    # The worst counts as best. `Trainer` itself can't load files whose keys transformers has renamed.
    best = auto(model).from_pretrained(second)
    yield torch.equal(extras(model)[0], extras(best)[0]) or hasattr(model.config, "vision_config")
    train(best, folder / "again", str(second))
    yield same(*(auto(model).from_pretrained(folder / name / "checkpoint-4") for name in ("run", "again")))


@workflow
def exporting_as_verl_does(model, folder):
    with init_empty_weights():
        empty = auto(model).from_config(copy.deepcopy(model.config), dtype=torch.bfloat16)
    empty.to_empty(device="cpu").save_pretrained(folder, state_dict=model.state_dict())
    yield same(auto(model).from_pretrained(folder, dtype=torch.float32), model)


class Caught(Exception): ...


@workflow
@torch.no_grad()
def replaying_blocks_as_gptq_does(model, folder):
    """It keeps each sample's tensors, and the other arguments once."""
    blocks, samples, shared = model.base_model.get_decoder().layers, [], {}

    def catch(block, args, kwargs):
        tensors = {key: each for key, each in kwargs.items() if torch.is_tensor(each) or isinstance(each, tuple)}
        samples.append((args[0], tensors))
        shared.update({key: each for key, each in kwargs.items() if key not in tensors})
        raise Caught

    with blocks[0].register_forward_pre_hook(catch, with_kwargs=True, prepend=True):
        for ids in IDS.split(1):
            with contextlib.suppress(Caught):
                model(ids, use_cache=False)
    for (hidden, tensors), ids in zip(samples, IDS.split(1), strict=True):
        for block in blocks[:2]:
            hidden = block(hidden, **tensors, **shared)
        seen = []
        with blocks[1].register_forward_hook(lambda *call, seen=seen: seen.append(call[-1])):
            model(ids, use_cache=False)
        yield torch.equal(hidden, seen[0])


def flat(seen):
    return [each for step in seen for each in (step if isinstance(step, tuple) else (step,))]


@pytest.mark.parametrize("family", BASES)
@pytest.mark.parametrize("run", WORKFLOWS, ids=lambda each: each.__name__)
def test_ours_does_what_the_twin_does(run, family, tmp_path, monkeypatch):
    monkeypatch.setenv("ENGRAM_BACKEND", "reference" if run is casting else "tilelang")
    expected = flat(run(twin_of(BASES[family]()), tmp_path / "twin"))
    assert expected
    assert all(expected)
    assert flat(run(ours(BASES[family]()), tmp_path / "ours")) == expected


IN_A_NEW_PROCESS = """
import sys, torch, transformers
for name in sys.argv[1:]:
    auto = transformers.AutoModelForImageTextToText if name == "multimodal" else transformers.AutoModelForCausalLM
    ids, logits = torch.load(f"{name}/expected.pt")
    loaded = auto.from_pretrained(name, trust_remote_code=True)
    built = auto.from_config(transformers.AutoConfig.from_pretrained(name, trust_remote_code=True)).eval()
    built.load_state_dict(loaded.state_dict())
    assert torch.equal(loaded(ids).logits, logits) and torch.equal(built(ids).logits, logits), name
"""


def test_each_family_loads_in_a_new_process(tmp_path):
    for name, base in BASES.items():
        (model := ours(base())).save_pretrained(tmp_path / name)
        torch.save((IDS, model(IDS).logits), tmp_path / name / "expected.pt")
    offline = {"HF_HUB_OFFLINE": 1, "HF_MODULES_CACHE": tmp_path / "modules", "PYTHONPATH": processes.ROOT}
    processes.run("-c", IN_A_NEW_PROCESS, *BASES, cwd=tmp_path, **offline)
