"""A run across several calls of `step`: limits, changes of the objective, and exceptions."""

import pytest
import torch

from lightning_qn import LBFGS, Reason
from tests.helpers.problems import (
    make_problem,
    max_abs_error,
    minimize,
    rosenbrock,
    step_until_finished,
)

LINE_SEARCHES = ["strong_wolfe", "backtracking", None]
START = [-1.2, 1.0, -0.5, 0.8]


@pytest.mark.parametrize("line_search", LINE_SEARCHES)
def test_many_short_steps_match_one_long_step(method, line_search):
    final_weights = []
    for max_iter in (24, 1):
        x, optimizer, closure = make_problem(
            rosenbrock, START, method=method, max_iter=max_iter, line_search_fn=line_search
        )
        for _ in range(24 // max_iter):
            optimizer.step(closure)
        assert optimizer.status.iterations == 24
        final_weights.append(x)
    tolerance = 0 if line_search or isinstance(optimizer, LBFGS) else 1e-5
    assert max_abs_error(*final_weights) <= tolerance


def test_max_eval_ends_step_without_interrupting_line_search(method):
    x, optimizer, closure = make_problem(
        lambda x: 50 * x.square().sum() + x.sum() ** 4, [0.1], method=method, max_eval=1
    )
    optimizer.step(closure)
    assert optimizer.status.reason is Reason.EVALUATION_LIMIT
    assert optimizer.status.iterations == 1
    assert abs(x.item()) < 0.1


def test_finished_run_does_not_iterate_until_objective_or_rules_change(method):
    target = torch.tensor([1.0, 2.0, 3.0, 4.0])
    x, optimizer, closure = make_problem(
        lambda x: (x - target).cosh().sum(), START, method=method, tolerance_change=1e-3
    )
    finished_status = step_until_finished(optimizer, closure)
    optimizer.step(closure)
    assert optimizer.status.finished
    assert optimizer.status.iterations == finished_status.iterations
    assert optimizer.status.evaluations == finished_status.evaluations + 1
    optimizer.param_groups[0]["tolerance_change"] = None
    step_until_finished(optimizer, closure)
    assert max_abs_error(x, target) < 1e-9
    target += 1
    step_until_finished(optimizer, closure)
    assert max_abs_error(x, target) < 1e-9


@pytest.mark.parametrize("line_search", LINE_SEARCHES)
def test_objective_change_keeps_curvature_and_adds_no_pair(method, line_search):
    target = torch.zeros(4)
    options = {"method": method, "max_iter": 2, "lr": 0.5, "line_search_fn": line_search}
    x, optimizer, closure = make_problem(
        lambda x: 3 * (x - target).square().sum(), START, **options
    )
    optimizer.step(closure)
    target += 100
    optimizer.param_groups[0].update(max_iter=1, lr=1)
    optimizer.step(closure)
    assert max_abs_error(x, target) < 1e-9


@pytest.mark.parametrize("error_type", [OSError, KeyboardInterrupt])
def test_exception_restores_accepted_point_and_run_can_continue(method, error_type):
    call_indices = iter(range(1000))

    def objective(x):
        if next(call_indices) == 7:
            raise error_type
        return rosenbrock(x)

    x, optimizer, closure = make_problem(objective, START, method=method)
    with pytest.raises(error_type):
        optimizer.step(closure)
    assert rosenbrock(x).item() == optimizer.status.loss
    step_until_finished(optimizer, closure)
    assert torch.equal(x, minimize(rosenbrock, START, method=method)[0])
