"""The check that runs before a run may end, and when its progress is suspiciously slow.

The convergence tests compare the gradient with the initial one, so a weight in much smaller units
than the others, or a distant start, can make a stall look like a minimum. The verifier measures the
remaining decrease with a `NewtonProbe`. If there is one, it takes the probe's step, and the run
continues in variables that are scaled by the measured curvature.
"""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_qn.optim.interpolation import Trial
from lightning_qn.optim.line_search import LineFunction, StrongWolfe
from lightning_qn.optim.solver.diagnosis import (
    describe_rounding_failure,
    find_defect,
    has_lost_precision,
    is_decrease_hidden,
    is_decrease_slight,
)
from lightning_qn.optim.solver.iteration import Iteration
from lightning_qn.optim.solver.newton_probe import LossScales, NewtonProbe, NewtonStep
from lightning_qn.optim.solver.objective import Problem
from lightning_qn.optim.solver.search_path import SearchPath
from lightning_qn.optim.solver.state import SolverState
from lightning_qn.optim.status import Reason
from lightning_qn.optim.vectors.norms import compute_max_norm

# The curvature bounds are updated in each early iteration, and later at an interval, to save time.
_EARLY_ITERATIONS = 32
_UPDATE_INTERVAL = 4
# A large model saves that time and memory until its progress first slows down.
_MAX_EAGER_NUMEL = 2**13
_SLOW_RELATIVE_DECREASE = 1e-3
_BOUND_DECAY = 0.95
_PROGRESS_INTERVAL = 48  # iterations between checks for slow progress
_MIN_GAIN_RATIO = 1000  # of a single weight's expected decrease to that of an interval
_FIRST_PROBE_EVALUATIONS = 40
_LATER_PROBE_EVALUATIONS = 150  # once a probe has shown that the run is badly scaled
_ROOT_DTYPE = torch.bfloat16  # Bounds need little precision.
_LINE_SEARCH = StrongWolfe()
_CONVERGED_REASONS = (Reason.SMALL_GRADIENT, Reason.PRECISION_LIMIT)


