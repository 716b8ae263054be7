"""Mixed precision: a fit converges to the limit that rounding sets, and reports that limit."""

from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.amp import GradScaler
from torch.utils.data import DataLoader, TensorDataset

from lightning_qn import LBFGS, Adam, Phase, Phases, Reason, SSBroyden
from tests.helpers.modules import Softmax, fit_model, get_status
from tests.helpers.problems import (
    compute_softmax_objective,
    fit_sklearn_softmax,
    flatten_weights,
    load_digit_rows,
    make_closure,
)
from tests.helpers.processes import run_on_ranks

ROW_COUNT = 100
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def fit_with_precision(precision, initial_scale=None, device="cpu", method=LBFGS):
    """Return the objective's relative excess over its optimum, the status and the final scale."""
    inputs, labels = load_digit_rows(ROW_COUNT)
    model = Softmax(method).float()
    scaler = GradScaler(device, init_scale=initial_scale) if initial_scale else None
    plugins = MixedPrecision(precision, device, scaler) if "mixed" in precision else None
    loader = DataLoader(TensorDataset(inputs.float(), labels), 32)
    trainer = fit_model(model, loader, accelerator=device, precision=None, plugins=plugins)
    assert trainer.current_epoch < 30
    loss = compute_softmax_objective(flatten_weights(model), ROW_COUNT)
    optimal_loss = compute_softmax_objective(fit_sklearn_softmax(inputs, labels), ROW_COUNT)
    final_scale = scaler.get_scale() if scaler else None
    return loss / optimal_loss - 1, get_status(trainer), final_scale


@pytest.mark.parametrize("method", [LBFGS, SSBroyden])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("precision", "scale", "max_excess"), [("bf16-mixed", None, 2e-2), ("16-mixed", 2.0**16, 2e-3)]
)
def test_fit_reaches_and_reports_precision_limit(
    precision, scale, max_excess, device, method, messages
):
    excess, status, _ = fit_with_precision(precision, scale, device, method)
    assert excess < max_excess
    assert status.reason is Reason.PRECISION_LIMIT
    assert "noise floor" in messages.text


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 2])
def test_overflow_reduces_loss_scale_and_fit_converges(world_size):
    (excess, status, scale), *others = run_on_ranks(
        world_size, fit_with_precision, "16-mixed", 2.0**40, timeout=100
    )
    assert excess < 2e-3
    assert status.converged
    assert scale < 2.0**30
    assert all(other[1:] == (status, scale) for other in others)


def test_phases_share_grad_scaler_and_receive_loss():
    phases = [Phase(partial(Adam, lr=0.1), patience=1, min_delta=0.3), Phase(LBFGS)]
    excess, status, _ = fit_with_precision(
        "16-mixed", 2.0**16, method=partial(Phases, phases=phases)
    )
    assert excess < 2e-3
    assert status.converged


@pytest.mark.parametrize("method", [LBFGS, SSBroyden])
def test_reduced_matmul_precision_does_not_affect_optimizer(method):
    final_weights = []
    for precision in ("medium", "highest"):
        torch.set_float32_matmul_precision(precision)
        x, scales = torch.ones(2**15, requires_grad=True), torch.linspace(1, 100, 2**15)
        optimizer = method([x])
        optimizer.step(make_closure(optimizer, lambda: (scales * x * x).sum()))  # noqa: B023
        final_weights.append(x)
    assert torch.equal(*final_weights)
