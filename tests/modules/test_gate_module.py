"""`EngramGate`: parameters, buffers, freezing and tracking."""

import gc
import weakref

import pytest
import torch
from accelerate import init_empty_weights
from accelerate.utils import set_module_tensor_to_device
from torch import nn
from torch.utils.checkpoint import checkpoint

from engram import EngramGate
from engram.functional import engram_gate, engram_gate_fwd
from tests import oracle, problems
from tests.oracle import assert_close, assert_same_bits


def tensors(gate):
    return dict(gate.named_parameters()) | dict(gate.named_buffers())


@pytest.mark.parametrize("zero_centered", [False, True])
def test_values_and_gradients(spy, zero_centered):
    problem = problems.make(masked=True, zero_centered=zero_centered)
    problem.check(problem.run_module(problem.module()))
    assert len(spy.launches) == 4


@pytest.mark.parametrize("zero_centered", [False, True])
def test_a_gate_from_meta_equals_one_built_directly(nan_filled, zero_centered):
    direct = EngramGate(40, 2, zero_centered=zero_centered)
    assert list(direct.state_dict()) == ["weight_hidden", "weight_embed"]
    assert direct.weight_hidden.eq(0 if zero_centered else 1).all()
    with torch.device("meta"):
        late = EngramGate(40, 2, zero_centered=zero_centered)
        assert late(torch.empty(3, 80), torch.empty(3, 120)).shape == (3, 80)
    late.to_empty(device="cpu").reset_parameters()
    torch.testing.assert_close(tensors(late), tensors(direct), rtol=0, atol=0)


@pytest.mark.parametrize("include_buffers", [False, True])
def test_a_gate_whose_weights_alone_are_loaded_tracks_its_mean(include_buffers):
    problem = problems.make()
    with init_empty_weights(include_buffers):
        gate = EngramGate(40, 2, track_gate=True)
    assert gate(problem.x.to("meta"), problem.kv.to("meta")).is_meta
    assert [buffer.is_meta for buffer in gate.buffers()] == [include_buffers] * 2
    for name, weight in problem.module().state_dict().items():
        set_module_tensor_to_device(gate, name, "cpu", weight)
    out, values = gate(problem.x, problem.kv, return_gate=True)
    assert_close(out, problem.expected()[0])
    assert_close(gate.gate_mean, values.double().mean(0))


@pytest.mark.parametrize("name", ["eps", "clamp_value"])
@pytest.mark.parametrize("value", [1e-50, 1e39])
def test_a_number_beyond_fp32_is_refused(name, value):
    problem, numbers = problems.make(), {"eps": 0.0, "clamp_value": 1e-6, name: value}
    for call in (
        lambda: EngramGate(40, 2, **numbers),
        lambda: engram_gate(*problem.leaves(), **numbers),
        lambda: engram_gate_fwd(problem.x, problem.kv, problem.hidden, **numbers),
    ):
        with pytest.raises(ValueError, match=f"^{name} must.*fp32"):
            call()


def test_buffers_stay_fp32_and_unrounded():
    problem = problems.make()
    gate = problem.module(track_gate=True)
    gate(problem.x, problem.kv)
    mean = gate.gate_mean.clone()
    gate.to(torch.bfloat16)
    assert [each.dtype for each in tensors(gate).values()] == [torch.bfloat16] * 2 + [torch.float32] * 2
    assert_same_bits(gate.gate_mean, mean)


def test_one_stream_reads_the_token_shape_from_kv():
    gate, x = EngramGate(40, 1), torch.randn(3, 1, 40)
    assert gate(x, torch.randn(3, 1, 80), return_gate=True)[1].shape == (3, 1, 1)
    assert gate(x, torch.randn(3, 2, 40), return_gate=True)[1].shape == (3, 1)
    assert gate(x, (x, x[:, 0]), return_gate=True)[1].shape == (3, 1)


