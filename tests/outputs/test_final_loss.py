"""Tests of the objective that result.json reports."""

from pathlib import Path

import pytest

from tests.helpers.commands import run_training

CONFIG_DIRECTORY = Path(__file__).parents[2] / "examples" / "own_project" / "conf"


@pytest.mark.slow
def test_final_loss_counts_each_row_once_under_adam_on_three_ranks():
    arguments = ["--config-dir", CONFIG_DIRECTORY, "task=diabetes"]
    arguments += ["optimizer=adam", "optimizer.lr=0", "trainer.max_epochs=1"]
    expected, _ = run_training(*arguments, "trainer.devices=1", run_directory="one_rank")
    actual, _ = run_training(*arguments, "trainer.devices=3", run_directory="three_ranks")
    assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-12)
