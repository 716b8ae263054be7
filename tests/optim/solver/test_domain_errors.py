"""An exception that the trial weights cause shortens the step, and a bug is raised."""

import math
import warnings
from itertools import count

import pytest
import torch
import torch.distributed as dist
from torch.distributions import Normal

from lightning_qn import LBFGS, SSBroyden
from tests.helpers.problems import make_problem, minimize, rosenbrock, step_until_finished
from tests.helpers.processes import run_on_ranks

SAMPLES = torch.linspace(0.9, 1.1, 21, dtype=torch.float64)


@pytest.mark.parametrize("method", [LBFGS, SSBroyden])
def test_distribution_validation_shortens_step_and_is_reported_once(method):
    with pytest.warns(UserWarning, match="ValueError.*Expected parameter scale") as records:
        x, status = minimize(
            lambda p: -Normal(p[0], p[1]).log_prob(SAMPLES).mean(), [0.0, 1.0], method=method
        )
    assert len(records) == 1
    assert status.converged
    assert x.tolist() == pytest.approx([1, SAMPLES.std(correction=0).item()])


@pytest.mark.parametrize("search", ["strong_wolfe", "backtracking", None])
@pytest.mark.parametrize(
    "error", [AssertionError("underflow in dt"), OverflowError("range"), RuntimeError("diverged")]
)
def test_error_outside_domain_shortens_step(error, search):
    def compute_loss(x):
        if x.item() <= 0:
            raise error
        return (10 * x - x.log()).sum()

    with pytest.warns(UserWarning, match=str(error)):
        x, status = minimize(compute_loss, [0.5], line_search_fn=search, max_iter=1)
    assert status.converged
    assert x.item() == pytest.approx(0.1)


@pytest.mark.parametrize("is_persistent", [False, True])
@pytest.mark.parametrize("error_type", [ValueError, RuntimeError, KeyError])
def test_error_unrelated_to_weights_is_raised_at_accepted_weights(error_type, is_persistent):
    calls = count()

    def compute_loss(x):
        call = next(calls)
        if call == 7 or (is_persistent and call > 7):
            raise error_type("bug")
        return rosenbrock(x)

    x, optimizer, closure = make_problem(compute_loss, [-1.2, 1.0])
    with pytest.raises(error_type, match="bug"):
        optimizer.step(closure)
    assert rosenbrock(x).item() == optimizer.status.loss


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        MemoryError(),
        KeyboardInterrupt(),
        TypeError("bug"),
        RuntimeError("stack expects each tensor to be equal size"),
    ],
)
def test_resource_error_or_bug_at_trial_point_is_raised(error):
    def compute_loss(x):
        if x.item() != 3:
            raise error
        return x.square().sum()

    x, optimizer, closure = make_problem(compute_loss, [3.0])
    with pytest.raises(type(error)):
        optimizer.step(closure)
    assert x.item() == 3


def test_error_at_starting_weights_is_raised():
    with pytest.raises(ValueError, match="Expected parameter scale"):
        minimize(lambda p: -Normal(0, p).log_prob(SAMPLES).mean(), [-1.0])


def minimize_with_domain_on_one_rank():
    def compute_loss(x):
        if dist.get_rank() == 0:
            return 20 * x.sum()
        math.sqrt(x.item())
        return -2 * x.log().sum()

    x, optimizer, closure = make_problem(compute_loss, [0.5])
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        status = step_until_finished(optimizer, closure)
    return x.item(), status.converged, sum("math domain" in str(r.message) for r in records)


@pytest.mark.slow
def test_domain_error_on_one_rank_shortens_step_on_all():
    results = run_on_ranks(2, minimize_with_domain_on_one_rank, timeout=60)
    assert results == [(pytest.approx(0.1), True, 1), (pytest.approx(0.1), True, 0)]
