"""The gate: as one differentiable function, and as the forward and backward steps of CANN ops-tilelang."""

import math
from typing import Any

import torch
from torch import Tensor

from engram import torch_private, validation
from engram.dispatch import routing, settings
from engram.dispatch.op import Op
from engram.dispatch.routing import Route
from engram.functional import weights
from engram.kernels.contract import compute_dtype
from engram.kernels.gate import plan, reference
from engram.kernels.gate.blocks import default_workers
from engram.kernels.gate.plan import Inputs, Options, Result
from engram.kernels.plan import Plan

KeysAndValue = Tensor | tuple[Tensor, Tensor]


def engram_gate(
    hidden_states: Tensor,
    kv: KeysAndValue,
    weight_hidden: Tensor,
    weight_embed: Tensor,
    *,
    token_mask: Tensor | None = None,
    eps: float = 1e-20,
    clamp_value: float = 1e-6,
    residual: bool = True,
    zero_centered: bool = False,
    return_gate: bool = False,
    inplace: bool = False,
) -> Any:
    """Add a value to each residual stream, as far as the stream agrees with its key. See `engram.EngramGate`.

    Args:
        hidden_states: `[*, H, D]` or `[*, H·D]`.
        kv: `[*, (H+1)·D]` or `[*, H+1, D]`, the keys and then the value; or a pair `(keys, value)`.
        weight_hidden, weight_embed: `[H, D]`.
        token_mask: `[*]`, bool or 0/1. The gate applies where it is true.

    Returns:
        The output, shaped and typed like `hidden_states`; with `return_gate`, also the detached gate, `[*, H]`.

    Example:
        >>> x, kv, w = torch.randn(8, 4, 64), torch.randn(8, 5, 64), torch.ones(4, 64)
        >>> engram_gate(x, kv, w, w).shape
        torch.Size([8, 4, 64])
    """
    validation.check_tensor("weight_embed", weight_embed)
    validation.check_eps(eps)
    validation.check_clamp(clamp_value)
    validation.check_fit_fp32(eps=eps, clamp_value=clamp_value)
    validation.check_flags(residual=residual, zero_centered=zero_centered, return_gate=return_gate, inplace=inplace)
    options = eps, clamp_value, residual, zero_centered
    result = apply_gate(hidden_states, kv, weight_hidden, weight_embed, token_mask, options, return_gate, inplace)
    return (result.out, result.gate) if return_gate else result.out


def engram_gate_fwd(
    hidden_states: Tensor,
    kv: KeysAndValue,
    weight_fused: Tensor,
    eps: float,
    clamp_value: float,
    save_for_backward: bool = True,
    *,
    token_mask: Tensor | None = None,
    residual: bool = True,
) -> tuple[Any, ...]:
    """The forward step. The output is differentiable.

    Returns:
        `output, dot, gate_score, rstd_x, rstd_k`. The last four are `[T, H]` in fp32 and detached, or `None` without
        `save_for_backward`.
    """
    validation.check_flags(save_for_backward=save_for_backward, residual=residual)
    validation.check_eps(eps)
    validation.check_clamp(clamp_value)
    validation.check_fit_fp32(eps=eps, clamp_value=clamp_value)
    options = eps, clamp_value, residual, False
    out, *stats = apply_gate(hidden_states, kv, weight_fused, None, token_mask, options, save_for_backward)
    return out, *[each.reshape(-1, len(weight_fused)) if save_for_backward else None for each in stats]


def engram_gate_bwd(
    grad_out: Tensor,
    hidden_states: Tensor,
    kv: KeysAndValue,
    weight_fused: Tensor,
    dot: Tensor,
    gate_score: Tensor,
    rstd_x: Tensor,
    rstd_k: Tensor,
    clamp_value: float,
    *,
    token_mask: Tensor | None = None,
    residual: bool = True,
) -> tuple[Tensor, Any, Tensor]:
    """The backward step, from the statistics of `engram_gate_fwd`. Not differentiable.

    Returns:
        `grad_x` and `grad_kv`, shaped and typed like their inputs, and `grad_w_partial`, fp32 `[partials, H, D]`.
    """
    validation.check_flags(residual=residual)
    keys, value = split_kv(kv)
    x = hidden_states
    tokens = plan.check_tensors(x, keys, value, weight_fused, None, token_mask)
    hc_mult, real = len(weight_fused), compute_dtype(x.dtype, keys.dtype)
    stats = []
    for name, tensor in ("dot", dot), ("gate_score", gate_score), ("rstd_x", rstd_x), ("rstd_k", rstd_k):
        validation.check_exactly(name, tensor, x.device, real, (math.prod(tokens), hc_mult))
        stats.append(tensor.reshape(*tokens, hc_mult))
    validation.check_clamp(clamp_value)
    validation.check_fit_fp32(clamp_value=clamp_value)
    validation.check_exactly("grad_out", grad_out, x.device, x.dtype, x.shape)
    tensors = grad_out, x, keys, value, weight_fused, token_mask, *stats
    weights.refuse_gradients("engram_gate_bwd", *tensors)
    options = clamp_value, residual, (True,) * 4, count_workers(x, keys, weight_fused)
    grad_x, grad_kv, grad_value, partial = backward(tensors, options)
    return grad_x, grad_kv if value is None else (grad_kv.to(kv[0].dtype), grad_value.to(kv[1].dtype)), partial


