"""LBFGS on published test problems, compared with SciPy and with certified solutions."""

from statistics import geometric_mean

import numpy as np
import pytest

from tests.helpers.collection import (
    BenchmarkProblem,
    count_evaluations,
    make_bounded_problems,
    make_unconstrained_problems,
    run_lightning_qn,
    run_scipy,
)
from tests.helpers.nist import load_nist_problems


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LBFGS")
def test_solves_at_least_49_of_54_nist_regressions(outside_data):
    errors = [
        np.abs(run_lightning_qn(BenchmarkProblem(objective, start))[0] / certified - 1).max()
        for _, objective, start, certified in load_nist_problems(outside_data)
    ]
    assert len(errors) == 54
    assert sum(error <= 1e-4 for error in errors) >= 49  # MGH09's first start depends on rounding.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_problems", "max_ratio"),
    [(make_unconstrained_problems, 1.0), (make_bounded_problems, 1.5)],
)
def test_evaluation_count_is_within_ratio_of_scipy(make_problems, max_ratio):
    counts = map(count_evaluations, make_problems().values())
    ratios = [lbfgs_count / scipy_count for lbfgs_count, scipy_count in counts]
    assert geometric_mean(ratios) <= max_ratio


@pytest.mark.parametrize("name", make_bounded_problems())
def test_matches_scipy_bounded_optimum_using_only_feasible_points(name):
    problem = make_bounded_problems(seed=1)[name]

    def evaluate_feasible_point(x):
        assert np.all((problem.low <= x.detach().numpy()) & (x.detach().numpy() <= problem.high))
        return problem.function(x)

    actual, _ = run_lightning_qn(problem._replace(function=evaluate_feasible_point))
    expected, _ = run_scipy(problem)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)
    for bound in (problem.low, problem.high):
        assert np.array_equal(actual == bound, expected == bound)
