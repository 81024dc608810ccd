"""Any schedule gives each token the output of one whole call."""

import copy

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from engram import EngramPool
from engram.kernels.pool.contract import AppendSpec, LocateSpec, MoveSpec, PoolMixSpec
from engram.offload import to_host
from tests.modules.small_layers import FAMILIES, random_inputs, random_layer
from tests.oracle import assert_close
from tests.serving.server import MAX_DRAFT, SLOTS, Server

pytestmark = pytest.mark.slow

SOME_SLOTS = st.lists(st.integers(-3, SLOTS - 1), unique=True).map(lambda slots: [max(each, -1) for each in slots])


def draw_each(data, strategies):
    return [data.draw(each) for each in strategies]


class Schedule(RuleBasedStateMachine):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    @initialize(seed=st.integers(0, 99), dtype=st.sampled_from([torch.int32, torch.int64]))
    def start(self, seed, dtype):
        self.server = Server(self.layer, seed=seed)
        self.server.index_dtype = dtype

    @rule(slots=SOME_SLOTS, commit=st.booleans(), masked=st.booleans(), flat=st.booleans())
    def decode(self, slots, **options):
        self.server.step(slots, **options)

    @rule(data=st.data(), slots=SOME_SLOTS.filter(len), commit=st.booleans(), masked=st.booleans())
    def step(self, data, slots, commit, masked):
        lengths = draw_each(data, [st.integers(0, 12 if commit or slot < 0 else MAX_DRAFT) for slot in slots])
        before, after = draw_each(data, [st.integers(0, 2)] * 2)
        self.server.step(slots, lengths, commit=commit, masked=masked, before=before, after=after)

    @rule(data=st.data(), slots=SOME_SLOTS)
    def commit(self, data, slots):
        self.server.commit(slots, draw_each(data, [st.integers(0, len(self.server.drafts[slot])) for slot in slots]))

    @rule(slots=SOME_SLOTS)
    def reset(self, slots):
        self.server.reset(slots)

    @rule(data=st.data(), slots=SOME_SLOTS)
    def copy(self, data, slots):
        self.server.copy(draw_each(data, [st.integers(-1, SLOTS - 1)] * len(slots)), slots)

    def teardown(self):
        if hasattr(self, "server"):
            self.server.commit(range(SLOTS), list(map(len, self.server.drafts)))
            self.server.step(range(SLOTS), [3] * SLOTS)


def run_schedules(family, device, examples):
    layer = random_layer(family, device=device)
    run_state_machine_as_test(lambda: Schedule(layer), settings=settings(max_examples=examples, stateful_step_count=15))


@pytest.mark.parametrize("family", FAMILIES)
def test_random_schedules_on_the_cpu(family, spy):
    run_schedules(family, "cpu", 25)
    assert set(map(type, spy.loads)) >= {LocateSpec, MoveSpec, AppendSpec if family == "deepseek_v41" else PoolMixSpec}


@pytest.mark.parametrize("family", FAMILIES)
def test_random_schedules_on_the_reference(family, monkeypatch):
    monkeypatch.setenv("ENGRAM_BACKEND", "reference")
    run_schedules(family, "cpu", 12)


@pytest.mark.parametrize("family", FAMILIES)
def test_schedules_on_each_back_end(family, device):
    Server(random_layer(family, device=device)).tour()
    run_schedules(family, device, 4)


@pytest.mark.parametrize("device", ["cpu", "cuda-model"], indirect=True)
def test_wide_16_bit_rows_and_a_long_reach_without_the_residual(device):
    options = {"hidden_size": 1040, "conv_kernel_size": 3, "max_ngram": 6, "residual": False}
    Server(random_layer("qwen", dtype=torch.bfloat16, **options)).tour()


def test_two_threads_share_a_step_in_fp64(spy):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        Server(random_layer("paper", dtype=torch.float64, hidden_size=1100)).tour()
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("device", ["cpu", "cuda-model"], indirect=True)
def test_a_convolution_of_width_one_on_odd_rows(device):
    Server(random_layer("paper", hidden_size=7, conv_kernel_size=1)).tour()


@pytest.mark.parametrize("device", ["cpu", "cuda-model"], indirect=True)
def test_an_engine_owns_the_memory(device):
    """Its pages are wider than a slot, misaligned, and full of rubbish until a slot is reset."""
    layer = random_layer("paper")
    own = layer.new_pool(SLOTS, max_draft=MAX_DRAFT)
    shaped = own.tokens, own.drafted, own.values, own.scales
    pages = [each.new_full((SLOTS, each[0].numel() + 3), 77) for each in shaped]
    pool = EngramPool(*(page[:, 1:-2].view(each.shape) for page, each in zip(pages, shaped, strict=True)), MAX_DRAFT)
    server = Server(layer, pool=pool)
    server.reset(range(SLOTS))
    server.tour()
    assert all((page[:, [0, -2, -1]] == 77).all() for page in pages)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_prefix_hit_is_resumed_from_its_last_tokens(family):
    layer, (hidden, ids, _) = random_layer(family), random_inputs(1, 30)
    config, pool, slot = layer.config, layer.new_pool(1), torch.tensor([0])
    again = config.max_ngram - 1 + pool.values.shape[1]
    out = layer.step(hidden[0, 20 - again :], ids[0, 20 - again :], pool, slot, torch.tensor([0, 10 + again]))
    assert_close(out[again:], layer(hidden, ids)[0, 20:].double())


@torch.no_grad()
def test_a_nan_stays_in_its_own_sequence_and_a_masked_one_goes_nowhere(device):
    layer, (hidden, ids, _) = random_layer("paper", device=device), random_inputs(1, 12)
    hidden, ids, pool = hidden[0].to(device), ids[0].to(device), layer.new_pool(3)
    pool.values.fill_(torch.nan)  # whose scales are zero
    hidden[3] = hidden[11] = torch.nan
    slots, edges = torch.tensor([[0, 1, 2, 0], [0, 4, 8, 11]], device=device)
    out = layer.step(hidden, ids, pool, slots[:3], edges)
    assert out.isnan().flatten(1).any(1).nonzero().flatten().tolist() == [3, 11]


def test_hooks_wrappers_and_offloaded_tables_are_called():
    layer, calls = to_host(random_layer("paper")), []
    for part in layer.hasher, layer.table, layer.projection:
        part.register_forward_hook(lambda module, *_: calls.append(module))
    Server(layer).tour()
    assert set(calls) == {layer.hasher, layer.table, layer.projection}


@torch.no_grad()
def test_autocast_a_frozen_gate_and_tracking():
    layer, (hidden, ids, _) = random_layer("paper"), random_inputs(1)
    layer.gate.freeze().track_gate = True
    twin, pool = copy.deepcopy(layer), layer.new_pool(1)
    with torch.autocast("cpu"), torch.inference_mode():
        out = layer.step(hidden[0], ids[0], pool, torch.tensor([0]), torch.tensor([0, 19]))
        twin.projection.register_forward_hook(lambda module, rows, kv: kv.float())
        expected = twin(hidden[:, :19], ids[:, :19])
    assert_close(out[:19], expected[0].double())
    assert_close(layer.gate.gate_mean, twin.gate.gate_mean.double())
