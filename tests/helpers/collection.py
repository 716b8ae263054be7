"""Standard test problems, and evaluation counts of this package and SciPy's L-BFGS-B on them."""

import contextlib
import math
from typing import NamedTuple

import numpy as np
import scipy.optimize
import torch
from sklearn.datasets import load_breast_cancer, load_diabetes
from threadpoolctl import threadpool_limits
from torch.nn.functional import pad, softplus

from tests.helpers.problems import load_digit_rows, make_problem, rosenbrock

MAX_EVALUATIONS = 3000


class BenchmarkProblem(NamedTuple):
    """An objective function, its initial point, and its lower and upper bounds."""

    function: object
    start: list
    low: object = -math.inf
    high: object = math.inf


def _sum_squares(*residuals):
    return sum(residual.square().sum() for residual in residuals)


def _helical_valley(x):
    theta = torch.atan(x[1] / x[0]) / (2 * math.pi) + 0.5 * (x[0] < 0)
    return _sum_squares(10 * (x[2] - 10 * theta), 10 * (x[:2].norm() - 1), x[2])


def _powell_singular(x):
    a, b, c, d = x.view(-1, 4).T
    return _sum_squares(a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2)


def _wood(x):
    coupling = _sum_squares(10**0.5 * (x[1] + x[3] - 2), (x[1] - x[3]) / 10**0.5)
    return rosenbrock(x[:2]) + rosenbrock(x[2:], b=90) + coupling


def _box_3d(x):
    t = torch.arange(1, 11, dtype=x.dtype) / 10
    return _sum_squares(
        (-t * x[0]).exp() - (-t * x[1]).exp() - x[2] * ((-t).exp() - (-10 * t).exp())
    )


def _brown_dennis(x):
    t = torch.arange(1, 21, dtype=x.dtype) / 5
    return _sum_squares((x[0] + t * x[1] - t.exp()) ** 2 + (x[2] + x[3] * t.sin() - t.cos()) ** 2)


def _make_one_based_indices(x):
    return torch.arange(1, len(x) + 1)


def _variably_dimensioned(x):
    weighted_sum = (_make_one_based_indices(x) * (x - 1)).sum()
    return _sum_squares(x - 1, weighted_sum, weighted_sum**2)


def make_unconstrained_problems():
    """Return problems from Moré, Garbow and Hillstrom (1981), and two chained functions."""
    beale_targets = torch.tensor([1.5, 2.25, 2.625])
    return {
        "Rosenbrock": BenchmarkProblem(rosenbrock, [-1.2, 1]),
        "Freudenstein-Roth": BenchmarkProblem(
            lambda x: _sum_squares(
                x[0] - 13 + ((5 - x[1]) * x[1] - 2) * x[1],
                x[0] - 29 + ((x[1] + 1) * x[1] - 14) * x[1],
            ),
            [0.5, -2],
        ),
        "Powell badly scaled": BenchmarkProblem(
            lambda x: _sum_squares(1e4 * x.prod() - 1, (-x).exp().sum() - 1.0001), [0, 1]
        ),
        "Brown badly scaled": BenchmarkProblem(
            lambda x: _sum_squares(x[0] - 1e6, x[1] - 2e-6, x.prod() - 2), [1, 1]
        ),
        "Beale": BenchmarkProblem(
            lambda x: _sum_squares(
                beale_targets - x[0] * (1 - x[1] ** _make_one_based_indices(beale_targets))
            ),
            [1, 1],
        ),
        "helical valley": BenchmarkProblem(_helical_valley, [-1, 0, 0]),
        "Box 3-D": BenchmarkProblem(_box_3d, [0, 10, 20]),
        "Powell singular": BenchmarkProblem(_powell_singular, [3, -1, 0, 1]),
        "Wood": BenchmarkProblem(_wood, [-3, -1, -3, -1]),
        "Brown-Dennis": BenchmarkProblem(_brown_dennis, [25, 5, -5, -1]),
        "extended Rosenbrock": BenchmarkProblem(
            lambda x: rosenbrock(x.view(-1, 2).T), [-1.2, 1] * 50
        ),
        "extended Powell": BenchmarkProblem(_powell_singular, [3, -1, 0, 1] * 25),
        "penalty I": BenchmarkProblem(
            lambda x: _sum_squares(1e-5**0.5 * (x - 1), x.square().sum() - 0.25), list(range(1, 11))
        ),
        "variably dimensioned": BenchmarkProblem(
            _variably_dimensioned, [1 - i / 20 for i in range(1, 21)]
        ),
        "trigonometric": BenchmarkProblem(
            lambda x: _sum_squares(
                len(x) - x.cos().sum() + _make_one_based_indices(x) * (1 - x.cos()) - x.sin()
            ),
            [0.05] * 20,
        ),
        "Broyden tridiagonal": BenchmarkProblem(
            lambda x: _sum_squares((3 - 2 * x) * x - pad(x, (1, -1)) - 2 * pad(x, (-1, 1)) + 1),
            [-1] * 50,
        ),
        "chained Rosenbrock": BenchmarkProblem(rosenbrock, [-1.2, 1] * 15),
        "Dixon-Price": BenchmarkProblem(
            lambda x: (
                (x[0] - 1) ** 2
                + (_make_one_based_indices(x)[1:] * (2 * x[1:] ** 2 - x[:-1]) ** 2).sum()
            ),
            [1] * 30,
        ),
    }


