"""A call that repeats a layout replays a list. It must take nothing else from the earlier calls, and miss no change."""

import copy
import dataclasses
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from benchmarks.harness import peak_memory
from engram import set_num_cores
from engram.dispatch import op
from engram.kernels import memory
from engram.kernels.backends.interface import NativeKernel
from engram.kernels.plan import Plan
from tests import problems
from tests.host_model import cuda
from tests.modules.small_layers import STREAMS, WIDTH, random_inputs, random_layer
from tests.serving.server import Server

CPU, SLOTS = torch.device("cpu"), torch.tensor([2, 0, 1])


def thrice(call):
    """Run at once, recorded, and replayed. Gives the last."""
    return [call() for _ in range(3)][-1]


def without_lists(call):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(op, "bound_lists", {})
        patch.setattr(op, "CALLS_BEFORE_RECORDING", 10**9)
        return call()


class Calls:
    """A layer, and a step or a training step whose inputs have one layout."""

    def __init__(self, family="paper", seed=0):
        self.layer, self.autocast = random_layer(family, seed=seed), False
        self.pool = self.layer.new_pool(3)
        self.hidden, self.ids, _ = random_inputs(3, 1, seed=seed)
        with torch.no_grad():
            self.layer.step(-self.hidden[:, 0], self.ids[:, 0].flip(0), self.pool, SLOTS)

    @torch.no_grad()
    def step(self):
        pool = copy.deepcopy(self.pool)
        with torch.autocast("cpu", enabled=self.autocast):
            out = self.layer.step(self.hidden[:, 0], self.ids[:, 0], pool, SLOTS)
        return [out, *dataclasses.astuple(pool)[:4], self.layer.gate_mean.clone()]

    def train(self):
        """Leaves `.grad` alone, which threads would share."""
        hidden = self.hidden.detach().requires_grad_()
        with torch.autocast("cpu", enabled=self.autocast):
            out = self.layer(hidden, self.ids)
        leaves = [hidden, *(each for each in self.layer.parameters() if each.requires_grad)]
        grads = torch.autograd.grad(out, leaves, self.hidden.flip(0), materialize_grads=True)
        return [out, *(each.to_dense() for each in grads), self.layer.gate_mean.clone()]


def are_equal(first, second):
    return len(first) == len(second) and all(map(torch.equal, first, second))


def reassign(part, name):
    def change(calls):
        module = getattr(calls.layer, part)
        setattr(module, name, nn.Parameter(getattr(module, name).flip(1)))

    return change


def set_attribute(part, name, value):
    return lambda calls: setattr(calls.layer.get_submodule(part), name, value)


def hook(part, change=lambda out: 2 * out):
    return lambda calls: getattr(calls.layer, part).register_forward_hook(lambda module, inputs, out: change(out))


def to_double(calls):
    calls.layer.double()
    calls.hidden, calls.pool = calls.hidden.double(), calls.layer.new_pool(3)


def add_lora(calls):
    config = LoraConfig(r=2, target_modules=["projection"], init_lora_weights=False)
    inject_adapter_in_model(config, calls.layer)


def copied(how):
    def change(calls):
        calls.layer = how(calls.layer)
        calls.layer.gate.weight_embed.data.neg_()

    return change


def spread_pool(calls):
    """As in an engine's pages."""
    calls.pool = replace(calls.pool, values=(-calls.pool.values).repeat_interleave(2, 0)[::2])


