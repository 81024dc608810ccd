"""The n-gram hash and the table lookup in one launch."""

from collections.abc import Iterable

import torch
from torch import Tensor

from engram.kernels.declaration import Declaration, Sizes
from engram.kernels.lookup import blocks, plan, reference
from engram.kernels.lookup.arithmetic import check_hash_arithmetic
from engram.kernels.lookup.contract import DecodeSpec, LookupSpec
from engram.kernels.lookup.formats import FORMATS, PLAIN, Encoded
from engram.kernels.samples import Samples

_VOCAB, _PRIMES, _WIDTH = 11, (5, 7, 11, 13, 17, 19), 48


def _sample_lookup(spec: LookupSpec, draw: Samples) -> Iterable[Tensor]:
    primes = torch.tensor(_PRIMES, device=draw.device)
    multipliers = draw.integers(torch.int64, 4, below=2**58) * 2 + 1
    rows = sum(_PRIMES)
    table = (
        (draw.floats(torch.bfloat16, rows, _WIDTH), None, None)
        if spec.stored == PLAIN
        else _draw(spec.stored, rows, draw)
    )
    ids = draw.integers(torch.int64, 1, 1, below=_VOCAB)
    inputs = plan.Inputs(ids, None, None, None, None, multipliers, primes, primes.cumsum(0) - primes, None, *table)
    calls = [(inputs, False)]
    if draw.many:
        shape = 2, 45
        full = inputs._replace(
            ids=draw.strided(draw.integers(torch.int64, *shape, below=_VOCAB + 2) - 1, axis=0),  # some are bad
            mask=draw.strided(draw.integers(torch.int32, *shape, below=5) > 0, axis=0),
            seq_idx=draw.integers(torch.int32, *shape, below=6) // 5,
            history=draw.integers(torch.int64, 2, 3, below=_VOCAB + 1) - 1,
            previous=draw.integers(torch.int64, 2, 1, below=2),
            token_map=draw.integers(torch.int64, _VOCAB, below=_VOCAB),
        )
        calls = [(full, False), (full._replace(ids=full.ids.int()), True)]
    for inputs, cut_at_pad in calls:
        options = plan.Options(_VOCAB, 3, cut_at_pad, spec.decoded_unit)
        found, sound = plan.look_up(draw, inputs, options, False)
        yield from (_bits(each) for each in (*found, sound) if each is not None)


def _sample_decode(spec: DecodeSpec, draw: Samples) -> Iterable[Tensor]:
    return [_bits(plan.decode(draw, _draw(spec.stored, 300 if draw.many else 1, draw), spec.decoded_unit))]


def _draw(stored: str, rows: int, draw: Samples) -> Encoded:
    kind = FORMATS[stored]
    parts, scales = kind.parts(rows, _WIDTH if kind.holds(_WIDTH) else 2 * _WIDTH), None
    codes = draw.integers(torch.uint8, *parts["codes"][1], below=255)
    codes.masked_fill_(codes == 127, 0)  # NaN has many bit patterns
    if kind.block:
        dtype, shape = parts["scales"]
        is_float = dtype.is_floating_point
        scales = draw.floats(dtype, *shape, mean=2) if is_float else draw.integers(dtype, *shape, below=20) + 107
    factor = draw.floats(torch.float32, 1, mean=2) if kind.has_factor else None
    return Encoded(codes.view(parts["codes"][0]), scales, factor)


def _bits(tensor: Tensor) -> Tensor:
    """As integers, so that they must be equal."""
    return tensor.view(torch.int16) if tensor.is_floating_point() else tensor


def _specs(sizes: Sizes) -> list[LookupSpec]:
    return [LookupSpec(), *LookupSpec.quantized(sizes.kv_dtype)]


LOOKUP = Declaration("lookup", LookupSpec, reference.lookup_kernel, _sample_lookup, _specs, check_hash_arithmetic)
LOOKUP.cpu("lookup")
LOOKUP.cuda("lookup", blocks.lookup_blocks, lambda spec: blocks.LANES)

DECODE = Declaration(
    "decode_rows",
    DecodeSpec,
    reference.decode_kernel,
    _sample_decode,
    lambda sizes: DecodeSpec.quantized(sizes.kv_dtype),
)
DECODE.cpu("decode")
DECODE.cuda("decode", blocks.decode_blocks, lambda spec: blocks.LANES)
