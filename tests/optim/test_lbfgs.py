"""LBFGS: compatibility with torch, options, and the cost of an iteration."""

import inspect
import math

import pytest
import scipy.optimize
import torch
from torch.overrides import TorchFunctionMode

from lightning_qn import LBFGS, Reason, StrongWolfe
from lightning_qn.optim import quasi_newton
from tests.helpers.problems import make_problem, max_abs_error, minimize, rosenbrock

DTYPES = [torch.float32, torch.float64]
START = [-1.2, 1.0, -0.5, 0.8]


def test_positional_arguments_match_torch_lbfgs():
    torch_arguments = inspect.getfullargspec(torch.optim.LBFGS).args[1:]
    assert list(inspect.signature(LBFGS).parameters)[: len(torch_arguments)] == torch_arguments


@pytest.mark.parametrize("dtype", DTYPES)
def test_solves_rosenbrock_in_two_steps(dtype):
    x, optimizer, closure = make_problem(lambda x: rosenbrock(x, b=5), [-1.0, 1.0], dtype)
    initial_loss = optimizer.step(closure)
    optimizer.step(closure)
    assert initial_loss.item() == 4.0
    assert max_abs_error(x, [1, 1]) < 1e-6
    assert optimizer.status.converged


def test_evaluation_count_is_close_to_scipy():
    start = [-1.2, 1.0] * 10
    options = {"maxcor": 100, "gtol": 1e-8, "ftol": 0}
    scipy_result = scipy.optimize.minimize(
        scipy.optimize.rosen,
        start,
        jac=scipy.optimize.rosen_der,
        method="L-BFGS-B",
        options=options,
    )
    x, status = minimize(rosenbrock, start, tolerance_grad=1e-8, max_iter=1000)
    assert max_abs_error(x, scipy_result.x) < 1e-7
    assert status.evaluations <= 1.1 * scipy_result.nfev


def test_fixed_step_iterates_match_torch_across_steps():
    def objective(x):
        return (x.cosh() * torch.arange(1, 5)).sum() + x.sum() ** 2

    trajectories = []
    for method in (LBFGS, torch.optim.LBFGS):
        options = {"lr": 0.3, "max_iter": 4, "history_size": 3, "line_search_fn": None}
        x, optimizer, closure = make_problem(objective, START, method=method, **options)
        trajectories.append([[optimizer.step(closure).item(), *x.tolist()] for _ in range(4)])
    assert max_abs_error(*trajectories) < 1e-12


def test_fixed_step_skips_evaluation_after_last_iteration():
    _, optimizer, closure = make_problem(rosenbrock, START, line_search_fn=None, max_iter=5)
    optimizer.step(closure)
    assert (optimizer.status.iterations, optimizer.status.evaluations) == (5, 5)


@pytest.mark.parametrize(
    ("line_search", "norm"), [("strong_wolfe", 1), (None, 1), ("backtracking", 2)]
)
def test_first_trial_has_length_lr_in_line_search_norm(line_search, norm):
    evaluated_points = []

    def objective(x):
        evaluated_points.append(x.detach().clone())
        return rosenbrock(x)

    _, optimizer, closure = make_problem(objective, START, lr=0.5, line_search_fn=line_search)
    optimizer.step(closure)
    assert (evaluated_points[1] - evaluated_points[0]).norm(p=norm).item() == pytest.approx(0.5)


def test_tolerances_are_absolute_and_zero_disables_them():
    def get_final_status(**options):
        return minimize(lambda x: (x**4).sum(), [1.0, 2.0], **options)[1]

    gradient_status = get_final_status(tolerance_grad=1e-3)
    change_status = get_final_status(tolerance_change=1e-6)
    assert gradient_status.reason is Reason.SMALL_GRADIENT
    assert 1e-5 < gradient_status.grad_norm <= 1e-3
    assert change_status.reason is Reason.SMALL_CHANGE
    assert 1e-9 < change_status.loss < 1e-4
    disabled_status = get_final_status(tolerance_grad=0, tolerance_change=0)
    assert disabled_status.iterations > 2 * get_final_status().iterations


def test_scheduler_sets_learning_rate():
    x, optimizer, closure = make_problem(rosenbrock, START)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: epoch)
    optimizer.step(closure)
    assert x.tolist() == START
    scheduler.step()
    optimizer.step(closure)
    assert optimizer.status.iterations == 20


def test_default_history_size_fits_memory_budget(monkeypatch):
    def get_history_size():
        return LBFGS([torch.zeros(1000, requires_grad=True)]).prepare().history_size

    assert get_history_size() == 100
    monkeypatch.setattr(quasi_newton, "HISTORY_BUDGET_BYTES", 7 * 2 * 4000)
    assert get_history_size() == 7


class CallRecorder(TorchFunctionMode):
    """A mode that records the name of every torch function called."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", DTYPES)
def test_iteration_has_two_matvecs_and_two_host_reads_for_any_history_size(dtype):
    host_reads = {"item", "tolist", "numpy", "cpu", "equal", "__float__", "__bool__", "__int__"}
    curvatures, call_counts = torch.logspace(0, 3, 500, dtype=dtype), set()
    for history_size in (3, 30):
        recorder = CallRecorder()

        def objective(x, recorder=recorder):
            recorder.names.append("closure")
            return (curvatures * x * x).sum()

        _, optimizer, closure = make_problem(
            objective, [1.0] * 500, dtype, history_size=history_size, max_iter=60
        )
        with recorder:
            optimizer.step(closure)
        trials = [part.split() for part in " ".join(recorder.names).split("closure")[45:-1]]
        assert max(sum(name in host_reads for name in trial) for trial in trials) == 2
        assert max(trial.count("mv") + trial.count("addmv") for trial in trials) == 2
        call_counts.add(max(map(len, trials)))
    assert len(call_counts) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr must be .* got -1"),
        ({"lr": math.nan}, "lr must be"),
        ({"max_iter": 0}, "max_iter must be"),
        ({"max_eval": math.nan}, "max_eval must be"),
        ({"history_size": "ten"}, "history_size must be .* 'ten'"),
        ({"tolerance_grad": math.nan}, "tolerance_grad must be"),
        ({"weight_decay": -0.1}, "weight_decay must be"),
        ({"line_search_fn": "wolfe"}, "'strong_wolfe', 'backtracking' or None"),
        ({"line_search_fn": StrongWolfe}, "Unknown line_search_fn"),
        ({"shard_history": "yes"}, "None, True, False"),
    ],
)
def test_constructor_rejects_invalid_option(options, message):
    with pytest.raises(ValueError, match=message):
        LBFGS([torch.zeros(1, requires_grad=True)], **options)


def test_rejects_groups_with_different_max_iter():
    a, b = (torch.zeros(1, requires_grad=True) for _ in range(2))
    with pytest.raises(ValueError, match="max_iter must be the same in all parameter groups"):
        LBFGS([{"params": [a], "max_iter": 5}, {"params": [b]}])
