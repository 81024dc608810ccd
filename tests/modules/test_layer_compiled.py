import contextlib
from functools import partial

import pytest
import torch

from engram import Engram
from tests.modules.small_layers import assert_near, gradients, random_inputs, random_layer, small_config

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("family", "sparse", "backend"), [("qwen", False, "inductor"), ("deepseek_v41", True, "aot_eager")]
)
def test_one_full_graph_trains_on_every_length_and_checks_ids(family, sparse, backend):
    layer = random_layer(family, sparse=sparse)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)

    def compare(batch, length):
        hidden, ids, options = random_inputs(batch, length, masked=True, packed=True)
        actual = gradients(lambda x: compiled(x, ids, **options), hidden, layer.named_parameters())
        assert layer.table.weight.grad.is_sparse == sparse
        assert_near(actual, gradients(lambda x: layer(x, ids, **options), hidden, layer.named_parameters()), 1e-5)
        return hidden, ids, options

    compare(3, 21)
    with torch.compiler.set_stance("fail_on_recompile"):
        hidden, ids, options = compare(5, 34)
        with pytest.raises(ValueError, match="outside the vocabulary"):
            compiled(hidden.requires_grad_(), ids - 100, **options)


@torch.no_grad()
def test_one_full_graph_decodes_every_token():
    layer = random_layer("paper")
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    hidden, ids, _ = random_inputs()
    state = layer.new_state(3)
    outputs = [compiled(hidden[:, :1], ids[:, :1], state=state)]
    with torch.compiler.set_stance("fail_on_recompile"):
        outputs += [compiled(hidden[:, t : t + 1], ids[:, t : t + 1], state=state) for t in range(1, 21)]
    torch.testing.assert_close(torch.cat(outputs, dim=1), layer(hidden, ids))


class Block(torch.nn.Module):
    def __init__(self, memory):
        super().__init__()
        self.memory = memory

    def forward(self, hidden, ids, state=None):
        return self.memory(hidden, ids, state=state)


def five_layers():
    """Each with the stance to compile it in: two layers show Dynamo all that differs."""
    torch.manual_seed(0)
    config = small_config("paper", layer_ids=(2, 3, 5, 8, 9))
    stances = ["default"] * 2 + ["fail_on_recompile"] * 3
    return [(Engram(config, layer_id), stance) for layer_id, stance in zip(config.layer_ids, stances, strict=True)]


@pytest.mark.parametrize("wrap", [lambda layer: layer, Block])
@torch.no_grad()
def test_layers_share_their_graphs_for_prefill_and_decoding(wrap):
    hidden, ids, _ = random_inputs()
    for layer, stance in five_layers():
        compiled, state = torch.compile(wrap(layer), fullgraph=True, backend="eager"), layer.new_state(3)
        with torch.compiler.set_stance(stance):
            outputs = [compiled(hidden[:, part], ids[:, part], state=state) for part in (slice(20), slice(20, 21))]
        torch.testing.assert_close(torch.cat(outputs, dim=1), layer(hidden, ids))
    assert torch._dynamo.config.force_parameter_static_shapes


def test_layers_that_share_a_graph_get_their_own_gradients():
    hidden, ids, _ = random_inputs()
    for layer, stance in five_layers():
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        with torch.compiler.set_stance(stance):
            actual = gradients(partial(compiled, input_ids=ids), hidden, layer.table.named_parameters())
        assert_near(actual, gradients(partial(layer, input_ids=ids), hidden, layer.table.named_parameters()), 1e-5)


def test_a_state_keeps_only_what_is_made_outside_cuda_graphs(monkeypatch):
    """As under `mode="reduce-overhead"`, a call overwrites the last one's outputs, but for ops that opt out."""
    replayed = []

    def overwriting(graph, _):
        def run(*inputs):
            for tensor in replayed:
                tensor.data.fill_(-7)
            outputs = graph(*inputs)
            for node, output in zip(graph.graph.output_node().args[0], outputs, strict=True):
                if torch.Tag.cudagraph_unsafe not in getattr(node.target, "tags", ()):
                    replayed.append(output)
            return outputs

        return run

    layer = random_layer("paper")
    compiled = torch.compile(layer, fullgraph=True, backend=overwriting)
    hidden, ids, options = random_inputs(length=3, packed=True)
    state, seq_idx = layer.new_state(3), options["seq_idx"]
    with torch.no_grad():
        steps = [compiled(hidden[:, [t]], ids[:, [t]], seq_idx=seq_idx[:, [t]], state=state).clone() for t in range(3)]
        torch.testing.assert_close(torch.cat(steps, dim=1), layer(hidden, ids, **options))

        monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)
        with pytest.raises(RuntimeError, match="outside the captured graph"):
            compiled(hidden[:, [0]], ids[:, [0]], seq_idx=seq_idx[:, [0]], state=state)


def test_gradients_flow_through_the_state_of_a_compiled_layer():
    layer = random_layer("paper")
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    hidden, ids, _ = random_inputs(length=8)

    def in_halves(x):
        state = layer.new_state(3)
        return torch.cat([compiled(x[:, half], ids[:, half], state=state) for half in (slice(4), slice(4, 8))], dim=1)

    whole = gradients(lambda x: layer(x, ids), hidden, layer.named_parameters())
    assert_near(gradients(in_halves, hidden, layer.named_parameters()), whole, 1e-5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@torch.no_grad()
def test_two_states_decode_in_cuda_graph_trees_and_refuse_a_capture_by_hand():
    layer = random_layer("paper", device="cuda")
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    streams = [([each.cuda() for each in random_inputs(seed=seed)[:2]], layer.new_state(3)) for seed in (1, 2)]
    for t in range(8):
        for (hidden, ids), state in streams:
            step = compiled(hidden[:, [t]], ids[:, [t]], state=state).clone()
            torch.testing.assert_close(step, layer(hidden, ids)[:, [t]], rtol=1e-4, atol=1e-4)
    with pytest.raises(RuntimeError, match="outside the captured graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        layer(hidden, ids, state=state)


def test_an_exported_layer_takes_other_lengths():
    layer = random_layer("paper")
    tokens = {1: torch.export.Dim("tokens", min=2)}
    program = torch.export.export(layer, random_inputs()[:2], dynamic_shapes=(tokens, tokens))
    hidden, ids, _ = random_inputs(length=8)
    torch.testing.assert_close(program.module()(hidden, ids), layer(hidden, ids))


class _Failing(torch.nn.Module):
    def __init__(self, fail):
        super().__init__()
        self.fail = fail

    def forward(self, weight):
        if torch.compiler.is_compiling():
            self.fail()
        return weight


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("fail", [lambda: 1 / 0, lambda: torch._dynamo.graph_break()], ids=["error", "graph break"])
def test_a_trace_that_ends_early_leaves_dynamos_settings_as_they_were(fail, fullgraph):
    layer, (hidden, ids, _) = random_layer("paper"), random_inputs()
    torch.nn.utils.parametrize.register_parametrization(layer.table, "weight", _Failing(fail))
    before = torch._dynamo.config.get_config_copy()
    with contextlib.suppress(ZeroDivisionError, torch._dynamo.exc.TorchDynamoException):
        torch.compile(layer, backend="eager", fullgraph=fullgraph)(hidden, ids)
    assert torch._dynamo.config.get_config_copy() == before
