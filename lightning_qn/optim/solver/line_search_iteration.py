"""The quasi-Newton iteration: a direction from the curvature model, then a line search."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_qn.optim.curvature.compact_lbfgs import CompactLBFGS
from lightning_qn.optim.curvature.initial_scale import (
    damp_constant_inputs,
    infer_scale_from_inputs,
    infer_scale_from_start,
)
from lightning_qn.optim.curvature.moments import InputMoments
from lightning_qn.optim.curvature.preconditioner import Preconditioner
from lightning_qn.optim.curvature.protocol import Curvature
from lightning_qn.optim.curvature.scaled import ScaledCurvature
from lightning_qn.optim.interpolation import Trial
from lightning_qn.optim.line_search import FixedStep, LineFunction, LineSearch
from lightning_qn.optim.options import Options
from lightning_qn.optim.solver.iteration import Outcome
from lightning_qn.optim.solver.objective import Evaluation, Problem
from lightning_qn.optim.solver.search_path import SearchPath
from lightning_qn.optim.solver.state import SolverState
from lightning_qn.optim.vectors.norms import compute_max_norm
from lightning_qn.optim.vectors.parameters import Point

# Many long searches in a row creep along a boundary of the domain, and count as a failure.
_LONG_SEARCH_TRIALS = 10
_MAX_LONG_SEARCHES = 30
# From a start that is farther than this in standardized units, preconditioned steps would be long
# enough to inflate the weights along null directions. The plain method avoids that.
_MAX_SCALED_START = 100


class LineSearchIteration:
    """An `Iteration` that searches along the direction of a curvature model.

    With fixed steps, the last iteration of a step is deferred: the next step's first evaluation
    completes it, as in `torch.optim.LBFGS`.
    """

    def __init__(self, state: SolverState, curvature: Curvature) -> None:
        self.curvature = ScaledCurvature(curvature, state.flat, state.communicator)
        self._state, self._flat, self._communicator = state, state.flat, state.communicator
        self._direction = torch.zeros_like(state.point.x)
        self._is_deferred = False  # whether the parameters are one unevaluated step past the point
        self._was_reverted = False  # whether this step began by undoing such a step
        self._long_search_count = 0

    @property
    def nbytes(self) -> int:
        """The size of the curvature model on this rank once it is full."""
        return self.curvature.nbytes

    def evaluate_start(self, problem: Problem) -> Evaluation:
        """Evaluate the parameters, after undoing a deferred step that left the domain."""
        state = self._state
        state.read_trial_weights(problem.constraints)
        self._was_reverted = False
        if self._is_deferred:
            torch.sub(state.trial.x, state.point.x, out=self._direction)
            evaluation = state.evaluate_trial(problem, self._direction)
            if state.trial.loss < math.inf:
                return evaluation
            self._is_deferred, self._was_reverted = False, True
            state.restore_weights()
            state.read_trial_weights(problem.constraints)
        return state.evaluate_valid_weights(problem, self._direction)

    def accept_start(self, evaluation: Evaluation) -> Outcome:
        """Accept the first evaluation of a step. The weights or the objective may have changed."""
        old, new = self._state.point, self._state.trial
        was_deferred, self._is_deferred = self._is_deferred, False
        if was_deferred:
            (old_slope,) = self._communicator.sync_scalars([self._compute_slope(old.grad)])
            if self._is_same_objective(old, new, old_slope, evaluation.slope):
                self._accept_trial(1.0, old_slope, evaluation.slope)
                return Outcome.ACCEPTED
        self._state.accept_trial()
        if new.loss == old.loss and self._communicator.are_vectors_equal(new.pseudo, old.pseudo):
            return Outcome.SAME_START
        self._update_curvature(previous=None)
        return Outcome.NEW_START

    def _is_same_objective(
        self, old: Point, new: Point, old_slope: float, new_slope: float
    ) -> bool:
        """Return whether the two slopes explain the change in loss. This is a heuristic."""
        tolerance = abs(old_slope) + abs(new_slope) + self._flat.eps ** (2 / 3) * abs(old.loss)
        return bool(abs(new.loss - old.loss - (old_slope + new_slope) / 2) <= tolerance)

    def iterate(self, problem: Problem, options: Options, may_defer: bool) -> Outcome:
        """Search along the model's direction, and along the negative gradient if that fails."""
        if self._state.iterations == 0 and self.curvature.empty:
            self._choose_initial_scale(options)
        outcome = self._search_once(problem, options, may_defer)
        has_failed = outcome in (Outcome.NO_DECREASE, Outcome.OUTSIDE_DOMAIN)
        if has_failed and not self.curvature.empty:
            self.curvature.clear()
            return self._search_once(problem, options, may_defer)
        return outcome

    def _choose_initial_scale(self, options: Options) -> None:
        is_plain = options.tolerances.are_disabled or isinstance(options.line_search, FixedStep)
        if is_plain or self._is_preconditioned:
            return
        scale = infer_scale_from_start(self._state.point, self._flat, self._communicator)
        if scale is not None:
            self.curvature.set_scale(scale)

    @property
    def _is_preconditioned(self) -> bool:
        model = self.curvature.model
        return isinstance(model, CompactLBFGS) and model.preconditioner is not None

    def _search_once(self, problem: Problem, options: Options, may_defer: bool) -> Outcome:
        state, line_search = self._state, options.line_search
        is_steepest_descent = self.curvature.empty
        if is_steepest_descent:
            slope = self._compute_steepest_direction(line_search)
        else:
            slope = self._compute_direction(problem)
            if options.tolerances.change and -options.tolerances.change < slope < 0:
                return Outcome.NEGLIGIBLE
        if not -math.inf < slope < 0:
            state.restore_weights()
            return Outcome.NO_DECREASE

        path = SearchPath(state, problem, self._direction)
        is_fixed_step = isinstance(line_search, FixedStep)
        if is_fixed_step and may_defer and not self._was_reverted:
            path.move(options.lr)
            self._is_deferred, state.step_length = True, options.lr
            state.iterations += 1
            return Outcome.DEFERRED

        line = LineFunction(
            evaluate=path.evaluate,
            start=Trial(0.0, state.point.loss, slope),
            eps=self._flat.eps,
            is_steepest_descent=is_steepest_descent,
        )
        uses_unit_step = is_steepest_descent or is_fixed_step
        initial_step = 1.0 if uses_unit_step else self.curvature.first_trial(slope)
        accepted = line_search.search(line, options.lr * initial_step)
        self._long_search_count = (
            self._long_search_count + 1
            if len(path.trials) >= _LONG_SEARCH_TRIALS and path.has_left_domain
            else 0
        )
        is_jammed = self._long_search_count >= _MAX_LONG_SEARCHES
        if accepted is None or is_jammed or self._is_trial_at_point():
            state.restore_weights()
            return Outcome.OUTSIDE_DOMAIN if path.has_left_domain else Outcome.NO_DECREASE
        state.iterations += 1
        state.step_length = accepted.step
        self._accept_trial(accepted.step, slope, accepted.slope)
        return Outcome.ACCEPTED

    def _is_trial_at_point(self) -> bool:
        """Return whether the trial step was too short to change any weight."""
        point, trial = self._state.point, self._state.trial
        return trial.loss == point.loss and self._communicator.are_vectors_equal(trial.x, point.x)

    def _compute_direction(self, problem: Problem) -> float:
        """Set the direction from the curvature model, and return the slope along it."""
        point = self._state.point
        slope = self.curvature.direction(point, self._direction)
        if problem.constraints:
            problem.constraints.mask_direction(point, self._direction)
            slope = self._compute_slope(point.pseudo)
        return self._communicator.sync_scalars([slope])[0]

    def _compute_steepest_direction(self, line_search: LineSearch) -> float:
        """Set the direction to a multiple of the negative gradient, and return the slope."""
        point, direction = self.curvature.scale_point(self._state.point), self._direction
        torch.div(point.pseudo, -point.grad_norm, out=direction)  # Unscaled norms could overflow.
        sums = torch.stack([direction.abs().sum(), direction.dot(direction)])
        norms = self._communicator.total(sums)
        norms[1].sqrt_()
        l1_norm, l2_norm = (
            point.grad_norm * norm for norm in self._communicator.sync_scalars(norms.tolist())
        )
        scale = line_search.get_gradient_scale(l1_norm, l2_norm)
        direction.mul_(scale * point.grad_norm)
        self.curvature.unscale_direction(direction)
        return -scale * l2_norm * l2_norm

    def _compute_slope(self, gradient: Tensor) -> float:
        return self._communicator.total(gradient.dot(self._direction)).item()

    def _accept_trial(self, step: float, old_slope: float, new_slope: float) -> None:
        state = self._state
        previous = state.point
        state.accept_trial()
        state.decrease += previous.loss - state.point.loss
        state.step_curvature = step * (new_slope - old_slope)
        self._update_curvature(previous if new_slope > old_slope else None, step * old_slope)

    def _update_curvature(self, previous: Point | None, predicted_change: float = 0.0) -> None:
        """Move the model to the accepted point, and learn from the step if there is `previous`."""
        try:
            if previous is None:
                self.curvature.rebase(self._state.point)
            else:
                self.curvature.learn(previous, self._state.point, predicted_change)
        except BaseException:
            self.curvature.clear()  # An interrupt may have left the model partly updated.
            raise

    def precondition(self, layers: list[InputMoments], weight_decays: list[float]) -> None:
        """Give a `CompactLBFGS` model the preconditioner of these linear layers.

        Args:
            layers: The input moments of layers that hold all trainable parameters.
            weight_decays: The weight decay of each trainable parameter.
        """
        model, flat = self.curvature.model, self._flat
        assert isinstance(model, CompactLBFGS)
        self.curvature.scale = None
        input_scale = infer_scale_from_inputs(layers, weight_decays, flat)
        if input_scale is not None:
            self._import_scale(input_scale.scale)
            scaled_start = self.curvature.scale_point(self._state.point).x
            if compute_max_norm(scaled_start, self._communicator) > _MAX_SCALED_START:
                self.curvature.scale = None
                return
            layers = [damp_constant_inputs(layer, flat.eps) for layer in layers]
        has_weight_decay = [bool(weight_decay) for weight_decay in weight_decays]
        model.set_preconditioner(
            Preconditioner(flat, self._communicator, layers, has_weight_decay, input_scale)
        )

    def _import_scale(self, full_scale: Tensor) -> None:
        self.curvature.scale = torch.ones_like(self._direction)
        self._flat.import_vector(full_scale, self.curvature.scale)

    def restart(self, scale: Tensor) -> None:
        """Restart the model in scaled variables, unless its preconditioner has scaled them."""
        if not self._is_preconditioned:
            self.curvature.set_scale(scale)
        self._update_curvature(previous=None)

    def clear_history(self) -> None:
        """Discard the estimate and any preconditioner, which also couples the weights."""
        self.curvature.clear()
        if isinstance(self.curvature.model, CompactLBFGS):
            self.curvature.model.preconditioner = None

    def abort(self) -> None:
        """Forget a deferred iteration."""
        self._is_deferred = False

    def state_dict(self) -> dict[str, Any]:
        """Return the curvature model's state. This is a collective if the model is sharded."""
        saved = {
            "unmeasured": self._is_deferred,
            "long_searches": self._long_search_count,
            "curvature": self.curvature.state_dict(),
        }
        if self.curvature.scale is not None:
            saved["scale"] = self._flat.export_vector(self.curvature.scale)
        return saved

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the entries of `state_dict`."""
        self._is_deferred = state["unmeasured"]
        self._long_search_count = state.get("long_searches", 0)
        if "scale" in state:
            self._import_scale(state["scale"])
        self.curvature.load_state_dict(state["curvature"])
