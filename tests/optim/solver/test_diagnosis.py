"""A failed search names its cause."""

import pytest
import torch

from lightning_qn import LBFGS, SSBroyden
from tests.helpers.problems import make_problem, step_until_finished
from tests.helpers.serialization import save_and_load

LOSSES = {
    "not repeatable": lambda residuals, w: (residuals + 0.1 * torch.randn(100)).square().mean(),
    "detached": lambda residuals, w: residuals.square().mean() + 5 * w.detach().square().sum(),
    "kink": lambda residuals, w: residuals.abs().mean(),
}


@pytest.mark.parametrize("method", [LBFGS, SSBroyden])
@pytest.mark.parametrize("finding", LOSSES)
def test_failure_message_gives_the_finding(finding, method):
    dtype = torch.float32 if finding == "kink" else torch.float64  # float64 can solve that one.
    inputs = torch.randn(100, 20, dtype=dtype)
    targets = inputs.sum(1) + torch.randn(100)
    _, optimizer, closure = make_problem(
        lambda w: LOSSES[finding](inputs @ w - targets, w), [0.0] * 20, dtype, method=method
    )
    with pytest.warns(RuntimeWarning, match=finding):
        status = step_until_finished(optimizer, closure)
    assert status.failed
    assert [name for name in LOSSES if name in status.detail] == [finding]
    assert "float64" not in status.message
    optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
    assert optimizer.status.message == status.message
