"""The gate's forward step: on a kernel, as a custom op, and on the reference."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from engram.functional import reference, routing, settings, validation
from engram.functional.preloading import preload
from engram.functional.selection import find
from engram.kernels import launch_gate
from engram.kernels.backend import FindKernel
from engram.kernels.contracts import compute_dtype
from engram.kernels.layout import token_rank
from engram.kernels.replay import replayable

_SCHEMA = (
    "Tensor kv, Tensor? value, Tensor weight, Tensor? weight_embed, Tensor? token_mask, "
    "float eps, float clamp_value, bool residual, bool zero_centered, SymInt num_cores"
)


class Inputs(NamedTuple):
    x: Tensor
    kv: Tensor  # only the keys when `value` is given
    value: Tensor | None
    weight: Tensor  # the fused weight unless `weight_embed` is given
    weight_embed: Tensor | None
    mask: Tensor | None
    eps: float
    clamp: float
    residual: bool
    zero_centered: bool
    num_cores: int


def check(inputs: Inputs) -> tuple[tuple[int, ...], torch.dtype]:
    """Return the shape and dtype of each statistic."""
    tokens = validation.check_gate(*inputs[:6])
    validation.check_eps(inputs.eps)
    validation.check_clamp(inputs.clamp)
    settings.check_num_cores("num_cores", inputs.num_cores)
    return (*tokens, inputs.weight.shape[0]), compute_dtype(inputs.x.dtype, inputs.kv.dtype)


@replayable(tensor_count=6)
def _launch(find: FindKernel, *arguments: Any) -> tuple[Tensor, ...]:
    inputs, (save, in_place) = Inputs._make(arguments[:-2]), arguments[-2:]
    check(inputs)
    validation.check_mask_values(inputs.mask)
    out, stats = launch_gate.forward(find, *inputs, save=save, out=inputs.x if in_place else None)
    return out, *stats


def run(*inputs: Any, save: bool = True) -> tuple[Tensor, ...]:
    """Check the `Inputs`. Return the output, then `dot`, `gate`, `rstd_x` and `rstd_k`, or `None`s unless `save`."""
    return _launch(find, *inputs, save, False)


def run_in_place(*inputs: Any, save: bool) -> Tensor | None:
    """Return the gate if `save`."""
    x, kv, value = inputs[:3]
    validation.check_writable("hidden_states", x)
    # A kernel may write a stream before it has read the keys and value of the next.
    shared = _share_memory(x, kv) or (value is not None and _share_memory(x, value))
    out, _, gate, _, _ = _launch(find, *inputs, save, x.stride()[-1:] == (1,) and not shared)
    if out is x:
        torch.autograd.graph.increment_version(x)
    else:
        x.copy_(out)
    return gate


def _share_memory(first: Tensor, second: Tensor) -> bool:
    a, b = first.untyped_storage(), second.untyped_storage()
    return -a.nbytes() < a.data_ptr() - b.data_ptr() < b.nbytes()


def run_reference(inputs: Inputs) -> tuple[Tensor, ...]:
    x, kv, value, w, embed, mask = inputs[:6]
    _, real = check(inputs)
    if mask is not None and (values := routing.beneath_transforms(mask)) is not None:
        with torch._C._DisableFuncTorch():
            validation.check_mask_values(values)
    w = w.to(real) if embed is None else reference.fused_weight(w, embed, inputs.zero_centered, real)
    streams, keys, value = reference.as_streams(x, kv, value, w, token_rank(kv, value, w.shape[1]))
    stats = reference.statistics(streams, keys, w, mask, inputs.eps, inputs.clamp)
    out = reference.gate_output(streams, value, stats.gate, mask, inputs.residual)
    return out.reshape(x.shape).contiguous(), *[each.detach() for each in stats]


@torch.library.custom_op(
    "engram::gate_fwd",
    mutates_args=(),
    schema=f"(Tensor hidden_states, {_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def op(*inputs: Any) -> tuple[Tensor, ...]:
    return run(*inputs)


@op.register_fake
def _(x: Tensor, *others: Any) -> tuple[Tensor, ...]:
    shape, real = check(Inputs(x, *others))
    preload(launch_gate.forward, x, *others)
    return x.new_empty(x.shape), *(x.new_empty(shape, dtype=real) for _ in range(4))


def _check_in_place(gate: Tensor | None, x: Tensor, *others: Any) -> None:
    shape, real = check(Inputs(x, *others))
    validation.check_writable("hidden_states", x)
    if gate is not None:
        validation.check_exactly("gate", gate, x.device, real, shape)


@torch.library.custom_op(
    "engram::gate_fwd_inplace",
    mutates_args=("gate", "hidden_states"),
    schema=f"(Tensor(a!)? gate, Tensor(b!) hidden_states, {_SCHEMA}) -> ()",
)
def in_place_op(gate: Tensor | None, *inputs: Any) -> None:
    _check_in_place(gate, *inputs)
    computed = run_in_place(*inputs, save=gate is not None)
    if gate is not None and computed is not None:
        gate.copy_(computed)


@in_place_op.register_fake
def _(gate: Tensor | None, *inputs: Any) -> None:
    _check_in_place(gate, *inputs)
    preload(launch_gate.forward, *inputs)
