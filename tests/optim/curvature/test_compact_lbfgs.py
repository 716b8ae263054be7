"""The compact L-BFGS representation, compared with the two-loop recursion."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.curvature.compact_lbfgs import CompactLBFGS
from lightning_qn.optim.vectors.parameters import FlatParameters
from lightning_qn.optim.vectors.storage import get_padded_length


def compute_two_loop_direction(pairs, grad):
    """Return the L-BFGS direction by the two-loop recursion (Nocedal and Wright, algorithm 7.4)."""
    q, alphas = -grad, []
    for s, y in reversed(pairs):
        alphas.append(s @ q / (s @ y))
        q = q - alphas[-1] * y
    s, y = pairs[-1]
    q = q * (s @ y) / (y @ y)
    for (s, y), alpha in zip(pairs, reversed(alphas), strict=True):
        q = q + (alpha - y @ q / (s @ y)) * s
    return q


def measure_max_relative_error(size, capacity, step_sizes, dtype=torch.float64, scale=1.0):
    """Return the largest relative error of a direction or slope along random steps.

    The objective is convex. Each item of `step_sizes` scales one random step; None changes the
    objective instead.
    """
    parameters = FlatParameters([{"params": [torch.zeros(size, dtype=dtype, requires_grad=True)]}])
    communicator = Communicator(parameters.device)
    length = get_padded_length(parameters, communicator)
    curvature = CompactLBFGS(parameters, communicator, capacity, sharded=False)
    direction = parameters.new_zeros(length)
    hessian_diagonal, shift = 10 ** torch.rand(size, dtype=dtype), torch.randn(size, dtype=dtype)

    def make_point(x):
        point = parameters.allocate_point(length, 0)
        point.x[:size], point.grad[:size] = x, scale * (hessian_diagonal * x + x.tanh() + shift)
        point.grad_norm = point.grad.abs().max().item()
        return point

    point, pairs, max_error = make_point(torch.randn(size, dtype=dtype)), [], 0.0
    curvature.rebase(point)
    for step_size in [1.0, *step_sizes]:
        if step_size is None:
            shift = torch.randn(size, dtype=dtype)
            point = make_point(point.x[:size])
            curvature.rebase(point)
        else:
            previous = point
            point = make_point(previous.x[:size] + step_size * torch.randn(size, dtype=dtype))
            curvature.learn(previous, point, predicted_change=0)
            pairs.append(((point.x - previous.x).double(), (point.grad - previous.grad).double()))
        slope = curvature.direction(point, direction)
        expected = compute_two_loop_direction(pairs[-capacity:], point.grad.double())
        max_error = max(
            max_error,
            ((direction - expected).norm() / expected.norm()).item(),
            abs(slope / (expected @ point.grad.double()).item() - 1),
        )
    return max_error


@given(
    st.integers(1, 40),
    st.integers(1, 12),
    st.lists(st.sampled_from([1.0, 0.1, 1e-3, 1e-9, None]), max_size=30),
    st.integers(0, 1000),
)
def test_directions_match_two_loop_recursion(size, capacity, step_sizes, seed):
    torch.manual_seed(seed)
    assert measure_max_relative_error(size, capacity, step_sizes) < 1e-9


def test_blocked_products_of_large_history_match_two_loop_recursion():
    assert measure_max_relative_error(50_003, 6, [1.0, None, 1e-9] * 5) < 1e-10


@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
def test_float32_products_avoid_cancellation_overflow_and_underflow(scale):
    assert measure_max_relative_error(200, 10, [1.0, 1e-4] * 12, torch.float32, scale) < 1e-4


def test_skips_pair_with_nonpositive_curvature():
    parameters = FlatParameters(
        [{"params": [torch.zeros(16, dtype=torch.float64, requires_grad=True)]}]
    )
    curvature = CompactLBFGS(parameters, Communicator(parameters.device), 5, sharded=False)
    direction = parameters.new_zeros(16)
    point, pairs = parameters.allocate_point(16, 0), []
    point.grad_norm = 0.0
    for sign in [1, 1, -1, -1, 1, 1]:
        previous, point = point, parameters.allocate_point(16, 0)
        s = torch.randn(16, dtype=torch.float64)
        y = sign * s * (1 + torch.rand(16))
        point.x += previous.x + s
        point.grad += previous.grad + y
        point.grad_norm = point.grad.abs().max().item()
        curvature.learn(previous, point, predicted_change=0)
        if sign > 0:
            pairs.append((s, y))
        curvature.direction(point, direction)
        torch.testing.assert_close(
            direction, compute_two_loop_direction(pairs, point.grad), rtol=1e-10, atol=0
        )
