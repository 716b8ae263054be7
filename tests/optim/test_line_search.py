"""The line searches on scalar functions."""

import csv
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_qn import Backtracking, StrongWolfe
from lightning_qn.optim.interpolation import Trial
from lightning_qn.optim.line_search import FixedStep, LineFunction, create_line_search


def make_line(function, **options):
    """Return a line for `function(step) -> (loss, slope)`, and the list of its evaluated steps."""
    steps = []

    def evaluate_trial(step):
        steps.append(step)
        return Trial(step, *function(step))

    return LineFunction(evaluate_trial, Trial(0.0, *function(0.0)), **options), steps


def make_parabola(center):
    return lambda t: ((t - center) ** 2, 2 * (t - center))


def satisfies_wolfe(search, start, trial):
    has_sufficient_decrease = trial.loss <= start.loss + search.c1 * trial.step * start.slope
    return has_sufficient_decrease and abs(trial.slope) <= search.c2 * abs(start.slope)


def make_more_thuente(number):
    """Return test function `number` of Moré and Thuente (1994) as `step -> (loss, slope)`."""

    def compute_loss(a):
        if number == 1:
            return -a / (a**2 + 2)
        if number == 2:
            return (a + 0.004) ** 5 - 2 * (a + 0.004) ** 4
        if number == 3:
            base = abs(a - 1) if abs(a - 1) >= 0.01 else (a - 1) ** 2 / 0.02 + 0.005
            return base + 2 * 0.99 / (39 * math.pi) * torch.sin(39 * math.pi * a / 2)
        u, v = {4: (0.001, 0.001), 5: (0.01, 0.001), 6: (0.001, 0.01)}[number]
        left, right = math.hypot(1, u) - u, math.hypot(1, v) - v
        return left * ((1 - a) ** 2 + v**2).sqrt() + right * (a**2 + u**2).sqrt()

    def evaluate(step):
        slope, loss = torch.func.grad_and_value(compute_loss)(
            torch.tensor(step, dtype=torch.float64)
        )
        return loss.item(), slope.item()

    return evaluate


def test_solves_more_thuente_cases_within_published_evaluation_counts(outside_data):
    with open(outside_data / "more_thuente" / "tables_1_to_6.csv") as file:
        cases = list(csv.DictReader(file))
    evaluation_count = 0
    for case in cases:
        line, steps = make_line(make_more_thuente(int(case["function"])))
        search = StrongWolfe(c1=float(case["c1"]), c2=float(case["c2"]))
        assert satisfies_wolfe(search, line.start, search.search(line, float(case["alpha0"]))), case
        assert len(steps) <= int(case["nfev"]), case
        evaluation_count += len(steps)
    assert len(cases) == 24
    assert evaluation_count <= 179


@given(st.integers(1, 6), st.floats(-8, 6), st.floats(-150, 150), st.sampled_from([0.1, 0.9]))
def test_strong_wolfe_holds_from_any_start_at_any_scale(number, start, scale, c2):
    function = make_more_thuente(number)
    line, steps = make_line(lambda t: [value * 10**scale for value in function(t)])
    search = StrongWolfe(c2=c2, max_trials=50)
    result = search.search(line, 10**start)
    assert satisfies_wolfe(search, line.start, result)
    assert result.step == steps[-1]


def test_extrapolates_from_step_20_orders_of_magnitude_too_short():
    line, steps = make_line(make_parabola(1.0), eps=2e-16)
    assert satisfies_wolfe(StrongWolfe(), line.start, StrongWolfe().search(line, 1e-20))
    assert len(steps) <= 15


@pytest.mark.parametrize("search", [StrongWolfe(), Backtracking(), FixedStep()])
def test_shortens_step_after_trial_outside_domain(search):
    line, _ = make_line(lambda t: make_parabola(1e-3)(t) if t < 1.5e-3 else (math.inf, math.nan))
    assert search.search(line, 100.0).loss < line.start.loss


@pytest.mark.parametrize("search", [StrongWolfe(), Backtracking(), FixedStep()])
def test_fails_when_every_trial_is_outside_domain(search):
    line, _ = make_line(lambda t: (math.inf, math.nan) if t else (1.0, -1.0))
    assert search.search(line, 1.0) is None


@pytest.mark.parametrize("search", [StrongWolfe(), Backtracking(max_trials=40)])
def test_fails_when_slope_has_wrong_sign(search):
    line, _ = make_line(lambda t: (1 + t, -1.0), eps=2e-16)
    result = search.search(line, 1.0)
    assert result is None


@pytest.mark.parametrize("search", [StrongWolfe(), Backtracking()])
def test_accepts_step_by_slope_when_decrease_is_below_rounding_error(search):
    line, steps = make_line(lambda t: (1.0 + 2e-16 * (t > 0), 1e-20 * (t - 1)), eps=2e-16)
    assert search.search(line, 1.0).step == 1.0
    assert steps == [1.0]


def test_returns_lowest_trial_at_max_trials():
    line, steps = make_line(lambda t: (abs(t - 1), math.copysign(1, t - 1)))
    result = StrongWolfe(max_trials=2).search(line, 0.9)
    assert result.step == steps[0] == steps[-1] == 0.9


def test_stops_when_bracket_is_within_width_tolerance():
    def count_trials(width_tolerance):
        line, steps = make_line(lambda t: (abs(t - 1), math.copysign(1, t - 1)))
        assert StrongWolfe(width_tolerance=width_tolerance).search(line, 0.3).loss < 0.2
        return len(steps)

    assert count_trials(0.1) < count_trials(1e-9)


@pytest.mark.parametrize(
    ("is_steepest_descent", "expected"), [(False, [8, 4, 2, 1]), (True, [8, 0.8])]
)
def test_backtracking_shrinks_steepest_descent_steps_faster(is_steepest_descent, expected):
    line, steps = make_line(make_parabola(1.0), is_steepest_descent=is_steepest_descent)
    Backtracking().search(line, 8.0)
    assert steps == pytest.approx(expected)


def test_builds_line_search_from_mapping_and_validates_constants():
    assert create_line_search({"name": "backtracking", "factor": 0.25}) == Backtracking(factor=0.25)
    with pytest.raises(ValueError, match=r"no constant 'c3'.*c1"):
        create_line_search({"name": "strong_wolfe", "c3": 0.1})
    with pytest.raises(ValueError, match="c1 must not exceed c2"):
        StrongWolfe(c1=0.5, c2=0.1)
