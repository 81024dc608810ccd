import pytest
import torch

from tests.layer.small_layers import assert_near, gradients, random_inputs, random_layer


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


def test_an_exported_layer_takes_other_lengths():
    layer = random_layer("paper")
    tokens = {1: torch.export.Dim("tokens", min=2)}
    program = torch.export.export(layer, random_inputs()[:2], dynamic_shapes=(tokens, tokens))
    hidden, ids, _ = random_inputs(length=8)
    torch.testing.assert_close(program.module()(hidden, ids), layer(hidden, ids))