CHANGES = {
    "a weight written": lambda calls: calls.layer.conv.weight.data.neg_(),
    "a weight's memory replaced": lambda calls: setattr(calls.layer.table.weight, "data", -calls.layer.table.weight),
    "a weight reassigned": reassign("gate", "weight_hidden"),
    "the projection's reassigned": reassign("projection", "weight"),
    "a weight of other strides": lambda calls: setattr(
        calls.layer.conv, "norm_weight", nn.Parameter(torch.randn(WIDTH, STREAMS).t())
    ),
    "a buffer reassigned": lambda calls: setattr(calls.layer.hasher, "multipliers", calls.layer.hasher.multipliers + 2),
    "a part replaced": lambda calls: setattr(calls.layer, "conv", random_layer("paper", seed=5).conv),
    "to": to_double,
    "a hook on the projection": hook("projection"),
    "a hook on the table": hook("table"),
    "a hook on the hasher": hook("hasher", lambda rows: rows // 2),
    "a patched forward": lambda calls: setattr(calls.layer.projection, "forward", lambda rows: torch.ones(3, 1, 72)),
    "LoRA": add_lora,
    "eps": set_attribute("gate", "eps", 0.5),
    "the convolution's eps": set_attribute("conv", "eps", 0.5),
    "zero_centered": set_attribute("gate", "zero_centered", True),
    "residual": set_attribute("", "residual", False),
    "track_gate": set_attribute("", "track_gate", True),
    "another alignment": lambda calls: setattr(calls, "hidden", torch.randn(145)[1:].view(calls.hidden.shape)),
    "other strides": lambda calls: setattr(calls, "hidden", torch.randn(3, 1, STREAMS, 2 * WIDTH)[..., ::2]),
    "autocast": lambda calls: setattr(calls, "autocast", True),
    "a copy": copied(copy.deepcopy),
    "a pickle": copied(lambda layer: pickle.loads(pickle.dumps(layer))),
    "another pool": lambda calls: setattr(calls, "pool", calls.layer.new_pool(4)),
    "a pool of other strides": spread_pool,
}


@pytest.mark.parametrize(
    ("change", "call"), [(name, call) for name in CHANGES for call in ("step", "train")[: 2 - ("pool" in name)]]
)
def test_a_change_between_two_calls_is_noticed(change, call):
    calls = Calls()
    run = getattr(calls, call)
    before = thrice(run)
    assert are_equal(before, without_lists(run))
    CHANGES[change](calls)
    expected = without_lists(run)
    assert not are_equal(before, expected)
    for _ in range(3):
        assert are_equal(run(), expected)


def test_a_hook_on_the_gate_or_on_every_module_is_noticed():
    calls, seen = Calls(), []
    thrice(calls.step), thrice(calls.train)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        calls.step()
    assert seen == [calls.layer.projection]
    calls.layer.gate.register_forward_hook(lambda module, *_: seen.append(module))
    with pytest.raises(RuntimeError, match="neither may be hooked"):
        calls.step()
    calls.train()
    assert seen[1:] == [calls.layer.gate]


def test_each_layer_s_own_gate_ends_a_step_without_a_convolution():
    first, second = Calls("deepseek_v41"), Calls("deepseek_v41", seed=1)
    thrice(first.step)
    second.layer.gate.register_forward_hook(lambda module, inputs, out: 2 * out)
    assert are_equal(second.step(), without_lists(second.step))


def test_grad_mode_is_noticed():
    calls = Calls()
    with torch.inference_mode():
        thrice(lambda: calls.layer(calls.hidden, calls.ids))
    assert are_equal(calls.train(), without_lists(calls.train))
    with torch.no_grad():
        assert not calls.layer(calls.hidden, calls.ids).requires_grad
    thrice(calls.step)
    with pytest.raises(RuntimeError, match="step is for inference"):
        calls.layer.step(calls.hidden[:, 0], calls.ids[:, 0], calls.pool, SLOTS)
    calls.layer.gate.freeze()
    assert are_equal(calls.train(), without_lists(calls.train))


@pytest.mark.parametrize("call", ["step", "train"])
def test_the_back_end_and_the_core_count_are_noticed(spy, use_backend, monkeypatch, call):
    run = getattr(Calls(), call)

    def launches():
        spy.launches.clear()
        run()
        return spy.launches

    thrice(run)
    set_num_cores(2)
    assert {scalars.workers for _, scalars, _ in launches() if hasattr(scalars, "workers")} == {2}
    thrice(run)
    monkeypatch.setenv("ENGRAM_BACKEND", "reference")
    assert not launches() and not thrice(launches)
    monkeypatch.setenv("ENGRAM_BACKEND", "none")
    with pytest.raises(ValueError, match="ENGRAM_BACKEND must be"):
        run()
    monkeypatch.setenv("ENGRAM_BACKEND", "tilelang")
    assert launches()
    other = use_backend(spy._backend)
    assert not launches() and other.launches


def test_the_reference_that_stood_in_during_a_capture_is_not_kept(spy, monkeypatch):
    problem = problems.make()
    monkeypatch.setenv("ENGRAM_BACKEND", "auto")
    with monkeypatch.context() as capture, pytest.warns(RuntimeWarning, match="captured"):
        capture.setattr("engram.dispatch.selection._warned", set())
        capture.setattr(spy, "is_capturing", lambda device: True)
        thrice(problem.run)
    problem.run()
    assert len(spy.launches) == 4


@pytest.mark.slow
def test_a_bound_cuda_launch_chooses_its_variant_by_each_call_s_addresses(use_backend, monkeypatch):
    def run(x):
        out = problem.gate(x, problem.kv, problem.hidden, problem.embed)
        names.append(cuda.backend.open_driver().model_last_kernel().decode())
        return out

    names, problem = [], problems.make()
    use_backend(cuda.make_backend())
    monkeypatch.setattr(op, "CALLS_BEFORE_RECORDING", 0)
    shifted = torch.cat([problem.x.new_zeros(1), problem.x.flatten()])[1:].view(problem.x.shape)
    with torch.no_grad():
        outs = [run(x) for x in (problem.x, shifted, problem.x)]
    assert len(op.bound_lists) == 1
    assert "usual" in names[0] and names[0] == names[2] and "usual" not in names[1] and "aligned" not in names[1]
    assert torch.equal(outs[0], outs[1])


def test_the_device_fixture_launches_by_address_with_shared_scratch(device, monkeypatch):
    calls = Calls()
    calls.layer, calls.hidden, calls.ids = (each.to(device) for each in (calls.layer, calls.hidden, calls.ids))
    expected, sizes, allocator = without_lists(calls.train), [], memory.allocator
    op.bound_lists.clear()
    monkeypatch.setattr(NativeKernel, "__call__", None)
    monkeypatch.setattr(memory, "allocator", lambda *like: sizes.append(like[:2]) or allocator(*like))
    assert are_equal(thrice(calls.train), expected)
    assert any(dtype is torch.uint8 and shape[0] > 1024 for shape, dtype in sizes)


def test_eight_threads_on_one_layer_get_their_own_results():
    everyone = [Calls(seed=seed) for seed in range(8)]
    for calls in everyone:
        calls.layer = everyone[0].layer
    expected = [without_lists(lambda calls=calls: calls.step() + calls.train()) for calls in everyone]

    def work(calls, results):
        return all(are_equal(calls.step() + calls.train(), results) for _ in range(10))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, everyone, expected))


