"""Evaluation of the user's closure."""

import pytest
import torch

from tests.helpers.problems import make_closure, make_problem, step_until_finished


def test_autocast_uses_current_weights_in_each_trial(method):
    layer, inputs = torch.nn.Linear(4, 1), torch.randn(50, 4)
    optimizer = method(layer.parameters())
    closure = make_closure(optimizer, lambda: (layer(inputs).float() - 1).square().mean())
    with torch.autocast("cpu", torch.bfloat16):
        status = step_until_finished(optimizer, closure)
    assert status.loss < 1e-3


def test_rejects_invalid_closure(method):
    x, optimizer, closure = make_problem(lambda x: x.log().sum(), [-1.0], method=method)
    with pytest.raises(ValueError, match=r"must call loss\.backward"):
        optimizer.step(lambda: x.sum())
    with pytest.raises(ValueError, match="must return the loss"):
        optimizer.step(lambda: x.sum().backward())
    with pytest.raises(ValueError, match="not finite at the starting weights"):
        optimizer.step(closure)
    assert x.item() == -1
