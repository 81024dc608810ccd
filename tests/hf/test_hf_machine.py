"""After any sequence of a user's steps, a load gives the saved model's logits and trained weights, or raises."""

import contextlib
import copy
import pickle
import random
import warnings
from collections import Counter

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from engram.hf import add_engram, disable_engram, from_pretrained, load_engram, remove_engram, save_engram
from tests.hf.models import assert_same, base_model, gradients, layers_of, memory_config, tokens

pytestmark = pytest.mark.slow

IDS = tokens(1, 6)
LORAS = [
    {"target_modules": ["q_proj"]},
    {"target_modules": "all-linear"},
    {"target_modules": ["q_proj"], "modules_to_save": ["engram"]},
    {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
]


class Machine:
    """It tracks, apart from the package, whether the base is still what its name loads. Only then may no load fail."""

    def __init__(self, folder, seed, outcomes):
        self.folder, self.random, self.outcomes = folder, random.Random(seed), outcomes
        self.model, self.is_pristine, self.log = AutoModelForCausalLM.from_pretrained(folder / "base"), True, [seed]
        self.named_memory = False  # whether the memory, too, is what the name loads
        torch.manual_seed(seed)

    def step(self):
        has_adapter = hasattr(self.model, "peft_config")
        steps = [self.freeze, self.unfreeze, self.train, self.train, self.copy]
        steps += [self.merge] * isinstance(self.model, PeftModel) + [self.wrap, self.add_adapter] * (not has_adapter)
        steps += [self.save] * 4 + [self.remove] * (not has_adapter) if layers_of(self.model) else [self.add] * 8
        step = self.random.choice(steps)
        self.log.append(step.__name__)
        step()

    def choose(self, options):
        self.log.append(choice := self.random.choice(options))
        return choice

    def add(self):
        add_engram(
            self.model,
            memory_config(layer_ids=(1,)),
            **self.choose([{}, {"freeze_base": True}] * 2 + [{"table_only": True}]),
        )

    def remove(self):
        remove_engram(self.model)
        self.named_memory = False

    def freeze(self, trains=False):
        part = self.choose(["", ".engram.", ".table.", ".mlp.", "lora_"])
        for name, weight in self.model.named_parameters():
            if part in name:
                weight.requires_grad_(trains)

    def unfreeze(self):
        self.freeze(trains=True)

    @torch.no_grad()
    def train(self):
        for name, weight in self.model.named_parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn_like(weight)
                is_named = self.named_memory and ".modules_to_save." not in name
                self.is_pristine &= (".engram." in name and not is_named) or "lora_" in name

    def lora(self):
        choices = [each for each in LORAS if layers_of(self.model) or "engram" not in str(each)]
        return LoraConfig(r=2, init_lora_weights=False, **self.choose(choices))

    def wrap(self):
        self.model = get_peft_model(self.model, self.lora())

    def add_adapter(self):
        self.model.add_adapter(self.lora())

    def merge(self):
        self.model, self.is_pristine = self.model.merge_and_unload(), False

    def switch(self):
        is_off = layers_of(self.model) and self.choose([False, False, True])
        return disable_engram(self.model) if is_off else contextlib.nullcontext()

    def copy(self):
        before = self.model.eval()(IDS).logits
        with self.switch():
            self.model = copy.deepcopy(self.model) if self.choose([0, 1]) else pickle.loads(pickle.dumps(self.model))
        assert torch.equal(self.model(IDS).logits, before)

    def save(self):
        folder, has_adapter = self.folder / f"{self.log[0]}-{len(self.log)}", hasattr(self.model, "peft_config")
        both = [] if has_adapter else [["save_pretrained", "save_engram"]]
        ways = self.choose([["save_engram"], ["save_pretrained"], ["save_pretrained"], *both])
        with self.switch(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if "save_pretrained" in ways:
                self.model.save_pretrained(folder)
            if "save_engram" in ways:
                try:
                    save_engram(self.model, folder)
                except ValueError:
                    assert any(".engram." in name and "lora_" in name for name in self.model.state_dict())
                    return
        is_whole = "save_pretrained" in ways and not has_adapter
        is_complete = is_whole or (self.is_pristine and ("save_pretrained" in ways or not has_adapter))
        was_warned = any("will refuse" in str(each.message) for each in caught)
        assert not (was_warned and is_complete)
        if is_complete or "save_engram" in ways:  # like any LoRA, an adapter takes its base on trust
            self.load(folder, is_whole, is_complete, was_warned)

    def load(self, folder, is_whole, is_complete, may_refuse):
        way = self.choose(["ours", "ours", "auto", "by hand"])
        try:
            if way == "ours":
                loaded = from_pretrained(folder, is_trainable=True)
            elif way == "auto":
                loaded = AutoModelForCausalLM.from_pretrained(folder)
            elif is_whole or not is_complete:
                return
            else:
                loaded = AutoModelForCausalLM.from_pretrained(self.model.name_or_path)
                if layers_of(loaded) and not (self.named_memory and (folder / "adapter_config.json").exists()):
                    remove_engram(loaded)
                if (folder / "adapter_config.json").exists():
                    loaded = PeftModel.from_pretrained(loaded, folder, is_trainable=True)
                else:
                    load_engram(loaded, folder)
        except (ValueError, KeyError, OSError):
            if is_whole or (way != "auto" and (is_complete or not may_refuse)):
                raise
            self.outcomes["refused"] += 1
            return
        self.outcomes["whole" if is_whole else "adapter" if isinstance(loaded, PeftModel) else "memory"] += 1
        assert_same(loaded(IDS).logits, self.model.eval()(IDS).logits)
        if way == "ours":
            assert isinstance(loaded, PeftModel) or trained(loaded) == trained(self.model)
            if self.choose([False, True]):
                self.model, self.is_pristine = loaded, self.is_pristine or is_whole
                self.named_memory = is_whole or (self.named_memory and isinstance(loaded, PeftModel))


def trained(model):
    return sorted(name.removeprefix("base_model.model.") for name in gradients(model))


def test_a_load_gives_what_was_saved_or_raises(tmp_path):
    base_model(num_hidden_layers=2).save_pretrained(tmp_path / "base")
    outcomes = Counter()
    for seed in range(30):
        machine = Machine(tmp_path, seed, outcomes)
        try:
            for _ in range(14):
                machine.step()
        except Exception as error:
            raise AssertionError(machine.log) from error
    assert min(outcomes[kind] for kind in ("whole", "adapter", "memory", "refused")) >= 3, outcomes
