"""SSBroyden, compared with a dense NumPy implementation of its update formulas."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from lightning_qn import LBFGS, SSBroyden
from lightning_qn.optim import ssbroyden
from lightning_qn.optim.curvature import broyden
from tests.helpers.collection import BenchmarkProblem, run_lightning_qn
from tests.helpers.nist import load_nist_problems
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

UPDATES = ["ssbroyden", "ssbfgs", "bfgs"]
# (history_size, dense threshold) for each representation of the sine fit's 97 x 97 inverse Hessian.
REPRESENTATIONS = {
    "dense": (None, 512),
    "basis_then_dense": (None, 0),  # becomes dense after 24 gradients
    "large_basis": (45, 0),
    "small_basis": (5, 0),  # reaches its capacity repeatedly
}


def apply_reference_update(inverse_hessian, s, y, g, t, update):
    """Return the inverse Hessian updated by the pair (s, y), for gradient g and step length t."""
    sy, hy = s @ y, inverse_hessian @ y
    b, h = -t * (s @ g) / sy, (y @ hy) / sy
    a, v = b * h - 1, s / sy - hy / (y @ hy)
    max_tau, phi = min(1, 1 / b), 1
    tau = 1 if update == "bfgs" else max_tau
    if update == "ssbroyden" and a >= 1e-12:
        rho_minus = min(1, h / ((1 + a) * (1 + math.sqrt(a / (1 + a)))))
        theta = max((rho_minus - 1) / a, min(1 / rho_minus, (1 - b) / b))
        sigma = 1 + a * theta
        phi, q = (1 - theta) / sigma, sigma ** (-1 / (len(s) - 1))
        tau = max_tau * min(q, 1 / theta) if theta > 0 else min(max_tau * q, sigma)
    unscaled = inverse_hessian - np.outer(hy, hy) / (y @ hy) + phi * (y @ hy) * np.outer(v, v)
    return unscaled / tau + np.outer(s, s) / sy


def measure_max_step_error(objective, start, iterations, update, **options):
    """Return the largest relative error of a step from `step_length * reference direction`."""
    options.update(method=SSBroyden, max_iter=1, update=update)
    x, optimizer, closure = make_problem(objective, start, **options)
    inverse_hessian, max_error = None, 0.0
    for _ in range(iterations):
        previous = x.detach().clone()
        optimizer.step(closure)
        g, new_g = (torch.func.grad(objective)(point).numpy() for point in (previous, x.detach()))
        s, y, t = (x.detach() - previous).numpy(), new_g - g, optimizer.status.step_length
        if inverse_hessian is None:
            inverse_hessian = np.eye(len(s)) * (s @ y) / (y @ y)
            t = -(s @ g) / (g @ inverse_hessian @ g)
        max_error = max(max_error, max_abs_error(s, -t * inverse_hessian @ g) / max_abs_error(s, 0))
        inverse_hessian = apply_reference_update(inverse_hessian, s, y, g, t, update)
    return max_error


@pytest.mark.slow
@given(st.integers(0, 999), st.integers(8, 30), st.sampled_from(UPDATES), st.booleans())
def test_steps_match_dense_reference(seed, size, update, use_basis):
    generator = torch.Generator().manual_seed(seed)
    matrix = torch.randn(2 * size, size, dtype=torch.float64, generator=generator)
    history_size = (size - 1) // 2 if use_basis else None

    def objective(x):
        return (matrix @ x - 1).cosh().log().sum() + rosenbrock(x, b=1)

    iterations = 2 * ((size - 1) // 2) - 1  # the basis is full after this many
    start = [-1.0] * size
    error = measure_max_step_error(objective, start, iterations, update, history_size=history_size)
    assert error < 1e-7


def test_steps_match_reference_after_conversion_from_basis_to_dense(monkeypatch):
    monkeypatch.setattr(broyden, "_MAX_INITIALLY_DENSE_NUMEL", 0)
    assert measure_max_step_error(rosenbrock, [-1.2, 1.0, 0.5] * 13, 60, "ssbroyden") < 1e-7


def make_sine_fit(
    representation, dtype=torch.float64, rank=0, world_size=1, device="cpu", **options
):
    """Return the network, optimizer, closure and targets for this rank's shard of a sine."""
    history_size, broyden._MAX_INITIALLY_DENSE_NUMEL = REPRESENTATIONS[representation]
    torch.manual_seed(0)
    layers = [torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8), torch.nn.Tanh()]
    net = torch.nn.Sequential(*layers, torch.nn.Linear(8, 1)).to(device, dtype)
    x = torch.linspace(-1, 1, 101, dtype=dtype, device=device)[rank::world_size, None]
    targets = torch.sin(5 * x)
    optimizer = SSBroyden(net.parameters(), history_size=history_size, **options)
    closure = make_closure(optimizer, lambda: (net(x) - targets).square().mean())
    return net, optimizer, closure, targets


