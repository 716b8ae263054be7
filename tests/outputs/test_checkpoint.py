"""Tests of the checkpoint callback."""

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_qn.distributed.communicator import mark_raised_on_all_ranks
from lightning_qn.outputs import checkpoint


class FailingModel(BoringModel):
    def on_train_epoch_end(self):
        raise mark_raised_on_all_ranks(RuntimeError("injected failure"))


@pytest.fixture
def spawned_rank_trainer(tmp_path, monkeypatch):
    """A Trainer whose checkpoint callback acts as it does in a rank of ddp_spawn."""
    monkeypatch.setattr(checkpoint, "uses_spawn_launcher", lambda trainer: True)
    return Trainer(
        accelerator="cpu",
        callbacks=[checkpoint.LastCheckpoint(tmp_path / "last.ckpt", interval_seconds=1000)],
        plugins=[checkpoint.AtomicCheckpointIO()],
        max_epochs=1,
        limit_train_batches=2,
        limit_val_batches=0,
        logger=False,
    )


def test_fit_loop_is_restored_after_fit(spawned_rank_trainer):
    spawned_rank_trainer.fit(BoringModel())
    assert "run" not in vars(spawned_rank_trainer.fit_loop)
    assert torch.load("last.ckpt", weights_only=True)["global_step"] == 2


def test_fit_loop_is_restored_after_exception(spawned_rank_trainer):
    with pytest.raises(RuntimeError, match="injected failure"):
        spawned_rank_trainer.fit(FailingModel())
    assert "run" not in vars(spawned_rank_trainer.fit_loop)
    assert torch.load("last.ckpt", weights_only=True)["global_step"] == 2
