"""The interface between the driver, which runs a step, and a method, which finds better points."""

from enum import Enum, auto
from typing import Any, Protocol

from torch import Tensor

from lightning_qn.optim.options import Options
from lightning_qn.optim.solver.objective import Evaluation, Problem


class Outcome(Enum):
    """The result of an `Iteration` method.

    Attributes:
        ACCEPTED: `state.point` is a new point, and `state.trial` is its predecessor.
        DEFERRED: The parameters have moved, and the next step will evaluate them.
        SAME_START: The step starts at the previous step's point, with the same loss and gradient.
        NEW_START: The step starts at other weights, or the objective has changed.
        NEGLIGIBLE: The predicted change in loss is below `tolerance_change`.
        NO_DECREASE: No trial point decreased the loss.
        OUTSIDE_DOMAIN: No trial point decreased the loss, and some were not finite.
    """

    ACCEPTED = auto()
    DEFERRED = auto()
    SAME_START = auto()
    NEW_START = auto()
    NEGLIGIBLE = auto()
    NO_DECREASE = auto()
    OUTSIDE_DOMAIN = auto()


class Iteration(Protocol):
    """An optimization method, such as a line search or a trust region, on a `SolverState`.

    Every method may be a collective, and must branch only on values that are equal on all ranks.
    """

    @property
    def nbytes(self) -> int:
        """The size of the history that this rank holds once it is full."""

    def evaluate_start(self, problem: Problem) -> Evaluation:
        """Evaluate the current parameters into `state.trial`."""

    def accept_start(self, evaluation: Evaluation) -> Outcome:
        """Accept the finite result of `evaluate_start`.

        Returns:
            `SAME_START` or `NEW_START`, or `ACCEPTED` if it completes a deferred iteration.
        """

    def iterate(self, problem: Problem, options: Options, may_defer: bool) -> Outcome:
        """Try to find a better point. The parameters end at `state.point` unless it is deferred.

        Args:
            problem: The objective.
            options: The options of the step.
            may_defer: Whether nothing in this step needs the loss at the new weights.
        """

    def restart(self, scale: Tensor) -> None:
        """Continue from `state.point`, to which the driver has moved after the method stalled.

        Args:
            scale: A flat vector with the measured natural unit of each weight, 1 / sqrt(H_ii).
        """

    def clear_history(self) -> None:
        """Discard what earlier iterations have learned about the objective."""

    def abort(self) -> None:
        """Forget a deferred iteration, after an exception has restored the accepted weights."""

    def state_dict(self) -> dict[str, Any]:
        """Return entries for the solver's saved state that do not depend on the number of ranks."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore from a saved state that includes the entries of `state_dict`."""
