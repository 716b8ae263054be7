"""Input moments, compared with the dense mean and covariance."""

import pytest
import torch

from tests.helpers.problems import compute_input_moments


@pytest.mark.parametrize(("width", "rank"), [(12, 12), (700, 20)])
def test_moments_reproduce_small_or_low_rank_covariance(width, rank):
    inputs = torch.randn(90, rank).double() @ torch.randn(rank, width).double() + 5
    moments = compute_input_moments(inputs, torch.nn.Linear(width, 1).double())
    torch.testing.assert_close(moments.mean, inputs.mean(0))
    covariance = moments.residual_variance.diag() + moments.factor.T @ moments.factor
    torch.testing.assert_close(covariance, inputs.T.cov(correction=0), atol=1e-4, rtol=0)
