"""The interface between the line-search iteration and an inverse Hessian estimate."""

from typing import Any, Protocol

from torch import Tensor

from lightning_qn.optim.vectors.parameters import Point


class Curvature(Protocol):
    """An estimate H of the inverse Hessian at a current point. Every method may be a collective.

    Attributes:
        nbytes: The size of the vectors that this rank holds once the model is full.
    """

    nbytes: int

    @property
    def empty(self) -> bool:
        """Whether the model has no estimate yet, so that `direction` must not be called."""

    def learn(self, old: Point, new: Point, predicted_change: float, /) -> None:
        """Update H with the step from `old` to `new`, which becomes the current point.

        Args:
            old: The current point.
            new: The accepted point, evaluated on the same objective.
            predicted_change: The inner product of the step with the gradient at `old`.
        """

    def rebase(self, point: Point, /) -> None:
        """Make `point` the current point, without updating H."""

    def direction(self, point: Point, out: Tensor, /) -> float:
        """Write -H g to the flat vector `out` and return -g'H g, where g is `point.pseudo`."""

    def first_trial(self, slope: float, /) -> float:
        """Return the step length at which to start a line search that has this initial slope."""

    def clear(self) -> None:
        """Discard the estimate."""

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and plain values that do not depend on the number of ranks."""

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        """Restore the result of `state_dict`."""
