"""Tracking of the trainable parameters that receive no gradient on any rank."""

from torch import Tensor

from lightning_qn.optim.vectors.parameters import FlatParameters


class GradientMask:
    """The parameters whose `.grad` has been None on all ranks in every evaluation of this step.

    They take no penalty and do not move, as under torch's optimizers. The set is determined by a
    step's first evaluation and can then only shrink, so the penalty stays continuous in a step.

    Args:
        flat: The trainable parameters.
        length: The length of the flat vectors.

    Attributes:
        unused_indices: The indices into `flat.params`, or None before the first evaluation.
        vector: A flat vector with 0 at their entries and 1 elsewhere, or None if there are none.
        is_step_start: Whether the step's first evaluation is still to come.
        has_lost_parameters: Whether that evaluation added a parameter to the set.
    """

    def __init__(self, flat: FlatParameters, length: int) -> None:
        self._flat, self._length = flat, length
        self.unused_indices: frozenset[int] | None = None
        self.vector: Tensor | None = None
        self.is_step_start = True
        self.has_lost_parameters = False

    @property
    def vote_count(self) -> int:
        """The number of scalars that `get_votes` returns: one per parameter, and an error flag."""
        return len(self._flat.params) + 1

    @property
    def can_change(self) -> bool:
        """Whether the next evaluation can change the set. If not, it need not call `update`."""
        return self.is_step_start or bool(self.unused_indices)

    def start_step(self) -> None:
        """Let the next evaluation determine the set."""
        self.is_step_start, self.has_lost_parameters = True, False

    def get_votes(self, weight: float, has_error: bool) -> list[float]:
        """Return 1 for each parameter to which this rank contributes a gradient, then the flag."""
        has_gradient = [bool(weight) and param.grad is not None for param in self._flat.params]
        return [*map(float, has_gradient), float(has_error)]

    def update(self, votes: list[float]) -> Tensor | None:
        """Update the set from the sum of the ranks' votes.

        Returns:
            A flat 0/1 vector of the parameters that left the set in mid-step, or None if none did.
        """
        *gradient_counts, error_count = votes
        if error_count or not any(gradient_counts):
            return None
        unused = frozenset(index for index, count in enumerate(gradient_counts) if not count)
        previous, previous_vector = self.unused_indices, self.vector
        if self.is_step_start or previous is None:
            self.is_step_start = False
            self.has_lost_parameters = previous is not None and not unused <= previous
            self.set_unused(unused)
            return None
        if previous <= unused or previous_vector is None:
            return None
        self.set_unused(previous & unused)
        return (1 if self.vector is None else self.vector) - previous_vector

    def set_unused(self, indices: frozenset[int]) -> None:
        """Replace the set."""
        if indices == self.unused_indices:
            return
        self.unused_indices, self.vector = indices, None
        if indices:
            self.vector = self._flat.new_zeros(self._length).add_(1)
            views = self._flat.unflatten(self.vector)
            for index in indices:
                views[index].zero_()
