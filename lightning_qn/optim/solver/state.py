"""The state that the driver and the iteration share."""

import math
import warnings

from torch import Tensor

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.solver.constraints import Constraints
from lightning_qn.optim.solver.domain_errors import describe_origin
from lightning_qn.optim.solver.objective import Evaluation, Objective, Problem
from lightning_qn.optim.status import Status
from lightning_qn.optim.vectors.norms import StepNorms
from lightning_qn.optim.vectors.parameters import FlatParameters


class SolverState:
    """The accepted point, a trial point and the counters of a run.

    Args:
        flat: The trainable parameters.
        communicator: The ranks that share the objective.
        status: The status from which the counters continue.

    Attributes:
        point: The accepted point.
        trial: The point that is being evaluated. Directly after `accept_trial`, the previous one.
        step_curvature: An estimate of s'y for the last accepted step, or 0.
        domain_error_origins: The kinds of exception that have proved to be domain errors.
    """

    def __init__(self, flat: FlatParameters, communicator: Communicator, status: Status) -> None:
        self.flat, self.communicator = flat, communicator
        self.objective = Objective(flat, communicator)
        self.point, self.trial = self.objective.allocate_point(), self.objective.allocate_point()
        self.point.loss, self.point.grad_norm = status.loss, status.grad_norm
        self.step_curvature = 0.0
        self.domain_error_origins: list[str] = []
        self.reason = status.reason
        self.detail = status.detail
        self.step_length = status.step_length
        self.decrease = status.decrease
        self.iterations = status.iterations
        self.evaluations = status.evaluations

    @property
    def status(self) -> Status:
        """An immutable copy of the counters."""
        return Status(
            reason=self.reason,
            loss=self.point.loss,
            grad_norm=self.point.grad_norm,
            step_length=self.step_length,
            decrease=self.decrease,
            iterations=self.iterations,
            evaluations=self.evaluations,
            detail=self.detail,
        )

    def read_trial_weights(self, constraints: Constraints | None) -> None:
        """Project the parameters onto their bounds, and copy them into the trial point."""
        self.flat.read_weights(self.trial)
        if constraints:
            constraints.clamp(self.trial.x)
            self.flat.write_weights(self.trial)

    def evaluate_valid_weights(self, problem: Problem, direction: Tensor) -> Evaluation:
        """Evaluate the trial point, at weights where any exception of the closure is a bug."""
        evaluation = self._evaluate(problem, direction)
        if evaluation.has_unchecked_error:
            self.communicator.raise_on_all_ranks("The closure", evaluation.error)
        return evaluation

    def evaluate_trial(self, problem: Problem, direction: Tensor) -> Evaluation:
        """Evaluate the trial point, which must be in the parameters.

        A domain error makes its loss infinite, and other exceptions are raised on all ranks.
        """
        evaluation = self._evaluate(problem, direction)
        if evaluation.has_unchecked_error:
            self._check_domain_error(problem, direction, evaluation.error)
        return evaluation

    def _evaluate(self, problem: Problem, direction: Tensor) -> Evaluation:
        self.evaluations += 1
        return self.objective.evaluate(problem, self.trial, direction)

    def _check_domain_error(
        self, problem: Problem, direction: Tensor, error: Exception | None
    ) -> None:
        """Raise `error` unless it repeats at the trial point and not at the accepted point."""
        report = error and (describe_origin(error), str(error).strip().partition("\n")[0])
        reports = dict(filter(None, self.communicator.all_gather_objects(report)))
        new_origins = [origin for origin in reports if origin not in self.domain_error_origins]
        if not new_origins:
            return
        if not self._evaluate(problem, direction).has_unchecked_error:
            self.communicator.raise_on_all_ranks("The closure", error)
        self.trial.x.copy_(self.point.x)
        self.restore_weights()
        self.evaluate_valid_weights(problem, direction)
        self.trial.loss = math.inf
        self.domain_error_origins += new_origins
        for origin in new_origins if self.communicator.rank == 0 else ():
            warnings.warn(
                f"The closure raised {origin} at a trial point: {reports[origin]}\nIt works at the "
                "accepted weights, so such points count as outside the domain of the loss, and the "
                "step is shortened.",
                stacklevel=2,
            )

    def accept_trial(self) -> None:
        """Swap the trial point and the accepted point."""
        self.point, self.trial = self.trial, self.point

    def restore_weights(self) -> None:
        """Write the accepted point to the parameters."""
        self.flat.write_weights(self.point)

    def get_step_norms(self) -> StepNorms:
        """Return the lazy norms of the step that `accept_trial` has just accepted."""
        return StepNorms(self.trial, self.point, self.flat.numel, self.communicator)
