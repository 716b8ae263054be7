"""Stopping rules, the iteration callback, and problems that must not stop prematurely."""

import math
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import softplus

from lightning_qn import LBFGS, Reason, StopRules
from tests.helpers.problems import (
    load_digit_rows,
    make_closure,
    make_problem,
    max_abs_error,
    minimize,
    rosenbrock,
    step_until_finished,
)
from tests.helpers.processes import run_on_ranks
from tests.helpers.serialization import save_and_load

START = [-1.2, 1.0, -0.5, 0.8, 0.1]
DTYPES = [torch.float32, torch.float64]


def compute_rms(vector):
    return vector.square().mean().sqrt()


def compute_gradient(x):
    return torch.func.grad(rosenbrock)(x)


@pytest.mark.parametrize(
    ("rule", "measure", "reason"),
    [
        ("grad_rms", lambda old, new: compute_rms(compute_gradient(new)), Reason.SMALL_GRADIENT),
        ("step_max", lambda old, new: (new - old).abs().max(), Reason.SMALL_STEP),
        ("step_rms", lambda old, new: compute_rms(new - old), Reason.SMALL_STEP),
        ("loss_change", lambda old, new: rosenbrock(old) - rosenbrock(new), Reason.SMALL_DECREASE),
        (
            "relative_decrease",
            lambda old, new: (rosenbrock(old) - rosenbrock(new)) / rosenbrock(torch.tensor(START)),
            Reason.SMALL_DECREASE,
        ),
    ],
)
def test_rule_stops_at_first_iteration_that_satisfies_it(rule, measure, reason):
    x, optimizer, closure = make_problem(rosenbrock, START)
    iterates = [x.detach().clone()]
    optimizer.callback = lambda status: iterates.append(x.detach().clone())
    step_until_finished(optimizer, closure)
    measures = [measure(old, new).item() for old, new in pairwise(iterates)]
    for tolerance in (measures[-8] * 1.001, measures[-8] * 0.999):
        _, status = minimize(rosenbrock, START, stop={rule: tolerance})
        assert (status.reason, status.converged) == (reason, True)
        expected = next(i for i, value in enumerate(measures, 1) if value <= tolerance)
        assert status.iterations == expected


def test_relative_decrease_respects_min_iterations():
    rules = StopRules(relative_decrease=10, min_iterations=23)
    assert minimize(rosenbrock, START, stop=rules)[1].iterations == 23


@pytest.mark.parametrize("line_search", ["strong_wolfe", None])
def test_max_iterations_applies_across_steps_and_resume(line_search):
    options = {"max_iter": 4, "stop": StopRules(max_iterations=10), "line_search_fn": line_search}
    _, optimizer, closure = make_problem(rosenbrock, START, **options)
    step_until_finished(optimizer, closure)
    optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
    optimizer.step(closure)
    status = optimizer.status
    assert (status.reason, status.iterations, status.converged) == (Reason.TOTAL_LIMIT, 10, False)
    optimizer.param_groups[0]["stop"] = {"max_iterations": 11}
    assert step_until_finished(optimizer, closure).iterations == 11


@pytest.mark.parametrize("line_search", ["strong_wolfe", None])
def test_callback_receives_each_accepted_point_and_can_stop_step(line_search):
    reported_iterations = []

    def callback(status):
        assert status.loss == rosenbrock(x).item()
        reported_iterations.append(status.iterations)
        return status.iterations == 3

    options = {"callback": callback, "max_iter": 5, "line_search_fn": line_search}
    x, optimizer, closure = make_problem(rosenbrock, START, **options)
    assert step_until_finished(optimizer, closure).reason is Reason.CALLBACK
    optimizer.step(closure)
    assert reported_iterations == list(range(1, 9))


def stop_and_raise_from_callback():
    def should_stop(status):
        return dist.get_rank() == 1 and status.iterations == 3

    _, optimizer, closure = make_problem(rosenbrock, START, callback=should_stop)
    iterations = step_until_finished(optimizer, closure).iterations
    optimizer.callback = lambda status: 1 / dist.get_rank() < 0
    with pytest.raises((ZeroDivisionError, RuntimeError)) as caught:
        optimizer.step(closure)
    return iterations, str(caught.value)


