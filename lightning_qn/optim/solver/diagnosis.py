"""Tests that find out why no step decreases the loss: rounding, or a defect of the loss."""

import math

import torch
from torch import Tensor

from lightning_qn.optim.interpolation import Trial
from lightning_qn.optim.solver.newton_probe import LossScales, NewtonStep
from lightning_qn.optim.solver.objective import Problem
from lightning_qn.optim.solver.search_path import SearchPath
from lightning_qn.optim.solver.state import SolverState
from lightning_qn.optim.vectors.norms import compute_max_norm

_SHORT_STEP = 0.1


def has_lost_precision(step: NewtonStep, scales: LossScales) -> bool:
    """Return whether the weights are so large that their rounding error dominates the loss.

    That is expected where the minimum is zero, so a loss that is tiny beside the first is exempt.
    """
    zero_loss = max(1000 * scales.eps**2 * scales.initial_magnitude, scales.negligible / scales.eps)
    return scales.magnitude > zero_loss and not step.weight_noise <= 0.05 * scales.magnitude


def is_decrease_slight(step: NewtonStep, scales: LossScales) -> bool:
    """Return whether the remaining decrease could be lost in the rounding of the loss's terms."""
    limit = max(math.sqrt(scales.eps) * scales.magnitude, scales.negligible / scales.eps)
    return step.decrease + step.residual_decrease <= step.tolerance + limit < math.inf


def is_decrease_hidden(
    step: NewtonStep, scales: LossScales, start_loss: float, trials: list[Trial]
) -> bool:
    """Return whether the `trials` along the step show rounding errors as large as its decrease.

    They do if the loss is a difference of terms that are much larger than itself. A convex kink
    neither leaves the loss unchanged nor takes it outside the range that the slopes allow.
    """
    if step.decrease + step.residual_decrease > 100 * scales.eps * scales.initial_magnitude:
        return False
    start = Trial(0.0, start_loss, -2 * step.decrease)
    return any(
        (trial.loss == start_loss and trial.step >= 0.1)
        or _compute_slope_error(start, trial) >= step.decrease
        for trial in trials
        if trial.loss < math.inf and trial.step <= 1
    )


def describe_rounding_failure(eps: float) -> str:
    """Return the advice for a failure without a defect, on weights with machine epsilon `eps`."""
    precision_advice = "" if eps == torch.finfo(torch.float64).eps else "use float64, "
    return (
        "No defect of the loss was found, so the likely causes are rounding error in an "
        "ill-conditioned problem, or a kink nearby. Center and scale the inputs, "
        f"{precision_advice}or add weight_decay."
    )


def find_defect(
    state: SolverState, problem: Problem, step: NewtonStep, scales: LossScales
) -> str | None:
    """Test whether the loss is repeatable, smooth and consistent with its gradient.

    This is a collective, and takes three evaluations.

    Args:
        state: The solver's state, at the point where the search failed.
        problem: The objective.
        step: The result of a probe at that point.
        scales: The magnitudes of the loss.

    Returns:
        The finding with its usual causes, or None if the loss passes all tests.
    """
    loss, tolerance = state.point.loss, scales.noise + step.weight_noise
    path = SearchPath(state, problem, step.descent_step)

    def measure_gradient_change() -> Tensor:
        change = (state.trial.grad - state.point.grad) / step.curvature_roots
        return torch.where(step.descent_step != 0, change, 0)

    slope = state.evaluate_valid_weights(problem, path.move(0.0)).slope
    start = Trial(0.0, state.trial.loss, slope)
    short, short_change = path.evaluate(_SHORT_STEP), measure_gradient_change()
    long, long_change = path.evaluate(1.0), measure_gradient_change()
    state.restore_weights()
    if not abs(start.loss - loss) <= tolerance:
        return (
            f"The loss is not repeatable: the same weights gave {loss:.9g} and then "
            f"{start.loss:.9g}. Usual causes are dropout, random sampling, and a stochastic solver "
            "such as GPyTorch's. Seed it inside the closure, or use a deterministic one."
        )
    if math.inf in (short.loss, long.loss):
        return None

    # Rounding errors of the loss do not grow with the step, but an error in the slope does.
    long_error, short_error = (_compute_slope_error(start, trial) for trial in (long, short))
    loss_noise = tolerance + math.sqrt(scales.magnitude * step.weight_noise)
    is_proportional = 4 * short_error < long_error < 20 * short_error
    if long_error > loss_noise and is_proportional and long.loss != start.loss:
        return (
            f"The gradient disagrees with a finite difference: it predicts a change in loss of "
            f"{(start.slope + long.slope) / 2:.3g} where the loss changes by "
            f"{long.loss - start.loss:.3g}. Usual causes are a detached weight or term (.detach(), "
            ".item(), no_grad), a missing zero_grad, gradient clipping and a custom backward."
        )
    # On a smooth loss the change in gradient is proportional to the step.
    nonlinearity = compute_max_norm(long_change - short_change / _SHORT_STEP, state.communicator)
    long_norm = compute_max_norm(long_change, state.communicator)
    if nonlinearity > max(
        long_norm / 3, math.sqrt(scales.noise) / 4, 10 * math.sqrt(step.weight_noise)
    ):
        return (
            "The gradient is discontinuous here, so the loss has a kink. Usual causes are abs, "
            "max, clamp and ReLU. Use a smooth function, l1= for an L1 penalty, or bounds= in "
            "place of a clamp."
        )
    return None


def _compute_slope_error(start: Trial, trial: Trial) -> float:
    """Return how far the change in loss lies outside the range that the two slopes allow."""
    predicted = trial.projected_change
    if predicted is None:
        predicted = trial.step * start.slope
    low, high = sorted((predicted, trial.step * trial.slope))
    change = trial.loss - start.loss
    return max(low - change, change - high, 0.0)
