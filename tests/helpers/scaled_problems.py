"""A seeded family of badly scaled problems whose optima are known.

Each problem is a well-scaled one after a change of units: every column of a regression gets its own
scale and offset, and every parameter of a curve fit its own unit. SciPy finds the optimum in the
well-scaled variables, in float64, from the same rounded data.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch.nn.functional import softplus

from lightning_qn import LBFGS, SSBroyden

KINDS = ("least_squares", "logistic", "poisson", "curve_fit")
VARIANTS = ("lbfgs", "ssbroyden", "l1", "bounds")
DTYPES = (torch.float32, torch.float64)
MAX_STEPS = 250  # of 20 iterations

_ROW_LOSSES = {
    "least_squares": lambda scores, targets: (scores - targets).square() / 2,
    "logistic": lambda scores, targets: softplus(scores) - targets * scores,
    "poisson": lambda scores, targets: scores.exp() - targets * scores,
}
_CURVES = (
    (lambda p, t: p[0] * torch.exp(-p[1] * t) + p[2], (2.0, 1.3, 0.5)),
    (lambda p, t: p[0] * t / (p[1] + t), (3.0, 0.7)),
    (lambda p, t: p[0] * torch.sigmoid(p[1] * t - p[2]) + p[3], (2.0, 2.5, 4.0, 1.0)),
    (lambda p, t: p[0] * (t + 0.5) ** p[1] + p[2], (1.0, 1.6, 2.0)),
)


class ScaledProblem(NamedTuple):
    """A smooth `loss` of one vector, plus an L1 term and a lower bound of 0 on its first entries.

    `loss` computes in the dtype of its argument. The last entry is never penalized or bounded.
    """

    name: str
    loss: Callable[[torch.Tensor], torch.Tensor]
    start: torch.Tensor
    variant: str
    l1: float
    optimum: float

    def compute_objective(self, weights):
        weights = weights.detach().double()
        return (self.loss(weights) + self.l1 * weights[:-1].abs().sum()).item()

    def is_solved_by(self, weights):
        tolerance = 1e-3 if self.start.dtype == torch.float32 else 1e-7
        excess = self.compute_objective(weights) - self.optimum
        return excess <= tolerance * max(abs(self.optimum), 0.01)


def make_scaled_problem(seed):
    """Return a problem. Any 32 consecutive seeds cover every kind, variant and dtype."""
    generator = np.random.default_rng(seed)
    kind, variant, dtype = KINDS[seed % 4], VARIANTS[seed // 4 % 4], DTYPES[seed // 16 % 2]
    l1 = 0.01 if variant == "l1" else 0.0
    make = _make_curve_fit if kind == "curve_fit" else partial(_make_regression, kind)
    loss, start, reference_loss, reference_start, scales = make(generator, dtype)
    if variant == "bounds":
        start[:-1] = np.abs(start[:-1])
    optimum = _solve_reference(reference_loss, reference_start, l1 / scales, variant == "bounds")
    name = f"{seed}-{kind}-{variant}-{str(dtype)[6:]}"
    return ScaledProblem(name, loss, torch.tensor(start, dtype=dtype), variant, l1, optimum)


def _sample_scales(generator, count):
    """Return scales from 1e-6 to 1e12, for one, about half or all of the entries."""
    is_scaled = generator.random(count) < generator.choice([0, 0.5, 1])
    is_scaled[generator.integers(count)] = True
    return np.where(is_scaled, 10 ** generator.uniform(-6, 12, count), 1.0)


def _make_regression(kind, generator, dtype):
    row_count, column_count = 200, generator.choice([2, 4, 6, 10, 25])
    scales = _sample_scales(generator, column_count)
    columns = generator.normal(size=(row_count, column_count))
    columns += generator.choice([0, 0.5]) * generator.normal(size=(row_count, 1))
    scores = columns @ generator.normal(size=column_count) / np.sqrt(column_count) + 0.5
    targets = {
        "least_squares": scores + 0.3 * generator.normal(size=row_count),
        "logistic": generator.logistic(size=row_count) < scores,
        "poisson": generator.poisson(np.exp(scores)),
    }[kind]
    # An offset of more than a few hundred standard deviations leaves too few digits in float32.
    max_exponent = 2.5 if dtype == torch.float32 else 6
    offsets = 10 ** generator.uniform(0, max_exponent, column_count)
    offsets *= generator.random(column_count) < generator.choice([0, 0.3, 1])
    inputs = torch.tensor((columns + offsets) * scales).to(dtype)
    targets = torch.tensor(targets).to(dtype)

    def compute_loss(inputs, weights):
        scores = inputs.to(weights) @ weights[:-1] + weights[-1]
        return _ROW_LOSSES[kind](scores, targets.to(weights)).mean()

    # Zero, a distant start in the problem's own units, or nn.Linear's start, which ignores them.
    start_kind = generator.integers(2 if kind == "poisson" else 3)
    start = generator.uniform(-1, 1, column_count + 1) / np.sqrt(column_count) * (start_kind > 0)
    if start_kind == 1:
        distance = 3 if kind == "poisson" else 10 ** generator.uniform(0, 3)
        start *= distance / np.append(scales * (1 + offsets), 1)
    standardized = (inputs.double() - inputs.double().mean(0)) / torch.tensor(scales)
    loss, reference_loss = partial(compute_loss, inputs), partial(compute_loss, standardized)
    return loss, start, reference_loss, np.zeros_like(start), scales


def _make_curve_fit(generator, dtype):
    curve, truth = _CURVES[generator.integers(len(_CURVES))]
    truth = np.array(truth)
    scales = _sample_scales(generator, len(truth))
    scales[:-1] = np.maximum(scales[:-1], generator.choice([1e-6, 1], p=[0.5, 0.5]))
    times = torch.linspace(0.05, 4, 60, dtype=dtype)
    noise = torch.tensor(0.05 * generator.normal(size=len(times)))
    targets = (curve(torch.tensor(truth), times.double()) + noise).to(dtype)
    units = torch.tensor(scales).to(dtype)

    def compute_reference_loss(parameters):
        return (curve(parameters, times.to(parameters)) - targets.to(parameters)).square().mean()

    start = truth * 2 ** generator.uniform(-1, 1, len(truth)) / scales
    return (
        lambda weights: compute_reference_loss(weights * units.to(weights)),
        start,
        compute_reference_loss,
        truth,
        units.double().numpy()[:-1],
    )


def _solve_reference(loss, start, l1, is_bounded):
    """Minimize with L-BFGS-B, on the positive and negative parts of the penalized entries."""
    count = len(l1)
    is_zero = l1 > 100  # No gradient of these problems is that large.
    l1 = np.where(is_zero, 0, l1)

    def evaluate(parts):
        weights = torch.tensor(parts[: count + 1] - np.append(parts[count + 1 :], 0))
        value = loss(weights.requires_grad_())
        grad = torch.autograd.grad(value, weights)[0].numpy()
        penalty = l1 @ (parts[:count] + parts[count + 1 :])
        return value.item() + penalty, np.concatenate([grad + np.append(l1, 0), l1 - grad[:-1]])

    positive = [(0, 0 if zero else None) for zero in is_zero]
    negative = [(0, 0)] * count if is_bounded else positive
    bounds = [*positive, (None, None), *negative]
    options = {"ftol": 1e-15, "gtol": 1e-10, "maxcor": 30}
    start = np.append(start, np.zeros(count))
    return minimize(evaluate, start, jac=True, bounds=bounds, options=options).fun


def solve_scaled_problem(problem, **options):
    """Minimize `problem` with default options, and return the weights and the status."""
    weights, last = (
        part.clone().requires_grad_() for part in problem.start.split(len(problem.start) - 1)
    )
    penalty = {"l1": {"l1": problem.l1}, "bounds": {"bounds": (0, None)}}.get(problem.variant, {})
    method = SSBroyden if problem.variant == "ssbroyden" else LBFGS
    optimizer = method([{"params": [weights], **penalty}, {"params": [last]}], **options)

    def closure():
        optimizer.zero_grad()
        loss = problem.loss(torch.cat([weights, last]))
        loss.backward()
        return loss

    for _ in range(MAX_STEPS):
        optimizer.step(closure)
        if optimizer.status.finished:
            break
    return torch.cat([weights, last]).detach(), optimizer.status