def split_kv(kv: Any) -> tuple[Tensor, Tensor | None]:
    if not isinstance(kv, (tuple, list)):
        return kv, None
    if len(kv) != 2:
        raise ValueError(f"kv must be a tensor or a pair (keys, value), but got {len(kv)} items")
    keys, value = kv
    validation.check_floats("keys", keys)
    validation.check_floats("value", value)
    if keys.dtype is not value.dtype:
        dtype = torch.promote_types(keys.dtype, value.dtype)
        return keys.to(dtype), value.to(dtype)
    return keys, value


def count_workers(x: Tensor, kv: Tensor, weight: Tensor) -> int:
    """Of a call of the gate or the mixer."""
    return settings.num_cores(x.device, default_workers, x, kv, weight)


def apply_gate(
    x: Tensor,
    kv: KeysAndValue,
    weight: Tensor,
    weight_embed: Tensor | None,
    mask: Tensor | None,
    options: tuple[float, float, bool, bool],
    save: bool,
    inplace: bool = False,
) -> Result:
    """The statistics may be `None` unless `save`.

    `weight` is the fused weight unless `weight_embed` is given. `options` are `eps`, `clamp_value`, `residual` and
    `zero_centered`.
    """
    kv, value = split_kv(kv)
    tensors = x, kv, value, weight, weight_embed, mask
    route = routing.choose(*tensors)
    if route is not Route.EAGER or inplace or x is None or kv is None:  # an eager call is checked when it is planned
        plan.check_tensors(*tensors)
    all_options = *options, count_workers(x, kv, weight)
    if inplace:
        return Result(x, gate=_apply_in_place(route, Inputs(*tensors), Options(*all_options), save))
    return forward(tensors, all_options, save, route=route)


def _save(ctx: Any, tensors: tuple[Any, ...], options: tuple[Any, ...], result: Result) -> None:
    t, stats = tuple.__new__(Inputs, tensors), (result.dot, result.gate, result.rstd_x, result.rstd_k)
    ctx.save_for_backward(*tensors, *stats)
    ctx.mark_non_differentiable(*stats)
    ctx.set_materialize_grads(False)
    ctx.options, ctx.main_grad_owners = options, weights.main_grad_owners(t.weight, t.weight_embed)


