"""The convergence tests. The default ones are heuristics that ignore the scale of the loss."""

import math
from dataclasses import dataclass
from typing import Any

from lightning_qn.optim.options import Tolerances
from lightning_qn.optim.rules import StopRules
from lightning_qn.optim.solver.newton_probe import LossScales
from lightning_qn.optim.status import Reason
from lightning_qn.optim.vectors.norms import StepNorms

# The number of iterations without progress that ends a run. A fraction of the run's iterations is
# added to each, so that a slow run that still improves continues.
_MIN_FLAT_ITERATIONS = 5
_MIN_STALLED_ITERATIONS = 40
_MIN_ITERATIONS_SINCE_BEST = 300
_ITERATION_FRACTION = 0.05


@dataclass
class ConvergenceState:
    """The history that the convergence tests need. It persists from step to step.

    Attributes:
        eps: The machine epsilon of the weights.
        initial_loss: The objective at the start of the run, or NaN before it.
        initial_grad_norm: The gradient norm there.
        initial_max_weight: The largest absolute weight there.
        iterations: The number of recorded iterations.
        pending_decrease: The decrease since the loss last decreased by more than rounding error.
        flat_iterations: The number of iterations since then.
        min_grad_norm: The smallest gradient norm since then.
        stalled_iterations: The iterations in which neither the loss nor the gradient norm improved.
        best_loss: The lowest loss on the current objective.
        best_grad_norm: The smallest gradient norm since then.
        iterations_since_best: The iterations since either improved. Unlike `stalled_iterations`,
            it also grows while the loss oscillates.
    """

    eps: float
    initial_loss: float = math.nan
    initial_grad_norm: float = math.nan
    initial_max_weight: float = 0.0
    iterations: int = 0
    pending_decrease: float = 0.0
    flat_iterations: int = 0
    min_grad_norm: float = math.inf
    stalled_iterations: int = 0
    best_loss: float = math.inf
    best_grad_norm: float = math.inf
    iterations_since_best: int = 0

    @property
    def has_started(self) -> bool:
        """Whether the initial point of the run has been evaluated."""
        return not math.isnan(self.initial_loss)

    def record_iteration(self, norms: StepNorms) -> None:
        """Update the counters with an accepted iteration."""
        loss, grad_norm = norms.new.loss, norms.new.grad_norm
        self.pending_decrease += norms.old.loss - loss
        self.iterations += 1
        self.flat_iterations += 1
        self.stalled_iterations += 1
        # A fixed step can increase the loss. The recovery then counts as progress.
        max_increase, max_decrease = math.sqrt(self.eps) * abs(loss), 4 * self.eps * abs(loss)
        if not -max_increase <= self.pending_decrease <= max_decrease:
            self.pending_decrease, self.flat_iterations, self.min_grad_norm = 0.0, 0, math.inf
        if grad_norm < 0.99 * self.min_grad_norm:
            self.min_grad_norm, self.stalled_iterations = grad_norm, 0
        self.iterations_since_best += 1
        if loss + max_decrease < self.best_loss:
            self.best_loss, self.best_grad_norm, self.iterations_since_best = loss, grad_norm, 0
        elif grad_norm < 0.99 * self.best_grad_norm:
            self.best_grad_norm, self.iterations_since_best = grad_norm, 0

    def forget_best_point(self) -> None:
        """Start a new record of the lowest loss, after the objective has changed."""
        self.best_loss, self.best_grad_norm, self.iterations_since_best = math.inf, math.inf, 0

    def record_restart(self, norms: StepNorms) -> None:
        """Record a step of the verifier, which shows that the initial weights give no scale."""
        self.record_iteration(norms)
        self.initial_max_weight = 0.0

    def get_loss_scales(self, tolerances: Tolerances, loss: float) -> LossScales:
        """Return the magnitudes that decide which changes from `loss` are significant."""
        eps = max(self.eps, tolerances.closure_eps**2)
        # A loss whose minimum is zero decreases by large factors for ever, so it needs a floor.
        negligible = eps**2 * min(abs(self.initial_loss) or 1.0, 1.0)
        return LossScales(eps, max(abs(loss), negligible), negligible, abs(self.initial_loss))

    def check_point(self, tolerances: Tolerances, norms: StepNorms) -> Reason | None:
        """Return the reason to stop at `norms.new`, from the tests that need no step."""
        if norms.new.grad_norm <= (tolerances.grad or 0.0):
            return Reason.SMALL_GRADIENT
        if tolerances.change == math.inf:
            return Reason.SMALL_CHANGE
        grad_rms = tolerances.rules.grad_rms
        return Reason.SMALL_GRADIENT if grad_rms and norms.rms_gradient <= grad_rms else None

    def check_iteration(self, tolerances: Tolerances, norms: StepNorms) -> Reason | None:
        """Return the reason to stop after the iteration that was recorded last, if any."""
        reason = self.check_point(tolerances, norms) or self._check_rules(tolerances.rules, norms)
        if reason:
            return reason
        if tolerances.grad is None and self._has_small_gradient(norms):
            return Reason.SMALL_GRADIENT
        if tolerances.change is None:
            limit = _MIN_STALLED_ITERATIONS + _ITERATION_FRACTION * self.iterations
            if self.stalled_iterations >= limit:
                return self.classify_failure(tolerances, Reason.STALLED, norms)
        elif tolerances.change and min(norms.max_step, norms.loss_change) <= tolerances.change:
            return Reason.SMALL_CHANGE
        if (
            self.iterations_since_best
            >= _MIN_ITERATIONS_SINCE_BEST + _ITERATION_FRACTION * self.iterations
        ):
            return self.classify_failure(tolerances, Reason.STALLED, norms)
        return Reason.UNBOUNDED if self._is_diverging(norms) else None

    def classify_failure(self, tolerances: Tolerances, failure: Reason, norms: StepNorms) -> Reason:
        """Return `PRECISION_LIMIT` if rounding explains the lack of progress, or else `failure`."""
        weight_scale = max(self.initial_max_weight, norms.max_weight, 1.0)
        grad_scale = max(self.initial_grad_norm, abs(norms.new.loss) / weight_scale)
        threshold = math.sqrt(max(self.eps, tolerances.closure_eps)) * grad_scale
        return Reason.PRECISION_LIMIT if norms.new.grad_norm <= threshold else failure

    def _check_rules(self, rules: StopRules, norms: StepNorms) -> Reason | None:
        if rules.step_max and norms.max_step <= rules.step_max:
            return Reason.SMALL_STEP
        if rules.step_rms and norms.rms_step <= rules.step_rms:
            return Reason.SMALL_STEP
        if rules.loss_change and norms.loss_change <= rules.loss_change:
            return Reason.SMALL_DECREASE
        if rules.relative_decrease and self.iterations >= (rules.min_iterations or 0):
            is_small = norms.loss_change <= rules.relative_decrease * abs(self.initial_loss)
            return Reason.SMALL_DECREASE if is_small else None
        return None

    def _has_small_gradient(self, norms: StepNorms) -> bool:
        grad_norm = norms.new.grad_norm
        # The initial gradient may have been huge, so the loss must also have stopped decreasing.
        if self.flat_iterations >= _MIN_FLAT_ITERATIONS + _ITERATION_FRACTION * self.iterations:
            return bool(grad_norm <= self.eps ** (2 / 3) * self.initial_grad_norm)
        # A loss whose minimum is zero keeps decreasing, so there the weights must stop changing.
        if grad_norm > self.eps * self.initial_grad_norm:
            return False
        return norms.max_step <= self.eps * max(self.initial_max_weight, norms.max_weight)

    def _is_diverging(self, norms: StepNorms) -> bool:
        if norms.new.loss * max(self.eps**2, 1e-24) < -max(
            abs(self.initial_loss), self.initial_grad_norm
        ):
            return True
        # A loss such as -log x decreases slowly while the weights diverge. That test costs a pass.
        if norms.new.loss >= 0 or self.iterations % 10:
            return False
        return bool(norms.max_weight * self.eps**2 > max(self.initial_max_weight, 1.0))

    def as_dict(self) -> dict[str, Any]:
        """Return the history as plain values, for a saved state."""
        return {key: getattr(self, name) for key, name in _ATTRIBUTES_BY_KEY.items()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "ConvergenceState":
        """Create the history from the result of `as_dict`."""
        return cls(**{_ATTRIBUTES_BY_KEY[key]: value for key, value in values.items()})


_ATTRIBUTES_BY_KEY = {
    "eps": "eps",
    "first_loss": "initial_loss",
    "first_grad": "initial_grad_norm",
    "reach": "initial_max_weight",
    "iterations": "iterations",
    "decrease": "pending_decrease",
    "flat": "flat_iterations",
    "lowest_grad": "min_grad_norm",
    "idle": "stalled_iterations",
    "best_loss": "best_loss",
    "best_grad_norm": "best_grad_norm",
    "iterations_since_best": "iterations_since_best",
}
