"""Fixtures for behavior that every quasi-Newton optimizer shares."""

import pytest

from lightning_qn import LBFGS, SSBroyden
from lightning_qn.optim.curvature.broyden import Broyden


def _build_subspace_curvature(optimizer, parameters, communicator, history_size, sharded):
    """Build the estimate on a 40-vector basis, even if there are few enough weights for dense."""
    rule = optimizer._apply_update_rule
    return Broyden(parameters, communicator, capacity=40, exact=False, sharded=False, rule=rule)


@pytest.fixture(params=["lbfgs", "dense", "subspace"])
def method(request, monkeypatch):
    """The optimizer class: LBFGS, or SSBroyden with a dense or a subspace inverse Hessian."""
    if request.param == "subspace":
        monkeypatch.setattr(SSBroyden, "_curvature", _build_subspace_curvature)
    return LBFGS if request.param == "lbfgs" else SSBroyden
