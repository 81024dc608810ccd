"""The lookup's kernels against the token-by-token oracle. Every result is exact, so all comparisons are of bits."""

import pytest
import torch
from torch.library import opcheck

from engram.dispatch import first_use
from engram.dispatch.op import at_once
from engram.kernels.backends import devices
from engram.kernels.backends.interface import KernelUnavailableError
from engram.kernels.lookup import blocks, plan
from engram.kernels.lookup.contract import NO_TOKEN, DecodeSpec, LookupSpec
from engram.kernels.lookup.formats import FORMATS
from tests.host_model import cuda
from tests.host_model.calls import ModelError
from tests.modules.fp8_tensors import check_every_code, exact_values, random_encoded
from tests.modules.layer_oracle import oracle_rows, sequence_starts
from tests.modules.small_layers import FAMILIES, VOCAB, empty_layer, random_inputs, random_layer

with_a_program = pytest.mark.parametrize(
    "device", ["cpu", "cuda-model", *["cuda"] * torch.cuda.is_available()], indirect=True
)


def inputs_of(layer, ids, token_mask=None, seq_idx=None, **others):
    hasher = layer.hasher
    constants = hasher.multipliers, hasher.primes, hasher.offsets, hasher.token_map
    inputs = plan.Inputs(ids, token_mask, seq_idx, None, None, *constants, layer.table.weight.detach(), None)
    return inputs._replace(**others)


def options_of(layer):
    config = layer.config
    return plan.Options(config.vocab_size, config.pad_token_id, config.cut_at_pad, layer.table.weight.dtype)


def quantized(stored):
    return dict(zip(("table", "scales", "factor"), stored, strict=True))


def run(device, layer, *arguments, asserts=False, **others):
    """What the kernel found, and whether all was sound, on the CPU."""
    inputs = plan.Inputs._make(moved(inputs_of(layer, *arguments, **others), device))
    found, sound = plan.look_up(at_once(inputs.ids.device), inputs, options_of(layer), asserts)
    *found, sound = moved((*found, sound), "cpu")
    return plan.Found._make(found), sound


def moved(tensors, device):
    return [None if each is None else each.to(device) for each in tensors]


def oracle_segments(ids, seq_idx):
    starts = torch.tensor(sequence_starts(ids, seq_idx))
    return (starts == torch.arange(ids.shape[1])).cumsum(1) - 1


def check(device, layer, ids, **options):
    found, sound = run(device, layer, ids, **options)
    rows = oracle_rows(layer, ids, **options)
    assert sound.all()
    assert torch.equal(found.rows, rows)
    assert torch.equal(found.values, layer.table.weight[rows].flatten(2))
    if "seq_idx" in options:
        assert torch.equal(found.segment, oracle_segments(ids, options["seq_idx"]))


@with_a_program
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("masked", "packed"), [(False, False), (True, False), (False, True), (True, True)])
def test_rows_and_values(device, family, masked, packed):
    _, ids, options = random_inputs(3, 50, masked=masked, packed=packed)
    check(device, random_layer(family), ids, **options)


@with_a_program
@pytest.mark.parametrize(
    ("max_ngram", "heads", "length"), [(2, 1, 1), (8, 3, 5), (8, 40, 9), (2, 1, 3 * blocks.THREADS + 5)]
)
def test_any_order_head_count_and_length(device, max_ngram, heads, length):
    _, ids, options = random_inputs(2, length, masked=True, packed=True)
    check(device, random_layer("paper", max_ngram=max_ngram, heads_per_ngram=heads, head_dim=2), ids, **options)


@with_a_program
@pytest.mark.parametrize(
    ("dtype", "width"),
    [(torch.bfloat16, 1), (torch.float16, 37), (torch.bfloat16, 160), (torch.float32, 6), (torch.float32, 4100)],
)
def test_any_row_width(device, dtype, width):
    _, ids, _ = random_inputs(2, 20 if width < 1000 else 1)
    check(device, random_layer("qwen", head_dim=width, rows_per_head=2, dtype=dtype), ids)


@with_a_program
def test_a_table_at_an_odd_address(device):
    layer, (_, ids, _) = random_layer("qwen", dtype=torch.bfloat16), random_inputs()
    weight = layer.table.weight.detach()
    shifted = torch.empty(weight.numel() + 1, dtype=weight.dtype, device=device)[1:].view_as(weight).copy_(weight)
    assert torch.equal(run(device, layer, ids, table=shifted)[0].values, weight[oracle_rows(layer, ids)].flatten(2))


