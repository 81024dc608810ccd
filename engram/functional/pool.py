"""The ops of a serving step around the lookup, and of the pool that it continues.

The requests' values are checked by the host on the CPU, by the kernel on a GPU, and by another op on an NPU.
"""

from typing import Any

from torch import Tensor

from engram.dispatch.op import Op, Planned
from engram.functional.assertions import assert_on_device, kernel_asserts
from engram.kernels.plan import Plan
from engram.kernels.pool import checks, contract, plan, reference
from engram.kernels.pool.contract import Move
from engram.kernels.pool.plan import Limits, Located, Requests, Slots


def _plan_locate(p: Plan, t: Requests, limits: Limits) -> Located:
    if not (asserts := kernel_asserts(t.tokens)):
        check = checks.check_request_values if t.tokens.is_cpu else _assert_requests
        p.call(check, t.slots, t.boundaries, t.ids.shape[0], t.tokens.shape[0], plan.longest(t, limits))
    return plan.locate(p, t, limits, asserts)


def _assert_requests(*arguments: Any) -> Tensor:
    assert_on_device(sound := reference.requests_are_sound(*arguments), contract.BAD_REQUEST)
    return sound


def _locate_in_pytorch(t: Requests, limits: Limits) -> Located:
    sound = _assert_requests(t.slots, t.boundaries, t.ids.shape[0], t.tokens.shape[0], plan.longest(t, limits))
    past = t.tokens[:, : limits.context], t.scales[:, : limits.reach]
    return reference.locate(t.ids, t.mask, t.slots, t.boundaries, past, sound)


def _plan_move(p: Plan, slots: Tensor, others: Any, pool: Slots, kind: int, max_draft: int) -> None:
    if not (asserts := kernel_asserts(slots)):
        check = checks.check_move_values if slots.is_cpu else _assert_move
        p.call(check, kind, slots, others, pool.drafted, max_draft)
    plan.move(p, slots, others, pool, kind, max_draft, asserts)


def _assert_move(*arguments: Any) -> Tensor:
    assert_on_device(sound := reference.move_is_sound(*arguments), contract.BAD_MOVE)
    return sound


def _move_in_pytorch(slots: Tensor, others: Any, pool: Slots, kind: int, max_draft: int) -> None:
    if not slots.numel():
        return
    sound, source = _assert_move(kind, slots, others, pool.drafted, max_draft), list(pool)
    if kind == Move.GATHER:
        kind, source = Move.SCATTER, [each[others.clamp(0, each.shape[0] - 1)] for each in pool]
    reference.move(kind, slots, others, source, pool, max_draft, sound)


# Finds what came before each token. There must be a token and a request.
locate = Op(
    "pool_locate(Tensor input_ids, Tensor? token_mask, Tensor slots, Tensor? cu_seqlens, Tensor tokens, Tensor scales, "
    "SymInt context, SymInt reach, bool commit) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _plan_locate,
    checks.check_requests,
    _locate_in_pytorch,
)
# Ends a step that has no convolution.
append = Op(
    "pool_append(Tensor spans, Tensor joined, Tensor(a2!) tokens, Tensor(a3!) drafted, bool commit) -> ()",
    plan.append,
    checks.check_append,
    lambda t, commit: reference.append(t.spans, t.joined, t.tokens, t.drafted, commit),
)
# Ends a step that has one.
mix = Op(
    "pool_mix(Tensor hidden, Tensor kv, Tensor weight_hidden, Tensor weight_embed, Tensor norm_weight, "
    "Tensor conv_weight, Tensor live, Tensor(a!) values, Tensor past_scales, Tensor(b!) scales, Tensor positions, "
    "Tensor spans, Tensor joined, Tensor(c!) tokens, Tensor(d!) drafted, float eps, float clamp_value, float conv_eps, "
    "SymInt dilation, bool residual, bool zero_centered, SymInt num_cores, bool commit) -> (Tensor, Tensor)",
    plan.mix,
    checks.check_step,
    reference.end_step,
)
# The same for an eager call with an `EngramState`, whose tensors are left as they are.
mix_batch = Planned(plan.mix, checks.check_step)
move = Op(
    "pool_move(int move, Tensor slots, Tensor? others, Tensor(a!) tokens, Tensor(b!) drafted, Tensor(c!) values, "
    "Tensor(d!) scales, SymInt max_draft) -> ()",
    _plan_move,
    checks.check_move,
    _move_in_pytorch,
)
