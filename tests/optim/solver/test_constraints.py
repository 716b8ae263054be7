"""L1 penalties and bounds."""

import math

import numpy as np
import pytest
import scipy.optimize
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_diabetes
from sklearn.linear_model import ElasticNet

from lightning_qn import LBFGS
from tests.helpers.problems import (
    flatten_weights,
    make_closure,
    make_problem,
    max_abs_error,
    minimize,
    rosenbrock,
    step_until_finished,
)
from tests.helpers.processes import run_on_ranks
from tests.helpers.serialization import save_and_load

LINE_SEARCHES = ["strong_wolfe", "backtracking", None]
DTYPES = [torch.float32, torch.float64]


def make_regression_problem(
    rows=slice(None), dtype=torch.float64, device="cpu", penalties=None, **options
):
    """Return the layer, optimizer, closure and row count of least squares on the diabetes data."""
    inputs, targets = (
        torch.tensor(array[rows]).to(device, dtype) for array in load_diabetes(return_X_y=True)
    )
    torch.manual_seed(0)
    layer = torch.nn.Linear(10, 1).to(device, dtype)
    groups = [{"params": [layer.weight], **penalties}, {"params": [layer.bias]}]
    optimizer = LBFGS(groups, **options)
    closure = make_closure(optimizer, lambda: (layer(inputs)[:, 0] - targets).square().mean() / 2)
    return layer, optimizer, closure, len(targets)


def fit_sklearn_elastic_net(l1, weight_decay=0, bounds=None):
    alpha = l1 + weight_decay
    model = ElasticNet(alpha, l1_ratio=l1 / alpha, positive=bool(bounds), tol=1e-14)
    model.fit(*load_diabetes(return_X_y=True))
    return torch.tensor(np.append(model.coef_, model.intercept_))


PENALTIES = [{"l1": 0.2}, {"l1": 0.3, "weight_decay": 1e-3}, {"l1": 0.1, "bounds": (0, None)}]


@pytest.mark.parametrize("line_search", LINE_SEARCHES[:2])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("penalties", PENALTIES)
def test_lasso_elastic_net_and_non_negative_lasso_match_scikit_learn(penalties, dtype, line_search):
    layer, optimizer, closure, _ = make_regression_problem(
        dtype=dtype, penalties=penalties, line_search_fn=line_search
    )
    status, expected = step_until_finished(optimizer, closure), fit_sklearn_elastic_net(**penalties)
    assert status.converged
    tolerance = 1e-6 if dtype == torch.float64 else 0.1
    assert max_abs_error(flatten_weights(layer), expected) < tolerance
    assert torch.equal(flatten_weights(layer) == 0, expected == 0)
    assert 0 < (expected == 0).sum() < 10
    weight = layer.weight.double()
    penalty_terms = (
        penalties["l1"] * weight.abs() + penalties.get("weight_decay", 0) / 2 * weight**2
    )
    assert status.loss == pytest.approx((closure() + penalty_terms.sum()).item(), rel=1e-6)


def fit_regression_shard(penalties, shard_history, device="cpu"):
    """Fit this rank's rows, and return the weights after the first step and the final weights."""
    rows = slice(dist.get_rank(), None, dist.get_world_size())
    layer, optimizer, closure, row_count = make_regression_problem(
        rows, device=device, penalties=penalties, shard_history=shard_history, max_iter=8
    )
    optimizer.step(closure, weight=row_count)
    early = flatten_weights(layer)
    step_until_finished(optimizer, closure, weight=row_count)
    return early, flatten_weights(layer)


@pytest.mark.slow
@pytest.mark.parametrize("penalties", PENALTIES)
def test_iterates_do_not_depend_on_world_size_or_sharding(penalties):
    expected = fit_sklearn_elastic_net(**penalties)
    ((expected_early, _),) = run_on_ranks(1, fit_regression_shard, penalties, False)
    for world_size, shard_history in [(2, False), (3, True)]:
        (early, final), *others = run_on_ranks(
            world_size, fit_regression_shard, penalties, shard_history
        )
        assert max_abs_error(early, expected_early) < 1e-8
        assert max_abs_error(final, expected) < 1e-6
        assert torch.equal(final == 0, expected == 0)
        assert all(torch.equal(other_final, final) for _, other_final in others)


@pytest.mark.slow
@pytest.mark.gpu
def test_cuda_solves_non_negative_lasso():
    ((_, weights),) = run_on_ranks(
        1, fit_regression_shard, PENALTIES[2], False, "cuda", backend="nccl"
    )
    assert max_abs_error(weights, fit_sklearn_elastic_net(**PENALTIES[2])) < 1e-6


@given(
    st.integers(1, 12),
    st.sampled_from([0, 0.1, 1, 10]),
    st.sampled_from([1e-9, 1e-3, 1, math.inf]),
    st.sampled_from(LINE_SEARCHES[:2]),
    st.integers(0, 10_000),
)
def test_convex_problem_converges_to_proximal_fixed_point(size, l1, width, line_search, seed):
    rng = np.random.default_rng(seed)
    matrix, target = rng.normal(size=(size + 2, size)), 3 * rng.normal(size=size + 2)
    center = rng.normal(size=size) * (rng.random(size) < 0.5)
    low, high = center - width * rng.random(size), center + width * rng.random(size)

    def objective(x):
        assert np.all((low <= x.detach().numpy()) & (x.detach().numpy() <= high))
        return (torch.tensor(matrix) @ x - torch.tensor(target)).square().sum() / 2

    start = rng.normal(size=size)
    x, status = minimize(objective, start, l1=l1, bounds=(low, high), line_search_fn=line_search)
    gradient_step = x.numpy() - matrix.T @ (matrix @ x.numpy() - target)
    proximal = np.clip(
        np.sign(gradient_step) * np.maximum(np.abs(gradient_step) - l1, 0), low, high
    )
    assert max_abs_error(x, proximal) < 1e-7
    assert status.converged


