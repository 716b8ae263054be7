"""Tests of the direction that a sweep infers from the name of its metric."""

from pathlib import Path

import pytest

from lightning_qn.cli.direction import infer_direction
from tests.helpers.commands import run_command

METRICS_BY_DIRECTION = {
    "minimize": "loss seconds relative_l2 val/acceleration_mse val/dice_loss val/HammingDistance",
    "maximize": "val/accuracy val/iou val/mAP val/dice valF1 val_acc5 val/explained_variance",
    None: "val/acceleration val/score val/neg_log_loss val/loss_dice val/heatmap",
}


@pytest.mark.parametrize(("expected", "metrics"), METRICS_BY_DIRECTION.items())
def test_direction_follows_whole_words_and_torchmetrics(expected, metrics):
    actual = {metric: infer_direction(metric) for metric in metrics.split()}
    assert actual == dict.fromkeys(metrics.split(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("sweep_argument", ["-m", "sweep=optuna"])
def test_sweep_requires_unknown_direction_before_training(sweep_argument):
    completed = run_command(sweep_argument, "seed=0,1", "metric=val/score")
    assert completed.returncode == 1
    assert "Add direction=minimize or direction=maximize" in completed.stderr
    assert "Traceback" not in completed.stderr
    assert not Path("multirun").exists()
