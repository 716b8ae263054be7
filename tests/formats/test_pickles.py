"""Whole optimizers that version 0.2.0 pickled still continue.

The fixture holds `(weights, optimizer, weights after one more step)` for each optimizer, after four
steps with `max_iter=3` on the Rosenbrock function.
"""

from pathlib import Path

import pytest
import torch

from tests.helpers.problems import make_closure, max_abs_error, rosenbrock

FIXTURE = Path(__file__).parent / "pickled_optimizers_35c6528.pt"


@pytest.mark.parametrize("name", ["LBFGS", "SSBroyden", "Phases"])
def test_pickled_optimizer_continues(name):
    weights, optimizer, expected = torch.load(FIXTURE, weights_only=False)[name]
    optimizer.step(make_closure(optimizer, lambda: rosenbrock(weights)))
    assert max_abs_error(weights, expected) < 1e-9
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.status.iterations == (11 if name == "Phases" else 15)
