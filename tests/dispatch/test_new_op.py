"""The guide "Adding an op" of docs/architecture.md, followed on a toy: each of some integers plus a step."""

import pytest
import torch

from engram import validation
from engram.dispatch import first_use
from engram.dispatch.op import Op
from engram.kernels import registry
from engram.kernels.backends.cpu.backend import BACKEND
from engram.kernels.backends.interface import KernelUnavailableError
from engram.kernels.contract import INT, WRITE, Grid, Operand, Spec
from engram.kernels.declaration import CpuProgram, Declaration


class ShiftSpec(Spec):
    ids = Operand(torch.int64, strides=("stride",))
    shifted = Operand(torch.int64, WRITE)
    total = step = INT

    def grid(self, s):
        return Grid(s.total, 1)


def check(ids, step):
    validation.check_exactly("ids", ids, ids.device, torch.int64, ids.shape[:1])


def plan(p, ids, step):
    shifted = p.like(ids)
    if p.needs(ids, spec := ShiftSpec()):
        p.launch(spec, ids=ids, shifted=shifted, total=len(ids), step=step)
    return shifted


def reference(spec, t, s):
    t.shifted.copy_(t.ids + s.step)


def sample(spec, draw):
    return [plan(draw, draw.strided(draw.integers(torch.int64, 100, below=2**62), axis=0), 3)]


class ShiftProgram(CpuProgram):
    def resolve(self):  # in place of a file `cpu.py`
        import tilelang.cpu.language as T

        from engram.kernels.backends.cpu.simd import share

        @T.macro
        def program(spec, a):
            first, last = share(a.total, a.worker, a.workers)
            for i in T.serial(first, last):
                a.shifted[i] = a.ids[i * a.ids_stride] + a.step

        return program


shift = Op("toy_shift(Tensor ids, SymInt step) -> Tensor", plan, check, lambda ids, step: ids + step)


def declare(monkeypatch, programs):
    monkeypatch.setitem(registry.DECLARATIONS, ShiftSpec, None)  # so that it is taken out again
    Declaration("shift", ShiftSpec, reference, sample, lambda sizes: [ShiftSpec()]).programs.update(programs)


@pytest.mark.parametrize("programs", [{}, {"cpu": ShiftProgram("")}])
def test_it_runs_on_every_route_with_or_without_a_program(spy, monkeypatch, programs):
    declare(monkeypatch, programs)
    ids = torch.arange(12)
    for given in ids, ids + 1, ids + 2, ids[::2], ids[:0]:
        assert torch.equal(shift((given,), (5,)), given + 5)
    assert len(spy.launches) == 4 * len(programs)
    assert torch.equal(torch.vmap(lambda row: shift((row,), (5,)))(ids.view(3, 4)), ids.view(3, 4) + 5)
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda x: shift((x,), (5,)), tracing_mode="symbolic")(ids)
    assert "engram.toy_shift" in graph.code and torch.equal(graph(ids[:7]), ids[:7] + 5)
    with pytest.raises(TypeError, match=r"ids must be torch\.int64"):
        shift((ids.int(),), (5,))


def test_its_first_use_is_checked_exactly(monkeypatch):
    declare(monkeypatch, {"cpu": ShiftProgram("")})
    spec, cpu = ShiftSpec(), torch.device("cpu")
    kernel = BACKEND.load(spec, cpu)
    first_use.verify(spec, kernel, cpu)
    with pytest.raises(KernelUnavailableError, match="in 1 integers"):
        first_use.verify(spec, lambda t, s: (kernel(t, s), t.shifted[7].add_(1)), cpu)
