"""Convergence is reported only at a minimum, in any units and from any start."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from scipy.optimize import minimize as minimize_with_scipy
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from lightning_qn import LBFGS, QuasiNewtonMixin, SSBroyden
from tests.helpers.modules import fit_model, get_status
from tests.helpers.problems import (
    make_closure,
    make_problem,
    minimize,
    rosenbrock,
    step_until_finished,
)
from tests.helpers.processes import run_on_ranks
from tests.helpers.scaled_problems import make_scaled_problem, solve_scaled_problem
from tests.helpers.serialization import save_and_load

METHODS = [LBFGS, SSBroyden]
DTYPES = [torch.float32, torch.float64]
# The scale and offset of each of the first columns.
COLUMNS = {
    "unix_seconds": ([1e7], [1.7e9], torch.float64),
    "price": ([1e5], [3e5], torch.float32),
    "microseconds": ([1e12], [1.7e15], torch.float64),
    "16_digits": ([1e15], [5e15], torch.float64),
    "range_1e18_float32": ([1e12, 1e-6], [3e12, 0], torch.float32),
    "range_1e18_float64": ([1e12, 1e-6], [1e18, 1e-3], torch.float64),
}


def make_least_squares(name):
    """Return inputs, targets, and the minimum of the mean squared error from LAPACK."""
    scales, offsets, dtype = COLUMNS[name]
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(200, 6))
    targets = inputs @ generator.normal(size=6) + 0.5 + 0.3 * generator.normal(size=200)
    inputs[:, : len(scales)] = inputs[:, : len(scales)] * scales + offsets
    design = np.c_[(inputs - inputs.mean(0)) / inputs.std(0), np.ones(200)]
    minimum = np.linalg.lstsq(design, targets, rcond=None)[1].item() / 200
    return torch.tensor(inputs, dtype=dtype), torch.tensor(targets, dtype=dtype)[:, None], minimum


class LinearRegression(QuasiNewtonMixin, LightningModule):
    def __init__(self, method):
        super().__init__()
        self.layer, self.method = nn.Linear(6, 1), method

    def training_step(self, batch):
        return mse_loss(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.method(self.parameters())


def fit_least_squares(name, method, rows=slice(None), **options):
    inputs, targets, _ = make_least_squares(name)
    torch.manual_seed(0)
    layer = nn.Linear(6, 1, dtype=inputs.dtype)
    optimizer = method(layer.parameters(), **options)
    closure = make_closure(optimizer, lambda: mse_loss(layer(inputs[rows]), targets[rows]))
    return step_until_finished(optimizer, closure, weight=len(inputs[rows]))


@pytest.mark.parametrize("seed", range(32))
def test_solves_problem_in_random_units(seed):
    problem = make_scaled_problem(seed)
    weights, status = solve_scaled_problem(problem)
    assert problem.is_solved_by(weights)
    assert status.converged


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", COLUMNS)
def test_solves_least_squares_with_large_column(name, method):
    status = fit_least_squares(name, method)
    assert status.converged
    assert status.loss == pytest.approx(make_least_squares(name)[2], rel=1e-4)


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("starts_at_zero", [False, True])
def test_mixin_solves_least_squares_with_large_column(name, starts_at_zero):
    inputs, targets, minimum = make_least_squares(name)
    precision = "64-true" if inputs.dtype == torch.float64 else "32-true"
    loader = DataLoader(TensorDataset(inputs, targets), batch_size=100, shuffle=True)
    model = LinearRegression(LBFGS)
    if starts_at_zero:
        nn.init.zeros_(model.layer.weight)
    trainer = fit_model(model, loader, precision=precision)
    assert trainer.optimizers[0].preconditioned == starts_at_zero
    assert get_status(trainer).converged
    assert get_status(trainer).loss == pytest.approx(minimum, rel=1e-4)


def fit_on_unequal_shards():
    rows = slice(0, 150) if dist.get_rank() == 0 else slice(150, None)
    return [
        fit_least_squares("unix_seconds", method, rows, shard_history=is_sharded)
        for method in METHODS
        for is_sharded in (False, True)
    ]


@pytest.mark.slow
def test_two_ranks_solve_least_squares_with_large_column():
    first, second = run_on_ranks(2, fit_on_unequal_shards)
    assert first == second
    for status in first:
        assert status.converged
        assert status.loss == pytest.approx(make_least_squares("unix_seconds")[2], rel=1e-8)


@pytest.mark.parametrize("method", METHODS)
def test_solves_rosenbrock_from_distant_start_in_float32(method):
    _, status = minimize(rosenbrock, [1000.0] * 7, torch.float32, method=method)
    assert status.converged
    assert status.loss < 1e-6


@pytest.mark.parametrize("method", METHODS)
def test_fits_degree_10_polynomial_in_monomial_basis(method):
    x = np.linspace(-8.78, -3.13, 82)
    y = 0.77 + 0.13 / (1 + np.exp(-3 * (x + 6.5))) + np.random.default_rng(0).normal(0, 0.003, 82)
    minimum = np.mean((np.polynomial.Chebyshev.fit(x, y, 10)(x) - y) ** 2)
    powers, targets = torch.tensor(np.vander(x, 11)), torch.tensor(y)
    _, status = minimize(lambda w: mse_loss(powers @ w, targets), [0.0] * 11, method=method)
    assert status.converged
    assert status.loss == pytest.approx(minimum, rel=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_resume_after_rescaling_is_bit_exact(method):
    inputs, targets, _ = make_least_squares("range_1e18_float64")

    def compute_loss(w):
        return mse_loss(inputs @ w[:6] + w[6], targets[:, 0])

    x, optimizer, closure = make_problem(compute_loss, [0.1] * 7, method=method, max_iter=1)
    saved = []
    while not optimizer.status.finished:
        saved.append((x.tolist(), save_and_load(optimizer.state_dict())))
        optimizer.step(closure)
    assert "scale" in saved[-1][1]["quasi_newton"]["run"]["solver"]
    for weights, state in saved[:: len(saved) // 4 + 1]:
        resumed_x, resumed, resumed_closure = make_problem(compute_loss, weights, method=method)
        resumed.load_state_dict(state)
        assert step_until_finished(resumed, resumed_closure) == optimizer.status
        assert torch.equal(resumed_x, x)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-6), (torch.float64, 1e-12)])
def test_fits_normal_distribution_with_scale_near_bound(dtype, bound):
    for seed in range(40):
        values = np.random.default_rng(seed).normal(1, 0.1, 50)
        samples = torch.tensor(values, dtype=dtype)

        def compute_loss(p, samples=samples):
            return p[1].log() + ((samples - p[0]) / p[1]).square().mean() / 2

        bounds = (np.array([-np.inf, bound]), None)
        _, status = minimize(compute_loss, [0.0, 1.0], dtype, bounds=bounds)
        assert status.converged
        assert status.loss == pytest.approx(math.log(values.std()) + 0.5, abs=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_survives_huge_loss_at_bound(dtype):
    x, status = minimize(lambda x: (x + 1 / x).sum(), [1500.0], dtype, bounds=(1e-12, None))
    assert status.converged
    assert x.item() == pytest.approx(1, abs=1e-3)
    assert status.evaluations < 200


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("search", ["strong_wolfe", "backtracking", None])
@pytest.mark.parametrize(
    "function",
    [torch.sum, lambda x: x[0] ** 2 - x[1], lambda x: -(1 + x * x).pow(0.25).sum()],
    ids=["linear", "trough", "concave"],
)
def test_unbounded_objective_fails_with_every_line_search(function, search, dtype):
    assert minimize(function, [1.0, 2.0], dtype, line_search_fn=search)[1].failed


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("method", METHODS)
def test_oscillating_fixed_steps_end_without_false_convergence(method):
    _, status = minimize(
        lambda x: x.abs().sum() + 1, [1.3, 2.1], method=method, line_search_fn=None
    )
    assert status.failed or status.loss == pytest.approx(1)


def test_initial_guess_supplies_the_units():
    times = torch.linspace(0, 3e-6, 30, dtype=torch.float64)
    targets = 5e4 * torch.exp(-1e6 * times) + 300 * torch.randn(30)

    def compute_loss(p):
        return mse_loss(p[0] * torch.exp(-p[1] * 1e12 * times), targets)

    units = torch.tensor([1e4, 1e-6], dtype=torch.float64)
    reference = minimize_with_scipy(
        lambda p: compute_loss(torch.tensor(p) * units).item(), [5, 1], method="Nelder-Mead"
    )
    _, status = minimize(compute_loss, [2e4, 3e-6])
    assert status.loss == pytest.approx(reference.fun, rel=1e-6)
    assert status.evaluations < 50


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("search", ["strong_wolfe", "backtracking"])
@pytest.mark.parametrize("method", METHODS)
def test_unbounded_diagonal_valley_fails(method, search):
    def compute_loss(w):
        return (w[0] - w[1]) ** 2 - 1e-3 * w.sum()

    assert minimize(compute_loss, [1.0, 2.0], method=method, line_search_fn=search)[1].failed


@pytest.mark.parametrize("dtype", DTYPES)
def test_converges_where_loss_is_difference_of_large_terms(dtype):
    for _ in range(10):
        inputs, expected = torch.randn(80, 4, dtype=dtype), torch.randn(4, dtype=dtype)
        gram, targets = inputs.T @ inputs, inputs @ expected

        def compute_loss(w, gram=gram, moment=inputs.T @ targets, constant=targets @ targets):
            return w @ gram @ w - 2 * moment @ w + constant

        x, status = minimize(compute_loss, [0.0] * 4, dtype)
        assert status.converged
        assert x.tolist() == pytest.approx(expected.tolist(), abs=1e-2)