@pytest.mark.slow
def test_callback_on_one_rank_stops_all_ranks():
    assert run_on_ranks(2, stop_and_raise_from_callback, timeout=60) == [
        (3, "division by zero"),
        (3, "The callback raised an exception on rank 0. ZeroDivisionError: division by zero"),
    ]


def test_lr_property_can_be_read_and_set():
    a, b = (torch.ones(1, requires_grad=True) for _ in range(2))
    optimizer = LBFGS([{"params": [a]}, {"params": [b]}], line_search_fn=None, max_iter=1)
    optimizer.lr = optimizer.lr / 4
    optimizer.step(make_closure(optimizer, lambda: (a**2 + b**2).sum()))
    assert a.item() == b.item() == 1 - 1 / 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop": {"rms": 1}}, "stop must be a StopRules or a mapping from .*grad_rms"),
        ({"stop": {"step_max": -1}}, "step_max must be"),
        ({"stop": {"max_iterations": 1.5}}, "max_iterations must be an integer"),
        ({"callback": 3}, "callback must be a function"),
    ],
)
def test_constructor_rejects_invalid_rules_and_callback(options, message):
    with pytest.raises(ValueError, match=message):
        make_problem(rosenbrock, START, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1e-12, 1e-6, 1e12])
def test_logistic_solution_does_not_depend_on_loss_scale(scale, dtype):
    inputs, labels = load_digit_rows(200)
    margins = (inputs * (2 * (labels[:, None] % 2) - 1)).to(dtype)

    def compute_loss(w):
        return softplus(-margins @ w).mean() + 1e-2 * w.square().sum()

    x, status = minimize(lambda w: scale * compute_loss(w), [0.0] * 64, dtype)
    assert status.converged
    expected, _ = minimize(compute_loss, [0.0] * 64, dtype)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-9
    assert max_abs_error(x, expected) < tolerance


@pytest.mark.parametrize("dtype", DTYPES)
def test_single_iteration_solves_steep_parabola(dtype):
    x, optimizer, closure = make_problem(lambda x: 50 * x.square().sum(), [0.1], dtype, max_iter=1)
    optimizer.step(closure)
    assert abs(x.item()) < 1e-6


@pytest.mark.slow
def test_pinn_does_not_stop_prematurely_at_small_loss():
    net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1)).double()
    points = torch.linspace(0, 1, 16, dtype=torch.float64).view(-1, 1).requires_grad_()

    def compute_residual_loss():
        u = 1 + points * net(points)
        (slope,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        return (slope + u).square().mean()

    optimizer = LBFGS(net.parameters(), max_iter=1500)
    optimizer.step(make_closure(optimizer, compute_residual_loss))
    assert optimizer.status.loss < 1e-11
    assert not optimizer.status.failed


@pytest.mark.parametrize("dtype", DTYPES)
def test_gaussian_process_recovers_from_trials_with_indefinite_kernel(dtype):
    points = torch.linspace(0, 4, 12, dtype=dtype)
    values = points.sin() + 0.1 * torch.randn(12)
    kernel, failed_factorizations = (-((points[:, None] - points) ** 2) / 2).exp(), []

    def compute_negative_log_likelihood(noise):
        failed_factorizations.append(True)
        factor = torch.linalg.cholesky(kernel + noise * torch.eye(12))
        failed_factorizations.pop()
        whitened = torch.linalg.solve_triangular(factor, values[:, None], upper=False)
        return whitened.square().sum() / 2 + factor.diagonal().log().sum()

    x, status = minimize(compute_negative_log_likelihood, [0.5], dtype)
    assert failed_factorizations
    grid = torch.logspace(-4, 0, 400, dtype=dtype)
    assert status.converged
    expected = min(grid, key=compute_negative_log_likelihood)
    assert x.item() == pytest.approx(expected.item(), rel=0.02)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "function",
    [
        torch.sum,
        lambda x: -x.square().sum(),
        lambda x: x[0] ** 2 - x[1],
        lambda x: -x.exp().sum(),
        lambda x: x.log().sum(),
        lambda x: -x.log().sum(),
    ],
)
def test_warns_about_unbounded_objective(function, dtype):
    with pytest.warns(RuntimeWarning, match="unbounded"):
        x, status = minimize(function, [1.0, 2.0], dtype)
    assert status.failed
    assert x.isfinite().all()
    assert math.isfinite(status.loss)


def test_rejects_empty_parameter_list():
    with pytest.raises(ValueError, match="empty parameter list"):
        LBFGS([])