def test_the_returned_gate_and_an_attention_mask():
    problem = problems.make(masked=True)
    out, gate = problem.module()(problem.x, problem.kv, problem.mask.long(), return_gate=True)
    x, kv, hidden, embed = map(oracle.exact, problem.leaves())
    expected = oracle.gate(x, kv[:, :-1], kv[:, -1], hidden, embed, problem.mask)
    assert_close(out, expected[0])
    assert_close(gate, expected[1])
    assert (out.requires_grad, gate.requires_grad, gate.dtype) == (True, False, torch.float32)


def test_freezing():
    problem = problems.make()
    gate = problem.module()
    trained = problem.run_module(gate)
    gate.weight_embed.requires_grad_(False)
    gate.freeze()
    assert [(each.requires_grad, each.grad) for each in gate.parameters()] == [(False, None)] * 2
    for actual, expected in zip(problem.run_module(gate)[:3], trained, strict=False):
        assert_same_bits(actual, expected)
    assert_close(gate.weight_fused, problem.hidden.double() * problem.embed.double())
    assert [each.requires_grad for each in gate.unfreeze().parameters()] == [True, False]


NO_CHANGES = {
    "to": lambda gate: gate.to("cpu"),
    "float": EngramGate.float,
    "freeze": EngramGate.freeze,
    "load nothing": lambda gate: gate.load_state_dict({}, strict=False),
}


@pytest.mark.parametrize("change", NO_CHANGES)
def test_a_frozen_gate_that_nothing_changed_still_runs_backward(change):
    problem = problems.make()
    gate, x = problem.module().freeze(), problem.x.clone().requires_grad_()
    out = gate(x, problem.kv)
    NO_CHANGES[change](gate)
    out.backward(problem.grad_out)
    assert_same_bits(x.grad, problem.run_module(gate)[1])


