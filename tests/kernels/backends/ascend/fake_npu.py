"""Takes fake `npu` tensors through every op and its autograd. Prints the ops that were called."""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from engram import EngramGate, set_num_cores
from engram.functional import engram_fused_weight, engram_gate_bwd, engram_gate_fwd, engram_grad_w_reduce
from engram.functional.mixer import Inputs, Options, mixer

TOKENS, STREAMS, WIDTH, CORES = 70_000, 4, 5120, 56


class PrintOps(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "engram":
            print(func.name())
        return func(*args, **kwargs or {})


def fake(*shape, dtype=torch.bfloat16, requires_grad=False):
    return torch.empty(shape, dtype=dtype, device="npu:0", requires_grad=requires_grad)


def assert_alike(actual, expected):
    assert (actual.shape, actual.dtype, actual.device) == (expected.shape, expected.dtype, expected.device)


def assert_differentiable(out, like, leaves):
    assert_alike(out, like)
    out.backward(torch.empty_like(out))
    for leaf in leaves:
        assert_alike(leaf.grad, leaf)


def module():
    gate = EngramGate(WIDTH, STREAMS, track_gate=True, device="npu:0")
    x = fake(TOKENS, STREAMS, WIDTH, dtype=torch.float32, requires_grad=True)
    kv, mask = fake(TOKENS, STREAMS + 1, WIDTH, requires_grad=True), fake(TOKENS, dtype=torch.bool)
    assert_differentiable(gate(x, kv, mask), x, [x, kv, *gate.parameters()])
    with torch.no_grad():
        assert_alike(gate.freeze()(x, kv), x)
        # The module keeps tensor subclasses away from this op, but a compiled graph calls it.
        options = 1e-20, 1e-6, True, False, CORES
        torch.ops.engram.gate_fwd_inplace(None, x, kv, None, gate.weight_fused, None, mask, *options)


def explicit_steps():
    x, kv, weight = fake(TOKENS, STREAMS, WIDTH), fake(TOKENS, STREAMS + 1, WIDTH), fake(STREAMS, WIDTH)
    fused = engram_fused_weight(weight, weight)
    out, *stats = engram_gate_fwd(x, kv, fused, 1e-20, 1e-6)
    grad_x, grad_kv, partial = engram_gate_bwd(out, x, kv, fused, *stats, 1e-6)
    engram_grad_w_reduce(partial, weight, weight, torch.empty_like(fused), torch.empty_like(fused))
    for statistic in stats:
        assert_alike(statistic, fake(TOKENS, STREAMS, dtype=torch.float32))
    assert_alike(grad_x, x)
    assert_alike(grad_kv, kv)
    assert_alike(partial, fake(CORES, STREAMS, WIDTH, dtype=torch.float32))


def mixer_with_history():
    rows = (2, 64, STREAMS, WIDTH), (2, 64, STREAMS * WIDTH), (2, 64, WIDTH)
    shapes = *rows, *[(STREAMS, WIDTH)] * 3, (STREAMS * WIDTH, 1, 4), (2, 9, WIDTH)
    leaves = [fake(*shape, requires_grad=True) for shape in shapes]
    leaves.append(fake(2, 9, STREAMS, dtype=torch.float32, requires_grad=True))
    inputs = Inputs(*leaves, fake(2, 64, dtype=torch.bool), fake(2, 73, dtype=torch.int32))
    out, gate, scale = mixer(inputs, Options(1e-20, 1e-6, 1e-5, 3, True, False, CORES))
    for scalars in gate, scale:
        assert_alike(scalars, fake(2, 64, STREAMS, dtype=torch.float32))
    assert_differentiable(out, leaves[0], leaves)


if __name__ == "__main__":
    _setup_privateuseone_for_python_backend("npu")
    set_num_cores(CORES)
    # Autograd's thread for this stand-in device would abort the process at exit.
    with FakeTensorMode(), PrintOps(), torch.autograd.set_multithreading_enabled(False):
        module()
        explicit_steps()
        mixer_with_history()
