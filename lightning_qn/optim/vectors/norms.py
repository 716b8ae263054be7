"""Norms that only some convergence tests need."""

import math
from functools import cached_property

import torch
from torch import Tensor

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.vectors.parameters import Point


def compute_max_norm(vector: Tensor, communicator: Communicator) -> float:
    """Return the largest absolute entry of a flat vector. This is a collective."""
    low, high = torch.stack(vector.aminmax()).tolist()
    if communicator.has_sharded_parameters:
        return max(communicator.all_gather_scalar(max(high, -low)))
    return communicator.sync_scalars([max(high, -low)])[0]


class StepNorms:
    """Lazy norms of the point `new` and of the step from `old` to it.

    Each costs a pass over the weights and a device-to-host read, and may be a collective.
    """

    def __init__(self, old: Point, new: Point, numel: int, communicator: Communicator) -> None:
        self.old, self.new = old, new
        self._numel, self._communicator = numel, communicator

    @property
    def loss_change(self) -> float:
        """The absolute change of the objective."""
        return abs(self.old.loss - self.new.loss)

    @cached_property
    def max_step(self) -> float:
        """The largest absolute change of a weight."""
        return compute_max_norm(self.new.x - self.old.x, self._communicator)

    @cached_property
    def max_weight(self) -> float:
        """The largest absolute weight."""
        return compute_max_norm(self.new.x, self._communicator)

    @cached_property
    def rms_step(self) -> float:
        """The root mean square of the weights' changes."""
        return self._compute_rms(self.new.x - self.old.x, self.max_step)

    @cached_property
    def rms_gradient(self) -> float:
        """The root mean square of the pseudo-gradient."""
        return self._compute_rms(self.new.pseudo, self.new.grad_norm)

    def _compute_rms(self, vector: Tensor, max_norm: float) -> float:
        if not max_norm:
            return 0.0
        scaled = vector / max_norm  # Unscaled squares could underflow.
        total = self._communicator.total(scaled.dot(scaled))
        (sum_of_squares,) = self._communicator.sync_scalars([total.item()])
        return max_norm * math.sqrt(sum_of_squares / self._numel)