@pytest.mark.parametrize("line_search", LINE_SEARCHES)
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_matches_soft_thresholding_at_any_loss_scale(scale, line_search):
    target = torch.tensor([3.0, -2.0, 0.5, -0.9], dtype=torch.float64)
    options = {"l1": scale, "line_search_fn": line_search}
    x, _ = minimize(lambda x: scale * (x - target).square().sum() / 2, [-1.0, 0, 4, -1], **options)
    assert max_abs_error(x, [2, -1, 0, 0]) < 1e-9
    assert x[2:].tolist() == [0, 0]


def test_converges_from_start_near_bound():
    slopes = torch.tensor([1e6, 0.0])
    x, status = minimize(
        lambda x: (slopes * x).sum() + 1e-6 * (x[1] - 5) ** 2, [1e-20, 1.0], bounds=(0, None)
    )
    assert status.converged
    assert max_abs_error(x, [0, 5]) < 1e-6


def test_inactive_bounds_do_not_change_iterates():
    (unbounded_x, unbounded_status), (bounded_x, bounded_status) = (
        minimize(rosenbrock, [-1.2, 1.0], bounds=bounds, max_iter=9) for bounds in (None, (-50, 50))
    )
    assert max_abs_error(unbounded_x, bounded_x) < 1e-9
    assert abs(unbounded_status.evaluations - bounded_status.evaluations) <= 2


def test_float32_weights_do_not_round_outside_bounds():
    x_float32 = torch.zeros(2, requires_grad=True)
    x_float64 = torch.zeros(2).double().requires_grad_()
    optimizer = LBFGS([x_float32, x_float64], bounds=(-0.1, 0.1))
    signs = torch.tensor([1.0, -1.0])
    closure = make_closure(optimizer, lambda: ((x_float32 + x_float64) * signs).sum())
    assert step_until_finished(optimizer, closure).converged
    assert x_float64.tolist() == [-0.1, 0.1]
    assert all(0.1 - 1e-8 < abs(value) <= 0.1 for value in x_float32.tolist())


def test_equal_bounds_fix_weight_and_tensor_bounds_broadcast():
    x = torch.zeros(2, 3, requires_grad=True)
    optimizer = LBFGS([x], bounds=(torch.tensor([0.25, -9, -9]), torch.tensor([[0.25], [2.0]])))
    step_until_finished(optimizer, make_closure(optimizer, lambda: (x - 1).square().sum()))
    assert max_abs_error(x, [[0.25] * 3, [1] * 3]) < 1e-6


def test_backtracks_from_infinite_gradient_at_bound():
    x, status = minimize(lambda x: (x * x.log() + 3 * x).sum(), [0.5, 0.9], bounds=(0, 1))
    assert status.converged
    assert max_abs_error(x, math.exp(-4)) < 1e-9


def test_penalties_can_change_between_steps():
    layer, optimizer, closure, _ = make_regression_problem(penalties={"l1": 100})
    step_until_finished(optimizer, closure)
    assert not layer.weight.any()
    for penalties in [{"l1": 0.5}, {"l1": 0.1, "bounds": (0, None)}]:
        optimizer.param_groups[0].update(penalties)
        step_until_finished(optimizer, closure)
        assert max_abs_error(flatten_weights(layer), fit_sklearn_elastic_net(**penalties)) < 1e-6
    optimizer.param_groups[0].update(l1=0, bounds=None)
    inputs, targets = load_diabetes(return_X_y=True)
    unconstrained = scipy.optimize.lsq_linear(inputs, targets - targets.mean())
    status = step_until_finished(optimizer, closure)
    assert status.loss == pytest.approx(unconstrained.cost / len(targets), rel=1e-10)


def test_short_steps_with_resume_match_one_long_step():
    penalties = {"l1": 0.1, "bounds": (np.zeros(10), np.float64(500))}
    expected, optimizer, closure, _ = make_regression_problem(penalties=penalties, max_iter=12)
    optimizer.step(closure)
    saved_layer, optimizer, closure, _ = make_regression_problem(penalties=penalties, max_iter=1)
    for _ in range(5):
        optimizer.step(closure)
    resumed_layer, resumed, closure, _ = make_regression_problem(penalties={})
    resumed_layer.load_state_dict(saved_layer.state_dict())
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    for _ in range(7):
        resumed.step(closure)
    assert torch.equal(flatten_weights(resumed_layer), flatten_weights(expected))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1": -1}, "l1 must be"),
        ({"bounds": 1}, r"bounds must be \(low, high\)"),
        ({"bounds": [(0, 1), (0, 1)]}, r"bounds must be \(low, high\)"),
        ({"bounds": (2, 1)}, "low=2.0 and high=1.0"),
        ({"bounds": (math.nan, None)}, "low=nan"),
        ({"bounds": (torch.zeros(3), None)}, r"shape \(3,\) do not broadcast .* shape \(2,\)"),
        ({"l1": 1, "dtype": torch.complex64}, "need real weights"),
    ],
)
def test_constructor_rejects_invalid_penalties(options, message):
    with pytest.raises(ValueError, match=message):
        make_problem(torch.sum, [0.0, 0.0], **options)
