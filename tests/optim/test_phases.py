"""Phases in plain PyTorch."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from lightning_qn import LBFGS, Adam, Phase, Phases, Reason, SSBroyden
from tests.helpers.problems import (
    make_closure,
    make_problem,
    max_abs_error,
    minimize,
    rosenbrock,
    step_until_finished,
)
from tests.helpers.processes import run_on_ranks
from tests.helpers.serialization import save_and_load

START = [-1.2, 1.0, -0.5, 0.8]
ADAM = partial(Adam, lr=0.05)
EXPONENTIAL_DECAY = partial(ExponentialLR, gamma=0.8)


def make_phases_problem(*phases, function=rosenbrock, start=START, **options):
    return make_problem(function, start, method=Phases, phases=phases, **options)


def run_steps(optimizer, closure, step_count):
    """Take `step_count` steps, and return the index of the phase that took each."""
    phase_history = []
    for _ in range(step_count):
        phase_history.append(optimizer.index)
        optimizer.step(closure)
    return phase_history


@pytest.mark.parametrize("second_method", [LBFGS, SSBroyden])
def test_matches_optimizers_run_in_sequence(second_method):
    x, optimizer, closure = make_phases_problem(
        Phase(ADAM, epochs=7, scheduler=EXPONENTIAL_DECAY), Phase(second_method)
    )
    status = step_until_finished(optimizer, closure)

    y, adam, adam_closure = make_problem(rosenbrock, START, method=ADAM)
    scheduler = EXPONENTIAL_DECAY(adam)
    for _ in range(7):
        adam.step(adam_closure)
        scheduler.step()
    y, reference = minimize(rosenbrock, y.tolist(), method=second_method)
    assert torch.equal(x, y)
    assert (status.reason, status.loss) == (reference.reason, reference.loss)
    assert status.iterations == reference.iterations + 7
    assert status.evaluations == reference.evaluations + 7
    assert not optimizer.optimizers[0].state


def test_earliest_limit_ends_phase_and_last_phase_ends_run():
    x, optimizer, closure = make_phases_problem(
        Phase(ADAM, epochs=0),
        Phase(ADAM, epochs=2, steps=9),
        Phase(partial(LBFGS, max_iter=1), epochs=9, steps=4),
        Phase(torch.optim.Adagrad, steps=1),
        steps_per_epoch=3,
    )
    assert run_steps(optimizer, closure, 11) == [1] * 6 + [2] * 4 + [3]
    assert (optimizer.status.reason, optimizer.status.finished) == (Reason.PHASE_LIMIT, True)
    final_weights = x.tolist()
    assert optimizer.step(closure) == rosenbrock(x)
    assert x.tolist() == final_weights


def test_finished_phase_advances_to_next_phase():
    x, optimizer, closure = make_phases_problem(
        Phase(partial(LBFGS, tolerance_grad=1e-2)), Phase(SSBroyden)
    )
    assert step_until_finished(optimizer, closure).converged
    assert optimizer.index == 1
    assert max_abs_error(x, 1) < 1e-10


def test_plateau_ends_phase():
    losses = iter([10, 9, 9, 8, 7.999, 8.5, 7.995, 1, 1])
    _, optimizer, closure = make_phases_problem(
        Phase(ADAM, patience=3), Phase(ADAM), function=lambda x: 0 * x.sum() + next(losses)
    )
    assert run_steps(optimizer, closure, 9) == [0] * 7 + [1] * 2


def run_with_plateau_on_rank_0():
    losses = iter([[5, 5, 5, 5, 5, 5], [4, 3, 2, 2, 2, 2]][dist.get_rank()])
    _, optimizer, closure = make_phases_problem(
        Phase(ADAM, patience=2), Phase(ADAM), function=lambda x: 0 * x.sum() + next(losses)
    )
    return run_steps(optimizer, closure, 6)


@pytest.mark.slow
def test_ranks_detect_plateau_from_reduced_loss():
    assert run_on_ranks(2, run_with_plateau_on_rank_0, timeout=60) == [[0] * 5 + [1]] * 2


def test_plateau_scheduler_receives_loss():
    scheduler = partial(ReduceLROnPlateau, patience=0, factor=0.5)
    _, optimizer, closure = make_phases_problem(
        Phase(ADAM, scheduler=scheduler), function=lambda x: 0 * x.sum()
    )
    run_steps(optimizer, closure, 3)
    assert optimizer.param_groups[0]["lr"] == 0.05 / 4


def test_outer_scheduler_and_group_lr_do_not_affect_quasi_newton_phase():
    a, b = (torch.ones(2, requires_grad=True) for _ in range(2))
    groups = [{"params": [a], "lr": 0.4}, {"params": [b], "weight_decay": 0}]
    optimizer = Phases(groups, [Phase(ADAM, steps=2), Phase(LBFGS)], weight_decay=2)
    scheduler = ExponentialLR(optimizer, 0.5)
    closure = make_closure(optimizer, lambda: (a - 3).square().sum() + (b - 3).square().sum())
    optimizer.step(closure)
    assert max_abs_error(torch.stack([a[0], b[0]]), [1.4, 1.05]) < 1e-6
    for _ in range(5):
        scheduler.step()
        optimizer.step(closure)
    assert optimizer.current.lr == 1
    assert max_abs_error(torch.stack([a[0], b[0]]), [1.5, 3]) < 1e-5


def test_added_param_group_applies_to_every_phase():
    x, optimizer, _ = make_phases_problem(Phase(ADAM, steps=1), Phase(LBFGS))
    added_param = torch.zeros(1, requires_grad=True)
    optimizer.add_param_group({"params": iter([added_param])})
    step_until_finished(
        optimizer, make_closure(optimizer, lambda: rosenbrock(x) + (added_param - 2).square().sum())
    )
    assert max_abs_error(added_param, 2) < 1e-6


THREE_PHASES = (
    Phase(ADAM, epochs=2, scheduler=EXPONENTIAL_DECAY, interval="step"),
    Phase(partial(SSBroyden, max_iter=3), steps=3),
    Phase(ADAM, patience=50, scheduler=EXPONENTIAL_DECAY),
)


@pytest.mark.filterwarnings("ignore:Seems like")  # torch warns about any copied scheduler
@pytest.mark.parametrize("steps_before", range(10))
def test_resumes_exactly_before_at_and_after_phase_switch(steps_before):
    x, optimizer, closure = make_phases_problem(*THREE_PHASES, steps_per_epoch=2)
    run_steps(optimizer, closure, steps_before)
    y, resumed, resumed_closure = make_phases_problem(
        *THREE_PHASES, start=x.tolist(), steps_per_epoch=2
    )
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    z, copied = copy.deepcopy((x, optimizer))
    expected = run_steps(optimizer, closure, 12 - steps_before)
    assert run_steps(resumed, resumed_closure, 12 - steps_before) == expected
    run_steps(copied, make_closure(copied, lambda: rosenbrock(z)), 12 - steps_before)
    assert torch.equal(x, y)
    assert torch.equal(x, z)
    assert repr(resumed.status) == repr(optimizer.status)


def test_loading_earlier_state_resets_later_phases():
    x, optimizer, closure = make_phases_problem(*THREE_PHASES, steps_per_epoch=2)
    state = copy.deepcopy(optimizer.state_dict())
    run_steps(optimizer, closure, 12)
    final_weights = x.tolist()
    x.data.copy_(torch.tensor(START, dtype=x.dtype))
    optimizer.load_state_dict(state)
    run_steps(optimizer, closure, 12)
    assert x.tolist() == final_weights


def test_rejects_state_saved_with_different_phases():
    state = make_phases_problem(*THREE_PHASES)[1].state_dict()
    with pytest.raises(ValueError, match=r"not saved by lightning_qn's Phases\(Adam, LBFGS\)"):
        make_phases_problem(Phase(ADAM, steps=1), Phase(LBFGS))[1].load_state_dict(state)
    with pytest.raises(ValueError, match="not saved by lightning_qn's SSBroyden"):
        make_problem(rosenbrock, START, method=SSBroyden)[1].load_state_dict(state)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make_phases_problem(), "at least one Phase"),
        (lambda: make_phases_problem(ADAM, LBFGS), "at least one Phase"),
        (lambda: make_phases_problem(Phase(ADAM), Phase(LBFGS)), "Adam phase would never end"),
        (
            lambda: make_phases_problem(Phase(ADAM, epochs=1), Phase(partial(LBFGS, lr=-1))),
            "lr must be",
        ),
        (lambda: Phase(ADAM, epochs=-1), "epochs must be"),
        (lambda: Phase(ADAM, interval="batch"), "'epoch', 'step'"),
        (lambda: Phase(ADAM([torch.zeros(1)])), "functools.partial, not Adam"),
    ],
)
def test_constructor_rejects_invalid_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()
