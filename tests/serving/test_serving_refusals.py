"""Bad input raises on the CPU with the pool as it was. A device asserts, and stays inside the pool."""

import dataclasses

import pytest
import torch

from engram import Engram
from engram.dispatch.op import bound_lists
from engram.kernels.pool import checks
from tests.host_model.calls import ModelError
from tests.modules.small_layers import VOCAB, random_inputs, random_layer
from tests.pretending import give_traits, off_the_cpu
from tests.serving.server import Server

ints = torch.tensor

BAD_REQUESTS = {
    "slots must be from 0 to 3, or -1 for padding, but holds 4": {"slots": ints([0, 4])},
    "slots must be .* but holds -2": {"slots": ints([-2, 1])},
    "slots must be .* but holds 4294967296": {"slots": ints([2**32, 1])},
    "slots must name each slot at most once, but holds 1 twice": {"slots": ints([1, 1])},
    "cu_seqlens must never decrease.* request 1 the tokens from 5 to 4": {"cu_seqlens": ints([0, 5, 4])},
    "cu_seqlens must .* the 6 tokens, .* from 2 to 7": {"cu_seqlens": ints([0, 2, 7])},
    "cu_seqlens must .* from -1 to 2": {"cu_seqlens": ints([-1, 2, 6])},
    "max_draft=3 tokens, but cu_seqlens gives request 1 4": {"commit": False},
}
BAD_MOVES = {
    "accepted must be from 0 to the 2 tokens of slot 0's draft, but got 3": ("commit", [1, 0], [1, 3]),
    "accepted must be .* but got -1": ("commit", [0], [-1]),
    "accepted must be .* but got 1000": ("commit", [1], [1000]),
    "accepted must be from 0 to the 0 tokens of slot 2's": ("commit", [2], [1]),
    "slots must name each slot at most once": ("commit", [0, 0], [1, 1]),
    "slots must be from 0 to 3": ("reset", [0, 4]),
    "source_slots must be from 0 to 3": ("copy", [1, 4], [0, 1]),
    "target_slots must be from 0 to 3": ("copy", [1, 1], [0, -3]),
    "target_slots must name each slot at most once": ("copy", [0, 1], [2, 2]),
}


class Serving:
    """A pool with drafts of 2 and 1 tokens in its first slots, and a good step to spoil."""

    def __init__(self, family="paper"):
        server = Server(random_layer(family).requires_grad_(False))
        server.step([0, 1], [4, 4])
        server.step([0, 1], [2, 1], commit=False)
        self.layer, self.pool = server.layer, server.pool
        self._before = dataclasses.astuple(self.pool)[:4]

    def step(self, **changes):
        hidden, ids, _ = random_inputs(1, 6)
        good = {"hidden": hidden[0], "input_ids": ids[0], "slots": ints([0, 1]), "cu_seqlens": ints([0, 2, 6])}
        return self.layer.step(**(good | {"pool": self.pool} | changes))

    def move(self, name, *arguments):
        getattr(self.pool, name)(*map(ints, arguments))

    def spoiled_calls(self):
        yield from (lambda changes=changes: self.step(**changes) for changes in BAD_REQUESTS.values())
        yield from (lambda move=move: self.move(*move) for move in BAD_MOVES.values())

    def is_unchanged(self):
        return all(map(torch.equal, self._before, dataclasses.astuple(self.pool)))


@pytest.mark.parametrize("family", ["paper", "deepseek_v41"])
def test_bad_values_raise_before_anything_is_written(family):
    serving = Serving(family)
    for message, call in zip([*BAD_REQUESTS, *BAD_MOVES], serving.spoiled_calls(), strict=True):
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(ValueError, match="outside the vocabulary"):
        serving.step(input_ids=ints([1, 2, 3, 4, 5, VOCAB]))
    with pytest.raises(ValueError, match="token_mask must be bool or hold only 0 and 1"):
        serving.step(token_mask=torch.full((6,), -torch.inf))
    assert serving.is_unchanged()


