"""The progress of an optimizer, and the reason why it stopped."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import Any


class Reason(Enum):
    """The reason why the last `step` ended."""

    NOT_STARTED = "No step has been completed yet. Call step(closure)."
    ITERATION_LIMIT = "The step used its max_iter iterations. Step again to continue."
    EVALUATION_LIMIT = "The step used its max_eval evaluations. Step again to continue."
    SMALL_GRADIENT = (
        "Converged: the gradient is within tolerance. To go further, set a lower tolerance_grad."
    )
    SMALL_CHANGE = (
        "Converged: the loss or the weights change by less than tolerance_change. "
        "To go further, lower tolerance_change."
    )
    SMALL_STEP = (
        "Converged: the weights change by less than stop.step_max or stop.step_rms. "
        "To go further, lower that rule."
    )
    SMALL_DECREASE = (
        "Converged: the loss decreases by less than stop.loss_change or stop.relative_decrease. "
        "To go further, lower that rule."
    )
    PRECISION_LIMIT = (
        "Converged to the noise floor: the gradient is small, and rounding hides any decrease. "
        "Only more precise arithmetic can go further."
    )
    TOTAL_LIMIT = "The run used its stop.max_iterations iterations. To go further, raise it."
    PHASE_LIMIT = "The last phase reached its epochs, steps or patience. To go further, raise it."
    CALLBACK = "The callback requested a stop. Step again to continue."
    STALLED = (
        "The loss has stopped decreasing, but the gradient is not small. The loss may have a kink, "
        "be noisy or be ill-conditioned."
    )
    LINE_SEARCH_FAILED = (
        "No step lowers the loss, even along the negative gradient. A line search needs a smooth, "
        "repeatable loss and its exact gradient."
    )
    DOMAIN_EDGE = (
        "The loss decreases toward weights at which it or its gradient is not finite, and may be "
        "unbounded there. Keep the weights inside its domain with bounds."
    )
    UNBOUNDED = (
        "The loss decreases without limit, so the objective looks unbounded below. "
        "Check its sign, or add weight_decay."
    )

    @property
    def message(self) -> str:
        """A description of the reason, with what to try next."""
        return self.value

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return f"Reason.{self.name}"


_CONVERGED = (
    Reason.SMALL_GRADIENT,
    Reason.SMALL_CHANGE,
    Reason.SMALL_STEP,
    Reason.SMALL_DECREASE,
    Reason.PRECISION_LIMIT,
)
_FAILED = (Reason.STALLED, Reason.LINE_SEARCH_FAILED, Reason.DOMAIN_EDGE, Reason.UNBOUNDED)
_UNFINISHED = (Reason.NOT_STARTED, Reason.ITERATION_LIMIT, Reason.EVALUATION_LIMIT)


@dataclass(frozen=True)
class Status:
    """The progress of a quasi-Newton optimizer. It is the same on every rank.

    Attributes:
        reason: Why the last step ended.
        loss: The objective, penalties included, at the last accepted point that was evaluated.
        grad_norm: The largest absolute entry of the objective's gradient there. With an L1 term or
            bounds, that of the pseudo-gradient.
        step_length: The last accepted multiple of the search direction.
        decrease: The decrease of the objective during the last step.
        iterations: Accepted updates, over all steps.
        evaluations: Calls of the closure, over all steps.
        detail: After a failure, what the solver found out about its cause.
    """

    reason: Reason = Reason.NOT_STARTED
    loss: float = math.nan
    grad_norm: float = math.nan
    step_length: float = 0.0
    decrease: float = 0.0
    iterations: int = 0
    evaluations: int = 0
    detail: str = ""

    @property
    def message(self) -> str:
        """The reason's message, followed by `detail`."""
        return f"{self.reason.message} {self.detail}".rstrip()

    @property
    def converged(self) -> bool:
        """Whether a convergence test or a stopping rule was met."""
        return self.reason in _CONVERGED

    @property
    def failed(self) -> bool:
        """Whether the method cannot make further progress, although it is not at a minimum."""
        return self.reason in _FAILED

    @property
    def finished(self) -> bool:
        """Whether the run converged, failed, or was ended by the callback or a total limit."""
        return self.reason not in _UNFINISHED

    def as_dict(self) -> dict[str, Any]:
        """Return the status as plain values, for a saved state."""
        return {
            "reason": self.reason.name,
            "loss": self.loss,
            "grad_norm": self.grad_norm,
            "step_length": self.step_length,
            "decrease": self.decrease,
            "iterations": self.iterations,
            "evaluations": self.evaluations,
            "detail": self.detail,
        }

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Status":
        """Create a status from the result of `as_dict`."""
        return cls(
            reason=Reason[values["reason"]],
            loss=values["loss"],
            grad_norm=values["grad_norm"],
            step_length=values["step_length"],
            decrease=values["decrease"],
            iterations=values["iterations"],
            evaluations=values["evaluations"],
            detail=values.get("detail", ""),
        )
