"""The accumulation of a window's batch losses, with the weights that `terms` has planned."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_qn.distributed.communicator import Communicator


def extract_loss(output: Any) -> Tensor | None:
    """Return the loss in the output of `training_step`, or None if it skips the batch.

    Raises:
        TypeError: If `output` is not None, a one-element tensor or a mapping with one at "loss".
    """
    if output is None:
        return None
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        actual = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(output).__name__
        raise TypeError(
            "training_step must return the batch's mean loss as a one-element tensor, a dict with "
            f"that tensor under 'loss', or None, got {actual}."
        )
    return loss


class ReducedLoss(NamedTuple):
    """The result of one pass over a window.

    Attributes:
        loss: This rank's loss.
        gradient_divisor: The number that turns the accumulated gradient into that of `loss`.
    """

    loss: Tensor | float
    gradient_divisor: float = 1.0


class LossReducer(Protocol):
    """An accumulator of the batches' losses. Each pass over a window creates a new one.

    It only sees losses and weights. Its caller iterates over the batches and runs backward.
    """

    @property
    def total_weight(self) -> float:
        """This rank's weight in the optimizer's mean over ranks."""

    def add(self, loss: Tensor, weight: float) -> float:
        """Add one batch.

        Args:
            loss: The batch's loss, with one element.
            weight: The batch's weight. Zero marks a padding batch, which must not count.

        Returns:
            The factor by which the batch's gradient is multiplied before it is accumulated.
        """

    def reduce(self, total_weight: float) -> ReducedLoss:
        """Combine the batches added so far.

        Args:
            total_weight: The live pass's `total_weight`, or under FSDP2 its mean over ranks.
        """


class WeightedMeanReducer:
    """The weighted mean `sum(weight * loss) / sum(weight)`, accumulated in float64 on the device.

    It keeps a running sum, since keeping each loss would fragment the memory of freed batches.
    Gradients are accumulated relative to the first batch's weight, so that batches of equal weight
    need no multiplication.

    For a loss without gradients, call `add` for each batch and then `compute_global_mean`.

    Args:
        is_sharded: Whether each backward pass averages the gradient over ranks, as under FSDP2.
            All ranks must then scale it alike, so the factors are the weights themselves.

    Attributes:
        total_weight: The sum of the weights added so far.
    """

    def __init__(self, is_sharded: bool = False) -> None:
        self.total_weight = 0.0
        self._is_sharded = is_sharded
        self._reference_weight = 1.0 if is_sharded else 0.0  # the weight whose factor is 1
        self._batch_count = 0
        self._first_loss: Tensor | None = None
        self._weighted_sum: Tensor | None = None  # None until there are two losses

    def add(self, loss: Tensor, weight: float) -> float:
        """Add one batch, and return the factor for its gradient."""
        self._batch_count += 1
        if not weight:
            return 0.0
        loss = loss.detach().reshape(()) if loss.ndim else loss.detach()
        if self._first_loss is None:
            self._first_loss = loss
            self._reference_weight = self._reference_weight or weight
        else:
            self._weighted_sum = torch.add(self._compute_weighted_sum(), loss, alpha=weight)
        self.total_weight += weight
        return weight / self._reference_weight

    def reduce(self, total_weight: float) -> ReducedLoss:
        """Return the weighted sum divided by `total_weight`, or 0 if that is 0."""
        if self._batch_count == 1 and not self._is_sharded and self._first_loss is not None:
            return ReducedLoss(self._first_loss)
        if not total_weight:
            return ReducedLoss(self._compute_weighted_sum())
        loss = self._compute_weighted_sum() / total_weight
        return ReducedLoss(loss, total_weight / self._reference_weight)

    def compute_global_mean(self, communicator: Communicator) -> float | None:
        """Return the weighted mean over all ranks, or None if no batch has weight. A collective."""
        weighted_sum = sum(communicator.all_gather_scalar(float(self._compute_weighted_sum())))
        total_weight = sum(communicator.all_gather_scalar(self.total_weight))
        return weighted_sum / total_weight if total_weight else None

    def _compute_weighted_sum(self) -> Tensor | float:
        if self._weighted_sum is not None:
            return self._weighted_sum
        if self._first_loss is None:
            return 0.0
        dtype = torch.float32 if self._first_loss.is_mps else torch.float64
        return self._first_loss.to(dtype) * self.total_weight