@pytest.mark.parametrize("family", ["paper", "deepseek_v41"])
def test_bad_arguments_are_named(family):
    serving = Serving(family)
    layer, pool = serving.layer, serving.pool
    for error, message, changes in [
        (TypeError, "hidden must be a tensor", {"hidden": None}),
        (ValueError, r"hidden must have the shape \[6, 2, 24\] or \[6, 48\]", {"hidden": torch.zeros(1, 6, 48)}),
        (RuntimeError, "step is for inference", {"hidden": torch.zeros(6, 48, requires_grad=True)}),
        (TypeError, "input_ids must be int32 or int64", {"input_ids": torch.zeros(6)}),
        (ValueError, "input_ids must have one axis", {"input_ids": torch.zeros(1, 6).long()}),
        (TypeError, "slots must be a tensor, but got list", {"slots": [0, 1]}),
        (ValueError, "slots must be on cpu", {"slots": ints([0, 1], device="meta")}),
        (ValueError, r"slots must have the shape \[6\]", {"cu_seqlens": None}),
        (ValueError, r"cu_seqlens must have the shape \[3\]", {"cu_seqlens": ints([2, 6])}),
        (ValueError, r"token_mask must have the shape \[6\]", {"token_mask": torch.ones(5).bool()}),
        (TypeError, "commit must be a bool", {"commit": 0}),
        (TypeError, "pool must come from this layer's new_pool", {"pool": layer.new_state(2)}),
        (ValueError, "layer 3 got layer 1's", {"pool": Engram(layer.config, 1).new_pool(2)}),
        (ValueError, "pool.tokens must have", {"pool": random_layer(family, max_ngram=5).new_pool(2)}),
        (ValueError, "max_draft=0", {"pool": layer.new_pool(2), "commit": False}),
        (ValueError, "contiguous slots", {"pool": dataclasses.replace(pool, tokens=pool.tokens[:1].expand(4, -1))}),
        (ValueError, r"pool.drafted must have", {"pool": dataclasses.replace(pool, drafted=pool.drafted[:2])}),
    ]:
        with pytest.raises(error, match=message):
            serving.step(**changes)
    for error, message, call in [
        (TypeError, "accepted must be a tensor", lambda: pool.commit(ints([0]), 1)),
        (ValueError, r"accepted must have the shape \[1\]", lambda: pool.commit(ints([0]), ints([1, 1]))),
        (TypeError, "slots must be int32 or int64", lambda: pool.reset(ints([True]))),
        (ValueError, "slots must be from 1", lambda: layer.new_pool(0)),
        (TypeError, "max_draft must be an int", lambda: layer.new_pool(1, max_draft=1.5)),
        (ValueError, "but got both", lambda: layer.prefetch(ints([1]), pool=pool, state=layer.new_state(1))),
        (RuntimeError, "step is for inference", lambda: (layer.table.requires_grad_(), serving.step())),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert serving.is_unchanged()


def test_a_pool_of_other_sizes_or_a_hook_that_would_be_skipped_is_refused():
    serving = Serving()
    for error, options in (TypeError, {"dtype": torch.bfloat16}), (ValueError, {"hidden_size": 16}):
        with pytest.raises(error, match=r"pool\.values must"):
            serving.step(pool=random_layer("paper", **options).new_pool(2))
    serving.layer.gate.register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="neither may be hooked"):
        serving.step()


@pytest.mark.parametrize("device", ["cuda-model"], indirect=True)
def test_the_cuda_kernels_assert(device):
    with off_the_cpu():
        serving = Serving()
        serving.step(slots=ints([-1, -1]))
        for call in serving.spoiled_calls():
            serving.pool.drafted.copy_(ints([2, 1, 0, 0]))
            with pytest.raises(ModelError, match=r"device-side assert: .*twice"):
                call()
        many = torch.arange(200).masked_fill(torch.arange(200) == 199, 150)
        with pytest.raises(ModelError, match="twice"):
            serving.layer.step(torch.zeros(200, 48), many * 0, serving.layer.new_pool(200), many)


@pytest.mark.parametrize("device", ["cuda-model"], indirect=True)
def test_the_cuda_kernels_stay_in_bounds_without_their_asserts(device, monkeypatch):
    """The model fails any access outside the tensors. A slot that is given twice is a race, but within the pool."""
    serving = Serving()
    for name in "check_request_values", "check_move_values":
        monkeypatch.setattr(checks, name, lambda *_: None)
    bound_lists.clear()
    for message, call in zip([*BAD_REQUESTS, *BAD_MOVES], serving.spoiled_calls(), strict=True):
        if "at most once" not in message:
            call()


@pytest.mark.parametrize(("has_assert", "message"), [(True, "twice"), (False, "number of ones in mask")])
def test_the_reference_asserts_on_a_gpu_and_on_an_npu(monkeypatch, has_assert, message):
    monkeypatch.setenv("ENGRAM_BACKEND", "reference")
    give_traits(monkeypatch, has_assert=has_assert)
    with off_the_cpu():
        serving = Serving()
        for call in serving.spoiled_calls():
            with pytest.raises(RuntimeError, match=message):
                call()
    assert serving.is_unchanged()


def test_a_table_that_other_ranks_wait_for_hears_of_an_empty_or_refused_step():
    serving, heard = Serving(), []
    serving.layer.table.register_forward_hook(lambda table, inputs, values: heard.append(values.numel()))
    serving.layer.table.abandon_lookup = lambda: heard.append("abandoned")
    serving.step(slots=ints([0])[:0], cu_seqlens=ints([0]))
    with pytest.raises(ValueError, match="twice"):
        serving.step(slots=ints([1, 1]))
    assert heard == [0, "abandoned"]
