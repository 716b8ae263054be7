"""Tests of a user's own module, data and configs, with the command and with LightningCLI."""

import shutil
import sys
from pathlib import Path

import pytest
from lightning.pytorch.cli import LightningCLI
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression

from lightning_qn import QuasiNewtonMixin
from tests.helpers.commands import run_command, run_training

pytestmark = pytest.mark.slow

PROJECT_DIRECTORY = Path(__file__).parents[2] / "examples" / "own_project"
PROJECT_ARGUMENTS = ["--config-dir", "own_project/conf", "task=diabetes"]


@pytest.fixture(autouse=True)
def _copy_project(tmp_path):
    shutil.copytree(PROJECT_DIRECTORY, tmp_path / "own_project")


@pytest.fixture
def optimal_loss():
    inputs, targets = load_diabetes(return_X_y=True)
    return ((LinearRegression().fit(inputs, targets).predict(inputs) - targets) ** 2).mean()


@pytest.mark.parametrize("overrides", [[], ["trainer=ddp_spawn"]])
def test_module_without_mixins_reaches_optimum(overrides, optimal_loss):
    result, output = run_training(*PROJECT_ARGUMENTS, *overrides)
    assert result["loss"] == pytest.approx(optimal_loss, rel=1e-12)
    assert "optimizer= replaces Regression.configure_optimizers" in output


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.batchsize=3", "Did you mean 'batch_size'?"),
        (
            "model._target_=torch.nn.Identity",
            "must instantiate a lightning.pytorch.LightningModule",
        ),
        ("model._target_=regresion.Regression", "regresion"),
    ],
)
def test_invalid_user_config_gives_error_without_traceback(override, message):
    completed = run_command(*PROJECT_ARGUMENTS, override)
    assert message in completed.stderr
    assert "Traceback" not in completed.stderr


@pytest.mark.parametrize(
    ("name", "is_quasi_newton"),
    [("LBFGS", True), ("SSBroyden", True), ("Adam", False), ("AdaMax", False)],
)
def test_lightning_cli_builds_each_optimizer(name, is_quasi_newton, optimal_loss, monkeypatch):
    monkeypatch.syspath_prepend(PROJECT_DIRECTORY)
    monkeypatch.setattr(sys, "argv", ["cli"])
    from regression import Diabetes, Regression

    class Model(QuasiNewtonMixin, Regression):
        pass

    arguments = [
        "fit",
        "--trainer.accelerator=cpu",
        "--trainer.precision=64-true",
        f"--trainer.max_epochs={30 if is_quasi_newton else 1}",
        f"--optimizer=lightning_qn.{name}",
        "--optimizer.lr=0.5",
        "--optimizer.weight_decay=0",
    ]
    if is_quasi_newton:
        arguments += ["--optimizer.line_search_fn=backtracking", "--optimizer.history_size=9"]
    optimizer = LightningCLI(Model, Diabetes, args=arguments).trainer.optimizers[0]
    assert (type(optimizer).__name__, optimizer.defaults["lr"]) == (name, 0.5)
    if is_quasi_newton:
        assert optimizer.status.loss == pytest.approx(optimal_loss, rel=1e-9)
