"""From token ids to table rows and their values in one launch, and the values of quantised rows."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from engram import torch_private
from engram.dispatch import routing
from engram.dispatch.op import Op, at_once
from engram.dispatch.routing import Route
from engram.functional.assertions import assert_on_device, kernel_asserts
from engram.functional.checked_tokens import check_multipliers, checked_tokens
from engram.functional.embedding import ReadFrom, gradient_of_saved_rows, save_rows
from engram.kernels.lookup import contract, plan
from engram.kernels.lookup.formats import Encoded, format_of
from engram.kernels.lookup.plan import Found, Inputs, Options
from engram.kernels.plan import Plan

_NO_GRADIENTS = Inputs._make(None for _ in Inputs._fields)


def look_up(route: Route, inputs: tuple[Any, ...], options: tuple[Any, ...]) -> Found:
    """From `Inputs` and `Options`, as plain tuples. On the routes `EAGER` and `OP`."""
    if route is not Route.EAGER:
        return op(inputs, options, route=route)
    found, t = op.run(inputs, options), tuple.__new__(Inputs, inputs)
    if not routing.needs_grad(t.table):
        return found
    # Cheaper than the op's own `autograd.Function`, which would be given all the tensors.
    read, sparse = (found.rows, found.values, t.mask), tuple.__new__(Options, options).sparse
    return Found(found.rows, torch_private.apply_function(ReadFrom, t.table, read, sparse), found.joined, found.segment)


def decode_rows(stored: Encoded, dtype: torch.dtype) -> Tensor:
    """`[rows, width]`, in `dtype` or in one that loses nothing to it."""
    kind = format_of(*stored)
    assert kind is not None
    if routing.choose(*stored) is Route.EAGER:
        return plan.decode(at_once(stored.codes.device), stored, dtype)
    return kind.decode(stored).to(kind.decoded_dtype(dtype))


def _plan(p: Plan, t: Inputs, o: Options) -> Found:
    found, sound = plan.look_up(p, t, o, kernel_asserts(t.ids))
    if sound is not None and t.ids.is_cpu:
        table_rows = None if t.table is None else t.table.shape[0]
        p.call(_check_sound, sound, t.ids, t.mask, t.multipliers, t.primes, t.offsets, table_rows, o.vocab_size)
    elif sound is not None:
        p.call(assert_on_device, sound, contract.PROBLEM)
    return found


def _check_sound(sound: Tensor, *causes: Any) -> None:
    if False not in ctypes.string_at(sound.data_ptr(), sound.nbytes):  # far cheaper than `sound.all()`
        return
    ids, mask, multipliers, primes, offsets, table_rows, vocab_size = causes
    checked_tokens(ids, mask, vocab_size)
    check_multipliers(multipliers)
    within = "" if table_rows is None else f"the {table_rows} "
    raise ValueError(
        f"hasher.primes and hasher.offsets must give each head some of {within}rows of the table, but got "
        f"{primes.tolist()} and {offsets.tolist()}"
    )


def _save(ctx: Any, tensors: tuple[Any, ...], options: tuple[Any, ...], found: Found) -> None:
    t: Any = Inputs(*tensors)
    save_rows(ctx, t.table, found.rows, t.mask, Options(*options).sparse)


def _gradients(ctx: Any, grad_rows: None, grad_values: Tensor, *_: None) -> Inputs:
    return _NO_GRADIENTS._replace(table=gradient_of_saved_rows(ctx, grad_values))


op = Op(
    "lookup(Tensor input_ids, Tensor? token_mask, Tensor? seq_idx, Tensor? history, Tensor? previous, "
    "Tensor multipliers, Tensor primes, Tensor offsets, Tensor? token_map, Tensor? table, Tensor? scales, "
    "Tensor? factor, SymInt vocab_size, SymInt pad_id, bool cut_at_pad, ScalarType dtype, bool sparse) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _plan,
    plan.check,
    optional=True,
)
op.differentiable(_save, _gradients)
