"""What a graph needs of a step: few launches, no wait, and ops that compile and export."""

import io
import re
import runpy
import sys

import pytest
import torch
from torch import nn

from engram import EngramPool
from engram.dispatch import first_use
from engram.kernels.backends import devices
from engram.kernels.fetch import FetchSpec
from engram.kernels.pool.contract import AppendSpec, LocateSpec, MoveSpec, PoolMixSpec
from engram.kernels.registry import declaration_of
from tests import processes
from tests.modules.small_layers import STREAMS, WIDTH, random_inputs, random_layer
from tests.oracle import assert_close
from tests.serving.server import MAX_DRAFT, SLOTS, Server
from tests.serving.watching import device_work

ON_THE_CUDA_MODEL = pytest.mark.parametrize("device", ["cuda-model"], indirect=True)
SPECS = LocateSpec(), AppendSpec(), MoveSpec(), PoolMixSpec(WIDTH, STREAMS, torch.float32, torch.float32, 4, 3, True)


@ON_THE_CUDA_MODEL
@pytest.mark.parametrize(
    ("family", "last"), [("qwen", "mixer_score pool_mix"), ("deepseek_v41", "gate_forward pool_append")]
)
@torch.no_grad()
def test_a_step_is_four_launches_and_the_product(device, family, last):
    layer, (hidden, ids, options) = random_layer(family), random_inputs(1, 5, masked=True)
    pool, slots, edges = layer.new_pool(4, max_draft=3), torch.tensor([3, 0]), torch.tensor([0, 3, 5]).int()
    expected = ["pool_locate", "lookup", *last.split()], ["aten::linear"]
    assert device_work(lambda: layer.step(hidden[0, :2], ids[0, :2], pool, slots)) == expected
    mask = options["token_mask"][0]
    assert (
        device_work(lambda: layer.step(hidden[0], ids[0], pool, slots, edges, token_mask=mask, commit=False))
        == expected
    )
    accepted = torch.tensor([0, 0])
    assert (
        device_work(lambda: pool.commit(slots, accepted))
        == device_work(lambda: pool.reset(slots))
        == (["pool_move"], [])
    )
    assert device_work(lambda: pool.copy(accepted, slots)) == (["pool_move"] * 2, [])


@ON_THE_CUDA_MODEL
@torch.no_grad()
def test_a_state_decodes_on_the_same_kernels(device):
    layer, (hidden, ids, options) = random_layer("qwen"), random_inputs(masked=True)
    state, mask = layer.new_state(3), options["token_mask"]
    spans = [slice(0, 12), slice(12, 15), *(slice(t, t + 1) for t in range(15, 21))]
    pieces = [layer(hidden[:, span], ids[:, span], token_mask=mask[:, span], state=state) for span in spans]
    assert_close(torch.cat(pieces, 1), layer(hidden, ids, token_mask=mask))
    token = hidden[:, :1].contiguous(), ids[:, :1]
    launches, others = device_work(lambda: layer(*token, state=state))
    assert (launches, others) == (["lookup", "mixer_score", "pool_mix"], ["aten::linear", "aten::clone"])


@ON_THE_CUDA_MODEL
@pytest.mark.parametrize("spec", [*SPECS, FetchSpec()], ids=lambda spec: declaration_of(spec).name)
def test_the_first_use_check_passes(device, spec):
    first_use.verify(spec, devices.backends["cpu"].load(spec, device), device)


@pytest.mark.slow
def test_every_call_compiles_whole_as_its_sizes_change():
    torch.compiler.reset()
    server = Server(random_layer("qwen"))
    server.calls = {
        name: torch.compile(call, fullgraph=True, backend="aot_eager") for name, call in server.calls.items()
    }
    server.tour()


class Speculation(nn.Module):
    """A draft and its commit, on the pool that is given or else on its own buffers."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer.requires_grad_(False)
        for name, tensor in list(vars(layer.new_pool(SLOTS, max_draft=MAX_DRAFT)).items())[:4]:
            self.register_buffer(name, tensor)

    def forward(self, hidden, ids, slots, edges, accepted, pool=None):
        pool = pool or EngramPool(self.tokens, self.drafted, self.values, self.scales, MAX_DRAFT)
        out = self.layer.step(hidden, ids, pool, slots, edges, commit=False)
        pool.commit(slots, accepted)
        pool.copy(slots[:1], slots[:1] + 1)
        return out


def speculate(model, pool, prepare):
    """Each round drafts three tokens of one sequence, keeps two, and moves it to the next slot."""
    hidden, ids, _ = random_inputs(1, 9)
    whole, run = model.layer(hidden, ids)[0], None
    for slot in range(3):
        tokens = hidden[0, 2 * slot :][:4].clone(), ids[0, 2 * slot :][:4].clone()
        inputs = *tokens, *map(torch.tensor, ([slot, -1], [0, 3, 3], [2, 0])), *([pool] if pool else [])
        run = prepare(inputs) if run is None else run
        assert_close(run(*inputs)[:3], whole[2 * slot :][:3].double())


@pytest.mark.slow
def test_inductor_writes_the_pool_in_place_and_sees_static_inputs(spy):
    torch.compiler.reset()
    model = Speculation(random_layer("qwen"))
    pool = model.layer.new_pool(SLOTS, max_draft=MAX_DRAFT)

    speculate(model, pool, lambda _: torch.compile(model, fullgraph=True))
    written = [spec.Tensors(*addresses).values for spec, _, addresses in spy.launches if isinstance(spec, PoolMixSpec)]
    assert set(written) == {pool.values.data_ptr()}
    elsewhere = random_layer("qwen").to("meta").new_pool(1)
    assert all(hasattr(tensor, "_dynamo_static_input_type") for tensor in list(vars(elsewhere).values())[:4])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "backend", "strict", "is_argument"),
    [
        ("qwen", "tilelang", False, True),
        ("deepseek_v41", "tilelang", True, False),
        ("qwen", "reference", False, False),
        ("deepseek_v41", "reference", False, True),
    ],
)
def test_a_step_exports(monkeypatch, family, backend, strict, is_argument):
    monkeypatch.setenv("ENGRAM_BACKEND", backend)
    model = Speculation(random_layer(family))

    def export(inputs):
        program, file = torch.export.export(model, inputs, strict=strict), io.BytesIO()
        assert ("engram." in program.graph_module.code) == (backend == "tilelang")
        torch.export.save(program, file)
        return torch.export.load(file).module()

    speculate(model, model.layer.new_pool(SLOTS, max_draft=MAX_DRAFT) if is_argument else None, export)


@pytest.mark.slow
def test_the_example_serves_what_plain_decoding_gives(monkeypatch, capsys):
    monkeypatch.syspath_prepend(processes.ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["serve.py", "--steps", "30", "--requests", "7"])
    runpy.run_path(str(processes.ROOT / "examples" / "serve.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "Plain decoding gives the same bytes" in output
    assert int(re.search(r"(\d+) of them guessed", output)[1]) > 0