@with_a_program
@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64])
def test_strided_tokens_of_any_width(device, dtype):
    _, ids, options = random_inputs(masked=True, packed=True)
    ids, mask = ids.to(dtype).T.contiguous().T, options["token_mask"].repeat_interleave(2, 1)[:, ::2]
    # These numbers differ in their highest bit alone.
    seq_idx = (options["seq_idx"] * torch.iinfo(dtype).min).to(dtype)[:1].expand_as(ids)
    check(device, random_layer("deepseek_v41"), ids, token_mask=mask, seq_idx=seq_idx)


@with_a_program
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("start", [0, 1, 12, 20])
def test_a_history_continues_the_sequence(device, family, start):
    layer, (_, ids, options) = random_layer(family), random_inputs(8, masked=True)
    mask, reach = options["token_mask"], layer.config.max_ngram - 1
    # Half of the sequences end where the call starts.
    seq_idx = (torch.arange(21) >= start) * (torch.arange(8) % 2)[:, None]
    tokens = torch.cat([torch.full((8, reach), NO_TOKEN), ids.masked_fill(~mask, NO_TOKEN)], dim=1)
    past = {"history": tokens[:, start : start + reach], "previous": torch.zeros(8, 1, dtype=torch.int64)}
    found, _ = run(device, layer, ids[:, start:], mask[:, start:], seq_idx[:, start:], **past)
    assert torch.equal(found.rows, oracle_rows(layer, ids, mask, seq_idx)[:, start:])
    assert torch.equal(found.joined, tokens[:, start:])
    assert torch.equal(found.segment, seq_idx[:, start:])


@with_a_program
def test_the_released_sizes_without_a_table(device):
    """Products near 2^63, and rows beyond 2^28."""
    layer = empty_layer("qwen", vocab_size=248_320, heads_per_ngram=8, rows_per_head=20_000_000, device="meta")
    layer.hasher.to_empty(device="cpu")
    ids = torch.arange(248_319, 0, -6000)[None]
    found, sound = run(device, layer, ids, table=None)
    assert sound.all() and found.values is None
    assert torch.equal(found.rows, oracle_rows(layer, ids))


@with_a_program
@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("fp8", 5),
        ("fp8", 72),
        ("fp8", 256),
        ("scalar_fp8", 21),
        ("scalar_fp8", 160),
        ("nvfp4", 160),
        ("mxfp4", 96),
        ("int8", 21),
        ("int8", 160),
    ],
)
@pytest.mark.parametrize("offset", [0, 1])
def test_quantized_rows_are_decoded(device, name, width, offset):
    layer, (_, ids, _) = empty_layer("deepseek_v41", head_dim=width), random_inputs(2, 9)
    stored = random_encoded(name, len(layer.table.weight), width)
    codes = torch.empty(stored.codes.numel() + offset, dtype=stored.codes.dtype, device=device)[offset:]
    found, _ = run(
        device, layer, ids, **quantized(stored._replace(codes=codes.view_as(stored.codes).copy_(stored.codes)))
    )
    assert torch.equal(found.values.float(), exact_values(stored).float()[oracle_rows(layer, ids)].flatten(2))


@with_a_program
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.bfloat16) for name in FORMATS),
        ("scalar_fp8", torch.float32),
        ("nvfp4", torch.float16),
        ("nvfp4", torch.float32),
    ],
)
def test_every_code_at_every_scale(device, name, dtype):
    check_every_code(name, dtype, device)


@with_a_program
@pytest.mark.parametrize("bad", [-1, VOCAB, 2**32 + 1, -(2**63)])
def test_a_bad_id_is_flagged_unless_masked_and_reads_nothing_out_of_bounds(device, bad):
    layer, (_, ids, _) = random_layer("paper"), random_inputs()
    ids[1, 4] = ids[2, 20] = bad
    mask = torch.ones_like(ids, dtype=torch.bool)
    mask[2, 20] = False
    found, sound = run(device, layer, ids, mask)
    assert (~sound).nonzero().flatten().tolist() == [21 + 4]
    assert torch.equal(found.rows, oracle_rows(layer, ids.clamp(0, VOCAB - 1), mask))


