"""The line search iteration of every quasi-Newton method, on well-behaved and difficult losses."""

import math
from itertools import product

import pytest
import torch
from torch.nn.functional import cross_entropy

from lightning_qn import Reason
from tests.helpers.problems import (
    fit_sklearn_softmax,
    flatten_weights,
    load_digit_rows,
    make_closure,
    make_softmax_groups,
    make_softmax_layer,
    max_abs_error,
    minimize,
    rosenbrock,
    step_until_finished,
)

DTYPES = [torch.float32, torch.float64]


@pytest.mark.parametrize(
    ("method", "line_search"),
    [
        *product(["lbfgs", "dense", "subspace"], ["strong_wolfe", "backtracking"]),
        ("lbfgs", None),  # SSBroyden's self-scaling requires a line search
    ],
    indirect=["method"],
)
def test_matches_scikit_learn_optimum(method, line_search):
    (inputs, labels), layer = load_digit_rows(400), make_softmax_layer()
    optimizer = method(make_softmax_groups(layer), line_search_fn=line_search)
    closure = make_closure(optimizer, lambda: cross_entropy(layer(inputs), labels))
    status = step_until_finished(optimizer, closure)
    assert status.converged
    assert max_abs_error(flatten_weights(layer), fit_sklearn_softmax(inputs, labels)) < 1e-6
    objective = cross_entropy(layer(inputs), labels) + 1e-3 / 2 * layer.weight.square().sum()
    assert status.loss == pytest.approx(objective.item(), rel=1e-14)


def test_reverts_unevaluated_fixed_step_outside_domain(method):
    options = {"method": method, "line_search_fn": None, "max_iter": 1}
    x, _ = minimize(lambda x: (x - x.log()).sum(), [3.0], **options)
    assert max_abs_error(x, 1) < 1e-9


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1e-25, 1e-12, 1e12, 1e25])
def test_converges_at_any_loss_scale(method, scale, dtype):
    x, status = minimize(lambda x: scale * (rosenbrock(x) + 1), [-1.2, 1.0], dtype, method=method)
    assert status.converged
    assert max_abs_error(x, [1, 1]) < (1e-4 if dtype == torch.float32 else 1e-9)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("objective", "start", "expected"),
    [
        (lambda x: x - x.log(), 3.0, 1.0),
        (lambda x: x * x.log(), 5.0, 1 / math.e),
        (lambda x: x.exp() - 5 * x, -50.0, math.log(5)),
        (lambda x: x.exp() - 5 * x, 50.0, math.log(5)),
        (lambda x: x - 2 * torch.linalg.cholesky(x.view(1, 1)).log(), 3.0, 1.0),
    ],
)
def test_recovers_from_trials_outside_domain(method, objective, start, expected, dtype):
    x, status = minimize(lambda x: objective(x).sum(), [start], dtype, method=method)
    assert status.converged
    assert max_abs_error(x, expected) < 1e-5


@pytest.mark.parametrize("dtype", DTYPES)
def test_stops_at_precision_limit_when_tolerance_grad_is_zero(method, dtype):
    (inputs, labels), layer = load_digit_rows(100), make_softmax_layer().to(dtype)
    optimizer = method(make_softmax_groups(layer), tolerance_grad=0)
    closure = make_closure(optimizer, lambda: cross_entropy(layer(inputs.to(dtype)), labels))
    assert step_until_finished(optimizer, closure).reason is Reason.PRECISION_LIMIT


def test_incorrect_gradient_warns_and_leaves_weights_unchanged(method):
    with pytest.warns(RuntimeWarning, match="No step lowers the loss"):
        x, status = minimize(
            lambda x: (2 * x.detach() - x).square().sum(), [1.0, 2.0], method=method
        )
    assert status.reason is Reason.LINE_SEARCH_FAILED
    assert not status.converged
    assert x.tolist() == [1.0, 2.0]