class ConvergenceVerifier:
    """Tracks the curvature along each weight, and verifies that a point is a minimum.

    All methods that take a `problem` are collectives.
    """

    def __init__(self, state: SolverState, iteration: Iteration) -> None:
        self._state, self._iteration = state, iteration
        # Lower bounds on sqrt(H_ii / |loss|). Relative to the loss, they stay valid on the way
        # down from a distant start, where the curvature is much higher.
        self._roots_buffer: Tensor | None = None
        self._verified_loss = math.nan
        self._interval_decrease = 0.0
        self._next_progress_check = _PROGRESS_INTERVAL
        self._has_improved = False

    @property
    def _relative_roots(self) -> Tensor:
        if self._roots_buffer is None:
            return torch.zeros_like(self._state.point.x, dtype=_ROOT_DTYPE)
        return self._roots_buffer

    def record_iteration(self) -> None:
        """Update the curvature bounds with the step that the state has just accepted."""
        state = self._state
        old, new = state.trial, state.point
        self._interval_decrease += old.loss - new.loss
        if state.iterations > _EARLY_ITERATIONS and state.iterations % _UPDATE_INTERVAL:
            return
        magnitude = max(abs(old.loss), abs(new.loss))
        is_fast = old.loss - new.loss > _SLOW_RELATIVE_DECREASE * magnitude
        if is_fast and self._roots_buffer is None and state.flat.numel > _MAX_EAGER_NUMEL:
            return
        # Over a very short step the change in gradient is rounding error, so s'y has a floor.
        sy = max(state.step_curvature, 2 * (old.loss - new.loss), state.flat.eps * magnitude)
        factor = 1 / (math.sqrt(sy) * math.sqrt(magnitude) or math.inf)
        if factor < torch.finfo(state.flat.dtype).max:
            roots = _compress_roots(torch.sub(new.grad, old.grad).abs_().mul_(factor))
            self._roots_buffer = roots.clamp_(min=self._relative_roots.mul_(_BOUND_DECAY))

    def record_new_objective(self, loss_ratio: float) -> None:
        """Keep the bounds valid after an outside change multiplied the loss by `loss_ratio`."""
        self._verified_loss = math.nan
        if loss_ratio > 1 and self._roots_buffer is not None:
            self._roots_buffer.mul_(loss_ratio**-0.5)

    def verify(
        self, problem: Problem, scales: LossScales, reason: Reason, failure: Reason
    ) -> Reason | None:
        """Check a heuristic `reason` to stop. A failure's cause is left in `state.detail`.

        Args:
            problem: The objective.
            scales: The magnitudes of the loss.
            reason: The result of the convergence tests.
            failure: The reason to give if the point is not a minimum and cannot be improved.

        Returns:
            The verified reason, or None after moving to a significantly better point.
        """
        state = self._state
        seems_converged = reason in _CONVERGED_REASONS
        if abs(state.point.loss - self._verified_loss) <= scales.noise:  # as after a reshuffle
            return reason if seems_converged else Reason.PRECISION_LIMIT
        step = self._run_probe(problem, scales)
        path = SearchPath(state, problem, step.direction)
        if step.decrease > step.tolerance and self._take_step(path, step, step.tolerance / 4):
            return None
        if has_lost_precision(step, scales):
            if -state.point.loss * math.sqrt(scales.eps) > scales.initial_magnitude:
                return Reason.UNBOUNDED
            state.detail = describe_rounding_failure(state.flat.eps)
            return failure
        is_near_minimum = is_decrease_slight(step, scales)
        is_hidden = is_decrease_hidden(step, scales, state.point.loss, path.trials)
        if not (seems_converged and (is_near_minimum or is_hidden)):
            defect = find_defect(state, problem, step, scales)
            if defect or not is_near_minimum:
                state.detail = defect or self._describe_other_causes(failure)
                return failure
            reason = Reason.PRECISION_LIMIT
        self._verified_loss = state.point.loss
        return reason

    def _describe_other_causes(self, failure: Reason) -> str:
        if failure is not Reason.DOMAIN_EDGE:
            return describe_rounding_failure(self._state.flat.eps)
        origins = ", ".join(self._state.domain_error_origins)
        return f"The closure raised {origins} there, which may also be a bug." if origins else ""

    def improve_if_slow(self, problem: Problem, scales: LossScales) -> bool:
        """At intervals, probe if a single weight promises far more than recent iterations gave.

        Returns:
            Whether the verifier has moved to a better point.
        """
        state = self._state
        recent_decrease, self._interval_decrease = self._interval_decrease, 0.0
        if state.iterations < self._next_progress_check or recent_decrease > 2 * scales.magnitude:
            return False
        pseudo = state.point.pseudo
        scaled_grad = torch.where(pseudo != 0, pseudo / self._relative_roots, 0)
        scaled_norm = compute_max_norm(scaled_grad, state.communicator)
        expected_decrease = scaled_norm / scales.magnitude * scaled_norm
        is_slow = expected_decrease > _MIN_GAIN_RATIO * max(recent_decrease, scales.noise)
        # Without extrapolation, an unbounded loss decreases at a constant rate for ever.
        interval_count = state.iterations / _PROGRESS_INTERVAL
        is_steady = (
            interval_count >= 4 and 0 < -state.point.loss < 2 * interval_count * recent_decrease
        )
        if not (is_slow or is_steady):
            return False
        step = self._run_probe(problem, scales)
        path = SearchPath(state, problem, step.direction)
        min_decrease = step.tolerance if is_steady else max(2 * recent_decrease, step.tolerance)
        if step.decrease > step.tolerance and self._take_step(path, step, min_decrease):
            return True
        self._next_progress_check = 4 * state.iterations
        return False

    @property
    def is_progress_check_due(self) -> bool:
        """Whether the last iteration ended an interval, so that `improve_if_slow` should run."""
        return self._state.iterations % _PROGRESS_INTERVAL == 0

    def _run_probe(self, problem: Problem, scales: LossScales) -> NewtonStep:
        limit = _LATER_PROBE_EVALUATIONS if self._has_improved else _FIRST_PROBE_EVALUATIONS
        return NewtonProbe(self._state, problem, self._relative_roots, scales).solve(limit)

    def _take_step(self, path: SearchPath, step: NewtonStep, min_decrease: float) -> bool:
        """Search along the probe's step, and accept a point that is lower by `min_decrease`."""
        state, communicator = self._state, self._state.communicator
        start_loss = state.point.loss
        slope = communicator.total(state.point.pseudo.dot(step.direction)).item()
        (slope,) = communicator.sync_scalars([slope])
        line = LineFunction(path.evaluate, Trial(0.0, start_loss, slope), state.flat.eps)
        accepted = _LINE_SEARCH.search(line, 1.0) if -math.inf < slope < 0 else None
        if accepted is None or start_loss - accepted.loss <= min_decrease:
            state.restore_weights()
            return False
        state.accept_trial()
        state.decrease += start_loss - accepted.loss
        # A weight of unknown curvature gets the smallest scale.
        roots = step.curvature_roots
        max_root = compute_max_norm(roots, communicator)
        self._iteration.restart(torch.where(roots > 0, roots, max_root).reciprocal_())
        magnitude = max(abs(start_loss), abs(accepted.loss))
        self._roots_buffer = _compress_roots(roots / math.sqrt(magnitude))
        self._has_improved = True
        return True

    def state_dict(self) -> dict[str, Any]:
        """Return the curvature bounds and the counters. This is a collective under FSDP2."""
        roots = self._roots_buffer
        return {
            "relative_roots": None if roots is None else self._state.flat.export_vector(roots),
            "verified_loss": self._verified_loss,
            "interval_decrease": self._interval_decrease,
            "next_progress_check": self._next_progress_check,
            "has_improved": self._has_improved,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        if saved["relative_roots"] is not None:
            self._roots_buffer = self._relative_roots
            self._state.flat.import_vector(saved["relative_roots"], self._roots_buffer)
        self._verified_loss = saved["verified_loss"]
        self._interval_decrease = saved["interval_decrease"]
        self._next_progress_check = saved["next_progress_check"]
        self._has_improved = saved["has_improved"]


def _compress_roots(roots: Tensor) -> Tensor:
    return roots.clamp_(max=torch.finfo(_ROOT_DTYPE).max).to(_ROOT_DTYPE)
