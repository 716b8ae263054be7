"""Tests for task=burgers."""

import math
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread
from scipy.io import loadmat

from lightning_qn.tasks.burgers import BurgersPINN
from lightning_qn.tasks.cole_hopf import (
    GRID_SHAPE,
    compute_exact_solution,
    compute_reference_solution,
)
from lightning_qn.tasks.collocation import CollocationDataModule
from tests.helpers.commands import run_training
from tests.helpers.problems import max_abs_error

SMALL_RUN_OVERRIDES = [
    "task=burgers",
    "optimizer=adam_ssbroyden",
    "data.points=1001",
    "task.warm_up.epochs=2",
]


def test_exact_solution_matches_published_data(outside_data):
    published = loadmat(outside_data / "pinn" / "burgers_shock.mat")
    x, t, u = (tensor.reshape(GRID_SHAPE) for tensor in compute_reference_solution())
    assert max_abs_error(x[:, :1], published["x"]) < 1e-15
    assert max_abs_error(t[:1].T, published["t"]) < 1e-15
    assert max_abs_error(u, published["usol"]) < 1e-10


def test_exact_solution_has_zero_residual():
    model = BurgersPINN()
    model.forward = compute_exact_solution
    x, t = torch.rand(2, 500, dtype=torch.float64)
    assert max_abs_error(model.residual(x**4 - 0.01, t), 0) < 1e-8


def test_untrained_model_satisfies_initial_and_boundary_conditions():
    model = BurgersPINN().double()
    coordinates = torch.rand(9, dtype=torch.float64)
    assert (
        max_abs_error(model(coordinates, 0 * coordinates), -torch.sin(math.pi * coordinates)) == 0
    )
    assert max_abs_error(model(torch.tensor([-1.0, 1.0]).double(), coordinates[:2]), 0) < 1e-15


def test_sampling_is_adaptive_unbiased_and_seeded_by_epoch():
    model = BurgersPINN()
    data = CollocationDataModule(2000, floor=1)
    model.residual = lambda x, t: (x.abs() < 0.1).to(x)
    x, t, weights = data.sample_points(model, epoch=0)
    assert (x.abs() < 0.1).double().mean() == pytest.approx(0.55, abs=0.02)
    assert (weights * x * x * t).mean() == pytest.approx(1 / 6, abs=2e-3)
    assert 0 <= t.min() < 0.01 < 0.99 < t.max() <= 1
    assert torch.equal(x, data.sample_points(model, epoch=0)[0])
    assert not torch.equal(x, data.sample_points(model, epoch=1)[0])


def load_trained_model(run_directory):
    checkpoint = torch.load(Path(run_directory, "checkpoints", "last.ckpt"), weights_only=True)
    model = BurgersPINN(**checkpoint["hyper_parameters"]).double()
    model.load_state_dict(checkpoint["state_dict"])
    return model


@pytest.mark.slow
def test_short_run_resolves_shock_and_plots_solution():
    result, output = run_training(
        *SMALL_RUN_OVERRIDES, "task.max_iter=100", "trainer.max_epochs=17"
    )
    x, t, u = compute_reference_solution()
    error = ((load_trained_model("run")(x, t) - u).norm() / u.norm()).item()
    assert result["metrics"]["relative_l2"] == pytest.approx(error, rel=1e-6)
    assert error < 1e-2
    assert imread("run/solution.png").std() > 0.1
    assert "Phase 2 of 2: SSBroyden" in output
    assert "Warning" not in output


@pytest.mark.slow
def test_resumed_run_matches_uninterrupted_run():
    overrides = [*SMALL_RUN_OVERRIDES, "task.max_iter=10", "trainer.devices=2"]
    uninterrupted, _ = run_training(
        *overrides, "trainer.max_epochs=5", run_directory="uninterrupted"
    )
    run_training(*overrides, "trainer.max_epochs=3", run_directory="first")
    resumed, _ = run_training(
        *overrides, "trainer.max_epochs=5", "ckpt_path=first/checkpoints/last.ckpt"
    )
    assert (resumed["loss"], resumed["metrics"]) == (
        uninterrupted["loss"],
        uninterrupted["metrics"],
    )
    assert resumed["iterations"] == uninterrupted["iterations"]
