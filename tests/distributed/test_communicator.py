"""The collectives that keep an optimizer's ranks consistent, in plain PyTorch."""

from collections import Counter
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_qn import LBFGS, Status
from tests.helpers.problems import (
    SHARDED_ROW_COUNT,
    fit_sklearn_softmax,
    flatten_weights,
    load_digit_rows,
    make_closure,
    make_problem,
    make_sharded_softmax_problem,
    max_abs_error,
    minimize,
    step_until_finished,
)
from tests.helpers.processes import run_on_ranks

pytestmark = pytest.mark.slow


class Trajectory(NamedTuple):
    """The weights and losses of a run's first ten iterations, and its final result."""

    iterates: torch.Tensor
    losses: list[float]
    final_weights: torch.Tensor
    status: Status


def record_trajectory(options, device="cpu"):
    layer, optimizer, closure, row_count = make_sharded_softmax_problem(
        device, max_iter=1, **options
    )
    iterates, losses = [], []
    for _ in range(10):
        losses.append(optimizer.step(closure, weight=row_count).item())
        iterates.append(flatten_weights(layer))
    optimizer.param_groups[0]["max_iter"] = optimizer.param_groups[1]["max_iter"] = 20
    status = step_until_finished(optimizer, closure, weight=row_count)
    return Trajectory(torch.stack(iterates), losses, flatten_weights(layer), status)


@pytest.mark.parametrize("line_search", ["strong_wolfe", "backtracking", None])
def test_iterates_and_optimum_do_not_depend_on_world_size_or_sharding(line_search):
    options = {"line_search_fn": line_search, "history_size": 7}
    (expected,) = run_on_ranks(1, record_trajectory, options)
    optimum = fit_sklearn_softmax(*load_digit_rows(SHARDED_ROW_COUNT))
    for world_size, shard_history in [(2, False), (2, True), (3, True)]:
        first, *others = run_on_ranks(
            world_size, record_trajectory, {**options, "shard_history": shard_history}
        )
        assert max_abs_error(first.iterates, expected.iterates) < 1e-9
        assert max_abs_error(first.losses, expected.losses) < 1e-9
        assert max_abs_error(first.final_weights, optimum) < 1e-5
        assert first.status.converged
        for other in others:
            assert torch.equal(other.final_weights, first.final_weights)
            assert (other.losses, other.status) == (first.losses, first.status)


@pytest.mark.gpu
@pytest.mark.parametrize("shard_history", [False, True])
def test_cuda_with_nccl_matches_cpu(shard_history):
    (expected,) = run_on_ranks(1, record_trajectory, {})
    world_size = min(2, torch.cuda.device_count())
    options = {"shard_history": shard_history}
    actual = run_on_ranks(world_size, record_trajectory, options, "cuda", backend="nccl")[0]
    assert max_abs_error(actual.iterates, expected.iterates) < 1e-9
    optimum = fit_sklearn_softmax(*load_digit_rows(SHARDED_ROW_COUNT))
    assert max_abs_error(actual.final_weights, optimum) < 1e-5


def count_collectives(shard_history):
    """Return the call count of each collective that one step uses, and the status."""
    _, optimizer, closure, row_count = make_sharded_softmax_problem(shard_history=shard_history)
    optimizer.prepare()
    spies = {
        name: mock.Mock(wraps=getattr(dist, name))
        for name in ("all_reduce", "all_gather", "broadcast", "barrier")
    }
    with mock.patch.multiple(dist, **spies):
        optimizer.step(closure, weight=row_count)
    call_counts = Counter({name: spy.call_count for name, spy in spies.items() if spy.called})
    return call_counts, optimizer.status


def test_one_all_reduce_per_evaluation_and_two_more_collectives_per_sharded_iteration():
    call_counts, status = run_on_ranks(2, count_collectives, False)[0]
    assert call_counts == {"all_reduce": status.evaluations}
    call_counts, status = run_on_ranks(2, count_collectives, True)[0]
    assert call_counts == {"all_reduce": status.evaluations + 20, "all_gather": 19}


def raise_on_rank_1():
    _, optimizer, closure, row_count = make_sharded_softmax_problem()

    def failing_closure():
        if dist.get_rank() == 1 and optimizer.status.evaluations == 5:
            raise OSError("disk full")
        return closure()

    with pytest.raises((OSError, RuntimeError)) as caught:
        optimizer.step(failing_closure, weight=row_count)
    accepted_loss = optimizer.status.loss
    optimizer.param_groups[0]["lr"] = optimizer.param_groups[1]["lr"] = 0
    optimizer.step(closure, weight=row_count)
    assert optimizer.status.loss == accepted_loss
    return str(caught.value)


def test_exception_on_one_rank_ends_step_at_accepted_point_on_all_ranks():
    rank_0_message, rank_1_message = run_on_ranks(2, raise_on_rank_1, timeout=60)
    assert "rank 1" in rank_0_message
    assert rank_1_message == "disk full"


def minimize_with_nan_trial_on_rank_1():
    objectives = [lambda x: 2 * x.sum(), lambda x: -2 * x.log().sum()]
    return minimize(objectives[dist.get_rank()], [3.0], torch.float32)[0]


def test_nan_on_one_rank_shortens_step_on_all_ranks():
    solutions = run_on_ranks(2, minimize_with_nan_trial_on_rank_1, timeout=60)
    assert max_abs_error(torch.cat(solutions), 1) < 1e-6


def reduce_losses_that_are_equal_in_float32():
    offset = 1 + 1e-11 * dist.get_rank()
    _, optimizer, closure = make_problem(
        lambda x: x.double().square().sum() + offset, [0.0], torch.float32
    )
    optimizer.step(closure)
    return optimizer.status.loss


def test_reduced_loss_exceeds_float32_precision():
    losses = run_on_ranks(2, reduce_losses_that_are_equal_in_float32)
    assert losses == [pytest.approx(1 + 5e-12, abs=1e-14)] * 2


def minimize_with_no_rows_on_rank_0():
    rows = torch.tensor([1.0, 3.0][: 2 * dist.get_rank()])
    x, optimizer, closure = make_problem(lambda x: (x - rows).square().mean(), [0.0])
    step_until_finished(optimizer, closure, weight=len(rows))
    return x.item()


def test_rank_with_zero_weight_does_not_affect_objective():
    assert run_on_ranks(2, minimize_with_no_rows_on_rank_0) == [pytest.approx(2)] * 2


def minimize_with_different_thread_counts():
    torch.set_num_threads(1 + dist.get_rank())
    x = torch.ones(100_000, requires_grad=True)
    optimizer, targets = LBFGS([x], history_size=5, weight_decay=1e-6), torch.rand(100_000)
    step_until_finished(optimizer, make_closure(optimizer, lambda: (x - targets).cosh().mean()))
    return x.detach()


def test_ranks_with_different_rounding_keep_identical_weights():
    assert torch.equal(*run_on_ranks(2, minimize_with_different_thread_counts))


def minimize_with_different_models():
    _, optimizer, closure = make_problem(torch.sum, [0.0] * (1 + dist.get_rank()))
    with pytest.raises(ValueError, match="ranks disagree"):
        optimizer.step(closure)
    target = dist.get_rank() + 1
    return minimize(lambda x: (x - target).square().sum(), [0.0], distributed=False)[0].item()


def test_rejects_different_models_across_ranks_unless_distributed_is_false():
    assert run_on_ranks(2, minimize_with_different_models, timeout=60) == pytest.approx([1, 2])
