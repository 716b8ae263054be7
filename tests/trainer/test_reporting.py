"""Logged metrics, the progress bar, and the messages at the end of a fit."""

import csv
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import (
    TQDMProgressBar,
)
from lightning.pytorch.loggers import CSVLogger

from tests.helpers.modules import (
    Softmax,
    fit_model,
    get_status,
    make_digit_loader,
)


def test_reports_progress_to_logger_and_progress_bar_and_logs_stop_reason(
    messages, capsys, monkeypatch
):
    monkeypatch.setenv("COLUMNS", "300")
    monkeypatch.setenv("LINES", "50")
    logger = CSVLogger(".")
    bar_options = {"enable_progress_bar": True, "callbacks": TQDMProgressBar()}
    trainer = fit_model(Softmax(), make_digit_loader(40, 16), logger=logger, **bar_options)
    status, stdout = get_status(trainer), capsys.readouterr().out
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    assert len(rows) == trainer.global_step == trainer.current_epoch < 100
    for name in ("loss", "grad_norm", "step_length", "iterations", "evaluations"):
        assert float(rows[-1][f"qn/{name}"]) == getattr(status, name)
        assert f"qn/{name}=" in stdout
    assert "650 parameters" in messages.text
    assert status.reason.message in messages.text


def test_run_stopped_by_trainer_is_reported_as_not_converged(messages):
    trainer = fit_model(Softmax(max_iter=2), make_digit_loader(40, 16), max_steps=3)
    assert (trainer.global_step, get_status(trainer).iterations) == (3, 6)
    assert "has not converged" in messages.text


def test_line_search_failure_warns_and_stops_fit():
    class NegatedGradientSoftmax(Softmax):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return 2 * loss.detach() - loss

    with pytest.warns(RuntimeWarning, match="No step lowers the loss"):
        assert fit_model(NegatedGradientSoftmax(), make_digit_loader(40, 40)).current_epoch == 2
