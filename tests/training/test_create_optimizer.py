import copy
import functools
import io
import math
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import lr_scheduler

from engram.optim import RowAdam, Sinkhorn, create_optimizer, table_parameters
from tests.training.models import Model, assert_same_weights, batch, train


def by_hand(model, steps, lr, decay, table_lr, betas=(0.9, 0.999), eps=1e-8, max_norm=math.inf):
    """PyTorch's own optimizers, and clipping from the dense gradients."""
    named, table = dict(model.named_parameters()), model.memory.table
    matrices = [named.pop(f"{name}.weight") for name in ("words", "head", "memory.projection", "memory.conv")]
    del named["memory.table.weight"]
    groups = [{"params": matrices, "weight_decay": decay}, {"params": named.values(), "weight_decay": 0.0}]
    of_table = torch.optim.SparseAdam if table.sparse else torch.optim.Adam
    optimizers = torch.optim.AdamW(groups, lr, betas, eps), of_table([table.weight], table_lr, betas, eps)
    for step in range(steps):
        model.zero_grad()
        model(batch(step)).backward()
        norm = math.sqrt(sum(each.grad.to_dense().square().sum() for each in model.parameters()))
        for each in model.parameters():
            each.grad *= min(1, max_norm / (norm + 1e-6))
        for optimizer in optimizers:
            optimizer.step()
    return model


@pytest.mark.parametrize("sparse", [True, False])
def test_it_takes_the_steps_of_pytorchs_own_optimizers(sparse):
    def build():
        return Model(sparse=sparse).double()

    model = build()
    optimizer = create_optimizer(model, 0.01, 0.5)
    assert optimizer.param_groups[0]["fused"]
    assert_same_weights(train(model, optimizer, range(4)), by_hand(build(), 4, 0.01, 0.5, 0.05), 1e-9)

    model = build()
    optimizer = create_optimizer(model, 0.01, betas=(0.5, 0.6), eps=1e-3, table_lr=0.2, max_grad_norm=0.1)
    assert_same_weights(
        train(model, optimizer, range(4)), by_hand(build(), 4, 0.01, 0, 0.2, (0.5, 0.6), 1e-3, 0.1), 1e-9
    )
    assert optimizer.grad_norm > 0.1
    assert [group["lr_scale"] for group in optimizer.param_groups] == [1, 1, 20]


@pytest.mark.parametrize("sparse", [True, False])
def test_either_part_can_be_another_optimizer(sparse):
    model, expected = Model(sparse=sparse), Model(sparse=sparse)
    sgd = functools.partial(torch.optim.SGD, momentum=0.9)
    train(model, create_optimizer(model, 0.1, optimizer=sgd, table_optimizer=Sinkhorn), range(3))
    (table,) = table_parameters(expected)
    parts = sgd([each for each in expected.parameters() if each is not table], lr=0.1), Sinkhorn([table], 0.5)
    for step in range(3):
        expected(batch(step)).backward()
        for part in parts:
            part.step()
            part.zero_grad()
    assert_same_weights(model, expected)


def test_a_table_that_trains_alone_gets_row_adam():
    model = Model().requires_grad_(False)
    model.memory.table.requires_grad_(True)
    assert type(create_optimizer(model, 0.1)) is RowAdam


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 5),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.01, 0.01, 0.05], total_steps=10),
    ],
)
def test_a_schedule_reaches_both_parts_also_after_a_load(schedule):
    optimizer = create_optimizer(model := Model(), 0.01)
    scheduler = schedule(optimizer)
    for step in range(2):
        train(model, optimizer, [step])
        optimizer.load_state_dict(optimizer.state_dict())
        scheduler.step()
    dense, sparse = (part.param_groups[0]["lr"] for part in optimizer.parts)
    assert (dense, sparse) == pytest.approx((scheduler.get_last_lr()[0], 5 * dense))


def test_a_closure_and_a_scaler_give_the_plain_steps():
    models = [Model().double() for _ in range(3)]
    plain, closed, scaled = (create_optimizer(model, 0.01, max_grad_norm=0.1) for model in models)
    train(models[0], plain, range(3))
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(3):

        def closure(step=step):
            closed.zero_grad()
            (loss := models[1](batch(step))).backward()
            return loss

        assert closed.step(closure) > 0
        for factor in math.inf, 1:  # the first is skipped, by both parts
            scaler.scale(models[2](batch(step)) * factor).backward()
            scaler.step(scaled)
            scaler.update()
            scaled.zero_grad()
    for model in models[1:]:
        assert_same_weights(model, models[0], 1e-12)


def through_a_file(model, optimizer, folder):
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    new = create_optimizer(other := Model(1), 0.5, max_grad_norm=0.1)
    for each, state in zip((other, new), torch.load(io.BytesIO(file.getvalue())), strict=True):
        each.load_state_dict(state)
    return other, new


def through_dcp(model, optimizer, folder):
    dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder)
    new = create_optimizer(other := Model(1), 0.5, max_grad_norm=0.1)
    dcp.load(state := dict(zip("01", get_state_dict(other, new), strict=True)), checkpoint_id=folder)
    set_state_dict(other, new, model_state_dict=state["0"], optim_state_dict=state["1"])
    return other, new


RESUMES = {
    "file": through_a_file,
    "dcp": through_dcp,
    "deepcopy": lambda model, optimizer, folder: copy.deepcopy((model, optimizer)),
    "pickle": lambda model, optimizer, folder: pickle.loads(pickle.dumps((model, optimizer))),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("way", RESUMES)
def test_a_resumed_run_has_the_same_bits(way, tmp_path):
    optimizer = create_optimizer(model := Model(), 0.01, max_grad_norm=0.1)
    resumed = RESUMES[way](train(model, optimizer, range(2)), optimizer, tmp_path)
    assert_same_weights(train(*resumed, range(2, 4)), train(model, optimizer, range(2, 4)))


def test_the_state_has_pytorchs_shape_also_with_a_group_that_came_later():
    optimizer, extra = create_optimizer(model := Model(), 0.01), torch.nn.Parameter(torch.ones(3))
    optimizer.add_param_group({"params": [extra]})
    extra.grad = torch.ones(3)
    train(model, optimizer, range(1))
    saved, weights = optimizer.state_dict(), [each for group in optimizer.param_groups for each in group["params"]]
    assert saved.keys() == {"state", "param_groups"}
    assert [key for group in saved["param_groups"] for key in group["params"]] == list(range(len(weights)))
    assert weights[-1] is extra
    assert all(saved["state"][key]["exp_avg"] is optimizer.state[each]["exp_avg"] for key, each in enumerate(weights))
    with pytest.raises(ValueError, match=r"groups of \[\d, \d, 1\] weights"):
        create_optimizer(Model(), 0.01).load_state_dict(saved)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": Model().parameters()}, "model must be a torch.nn.Module"),
        ({"model": Model().requires_grad_(False)}, "all are frozen"),
        ({"lr": "1e-3"}, "lr must be a number"),
        ({"table_lr": math.nan}, "table_lr must be finite"),
        ({"max_grad_norm": 0}, "max_grad_norm must be above 0"),
        ({"optimizer": torch.optim.SGD(Model().parameters())}, "optimizer must be a class or a function"),
        ({"optimizer": torch.optim.SGD, "table_optimizer": Sinkhorn, "betas": (0.5, 0.5)}, "betas must be None"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create_optimizer(**{"model": Model(), "lr": 0.01} | options)
