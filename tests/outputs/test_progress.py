"""Tests of the progress bar and the TensorBoard log."""

import re
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_qn.outputs.curve import read_curve
from tests.helpers.commands import run_training


@pytest.mark.slow
def test_bar_advances_within_one_window_and_tensorboard_logs_loss():
    _, output = run_training(
        "optimizer.lr=1e-3",
        "optimizer.line_search_fn=backtracking",
        "optimizer.max_iter=30",
        "trainer.max_epochs=1",
        "logger=tensorboard",
        TQDM_MININTERVAL="0",
    )
    displayed_iterations = re.findall(r"iteration (\d+)/30 .*?loss [\d.]+, grad \d", output)
    assert set(map(int, displayed_iterations)) == set(range(1, 31))
    events = EventAccumulator("run/tensorboard/version_0").Reload()
    assert events.Scalars("qn/loss")[0].value == pytest.approx(read_curve(Path("run"))[-1].loss)
