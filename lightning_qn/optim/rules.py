"""The stopping rules that a user can add to the two tolerances."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_qn.validation import check_non_negative, check_positive_integer


@dataclass(frozen=True)
class StopRules:
    """Additional stopping rules. Each is off at 0 or None, and the first that is met ends the run.

    Attributes:
        grad_rms: Stop when the root mean square of the gradient is at most this.
        step_max: Stop when no weight changes by more than this in an iteration.
        step_rms: Stop when the root mean square of an iteration's step is at most this.
        loss_change: Stop when the objective changes by at most this in an iteration.
        relative_decrease: The same, as a fraction of the objective's initial value.
        min_iterations: The number of iterations from which `relative_decrease` applies.
        max_iterations: Stop after this many iterations, counted over all steps.
    """

    grad_rms: float | None = None
    step_max: float | None = None
    step_rms: float | None = None
    loss_change: float | None = None
    relative_decrease: float | None = None
    min_iterations: int | None = None
    max_iterations: int | None = None

    def __post_init__(self) -> None:
        for name, value in self.as_dict().items():
            if value is not None and check_non_negative(name, value):
                is_count = name.endswith("iterations")
                check = check_positive_integer if is_count else check_non_negative
                object.__setattr__(self, name, check(name, value))

    def as_dict(self) -> dict[str, Any]:
        """Return the rules in the mapping form of `stop`."""
        return {
            "grad_rms": self.grad_rms,
            "step_max": self.step_max,
            "step_rms": self.step_rms,
            "loss_change": self.loss_change,
            "relative_decrease": self.relative_decrease,
            "min_iterations": self.min_iterations,
            "max_iterations": self.max_iterations,
        }


StopOption = StopRules | Mapping[str, Any] | None
_NO_RULES = StopRules()


def read_stop_rules(option: StopOption) -> StopRules:
    """Return the rules for a value of `stop`, or raise ValueError if it is invalid."""
    if option is None or isinstance(option, StopRules):
        return option or _NO_RULES
    valid = list(_NO_RULES.as_dict())
    if not isinstance(option, Mapping) or not option.keys() <= set(valid):
        raise ValueError(f"stop must be a StopRules or a mapping from {valid}, got {option!r}.")
    return StopRules(**option)