@pytest.fixture(autouse=True)
def _restore_dense_threshold(monkeypatch):
    monkeypatch.setattr(broyden, "_MAX_INITIALLY_DENSE_NUMEL", broyden._MAX_INITIALLY_DENSE_NUMEL)


@pytest.mark.slow
@pytest.mark.parametrize("representation", ["dense", "large_basis"])
def test_final_loss_is_far_below_lbfgs_on_smooth_fit(representation):
    final_losses = []
    for use_lbfgs in (False, True):
        net, optimizer, closure, _ = make_sine_fit(representation, max_iter=600)
        if use_lbfgs:
            optimizer = LBFGS(net.parameters(), max_iter=600)
        optimizer.step(closure)
        final_losses.append(optimizer.status.loss)
    assert final_losses[0] < final_losses[1] / 30


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:SSBroyden")
@pytest.mark.parametrize("representation", ["dense", "large_basis"])
def test_stays_positive_definite_over_20000_iterations_in_float32(representation):
    """The targets change before each step, so that the run does not converge."""
    _, optimizer, closure, targets = make_sine_fit(
        representation, torch.float32, max_iter=100, weight_decay=1e-6
    )
    optimizer.prepare()
    curvature, x = optimizer._get_iteration().curvature.model, torch.linspace(-1, 1, 101)[:, None]
    compute_direction, slope_ratios = curvature.direction, []

    def record_slope_ratio(point, out):
        slope = compute_direction(point, out)
        slope_ratios.append(out.double().dot(point.grad.double()).item() / slope)
        return slope

    curvature.direction = record_slope_ratio
    while optimizer.status.iterations < 20_000:
        targets.copy_(torch.sin(5 * x + optimizer.status.evaluations / 500))
        optimizer.step(closure)
        assert optimizer.status.loss < 1e-2
    assert len(slope_ratios) > 19_900
    assert min(slope_ratios) > 0
    saved = optimizer.state_dict()["quasi_newton"]["run"]["solver"]["curvature"]["factor"]
    rows = saved["rows"].double()
    assert torch.linalg.svdvals(saved.get("core", rows)).min() > 0
    if representation == "large_basis":
        assert max_abs_error(rows @ rows.T, torch.eye(len(rows))) < 1e-5


def record_early_iterates(representation, shard_history, device="cpu"):
    placement = {"rank": dist.get_rank(), "world_size": dist.get_world_size(), "device": device}
    net, optimizer, closure, targets = make_sine_fit(
        representation, max_iter=1, shard_history=shard_history, **placement
    )
    iterates = []
    for _ in range(30):
        optimizer.step(closure, weight=len(targets))
        iterates.append(flatten_weights(net))
    return torch.stack(iterates)


def record_all_early_iterates(shard_history, device="cpu"):
    return torch.stack(
        [
            record_early_iterates(representation, shard_history, device)
            for representation in REPRESENTATIONS
        ]
    )


@pytest.mark.slow
def test_early_iterates_do_not_depend_on_world_size_or_sharding():
    (expected,) = run_on_ranks(1, record_all_early_iterates, False)
    for world_size, shard_history in [(2, False), (2, True), (3, True)]:
        first, *others = run_on_ranks(world_size, record_all_early_iterates, shard_history)
        assert max_abs_error(first[:, :12], expected[:, :12]) < 1e-9
        assert max_abs_error(first, expected) < 1e-6
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.slow
@pytest.mark.gpu
def test_cuda_with_nccl_matches_cpu():
    (expected,) = run_on_ranks(1, record_all_early_iterates, False)
    world_size = min(2, torch.cuda.device_count())
    actual = run_on_ranks(world_size, record_all_early_iterates, True, "cuda", backend="nccl")[0]
    assert max_abs_error(actual, expected) < 1e-6


