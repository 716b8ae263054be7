"""The preconditioner, compared with dense linear algebra."""

import pytest
import torch

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.curvature.preconditioner import Preconditioner
from lightning_qn.optim.vectors.parameters import FlatParameters
from tests.helpers.problems import compute_input_moments

LOCAL_COMMUNICATOR = Communicator(torch.device("cpu"), distributed=False)


@pytest.mark.parametrize("has_constraints", [False, True])
@pytest.mark.parametrize(
    ("has_bias", "bias_has_decay"), [(False, False), (True, False), (True, True)]
)
def test_inverts_damped_moments_of_free_variables(has_bias, bias_has_decay, has_constraints):
    layer, inputs = torch.nn.Linear(5, 3, has_bias).double(), torch.rand(40, 5).double() + 1
    parameters = FlatParameters([{"params": list(layer.parameters())}])
    moments = [compute_input_moments(inputs, layer)]
    preconditioner = Preconditioner(parameters, LOCAL_COMMUNICATOR, moments, [True, bias_has_decay])
    vector = torch.randn(parameters.numel).double()
    is_free = torch.ones(parameters.numel, dtype=torch.bool)
    is_free[:15] = torch.rand(15) > (0.4 if has_constraints else 0)
    if not has_constraints:  # the component common to all outputs has a separate scale
        for block in (vector[:15].view(3, 5), vector[15:]):
            block -= block.mean(0)
    actual = preconditioner.apply(vector, is_free if has_constraints else None)

    bias_count = int(has_bias)
    design_matrix = torch.cat([inputs, torch.ones(40, bias_count)], dim=1)
    is_damped = torch.tensor([1] * 5 + [bias_has_decay] * bias_count)
    damping = 0.2 * inputs.var(0, correction=0).mean() * is_damped
    means, covariance = design_matrix.mean(0), design_matrix.T.cov(correction=0)
    matrix = (covariance.diag().diag() if has_constraints else covariance) + means.outer(means)
    matrix += damping.diag()
    for output in range(3):
        indices = torch.tensor([*range(5 * output, 5 * output + 5), *[15 + output] * bias_count])
        mask = is_free[indices]
        expected = torch.linalg.solve(matrix[mask][:, mask], vector[indices[mask]])
        torch.testing.assert_close(actual[indices[mask]], expected, atol=1e-4, rtol=1e-5)
    assert not actual[~is_free].any()


def test_learns_curvature_of_common_output_shift_from_pair():
    layer, inputs = torch.nn.Linear(5, 3, bias=False).double(), torch.rand(40, 5).double()
    parameters = FlatParameters([{"params": [layer.weight]}])
    moments = [compute_input_moments(inputs, layer)]
    preconditioner = Preconditioner(parameters, LOCAL_COMMUNICATOR, moments, [True])
    s, weight_decay = torch.randn(3, 5).double(), 1e-3
    y = (s - s.mean(0)) @ inputs.T @ inputs / 40 + weight_decay * s
    preconditioner.update(s.flatten(), y.flatten(), None)
    shift = torch.randn(5).double().repeat(3)
    torch.testing.assert_close(preconditioner.apply(shift, None), shift / weight_decay)