def _gradients(ctx: Any, grad_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return ()
    x, kv, value, weight, embed, mask, dot, *stats = ctx.saved_tensors
    eps, clamp, residual, zero_centered, workers = ctx.options
    route, real = routing.choose_backward(grad_out, x, kv, value, weight, embed, mask), dot.dtype
    w = weight if embed is None else weights.fuse((weight, embed), (zero_centered, real), route=route)
    if route is Route.REFERENCE:  # the saved statistics are detached, and a second derivative runs through them
        streams, keys, _value = reference.as_streams(x, kv, value, w, dot.dim() - 1)
        dot, *stats = reference.statistics(streams, keys, w.to(real), mask, eps, clamp)

    tokens = dot.numel() // w.shape[0]
    workers = torch.sym_max(torch.sym_min(workers, tokens), 1)  # an idle one would only write zeros
    need_x, need_kv, need_value, need_weight, need_embed, *_others = ctx.needs_input_grad
    options = clamp, residual, (need_x, need_kv, need_value, need_weight or need_embed), workers
    *grads, partial = backward((grad_out, x, kv, value, w, mask, dot, *stats), options, route=route)
    # The reduce step: each worker has summed the fused weight's gradient over its own tokens.
    if partial is None:
        return tuple(grads)
    if embed is None:
        return *grads, partial.sum(0)
    return *grads, *weights.weight_gradients(route, partial, weight, embed, zero_centered, ctx.main_grad_owners)


def _formula(t: Inputs, o: Options) -> tuple[Tensor, ...]:
    if t.mask is not None and (values := routing.beneath_transforms(t.mask)) is not None:
        with torch_private.without_transforms():
            validation.check_mask_values(values)
    return reference.forward(t, o)


def _apply_in_place(route: Route, t: Inputs, o: Options, save: bool) -> Tensor | None:
    """Return the gate if `save`."""
    if routing.needs_grad(*t):
        raise ValueError("inplace must be False when a gradient is needed. For inference, use torch.no_grad().")
    validation.check_writable("hidden_states", t.x)
    if route is Route.OP and type(t.x) is Tensor:  # a subclass might hand the op a redistributed copy to write to
        gate = t.x.new_empty(_gate_shape(t), dtype=compute_dtype(t.x.dtype, t.kv.dtype)) if save else None
        _in_place((gate, *t), o, route=route)
        return gate
    # A kernel may write a stream before it has read the keys and value of the next.
    direct = route is Route.EAGER and t.x.stride()[-1:] == (1,) and not _overlaps(t.x, t.kv, t.value)
    result = forward(t, o, save, direct, route=route)
    if direct:
        torch.autograd.graph.increment_version(result.out)
    else:
        t.x.copy_(result.out)
    return result.gate


def _overlaps(x: Tensor, *others: Tensor | None) -> bool:
    own, storages = x.untyped_storage(), [each.untyped_storage() for each in others if each is not None]
    return any(-own.nbytes() < own.data_ptr() - each.data_ptr() < each.nbytes() for each in storages)


def _gate_shape(t: Inputs) -> tuple[int, ...]:
    return *t.x.shape[: plan.token_rank(t)], t.weight.shape[0]


def _check_in_place(gate: Tensor | None, t: Inputs, o: Options) -> None:
    plan.check_forward(t, o)
    validation.check_writable("hidden_states", t.x)
    if gate is not None:
        validation.check_exactly("gate", gate, t.x.device, compute_dtype(t.x.dtype, t.kv.dtype), _gate_shape(t))


def _plan_in_place(p: Plan, gate: Tensor | None, t: Inputs, o: Options) -> None:
    if p.needs(t.x, plan.forward_spec(t, o)):
        with torch.no_grad():
            computed: Any = _apply_in_place(Route.EAGER, t, o, gate is not None)
        if gate is not None:
            gate.copy_(computed)


_ARGUMENTS = (
    "Tensor kv, Tensor? value, Tensor weight, Tensor? weight_embed, Tensor? token_mask, "
    "float eps, float clamp_value, bool residual, bool zero_centered, SymInt num_cores"
)
forward = Op(
    f"gate_fwd(Tensor hidden_states, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    plan.forward,
    plan.check_forward,
    _formula,
)
forward.differentiable(_save, _gradients)
backward = Op(
    "gate_bwd(Tensor grad_out, Tensor hidden_states, Tensor kv, Tensor? value, Tensor weight_fused, "
    "Tensor? token_mask, Tensor dot, Tensor gate_score, Tensor rstd_x, Tensor rstd_k, float clamp_value, "
    "bool residual, bool[] wanted, SymInt num_cores) -> (Tensor, Tensor, Tensor, Tensor)",
    plan.backward,
    plan.check_backward,
    reference.backward,
    optional=True,
)
_in_place = Op(
    f"gate_fwd_inplace(Tensor(a!)? gate, Tensor(b!) hidden_states, {_ARGUMENTS}) -> ()",
    _plan_in_place,
    _check_in_place,
    keep=False,
)


# The gate works token by token, so DTensor may shard any token axis while the weights are replicated.
@forward.sharded
def _(dtensor: Any, t: Inputs, o: Options) -> Any:
    whole = dtensor.Replicate()
    for tokens in whole, *map(dtensor.Shard, range(plan.token_rank(t))):
        placed = Inputs(x=tokens, kv=tokens, value=tokens, weight=whole, weight_embed=whole, mask=tokens)
        yield [tokens for _ in Result._fields], placed


@backward.sharded
def _(dtensor: Any, t: plan.BackwardInputs, stats: plan.Statistics, o: plan.BackwardOptions) -> Any:
    whole, (want_x, want_kv, want_value, want_weight) = dtensor.Replicate(), o.wanted
    present = want_x, want_kv, want_value and t.value is not None, want_weight
    for tokens in whole, *map(dtensor.Shard, range(stats.dot.ndim - 1)):
        outputs = zip((tokens, tokens, tokens, dtensor.Partial() if tokens.is_shard() else whole), present, strict=True)
        placed = plan.BackwardInputs._make(tokens for _ in t)._replace(weight=whole)
        yield [placement if there else whole for placement, there in outputs], [*placed, *(tokens for _ in stats)]
