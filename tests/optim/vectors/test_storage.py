"""Sharding the history across ranks: memory use, and saving and loading its state."""

import gc

import pytest
import torch
import torch.distributed as dist

from lightning_qn import LBFGS
from tests.helpers.problems import (
    flatten_weights,
    make_closure,
    make_sharded_softmax_problem,
    max_abs_error,
)
from tests.helpers.processes import run_on_ranks

pytestmark = pytest.mark.slow


def count_allocated_vectors(numel, history_size):
    """Return the optimizer's tensor memory after one step, in units of the parameter's size."""
    x = torch.ones(numel, requires_grad=True)
    optimizer, curvatures = LBFGS([x], history_size=history_size), torch.logspace(0, 3, numel)
    optimizer.step(make_closure(optimizer, lambda: (curvatures * x * x).mean()))
    storages = [item.untyped_storage() for item in gc.get_objects() if type(item) is torch.Tensor]
    bytes_by_address = {storage.data_ptr(): storage.nbytes() for storage in storages}
    for problem_tensor in (x, x.grad, curvatures):
        bytes_by_address.pop(problem_tensor.data_ptr(), None)
    return sum(bytes_by_address.values()) / x.nbytes


@pytest.mark.parametrize("world_size", [2, 3])
def test_large_history_is_sharded_by_default(world_size):
    for vector_count in run_on_ranks(world_size, count_allocated_vectors, 400_001, 12):
        assert 2 * 12 / world_size < vector_count < 2 * 12 / world_size + 5.1


def save_between_steps(path):
    layer, optimizer, closure, row_count = make_sharded_softmax_problem(
        shard_history=True, history_size=6, max_iter=8
    )
    optimizer.step(closure, weight=row_count)
    with pytest.raises(RuntimeError, match="consolidate_state_dict"):
        optimizer.state_dict()
    optimizer.consolidate_state_dict()
    if dist.get_rank() == 0:
        torch.save([layer.state_dict(), optimizer.state_dict()], path)
    optimizer.step(closure, weight=row_count)
    return flatten_weights(layer)


def load_and_step(path):
    layer, optimizer, closure, row_count = make_sharded_softmax_problem(shard_history=True)
    layer_state, optimizer_state = torch.load(path, weights_only=True)
    layer.load_state_dict(layer_state)
    optimizer.load_state_dict(optimizer_state)
    optimizer.step(closure, weight=row_count)
    return flatten_weights(layer)


def test_sharded_state_resumes_on_any_world_size(tmp_path):
    expected = run_on_ranks(2, save_between_steps, tmp_path / "state.pt")[0]
    for world_size in (1, 2, 3):
        actual = run_on_ranks(world_size, load_and_step, tmp_path / "state.pt")[0]
        assert max_abs_error(actual, expected) <= (0 if world_size == 2 else 1e-9)
