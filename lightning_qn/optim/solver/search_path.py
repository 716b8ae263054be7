"""The objective along a direction from the accepted point."""

import math

import torch
from torch import Tensor

from lightning_qn.optim.interpolation import Trial
from lightning_qn.optim.solver.objective import Problem
from lightning_qn.optim.solver.state import SolverState


class SearchPath:
    """The points `state.point.x + step * direction`, projected onto the constraints.

    Attributes:
        trials: The results of `evaluate` so far.
    """

    def __init__(self, state: SolverState, problem: Problem, direction: Tensor) -> None:
        self._state, self._problem, self._direction = state, problem, direction
        self.trials: list[Trial] = []

    @property
    def has_left_domain(self) -> bool:
        """Whether any trial had a non-finite loss or gradient."""
        return any(trial.loss == math.inf for trial in self.trials)

    def move(self, step: float) -> Tensor:
        """Write the point at `step` to the trial and the parameters, and return the tangent."""
        state, tangent = self._state, self._direction
        torch.add(state.point.x, tangent, alpha=step, out=state.trial.x)
        if self._problem.constraints:
            tangent = self._problem.constraints.project_step(
                state.point, state.trial.x, tangent, state.objective.projection_scalars
            )
        state.communicator.sync_vector(state.trial.x)  # x + t * d may round differently.
        state.flat.write_weights(state.trial)
        return tangent

    def evaluate(self, step: float) -> Trial:
        """Evaluate the point at `step` into `state.trial`."""
        state = self._state
        if abs(step) > torch.finfo(state.flat.dtype).max:
            return Trial(step, math.inf, math.nan)
        evaluation = state.evaluate_trial(self._problem, self.move(step))
        loss = state.trial.loss if math.isfinite(evaluation.slope) else math.inf
        self.trials.append(Trial(step, loss, evaluation.slope, evaluation.projected_change))
        return self.trials[-1]