@with_a_program
@pytest.mark.parametrize(
    ("name", "index", "value", "heads"),
    [
        ("multipliers", 0, 2**40, [0, 1, 2, 3]),
        ("multipliers", 2, 2**40, [2, 3]),
        ("primes", 1, 0, [1]),
        ("primes", 3, 2**40, [3]),
        ("offsets", 0, -(2**40), [0]),
        ("offsets", 2, 2**40, [2]),
    ],
)
def test_a_damaged_constant_is_flagged_and_reads_nothing_out_of_bounds(device, name, index, value, heads):
    layer, (_, ids, _) = random_layer("paper"), random_inputs()
    layer.hasher.get_buffer(name)[index] = value
    found, sound = run(device, layer, ids)
    assert ((~sound).nonzero().flatten() - ids.numel()).tolist() == heads
    assert 0 <= found.rows.min() <= found.rows.max() < len(layer.table.weight)


def test_on_a_gpu_the_kernel_itself_asserts(use_backend):
    use_backend(cuda.make_backend())
    layer, (_, ids, _) = random_layer("paper"), random_inputs()
    found, sound = run("cpu", layer, ids, asserts=True)
    assert sound is None and torch.equal(found.rows, oracle_rows(layer, ids))
    spoiled = ids.clone()
    spoiled[2, 20] = VOCAB
    for arguments in {"ids": spoiled}, {"ids": ids, "multipliers": layer.hasher.multipliers - 1}:
        with pytest.raises(ModelError, match="device-side assert: input_ids holds an id outside"):
            run("cpu", layer, asserts=True, **arguments)


def test_a_gpu_moves_each_row_once(use_backend):
    backend = use_backend(cuda.make_backend())
    layer, (_, ids, _) = random_layer("qwen", head_dim=64), random_inputs()
    values = run("cpu", layer, ids)[0].values
    assert backend.traffic.read["table"] == backend.traffic.written["values"] == values.nbytes


@with_a_program
@pytest.mark.parametrize(
    "spec", [LookupSpec(), *LookupSpec.quantized(torch.float32)[:5], *DecodeSpec.quantized(torch.bfloat16)], ids=str
)
def test_the_first_use_check_passes(device, spec):
    first_use.verify(spec, devices.backend_for(device.type).load(spec, device), device)


def test_the_first_use_check_finds_a_wrong_hash():
    spec, device = LookupSpec(), torch.device("cpu")
    kernel = devices.backend_for("cpu").load(spec, device)
    for option in "has_mask", "has_map", "has_previous", "cut_at_pad":
        with pytest.raises(KernelUnavailableError, match="differs from the reference"):
            first_use.verify(spec, lambda t, s, option=option: kernel(t, s._replace(**{option: 0})), device)


@pytest.mark.parametrize("form", ["hash", "every option", "learning", "nvfp4"])
def test_opcheck(spy, form):
    layer, (_, ids, options) = random_layer("paper"), random_inputs(masked=True, packed=True)
    inputs = inputs_of(layer, ids, table=None)
    tests = {"test_schema", "test_faketensor", "test_autograd_registration", "test_aot_dispatch_dynamic"}
    if form == "learning":
        inputs = inputs._replace(table=layer.table.weight)
        tests.remove("test_aot_dispatch_dynamic")  # it adds floats to an op's first output, in place
    elif form == "every option":
        past = {"history": ids[:, :2], "previous": ids[:, :1]}
        inputs = inputs_of(layer, ids, **options, **past)
    elif form == "nvfp4":
        inputs = inputs_of(layer, ids, **quantized(random_encoded(form, len(layer.table.weight), 16)))
    opcheck(torch.ops.engram.lookup, (*inputs, *options_of(layer)), test_utils=tuple(tests))
    assert spy.launches


@pytest.mark.parametrize("sparse", [False, True])
def test_the_ops_gradient(spy, sparse):
    layer, (_, ids, _) = random_layer("paper", dtype=torch.bfloat16), random_inputs()
    table, rows = layer.table.weight, oracle_rows(layer, ids).flatten()
    values = torch.ops.engram.lookup(*inputs_of(layer, ids, table=table), *options_of(layer)._replace(sparse=sparse))[1]
    grad = torch.randint(-99, 99, values.shape, generator=torch.Generator().manual_seed(0))
    (actual,) = torch.autograd.grad(values, table, grad.bfloat16())
    expected = torch.zeros(table.shape, dtype=torch.int64).index_add_(0, rows, grad.view(len(rows), -1))
    assert actual.is_sparse == sparse
    assert torch.equal(actual.to_dense(), expected.bfloat16())
