"""What a fit says about itself: logs for each window, notes at the end, and early errors."""

import csv
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn

from lightning_qn import LBFGS, Adam, Phase, Phases, QuasiNewtonMixin
from tests.helpers.modules import fit_model, get_status, make_trainer
from tests.helpers.regression import Regression, make_hidden_layer_net, make_regression_loader


@pytest.mark.filterwarnings("error:The number of training batches")
@pytest.mark.parametrize("accumulate_grad_batches", [1, 3])
def test_logs_step_metrics_for_every_window(accumulate_grad_batches):
    class Logging(Regression):
        def training_step(self, batch, batch_idx):
            self.log("batch", float(batch_idx))
            return super().training_step(batch, batch_idx)

    logger, model = CSVLogger("."), Logging(max_iter=1)
    model.qn_window = 2
    options = {"logger": logger, "accumulate_grad_batches": accumulate_grad_batches}
    fit_model(model, make_regression_loader(), max_epochs=2, **options)
    rows = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    assert [float(row["batch"]) for row in rows if row["batch"]] == [1, 3, 1, 3]


def test_rich_progress_bar_shows_small_values(capsys, monkeypatch):
    pytest.importorskip("rich")
    monkeypatch.setenv("COLUMNS", "300")
    bar = RichProgressBar(leave=True, console_kwargs={"width": 300})
    options = {"enable_progress_bar": True, "callbacks": bar}
    status = get_status(fit_model(Regression(), make_regression_loader(), **options))
    assert 0 < status.grad_norm < 1e-4
    assert f"qn/grad_norm: {status.grad_norm:.5g}" in capsys.readouterr().out
    assert bar.theme.metrics_format == ".3f"


@pytest.mark.parametrize(
    ("dropout", "loader_options", "is_changing"),
    [
        (0.0, {"shuffle": True}, False),
        (0.0, {"drop_last": True}, False),
        (0.0, {"shuffle": True, "drop_last": True}, True),
        (0.2, {}, True),
    ],
)
def test_reports_objective_that_changes_between_epochs(
    messages, dropout, loader_options, is_changing
):
    model = Regression(lambda: make_hidden_layer_net(nn.Dropout(dropout)), max_iter=3)
    fit_model(model, make_regression_loader(16, **loader_options), max_epochs=3)
    assert ("objective changed between epochs" in messages.text) == is_changing


@pytest.mark.parametrize(("max_epochs", "has_run"), [(1, False), (2, False), (3, True)])
def test_reports_phase_that_never_ran(messages, max_epochs, has_run):
    class Phased(Regression):
        def configure_optimizers(self):
            return Phases(self.parameters(), [Phase(partial(Adam), epochs=2), Phase(LBFGS)])

    fit_model(Phased(), make_regression_loader(), max_epochs=max_epochs)
    assert ("Phase 2 of 2 (LBFGS) never ran" in messages.text) != has_run


class ScheduledTarget(QuasiNewtonMixin, LightningModule):
    """A fit without data, whose optimum moves from 1 to 3 in epoch 4."""

    def __init__(self):
        super().__init__()
        self.value = nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        return (self.value - (3 if self.current_epoch >= 4 else 1)).cosh()

    def configure_optimizers(self):
        return LBFGS(self.parameters(), max_iter=3)


def test_min_epochs_keeps_fit_going_until_scheduled_loss_converges(messages):
    model = ScheduledTarget()
    fit_model(model, [0])
    assert model.value.item() == pytest.approx(1)
    assert "min_epochs" in messages.text
    model = ScheduledTarget()
    assert get_status(fit_model(model, [0], min_epochs=5)).converged
    assert model.value.item() == pytest.approx(3)


@pytest.mark.parametrize("loader", [[0], [0.0, 0.0], ["x"], range(1), [torch.zeros(1)], [[0]]])
def test_fit_without_data_accepts_placeholder_loader(loader):
    model = ScheduledTarget()
    fit_model(model, loader)
    assert model.value.item() == pytest.approx(1)


def test_nan_in_data_is_reported_with_batch_index():
    loader = make_regression_loader()
    loader.dataset.tensors[0][27, 1] = torch.nan
    with pytest.raises(ValueError, match=r"not finite.* in the data of batch 2 "):
        fit_model(Regression(), loader)


def test_lr_find_is_refused():
    model = Regression()
    model.lr = 1.0
    with pytest.raises(ValueError, match="does not support lr_find"):
        Tuner(make_trainer()).lr_find(model, make_regression_loader())
    assert model.lr == 1.0
