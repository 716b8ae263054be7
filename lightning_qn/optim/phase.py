"""One phase of training, and the progress that decides when it ends."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch.optim import Optimizer

from lightning_qn.validation import check_choice, check_non_negative, check_positive_integer


@dataclass(frozen=True)
class Phase:
    """An optimizer and its limits. The phase ends at the first limit that it reaches.

    A quasi-Newton phase also ends when its optimizer is finished.

    Attributes:
        optimizer: Builds the optimizer from the parameters: a class or a `functools.partial`.
        epochs: The maximum number of epochs.
        steps: The maximum number of calls of the optimizer's `step`.
        patience: The maximum number of consecutive epochs whose mean loss is no improvement.
        min_delta: The relative decrease of the mean loss that counts as an improvement.
        scheduler: Builds a learning-rate scheduler from this phase's optimizer.
        interval: Whether the scheduler steps after each "epoch" or each "step".
    """

    optimizer: Callable[[Any], Optimizer]
    _: KW_ONLY
    epochs: int | None = None
    steps: int | None = None
    patience: int | None = None
    min_delta: float = 1e-3
    scheduler: Callable[[Optimizer], Any] | None = None
    interval: str = "epoch"

    def __post_init__(self) -> None:
        _check_factory("optimizer", self.optimizer)
        if self.scheduler is not None:
            _check_factory("scheduler", self.scheduler)
        for name, limit in (("epochs", self.epochs), ("steps", self.steps)):
            if limit is not None and check_non_negative(name, limit):
                check_positive_integer(name, limit)
        if self.patience is not None:
            check_positive_integer("patience", self.patience)
        check_non_negative("min_delta", self.min_delta, below=1)
        check_choice("interval", self.interval, ("epoch", "step"))

    @property
    def has_limit(self) -> bool:
        """Whether `epochs`, `steps` or `patience` is set."""
        return (self.epochs, self.steps, self.patience) != (None, None, None)


def _check_factory(name: str, factory: object) -> None:
    if not callable(factory):
        raise ValueError(
            f"A phase builds its own {name}, so {name} must be a class or a functools.partial, "
            f"not {type(factory).__name__}."
        )


@dataclass
class PhaseProgress:
    """The counters of the running phase.

    Attributes:
        step_count: The steps taken in the phase.
        epoch_count: The epochs completed in the phase.
        epoch_step_count: The steps taken in the current epoch.
        epoch_loss_sum: The sum of their losses. It stays a tensor, so that a step does not
            synchronize with the device.
        best_loss: The mean loss of the last epoch that was an improvement.
        epochs_without_improvement: The epochs completed since that one.
    """

    step_count: int = 0
    epoch_count: int = 0
    epoch_step_count: int = 0
    epoch_loss_sum: Any = 0.0
    best_loss: float = math.inf
    epochs_without_improvement: int = 0

    def record_step(self, loss: Any) -> None:
        """Count a step with this `loss`."""
        self.step_count += 1
        self.epoch_step_count += 1
        self.epoch_loss_sum = self.epoch_loss_sum + loss

    def record_epoch(self, mean_loss: float, min_delta: float) -> None:
        """Count an epoch, and whether its `mean_loss` improved by the fraction `min_delta`."""
        self.epoch_count += 1
        self.epoch_step_count, self.epoch_loss_sum = 0, 0.0
        self.epochs_without_improvement += 1
        if mean_loss + min_delta * abs(mean_loss) < self.best_loss:
            self.best_loss, self.epochs_without_improvement = mean_loss, 0

    def has_reached_limit(self, phase: Phase) -> bool:
        """Return whether any counter has reached its limit in `phase`."""
        counts_and_limits = (
            (self.epoch_count, phase.epochs),
            (self.step_count, phase.steps),
            (self.epochs_without_improvement, phase.patience),
        )
        return any(limit is not None and count >= limit for count, limit in counts_and_limits)

    def as_dict(self) -> dict[str, Any]:
        """Return the counters as plain values, for a saved state."""
        return {
            "steps": self.step_count,
            "epochs": self.epoch_count,
            "open_steps": self.epoch_step_count,
            "open_loss": float(self.epoch_loss_sum),
            "best": self.best_loss,
            "waited": self.epochs_without_improvement,
        }

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "PhaseProgress":
        """Create the counters from the result of `as_dict`."""
        return cls(
            step_count=values["steps"],
            epoch_count=values["epochs"],
            epoch_step_count=values["open_steps"],
            epoch_loss_sum=values["open_loss"],
            best_loss=values["best"],
            epochs_without_improvement=values["waited"],
        )
