"""Adam and AdaMax, compared with their update formulas."""

import math

import numpy as np
import pytest
import torch

from lightning_qn import Adam, AdaMax
from tests.helpers.problems import make_problem, max_abs_error, rosenbrock

OPTIONS = {"lr": 0.05, "betas": (0.8, 0.95), "eps": 1e-2, "weight_decay": 0.1}


def apply_reference_updates(method, x, grads, lr, betas, eps, weight_decay):
    """Return `x` after one update of `method` per gradient in `grads`, computed in NumPy."""
    m = v = 0
    for k, grad in enumerate(grads, start=1):
        g = grad + weight_decay * x
        m = betas[0] * m + (1 - betas[0]) * g
        if method is Adam:
            v = betas[1] * v + (1 - betas[1]) * g * g
            x = x - lr * math.sqrt(1 - betas[1] ** k) / (1 - betas[0] ** k) * m / (np.sqrt(v) + eps)
        else:
            v = np.maximum(betas[1] * v, abs(g) + eps)
            x = x - lr / (1 - betas[0] ** k) * m / v
    return x


@pytest.mark.parametrize("method", [Adam, AdaMax])
@pytest.mark.parametrize("options", [OPTIONS, {}])
@pytest.mark.parametrize("transposed", [False, True])
def test_matches_reference_when_parameter_skips_steps(method, options, transposed):
    starts = torch.randn(2, 7, 7, dtype=torch.float64)
    params = [(start.T if transposed else start).clone().requires_grad_() for start in starts]
    starts, grads = [param.detach().numpy().copy() for param in params], [[], []]
    optimizer = method(params, **options)
    for step in range(200):
        optimizer.zero_grad()
        for index in range(1 if step % 3 else 2):
            params[index].grad = torch.randn(7, 7, dtype=torch.float64) * 10.0 ** -(step % 9)
            grads[index].append(params[index].grad.numpy().copy())
        optimizer.step()
    hyperparameters = {name: optimizer.defaults[name] for name in OPTIONS}
    for param, start, param_grads in zip(params, starts, grads, strict=True):
        assert (
            max_abs_error(
                param, apply_reference_updates(method, start, param_grads, **hyperparameters)
            )
            < 1e-12
        )


@pytest.mark.parametrize("method", [Adam, AdaMax])
@pytest.mark.parametrize("flush_denormal", [False, True])
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
)
def test_zero_gradient_leaves_parameter_unchanged(method, flush_denormal, dtype):
    x = torch.ones(40, dtype=dtype, requires_grad=True)
    x.grad = torch.zeros_like(x)
    optimizer = method([x])
    torch.set_flush_denormal(flush_denormal)
    try:
        optimizer.step()
        optimizer.step()
    finally:
        torch.set_flush_denormal(False)
    assert (x == 1).all()


@pytest.mark.parametrize("method", [Adam, AdaMax])
def test_resumes_exactly_and_returns_closure_loss(method):
    x, optimizer, closure = make_problem(rosenbrock, [-1.0, 1.0], method=method, **OPTIONS)
    assert optimizer.step(closure).item() == 4
    torch.save(optimizer.state_dict(), "state.pt")
    y, resumed, resumed_closure = make_problem(rosenbrock, x.tolist(), method=method)
    resumed.load_state_dict(torch.load("state.pt", weights_only=True))
    optimizer.step(closure)
    resumed.step(resumed_closure)
    assert torch.equal(x, y)


@pytest.mark.parametrize("method", [Adam, AdaMax])
@pytest.mark.parametrize("options", [{"lr": -1}, {"betas": (0.9, 1)}, {"betas": 0.9}, {"eps": "x"}])
def test_rejects_invalid_option_by_name(method, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        method([torch.zeros(1, requires_grad=True)], **options)