def make_bounded_problems(seed=0):
    """Return bound-constrained problems by name; `seed` determines their random matrices."""
    generator = torch.Generator().manual_seed(seed)

    def sample_normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    def make_least_squares(matrix, noise, *bounds):
        target = matrix @ sample_normal(matrix.shape[1]) + noise * sample_normal(len(matrix))
        return BenchmarkProblem(
            lambda x: _sum_squares(matrix @ x - target), [0] * matrix.shape[1], *bounds
        )

    def make_logistic_regression(inputs, signs, *bounds):
        def compute_loss(w):
            return softplus(-signs * (inputs @ w)).mean() + 5e-5 * w.square().sum()

        return BenchmarkProblem(compute_loss, [0] * inputs.shape[1], *bounds)

    def compute_torsion_energy(x):
        height = pad(x.view(20, 20), (1, 1, 1, 1))
        return _sum_squares(height.diff(dim=0), height.diff(dim=1)) / 2 - x.sum() / 90

    pixels, labels = load_digit_rows(500)
    cancer_features, cancer_labels = map(torch.from_numpy, load_breast_cancer(return_X_y=True))
    diabetes_features, diabetes_targets = map(torch.from_numpy, load_diabetes(return_X_y=True))
    rotation = torch.linalg.qr(sample_normal(60, 60)).Q
    boundary_distance = np.minimum(np.arange(1, 21), np.arange(20, 0, -1)) / 21
    return {
        "non-negative least squares": make_least_squares(sample_normal(150, 80), 1, 0),
        "correlated non-negative least squares": make_least_squares(
            sample_normal(100, 80) + 2, 0.1, 0
        ),
        "quadratic, condition 1e4": make_least_squares(
            torch.logspace(0, 2, 60)[:, None] * rotation, 0, -1, 1
        ),
        "scaled columns": make_least_squares(
            sample_normal(90, 30) * torch.logspace(0, 2, 30), 1, -0.5, 1
        ),
        "diabetes": BenchmarkProblem(
            lambda w: _sum_squares(diabetes_features @ w - diabetes_targets), [0] * 10, 0, 400
        ),
        "digits": make_logistic_regression(pixels, 2.0 * (labels % 2) - 1, -0.7, 0.7),
        "breast cancer": make_logistic_regression(
            (cancer_features - cancer_features.mean(0)) / cancer_features.std(0),
            2.0 * cancer_labels - 1,
            -1,
            0.5,
        ),
        "Rosenbrock": BenchmarkProblem(rosenbrock, [-1.2, 1], -2, np.array([0.5, 2])),
        "chained Rosenbrock": BenchmarkProblem(
            rosenbrock, [3] * 25, np.resize([1.01, -100.0], 25), 100
        ),
        "Wood": BenchmarkProblem(
            _wood, [-3, -1, 3, -1], np.array([-9, -9, 0, -9]), np.array([0.5, 9, 9, 9])
        ),
        "Powell singular": BenchmarkProblem(
            _powell_singular, [3, -1, 0, 1], np.array([0.1, -20, -1, -1]), 50
        ),
        "torsion": BenchmarkProblem(
            compute_torsion_energy,
            [0] * 400,
            high=np.minimum.outer(boundary_distance, boundary_distance).ravel(),
        ),
    }


class _EvaluationLimitError(Exception):
    """Raised by an objective that was already evaluated `MAX_EVALUATIONS` times."""


def _record_losses(function, losses):
    def evaluate(x):
        if len(losses) == MAX_EVALUATIONS:
            raise _EvaluationLimitError
        loss = function(x)
        losses.append(loss.item())
        return loss

    return evaluate


def run_lightning_qn(problem, **options):
    """Minimize `problem`, and return the final weights and the loss of every evaluation."""
    losses, start = [], np.array(problem.start, dtype=float)
    if np.isfinite(problem.low).any() or np.isfinite(problem.high).any():
        options["bounds"] = (problem.low, problem.high)
    x, optimizer, closure = make_problem(_record_losses(problem.function, losses), start, **options)
    with contextlib.suppress(_EvaluationLimitError):
        while not optimizer.status.finished:
            optimizer.step(closure)
    return x.detach().numpy(), losses


def run_scipy(problem, history_size=100):
    """Run L-BFGS-B with zero tolerances, and return the same pair as `run_lightning_qn`."""
    losses, iterates = [], [np.array(problem.start, dtype=float)]
    function = _record_losses(problem.function, losses)

    def compute_loss_and_gradient(x):
        x = torch.tensor(x, requires_grad=True)
        loss = function(x)
        return loss.item(), torch.autograd.grad(loss, x)[0].numpy()

    with contextlib.suppress(_EvaluationLimitError), threadpool_limits(1, "blas"):
        scipy.optimize.minimize(
            compute_loss_and_gradient,
            iterates[0],
            jac=True,
            method="L-BFGS-B",
            bounds=scipy.optimize.Bounds(problem.low, problem.high),
            callback=lambda x: iterates.append(x.copy()),
            options={"maxcor": history_size, "ftol": 0, "gtol": 0},
        )
    return iterates[-1], losses


def count_evaluations(problem, history_size=100):
    """Return the evaluations that LBFGS and SciPy need to reach a common target loss.

    The target is SciPy's lowest loss plus 1e-10 of its total decrease. The count of a run that
    never reaches the target is infinite.
    """
    _, lbfgs_losses = run_lightning_qn(problem)
    _, scipy_losses = run_scipy(problem, history_size)
    best_loss = np.nanmin(scipy_losses)
    target_loss = best_loss + 1e-10 * (scipy_losses[0] - best_loss)
    return [
        next((count for count, loss in enumerate(losses, 1) if loss <= target_loss), math.inf)
        for losses in (lbfgs_losses, scipy_losses)
    ]