def test_lists_are_bounded_and_hold_no_memory(monkeypatch):
    monkeypatch.setattr(op, "MOST_LISTS", 6)
    calls = Calls()

    @torch.no_grad()
    def step(count):
        hidden, ids = torch.zeros(count, STREAMS, WIDTH), torch.zeros(count, dtype=torch.int64)
        thrice(lambda: calls.layer.step(hidden, ids, calls.pool, SLOTS[:1], torch.tensor([0, count])))
        assert len(op.bound_lists) <= 6

    largest = peak_memory(lambda: step(120), CPU)
    assert peak_memory(lambda: list(map(step, range(100, 121))), CPU) == largest
    thrice(calls.train)
    held = [weakref.ref(each) for each in (calls.layer.gate, calls.pool.values, *calls.layer.parameters())]
    calls = None
    gc.collect()
    assert any(map(callable, op.bound_lists.values()))
    assert [each() for each in held] == [None] * len(held)


@pytest.mark.parametrize("family", ["paper", "deepseek_v41"])
def test_lists_serve_every_kind_of_step_and_check_its_values(family, monkeypatch, nan_filled):
    monkeypatch.setattr(op, "CALLS_BEFORE_RECORDING", 0)
    server = Server(random_layer(family))
    server.tour()
    server.step([0, 1])
    with pytest.raises(ValueError, match="twice"):
        server.step([1, 1])


def test_a_repeat_plans_nothing_and_reads_the_new_tensors(monkeypatch):
    first, second = (problems.make((31,), masked=True, seed=seed) for seed in (1, 2))
    results = thrice(first.run)
    monkeypatch.setattr(Plan, "needs", None)
    second.mask = ~first.mask
    second.check(second.run())
    first.check(results)


def test_a_tensor_given_twice_teaches_nothing():
    problem = problems.make((37,))
    twice = replace(problem, grad_out=problem.x)
    x, kv, hidden, _ = twice.leaves()
    thrice(lambda: twice.gate(x, kv, hidden, hidden).backward(x))
    problem.check(problem.run())


def test_a_list_repeats_its_copies_and_its_look_at_the_mask():
    for seed in 1, 2, 3:
        problem = problems.make((41,), masked=True, seed=seed)
        problem = replace(problem, x=problem.x.repeat_interleave(2, -1)[..., ::2], mask=problem.mask.roll(seed).long())
        problem.check(problem.run())
    with pytest.raises(ValueError, match="only 0 and 1"):
        replace(problem, mask=problem.mask * 2).run()


def test_a_list_refuses_a_tensor_whose_memory_was_freed():
    calls = Calls()
    thrice(calls.step)
    calls.layer.conv.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="was freed"):
        calls.step()