def save_or_resume(representation, path, save):
    """Return the weights after step 3. Run and save steps 1 and 2 if `save`, else load them."""
    placement = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
    net, optimizer, closure, targets = make_sine_fit(
        representation, max_iter=14, shard_history=True, **placement
    )
    if save:
        optimizer.step(closure, weight=len(targets))
        optimizer.step(closure, weight=len(targets))
        optimizer.consolidate_state_dict()
        if dist.get_rank() == 0:
            torch.save([net.state_dict(), optimizer.state_dict()], path)
    else:
        for target, state in zip((net, optimizer), torch.load(path), strict=True):
            target.load_state_dict(state)
    optimizer.step(closure, weight=len(targets))
    return flatten_weights(net)


def save_or_resume_all(directory, save):
    return torch.stack(
        [
            save_or_resume(representation, directory / f"{representation}.pt", save)
            for representation in REPRESENTATIONS
        ]
    )


@pytest.mark.slow
def test_sharded_state_resumes_on_any_world_size(tmp_path):
    expected = run_on_ranks(2, save_or_resume_all, tmp_path, True)[0]
    for world_size in (1, 2, 3):
        actual = run_on_ranks(world_size, save_or_resume_all, tmp_path, False)[0]
        assert max_abs_error(actual, expected) <= (0 if world_size == 2 else 1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("representation", REPRESENTATIONS)
@pytest.mark.parametrize("steps_before", [0, 1, 3])
def test_resumed_run_is_bit_exact(steps_before, representation, dtype):
    net, optimizer, closure, _ = make_sine_fit(representation, dtype, max_iter=11)
    resumed_net, resumed, resumed_closure, _ = make_sine_fit(representation, dtype)
    for _ in range(steps_before):
        optimizer.step(closure)
    resumed_net.load_state_dict(net.state_dict())
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    for _ in range(3):
        optimizer.step(closure)
        resumed.step(resumed_closure)
    assert torch.equal(flatten_weights(net), flatten_weights(resumed_net))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:SSBroyden")
def test_solves_at_least_52_of_54_nist_regressions(outside_data):
    errors = []
    for _, objective, start, certified in load_nist_problems(outside_data):
        solution, _ = run_lightning_qn(BenchmarkProblem(objective, start), method=SSBroyden)
        errors.append(np.abs(solution / certified - 1).max())
    assert sum(error <= 1e-4 for error in errors) >= 52


@pytest.mark.parametrize("history_size", [1, 2, 3])
def test_converges_with_smallest_history_sizes(history_size):
    scales = torch.linspace(1, 10, 20)
    options = {"method": SSBroyden, "history_size": history_size}
    x, status = minimize(lambda x: (scales * (x - 1).cosh()).sum(), [0.0] * 20, **options)
    assert status.converged
    assert max_abs_error(x, 1) < 1e-7


def test_memory_equals_lbfgs_at_same_history_size():
    x = torch.zeros(1024, requires_grad=True)
    optimizer, scales = SSBroyden([x], history_size=6), torch.logspace(0, 2, 1024)
    step_until_finished(optimizer, make_closure(optimizer, lambda: (scales * (x - 1) ** 2).sum()))
    assert optimizer.prepare() == LBFGS([x], history_size=6).prepare()
    assert max_abs_error(x, 1) < 1e-4


def test_default_history_is_dense_within_budget_and_at_least_lbfgs_default(monkeypatch):
    def count_history_vectors(size):
        x = torch.zeros(size, requires_grad=True)
        return SSBroyden([x]).prepare().history_bytes / x.nbytes

    monkeypatch.setattr(ssbroyden, "EXTENDED_BUDGET_BYTES", 4 * 1024**2)
    assert [count_history_vectors(size) for size in (1024, 2048, 16384)] == [1024, 512, 200]


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"l1": 0.1}, "neither l1 nor bounds. Use LBFGS"),
        ({"bounds": (0, None)}, "neither l1 nor bounds"),
        ({"update": "dfp"}, "'ssbroyden', 'ssbfgs', 'bfgs', got 'dfp'"),
    ],
)
def test_constructor_rejects_invalid_option(group, message):
    with pytest.raises(ValueError, match=message):
        SSBroyden([{"params": [torch.zeros(1, requires_grad=True)], **group}])
