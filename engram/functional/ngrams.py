"""From token ids to table rows and their values in one launch, for eager calls and as a custom op."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from engram import validation
from engram.dispatch import routing
from engram.dispatch.preloading import preload
from engram.dispatch.routing import Route
from engram.dispatch.selection import find
from engram.functional import assertions
from engram.functional.hash import ROUNDED, check_multipliers, checked_tokens
from engram.functional.lookup import ReadFrom, gradient_of_saved_rows, save_rows
from engram.kernels import plans
from engram.kernels.lookup import contract, launch
from engram.kernels.lookup.formats import format_of
from engram.kernels.lookup.launch import Found, Inputs, Options

__all__ = ["Found", "Inputs", "Options", "check_tokens", "look_up"]


def look_up(route: Route, inputs: Inputs, options: Options, sparse: bool) -> Found:
    """On the routes `EAGER` and `OP`. `sparse` is the layout of the table's gradient."""
    if route is Route.OP:
        _check(inputs, options)
        outputs = _op(*inputs, *options, sparse)
        return Found._make(
            [None if each is None else outputs[i] for i, each in enumerate(launch.results(inputs, options))]
        )
    found = _run(inputs, options)
    if not routing.needs_grad(inputs.table):
        return found
    values = ReadFrom.apply(inputs.table, (*found[:2], inputs.mask), sparse)
    return Found(found.rows, values, found.joined, found.segment)


def _run(inputs: Inputs, options: Options) -> Found:
    # An NPU has no assert for the reference to fail, so it gets the answer as a tensor, like the CPU.
    is_cpu = inputs.ids.is_cpu
    asserts = not is_cpu and inputs.ids.device.type not in assertions.DEVICE_TYPES_WITHOUT_ASSERT
    found, sound = _plan(inputs, options, asserts).run(find, inputs)
    if sound is not None:
        if not is_cpu:
            assertions.assert_on_device(sound, contract.PROBLEM)
        elif False in ctypes.string_at(sound.data_ptr(), sound.nbytes):  # far cheaper than `sound.all()`
            _explain(inputs, options)
    return found


def _explain(inputs: Inputs, options: Options) -> None:
    checked_tokens(inputs.ids, inputs.mask, options.vocab_size)
    check_multipliers(inputs.multipliers)
    within = "" if inputs.table is None else f"the {len(inputs.table)} "
    raise ValueError(
        f"hasher.primes and hasher.offsets must give each head some of {within}rows of the table, but got "
        f"{inputs.primes.tolist()} and {inputs.offsets.tolist()}"
    )


@plans.cached
def _plan(inputs: Inputs, options: Options, asserts: bool) -> launch.LookupPlan:
    _check(inputs, options)
    return launch.LookupPlan(inputs, options, asserts)


def check_tokens(ids: Any, mask: Any, seq_idx: Any, device: torch.device) -> None:
    _check_integers("input_ids", ids, device)
    if ids.ndim != 2:
        raise ValueError(f"input_ids must have the shape [batch, tokens], but got {list(ids.shape)}")
    if mask is not None:
        validation.check_tensor("token_mask", mask, device)
        validation.check_shape("token_mask", mask, ids.shape)
    if seq_idx is not None:
        _check_integers("seq_idx", seq_idx, device)
        validation.check_shape("seq_idx", seq_idx, ids.shape)


def _check_integers(name: str, tensor: Tensor, device: torch.device) -> None:
    validation.check_tensor(name, tensor, device)
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool:
        raise TypeError(f"{name} must hold integers, but got {tensor.dtype}")


def _check(inputs: Inputs, options: Options) -> None:
    device = inputs.primes.device
    check_tokens(inputs.ids, inputs.mask, inputs.seq_idx, device)
    if inputs.multipliers.dtype is not torch.int64:
        raise ValueError(ROUNDED)
    batch, order, heads = inputs.ids.shape[0], inputs.multipliers.numel(), inputs.primes.numel()
    if order < 2 or heads == 0 or heads % (order - 1) != 0:
        raise ValueError(f"hasher.primes must have as many heads for each order from 2 to {order}, but has {heads}")
    validation.check_count("pad_token_id", options.pad_id, options.vocab_size - 1, least=0)
    for name, tensor, shape in (
        ("state.tokens", inputs.history, (batch, order - 1)),
        ("state.seq_idx", inputs.previous, (batch, 1)),
        ("hasher.multipliers", inputs.multipliers, (order,)),
        ("hasher.primes", inputs.primes, (heads,)),
        ("hasher.offsets", inputs.offsets, (heads,)),
        ("hasher.token_map", inputs.token_map, (options.vocab_size,)),
    ):
        if tensor is not None:
            validation.check_exactly(name, tensor, device, torch.int64, shape)
    if inputs.table is not None:
        _check_table(inputs.table, inputs.scales, inputs.factor, device)
        validation.check_float_dtype("dtype", options.dtype)


def _check_table(table: Tensor, scales: Tensor | None, factor: Tensor | None, device: torch.device) -> None:
    validation.check_tensor("table.weight", table, device)
    if table.ndim != 2 or table.numel() == 0:
        raise ValueError(f"table.weight must have the shape [rows, head_dim], but got {list(table.shape)}")
    if (kind := format_of(table, scales, factor)) is None:
        validation.check_float_dtype("table.weight", table.dtype)
        return
    width = table.shape[1] * kind.values_per_byte
    kind.check_width(width)
    parts = {"codes": table, "scales": scales, "factor": factor}
    for name, (dtype, shape) in kind.parts(table.shape[0], width).items():
        validation.check_exactly(f"table.{name}", parts[name], table.device, dtype, shape)


def _unpack(arguments: tuple[Any, ...]) -> tuple[Inputs, Options]:
    count = len(Inputs._fields)
    return Inputs._make(arguments[:count]), Options._make(arguments[count:-1])


@torch.library.custom_op(
    "engram::lookup",
    mutates_args=(),
    schema="(Tensor input_ids, Tensor? token_mask, Tensor? seq_idx, Tensor? history, Tensor? previous, "
    "Tensor multipliers, Tensor primes, Tensor offsets, Tensor? token_map, Tensor? table, Tensor? scales, "
    "Tensor? factor, SymInt vocab_size, SymInt pad_id, bool cut_at_pad, ScalarType dtype, bool sparse) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
)
def _op(*arguments: Any) -> tuple[Tensor, ...]:
    """Gives `Found`. What is absent comes back empty."""
    found = _run(*_unpack(arguments))
    return tuple(found.rows.new_empty(0) if each is None else each for each in found)


@_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, options = _unpack(arguments)
    _check(inputs, options)
    preload(launch.spec_for(inputs, options), inputs.ids.device)
    results = (each or ((0,), torch.int64) for each in launch.results(inputs, options))
    return tuple(inputs.ids.new_empty(shape, dtype=dtype) for shape, dtype in results)


def _set_up_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, _ = _unpack(inputs)
    assert tensors.table is not None  # or nothing would need a gradient
    save_rows(ctx, tensors.table, output[0], tensors.mask, inputs[-1])


def _op_backward(ctx: Any, _: None, grad: Tensor, *others: None) -> tuple[Tensor | None, ...]:
    grads = [gradient_of_saved_rows(ctx, grad) if name == "table" else None for name in Inputs._fields]
    return *grads, *[None] * (len(Options._fields) + 1)


_op.register_autograd(_op_backward, setup_context=_set_up_op)