def test_backward_notices_that_a_frozen_gate_was_given_new_weights():
    problem = problems.make()
    gate = EngramGate(40, 2).freeze()
    out = gate(problem.x.requires_grad_(), problem.kv)
    gate.load_state_dict(problem.module().state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_loading_refreshes_a_frozen_gate_in_place():
    problem = problems.make()
    gate = EngramGate(40, 2).freeze()
    address = gate.weight_fused.data_ptr()
    nn.Sequential(gate).load_state_dict(nn.Sequential(problem.module()).state_dict())
    assert gate.weight_fused.data_ptr() == address
    assert_close(gate.weight_fused, problem.hidden.double() * problem.embed.double())
    assert_close(gate(problem.x, problem.kv), problem.expected()[0])


WRITES = {
    "in place": lambda gate, name, new: getattr(gate, name).copy_(new),
    "through data": lambda gate, name, new: getattr(gate, name).data.copy_(new),
    "through numpy": lambda gate, name, new: getattr(gate, name).numpy().__setitem__(..., new.numpy()),
    "replaced": lambda gate, name, new: setattr(gate, name, nn.Parameter(new, requires_grad=False)),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_frozen_gate_serves_todays_weights(write, compiled):
    problem, gate = problems.make(), EngramGate(40, 2).freeze()
    call = torch.compile(gate, backend="aot_eager", fullgraph=True) if compiled else gate
    call(problem.x, problem.kv)
    WRITES[write](gate, "weight_hidden", problem.hidden)
    WRITES[write](gate, "weight_embed", problem.embed)
    assert_close(call(problem.x, problem.kv), problem.expected()[0])


def test_a_frozen_gate_trains_once_its_weights_ask_for_gradients():
    problem = problems.make()
    problem.check(problem.run_module(problem.module().freeze().requires_grad_()))


def test_gate_mean_is_over_unmasked_tokens():
    problem = problems.make(masked=True)
    gate = problem.module(track_gate=True)
    _, values = gate(problem.x, problem.kv, problem.mask, return_gate=True)
    assert_close(gate.gate_mean, values[problem.mask].double().mean(0))
    for tokens, mask in (11, problem.mask & False), (0, None):
        gate(problem.x[:tokens], problem.kv[:tokens], mask)
        assert not gate.gate_mean.any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_gate_mean_is_not_written_by_recomputation_or_torch_func(reentrant):
    first, last = problems.make(seed=1), problems.make(seed=2)
    gate = first.module(track_gate=True)
    out = checkpoint(lambda x: gate(x, first.kv).sin(), first.x.requires_grad_(), use_reentrant=reentrant)
    expected = gate(last.x, last.kv, return_gate=True)[1].mean(0)
    out.sum().backward()
    torch.func.grad(lambda x: gate(x, first.kv).sum())(first.x)
    assert_close(gate.gate_mean, expected)


def test_in_place_bumps_the_version_and_copes_with_keys_that_share_the_memory():
    problem = problems.make()
    gate, x = problem.module().freeze(), problem.x.clone()
    loss = (x * torch.ones((), requires_grad=True)).sum()
    gate(x, problem.kv, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    kv = problem.kv.clone()
    expected = gate(kv[:, 1:], kv)
    assert_same_bits(gate(kv[:, 1:], kv, inplace=True), expected)


def test_backward_keeps_the_inputs_and_four_numbers_and_writes_to_none():
    problem = problems.make()
    gate, saved, before = problem.module(), [], [each.clone() for each in (problem.x, problem.kv, problem.grad_out)]
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        with torch.no_grad():
            gate(problem.x, problem.kv)
        assert not saved
        problem.run_module(gate)
    inputs = [each.data_ptr() for each in (problem.x, problem.kv, *gate.parameters())]
    assert [each.shape for each in saved if each.data_ptr() not in inputs] == [(11, 2)] * 4
    torch.testing.assert_close([problem.x, problem.kv, problem.grad_out], before, rtol=0, atol=0)


def test_nothing_is_kept_from_step_to_step():
    gate, alive = EngramGate(40, 2, track_gate=True), weakref.WeakSet()
    gc.collect()
    gc.disable()  # a reference cycle would hold activations until the collector came round
    try:
        for step in range(2000):
            tokens = 1 + step % 50
            x, kv = torch.randn(tokens, 80, requires_grad=True), torch.randn(tokens, 120)
            with torch.set_grad_enabled(step % 2 == 0):
                out = gate(x, kv)
            if out.requires_grad:
                out.sum().backward()
            alive.update(each.untyped_storage() for each in (x, kv, out))
            if step == 999:
                objects = len(gc.get_objects())
        assert len(alive) == 3
        assert len(gc.get_objects()) < objects + 100
    finally:
        gc.enable()


def test_training_after_a_first_call_in_inference_mode(spy):
    problem = problems.make((17,))
    gate = problem.module(track_gate=True)
    with torch.inference_mode():
        gate(problem.x, problem.kv)
        gate.freeze()(problem.x, problem.kv)
    problem.check(problem.run_module(gate.unfreeze()))


def test_a_gate_frozen_in_inference_mode_follows_its_weights():
    problem = problems.make()
    with torch.inference_mode():
        gate = EngramGate(40, 2).freeze()
        gate.weight_hidden.copy_(problem.hidden)
        gate.weight_embed.copy_(problem.embed)
        out = gate(problem.x, problem.kv)
    assert_close(out, problem.expected()[0])
    assert_same_bits(gate.to("cpu")(problem.x, problem.kv), out)


def test_an_exported_frozen_gate_follows_loaded_weights():
    problem = problems.make()
    exported = torch.export.export(EngramGate(40, 2).freeze(), (problem.x, problem.kv)).module()
    exported.load_state_dict(problem.module().state_dict())
    assert_close(exported(problem.x, problem.kv), problem.expected()[0])


def test_in_place_sees_an_overlap_between_separate_storages():
    problem = problems.make((1,))
    gate, array = problem.module().freeze(), problem.kv.numpy()
    x, kv = torch.from_numpy(array[:, 1:]), torch.from_numpy(array)
    expected = gate(x, kv)
    assert_same_bits(gate(x, kv, inplace=True), expected)
