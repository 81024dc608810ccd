"""A frequent row's gradient is summed in fp32 on every route. In bf16 it would stop growing at 256."""

import io

import pytest
import torch

from engram.functional.embedding import lookup
from engram.modules.table import Table
from engram.offload import to_host
from tests.modules.small_layers import empty_layer, random_inputs, random_layer

_generator = torch.Generator().manual_seed(0)
# Row 2 is frequent and row 0 unused. Sixteenths add up exactly in fp32, in any order.
ROWS = torch.randint(1, 40, (2, 3000), generator=_generator).where(torch.arange(3000) % 4 == 0, 2)
GRAD = torch.randint(1, 16, (2, 3000, 8), generator=_generator) / 16


def gradient(table, run=None, **options):
    out = (table if run is None else run)(ROWS)
    assert torch.equal(out, table.weight[ROWS])
    return torch.autograd.grad(out, table.weight, GRAD.to(out.dtype), **options)[0]


def through_torch_func(table):
    _, pull_back = torch.func.vjp(lambda weight: lookup(weight, ROWS, table.sparse), table.weight)
    return pull_back(GRAD.to(table.weight.dtype))[0]


def compiled(table, backend="aot_eager"):
    torch.compiler.reset()
    return gradient(table, torch.compile(table, backend=backend, fullgraph=True, dynamic=True))


def exported(table):
    file, tokens = io.BytesIO(), {1: torch.export.Dim("tokens")}
    with torch.no_grad():
        torch.export.save(torch.export.export(table, (ROWS[:, :5].clone(),), dynamic_shapes=(tokens,)), file)
    return gradient(torch.export.load(file).module())


ROUTES = {
    "eager": gradient,
    "create_graph": lambda table: gradient(table, create_graph=True),
    "torch.func": through_torch_func,
    "compiled": compiled,
    "exported": exported,
}


def check_rounded_once(route, table):
    grad = route(table)
    assert (grad.is_sparse, grad.dtype) == (table.sparse, table.weight.dtype)
    expected = torch.zeros(grad.shape, dtype=torch.float64).index_add_(0, ROWS.flatten(), GRAD.flatten(0, 1).double())
    if grad.is_sparse:
        grad = grad.coalesce()
        assert torch.equal(grad.indices()[0], ROWS.unique())  # an optimizer would move any other row too
    # As near as the dtype can be. PyTorch's sum by row breaks a tie away from zero on some CPUs.
    assert torch.equal((grad.to_dense() - expected).abs(), (expected.to(grad.dtype) - expected).abs())


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "route", [pytest.param(name, marks=[pytest.mark.slow] * (name in ("compiled", "exported"))) for name in ROUTES]
)
def test_a_frequent_row(route, dtype, sparse):
    check_rounded_once(ROUTES[route], Table(41, 8, sparse=sparse, dtype=dtype))


@pytest.mark.slow
def test_a_frequent_row_under_inductor():
    check_rounded_once(lambda table: compiled(table, "inductor"), Table(41, 8, sparse=True, dtype=torch.bfloat16))


@pytest.mark.parametrize("sparse", [False, True])
def test_a_frequent_row_of_a_host_table(sparse):
    check_rounded_once(gradient, to_host(empty_layer("paper", sparse=sparse, dtype=torch.bfloat16)).table)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_an_exported_bf16_layer_never_widens_its_table_and_sorts_only_to_train_it(frozen):
    layer, tokens = random_layer("deepseek_v41", dtype=torch.bfloat16), {1: torch.export.Dim("tokens", min=2)}
    layer.table.requires_grad_(not frozen)
    program = torch.export.export(layer, random_inputs(dtype=torch.bfloat16)[:2], dynamic_shapes=(tokens, tokens))
    (table,) = (node for node in program.graph.nodes if node.name == "p_table_weight")
    assert [user.target for user in table.users] == [torch.ops.aten.embedding.default]
    assert any("sort" in str(node.target) for node in program.graph.nodes) != frozen
    hidden, ids, _ = random_inputs(length=8, dtype=torch.bfloat16)
    assert torch.equal(program.module()(hidden, ids), layer(hidden, ids))


@pytest.mark.parametrize("rows", [torch.tensor(1), torch.ones(2, 0, dtype=torch.long)], ids=["no axes", "no rows"])
@pytest.mark.parametrize("sparse", [False, True])
def test_the_smallest_lookups(rows, sparse):
    def total(weight):
        return lookup(weight, rows, sparse).sum()

    weight = torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True)
    for grad in torch.autograd.grad(total(weight), weight)[0], torch.func.grad(total)(weight):
        assert grad.to_dense().tolist() == [[0] * 3, [rows.numel()] * 3]


def test_batched_lookups_and_batched_gradients():
    weight = torch.ones(41, 8, dtype=torch.bfloat16, requires_grad=True)
    counts = torch.stack([rows.bincount(minlength=41) for rows in ROWS])
    per_sample = torch.vmap(torch.func.grad(lambda *args: lookup(*args, False).sum()), (None, 0))(weight, ROWS)
    assert torch.equal(per_sample[..., 0], counts.bfloat16())
    each_sequence = torch.eye(2).bfloat16()[..., None, None].expand(2, *GRAD.shape)
    (batched,) = torch.autograd.grad(lookup(weight, ROWS, False), weight, each_sequence, is_grads_batched=True)
    assert torch.equal(batched, per_sample)


@pytest.mark.parametrize(("name", "value"), [("padding_idx", 0), ("max_norm", 1.0), ("scale_grad_by_freq", True)])
def test_a_table_ignores_no_option_of_nn_embedding(name, value):
    with pytest.raises(ValueError, match=f"doesn't support {name}"):
        setattr(empty_layer("paper").table, name, value)
