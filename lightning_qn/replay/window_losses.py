"""Comparisons between the losses of successive windows, up to rounding error."""

import math

from lightning_qn.optim.status import Status


class WindowLosses:
    """The losses of a fit's windows so far.

    Args:
        max_loss: The initial value of the attribute.

    Attributes:
        max_loss: The largest absolute loss at the start of any step.
        has_objective_changed: Whether two successive whole-dataset windows have given different
            losses at the same weights.
    """

    def __init__(self, max_loss: float) -> None:
        self.max_loss = max_loss
        self.has_objective_changed = False
        self._previous_loss: float | None = None

    def record_step(self, status: Status, eps: float, *, covers_dataset: bool) -> None:
        """Record a step that ended with `status`, in arithmetic with machine epsilon `eps`."""
        start_loss = status.loss + status.decrease
        self.max_loss = max(self.max_loss, abs(start_loss))
        if covers_dataset and self._previous_loss is not None:
            change = abs(start_loss - self._previous_loss)
            if not self.is_negligible(change, start_loss, eps):
                self.has_objective_changed = True
        self._previous_loss = status.loss if covers_dataset else None

    def record_replaced_weights(self) -> None:
        """Record that the next window does not start from the last step's weights."""
        self._previous_loss = None

    def is_negligible(self, change: float, loss: float, eps: float) -> bool:
        """Return whether rounding error can explain a `change` in `loss`."""
        return change <= math.sqrt(eps) * abs(loss) + eps * self.max_loss
