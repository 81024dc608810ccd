"""Inside someone else's `PreTrainedModel`, weights that have values keep them, and no others stay raw memory."""

import copy
import inspect

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.initialization import no_init_weights

from engram import Engram, EngramGate
from engram.hf import load_engram, save_engram
from engram.offload import to_host
from tests.hf.models import WIDTH, base_model, memory_config, scramble, tokens, trained_model

pytestmark = pytest.mark.slow


class Config(transformers.PreTrainedConfig):
    model_type = "own"
    initializer_range = 5.0


class Wrapper(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, inner):
        super().__init__(Config())
        self.inner = inner
        self.post_init()


def new_layer(**options):
    return Engram(memory_config(bias=True), 0, token_map=[i // 2 for i in range(64)], **options)


class OwnGate(EngramGate):
    def __setattr__(self, name, value):
        super().__setattr__(name, value)


class Own(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.head = torch.nn.Linear(2, 2)
        self.memory = new_layer()
        self.lone_gate = OwnGate(WIDTH, 1, track_gate=True)
        self.post_init()


class Resetting(Own):
    def _init_weights(self, module):
        if module is self.head:
            self.memory.reset_parameters()


@pytest.fixture(autouse=True)
def seeded(nan_filled):
    torch.manual_seed(0)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_like_new(key, tensor):
    """`key` is one of `Own`'s."""
    if key == "memory.table.weight":
        assert 0.018 < tensor.std() < 0.022
    elif key.startswith("memory.projection."):
        assert 0.05 < tensor[:WIDTH].std() < 0.25
        assert not tensor[WIDTH:].any()
    else:
        new = torch.nn.ModuleDict({"memory": new_layer(), "lone_gate": EngramGate(WIDTH, 1)})
        assert_equal(tensor, new.state_dict()[key])


def ours(model):
    return {key: tensor for key, tensor in model.state_dict().items() if not key.startswith("head.")}


def test_a_loaded_memory_survives_post_init(tmp_path):
    save_engram(trained_model(), tmp_path)
    assert_equal(Wrapper(load_engram(base_model(), tmp_path)).inner(tokens()).logits, trained_model()(tokens()).logits)


def loaded_by_copy(state):
    layer = new_layer(device="meta").to_empty(device="cpu")
    for key, tensor in layer.state_dict().items():  # as torch.distributed.checkpoint does, without load hooks
        tensor.copy_(state[key])
    return layer


def loaded_through_data(state):
    layer = new_layer(device="meta").to_empty(device="cpu")
    for key, tensor in layer.state_dict(keep_vars=True).items():
        tensor.data.copy_(state[key])
    return layer


def loaded_by_hand(state):
    with no_init_weights():
        layer = new_layer(device="meta")
    for key, tensor in state.items():
        path, _, name = key.rpartition(".")
        setattr(layer.get_submodule(path), name, torch.nn.Parameter(tensor) if tensor.is_floating_point() else tensor)
    return layer


def loaded_by_assignment(state):
    layer = new_layer(device="meta")
    layer.load_state_dict(state, assign=True)
    return layer


@torch.inference_mode()
def loaded_for_inference(state):
    layer = new_layer(device="meta").to_empty(device="cpu")
    layer.load_state_dict(state)
    return layer


@pytest.mark.parametrize(
    "load",
    [
        loaded_by_copy,
        loaded_through_data,
        loaded_by_hand,
        loaded_by_assignment,
        loaded_for_inference,
        lambda state: copy.deepcopy(loaded_by_copy(state)),
        lambda state: to_host(loaded_by_assignment(state)),
    ],
)
def test_so_does_one_that_was_built_on_meta(load):
    trained = new_layer()
    scramble(trained)
    assert_equal(Wrapper(load(copy.deepcopy(trained.state_dict()))).inner.state_dict(), trained.state_dict())


def test_looking_at_a_layer_writes_nothing():
    layer = new_layer(device="meta").to_empty(device="cpu")
    for module in layer.modules():
        inspect.getmembers(module)
    assert all(weight.isnan().all() for weight in layer.parameters())


@pytest.mark.parametrize("start", ["plain", "meta", "meta, then cast", "no_init_weights"])
def test_a_new_model_gets_our_starting_values(start):
    if start == "plain":
        model = Own(Config())
    elif start == "no_init_weights":
        with no_init_weights():
            model = Own(Config())
    else:
        with torch.device("meta"):
            model = Own(Config())
        model.to_empty(device="cpu")
    if start == "meta, then cast":
        model.double().float()
    model.init_weights()
    for key, tensor in ours(model).items():
        assert_like_new(key, tensor)


@pytest.mark.parametrize(
    ("kind", "lacking"),
    [
        (Own, ()),
        (Own, ("memory.", "lone_gate.")),
        (
            Own,
            ("memory.projection.bias", "memory.conv.norm_weight", "memory.gate.weight_embed", "memory.hasher.primes"),
        ),
        (Resetting, ("head.",)),
    ],
)
def test_from_pretrained_draws_only_what_the_checkpoint_lacks(kind, lacking, tmp_path):
    trained = kind(Config())
    scramble(trained)
    trained.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file({key: each.clone() for key, each in load_file(file).items() if not key.startswith(lacking)}, file)
    loaded = kind.from_pretrained(tmp_path)
    for key, tensor in ours(loaded).items():
        if key.startswith(lacking):
            assert_like_new(key, tensor)
        else:
            assert_equal(tensor, trained.state_dict()[key])
    assert_equal(loaded.lone_gate.gate_mean, torch.zeros(1))
    assert_equal(Wrapper(copy.deepcopy(loaded.memory)).inner.state_dict(), loaded.memory.state_dict())

    loaded.memory.reset_parameters()
    assert_like_new("memory.projection.weight", loaded.memory.projection.weight)


def test_reset_parameters_cures_a_blanket_init():
    def init(module):
        if isinstance(module, (torch.nn.Linear, torch.nn.Embedding)):
            torch.nn.init.normal_(module.weight, std=0.02)

    layer, hidden = new_layer().apply(init), torch.randn(2, 14, WIDTH)
    assert not torch.equal(layer(hidden, tokens()), hidden)
    layer.reset_parameters()
    assert torch.equal(layer(hidden, tokens()), hidden)
