"""Lightning's own `Trainer`, with automatic optimization."""

import lightning
import pytest
import torch

from engram.optim import create_optimizer, param_groups
from tests.training.models import Model, assert_same_weights, batch

BATCHES = [batch(seed) for seed in range(4)]


def optimizer_and_schedule(model):
    optimizer = create_optimizer(model, 0.01, 0.1, max_grad_norm=0.1)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)


class Module(lightning.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.model = Model(seed)

    def training_step(self, ids):
        return self.model(ids)

    def configure_optimizers(self):
        optimizer, schedule = optimizer_and_schedule(self.model)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def fit(module, epochs, checkpoint=None, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, accumulate_grad_batches=2, **quiet, **options)
    trainer.fit(module, torch.utils.data.DataLoader(BATCHES, batch_size=None), ckpt_path=checkpoint)
    return trainer


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_it_takes_the_steps_of_a_plain_loop_and_resumes_exactly(tmp_path, precision):
    expected = Model()
    optimizer, schedule = optimizer_and_schedule(expected)
    for pair in [BATCHES[:2], BATCHES[2:]] * 3:
        for ids in pair:
            with torch.autocast("cpu", enabled=precision == "bf16-mixed"):
                loss = expected(ids)
            (loss / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    assert optimizer.grad_norm > 0.1
    assert not torch.equal(expected.memory.table.weight, Model().memory.table.weight)

    fit(whole := Module(), 3, precision=precision)
    fit(Module(), 1, precision=precision).save_checkpoint(tmp_path / "first.ckpt")
    fit(resumed := Module(1), 3, tmp_path / "first.ckpt", precision=precision)
    assert_same_weights(whole.model, expected)
    assert_same_weights(resumed.model, expected)


def test_adamw_alone_is_refused():
    class WithoutTheTable(Module):
        def configure_optimizers(self):
            return torch.optim.AdamW(param_groups(self.model, 0.01, 0.1))

    with pytest.raises(RuntimeError, match="no optimizer steps it"):
        fit(WithoutTheTable(), 24)
