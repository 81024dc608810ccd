"""The mixer's two kernels, with the tokens' scales passed through their slots in between."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from engram.dispatch.op import Op
from engram.kernels.mixer import plan as mixer
from engram.kernels.mixer.contract import MixSpec
from engram.kernels.plan import Like, Plan


class _Tokens(NamedTuple):
    """The first of the mixer's `Inputs`, for `T` sequences of one token."""

    x: Tensor
    keys: Tensor
    value: Tensor
    weight_hidden: Tensor
    weight_embed: Tensor
    norm_weight: Tensor
    conv_weight: Tensor

    def for_mixer(self) -> mixer.Inputs:
        return mixer.Inputs(*self)


class _Taps(NamedTuple):
    """See `history.Step`."""

    values: Tensor  # [M, 1, D]
    sources: Tensor
    scales: Tensor  # [slots, H]
    slots: Tensor


def _plan(p: Plan, tokens: _Tokens, taps: _Taps, o: mixer.Options) -> Tensor:
    t = tokens.for_mixer()
    first = mixer.score_spec(t)
    second = MixSpec(*mixer.sizes_of(first), first.kernel_size, dilation=1, residual=True)
    out, saved = p.like(t.x), mixer.new_saved(p, first, t)
    if p.needs(t.x, first, second):
        x, (count, size), width = p.rows(t.x), taps.slots.shape, first.hidden_size
        rows = mixer.scored_rows(p, first, t, (x, *x.stride()[:2], width))
        mixer.score(p, first, t, o, rows, saved)
        read: list[Like] = [((count, size, width), t.kv.dtype), ((count, size, first.hc_mult), first.real)]
        values, scales = p.call(_read_taps, saved.scale, *taps, gives=read)
        given = {"value": (values, 0, *values.stride()[:2]), "gate": saved.gate, "scale": scales, "taps": saved.taps}
        given |= {"segment": None, "batch": count, "length": 1, "past": size - 1, "workers": o.workers}
        p.launch(second, x=rows["x"], out=out, **given)
    return out


def _read_taps(own: Tensor, values: Tensor, sources: Tensor, scales: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The write comes first: a tap may read a token of this step, even another request's."""
    scales[slots[:, -1:]] = own
    return F.embedding(sources, values[:, 0]), scales[slots]


def _check(tokens: _Tokens, taps: _Taps, o: mixer.Options) -> None:
    mixer.check_forward(tokens.for_mixer(), o)


mix = Op(
    "vllm_mix(Tensor hidden, Tensor keys, Tensor value, Tensor weight_hidden, Tensor weight_embed, Tensor norm_weight, "
    "Tensor conv_weight, Tensor values, Tensor sources, Tensor(a!) scales, Tensor slots, float eps, float clamp_value, "
    "float conv_eps, SymInt dilation, bool residual, bool zero_centered, SymInt num_cores) -> Tensor",
    _plan,
    _check,
)
