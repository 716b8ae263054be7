"""Saving, loading and copying the state of LBFGS."""

import copy
import io
from pathlib import Path

import pytest
import torch

from lightning_qn import LBFGS, StrongWolfe
from tests.helpers.problems import make_closure, make_problem, max_abs_error, rosenbrock
from tests.helpers.serialization import save_and_load

START = [-1.2, 1.0, -0.5, 0.8, 0.3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("line_search", [StrongWolfe(c2=0.5), "backtracking", None])
@pytest.mark.parametrize("steps_before", [0, 1, 3])
def test_resumed_run_is_bit_exact(steps_before, line_search, dtype):
    options = {"max_iter": 3, "history_size": 4, "line_search_fn": line_search}
    x, optimizer, closure = make_problem(rosenbrock, START, dtype, **options)
    for _ in range(steps_before):
        optimizer.step(closure)
    state, status = optimizer.state_dict(), optimizer.status
    y, resumed, resumed_closure = make_problem(rosenbrock, x.tolist(), dtype)
    for _ in range(4):
        optimizer.step(closure)

    resumed.load_state_dict(save_and_load(state))
    assert repr(resumed.status) == repr(status)
    resumed.load_state_dict(resumed.state_dict())
    for _ in range(4):
        resumed.step(resumed_closure)
    assert torch.equal(x, y)
    assert resumed.status == optimizer.status


def test_deep_copy_continues_like_original():
    x, optimizer, closure = make_problem(rosenbrock, START, max_iter=5)
    optimizer.step(closure)
    y, copied = copy.deepcopy((x, optimizer))
    optimizer.step(closure)
    copied.step(make_closure(copied, lambda: rosenbrock(y)))
    assert torch.equal(x, y)


def test_loads_format_version_1():
    """The file holds this run's state after one step, in which the ring buffer wrapped around."""
    saved = torch.load(Path(__file__).with_name("format_1.pt"), weights_only=True)
    x, optimizer, closure = make_problem(rosenbrock, saved["weights"])
    optimizer.load_state_dict(saved["optimizer"])
    optimizer.step(closure)
    assert optimizer.status.iterations == 12
    assert max_abs_error(x, saved["weights_after_next_step"]) < 1e-10


def test_rejects_incompatible_state_and_keeps_current_state():
    x, optimizer, closure = make_problem(rosenbrock, START, lr=0.5)
    optimizer.step(closure)
    status, newer_state = optimizer.status, optimizer.state_dict()
    newer_state["quasi_newton"]["version"] += 1
    _, other, other_closure = make_problem(rosenbrock, START[:2])
    other.step(other_closure)
    for state, message in [
        (newer_state, "format version 2"),
        (other.state_dict(), "another model"),
        (torch.optim.Adam([x]).state_dict(), "not saved by lightning_qn's LBFGS"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
    assert optimizer.status == status
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_saves_only_filled_history_rows():
    x = torch.randn(10_000, requires_grad=True)
    optimizer = LBFGS([x], max_iter=2)
    optimizer.step(make_closure(optimizer, lambda: x.cosh().sum()))
    buffer = io.BytesIO()
    torch.save(optimizer.state_dict(), buffer)
    assert buffer.tell() < 7 * x.nbytes
