"""The guide "Adding an op" of docs/architecture.md, followed in the folder `toy`, and the mistakes that it may meet."""

import pytest
import torch

from engram.dispatch import first_use
from engram.dispatch.op import Op, Planned
from engram.kernels.backends.cpu.backend import BACKEND
from engram.kernels.backends.interface import KernelUnavailableError
from engram.kernels.contract import WRITE, Operand, Spec
from engram.kernels.declaration import DECLARATIONS, Declaration
from tests.dispatch.toy import PARABOLA, ParabolaSpec
from tests.dispatch.toy.functional import backward, op, parabola, save
from tests.dispatch.toy.plan import check, plan
from tests.oracle import assert_close

del DECLARATIONS[ParabolaSpec]  # other tests go through all of them

CPU, X = torch.device("cpu"), torch.linspace(-2, 3, 12)


@pytest.fixture(autouse=True)
def _declared(monkeypatch):
    monkeypatch.setitem(DECLARATIONS, ParabolaSpec, PARABOLA)


@pytest.mark.parametrize("has_program", [False, True])
def test_it_runs_at_once_and_from_a_list_with_or_without_a_program(spy, monkeypatch, has_program):
    if not has_program:
        monkeypatch.delitem(PARABOLA.programs, "cpu")
    for x in X, X + 1, X + 2, X[::2], X[:0]:
        assert_close(parabola(x, 5.0), 5 * x.double() ** 2)
    assert len(spy.launches) == 4 * has_program
    with pytest.raises(TypeError, match=r"x must be torch\.float32"):
        parabola(X.double(), 5.0)


@pytest.mark.parametrize("route", ["eager", "compiled", "torch.func"])
def test_it_has_a_gradient_on_every_route(spy, route):
    def loss(x):
        return (parabola(x, 5.0) * X).sum()

    x = X.flip(0).requires_grad_()
    if route == "torch.func":
        grad = torch.func.grad(loss)(x)
    else:
        run = loss if route == "eager" else torch.compile(loss, fullgraph=True, backend="aot_eager")
        (grad,) = torch.autograd.grad(run(x), x)
    assert_close(grad, 10 * x.detach().double() * X.double())
    assert len(spy.launches) == (route != "torch.func")


def test_it_passes_opcheck():
    torch.library.opcheck(op.custom, (X.clone().requires_grad_(), 5.0))


def test_its_first_use_is_checked():
    kernel = BACKEND.load(ParabolaSpec(), CPU)
    first_use.verify(ParabolaSpec(), kernel, CPU)
    with pytest.raises(KernelUnavailableError, match=r"ParabolaSpec.* differs from the reference"):
        first_use.verify(ParabolaSpec(), lambda t, s: (kernel(t, s), t.y[7].add_(1)), CPU)


def test_integers_are_checked_exactly(monkeypatch):
    class FillSpec(Spec):
        ids = Operand(torch.int64, WRITE)

    def sample(spec, draw):
        draw.launch(spec, ids=(ids := draw.empty((9,), torch.int64)))
        return [ids]

    monkeypatch.setitem(DECLARATIONS, FillSpec, None)  # so that it is taken out again
    Declaration("fill", FillSpec, lambda spec, t, s: t.ids.fill_(2**62), sample, lambda sizes: [])
    with pytest.raises(KernelUnavailableError, match="in 1 integers"):
        first_use.verify(FillSpec(), lambda t, s: t.ids.fill_(2**62)[7].add_(1), CPU)


STRAYS = {
    "`add_`": lambda p, x: plan(p, x, 1.0).add_(100),
    "`view`": lambda p, x: plan(p, x.view(-1), 1.0),
    "`__getitem__`": lambda p, x: plan(p, x, float(x[0])),
    "`data_ptr`": lambda p, x: plan(p, x, float(x.data_ptr() % 2)),
    "`requires_grad`": lambda p, x: plan(p, x, float(x.requires_grad)),
    "`cat`": lambda p, x: plan(p, torch.cat([x, x]), 1.0),
    "`ones`": lambda p, x: plan(p, torch.ones(3), 1.0),
    "only its arguments": lambda p, x: plan(p, X, 1.0),
}


@pytest.mark.parametrize("name", STRAYS)
def test_a_plan_that_bypasses_p_is_refused_by_name_and_never_replayed(name):
    stray = Planned(STRAYS[name])
    stray.run((X.clone(),))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=name):
            stray.run((X.clone(),))


def test_the_same_work_through_p_is_replayed():
    def through_p(p, x):
        y = plan(p, p.convert(torch.flip, x, (0,)), 1.0)
        p.call(torch.Tensor.add_, y, 100)
        return y

    planned = Planned(through_p)
    for x in X, X + 1, X + 2:
        assert_close(planned.run((x,)), x.flip(0).double() ** 2 + 100)


def test_a_gradient_needs_the_tensors_first():
    with pytest.raises(ValueError, match="must list single tensors first"):
        Op("toy_backwards(float factor, Tensor x) -> Tensor", plan, check).differentiable(save, backward)
