"""A diagonal change of variables around any curvature model."""

from typing import Any

import torch
from torch import Tensor

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.curvature.protocol import Curvature
from lightning_qn.optim.vectors.norms import compute_max_norm
from lightning_qn.optim.vectors.parameters import FlatParameters, Point


def round_to_power_of_two(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Round positive values down to powers of two that are well inside the range of `dtype`."""
    limits = torch.finfo(dtype)
    scale = scale.clamp(limits.tiny**0.75, limits.max**0.75).to(dtype)
    return scale / (2 * scale.frexp().mantissa)


class ScaledCurvature:
    """A `Curvature` whose `model` sees the variables `x / scale` and the gradient `g * scale`.

    The model's initial estimate, a multiple of the identity, is then a multiple of diag(scale^2).

    Attributes:
        model: The wrapped model.
        scale: A flat vector of powers of two, so that scaling does not round. None is no scaling.
    """

    def __init__(self, model: Curvature, flat: FlatParameters, communicator: Communicator) -> None:
        self.model = model
        self.nbytes = model.nbytes
        self.scale: Tensor | None = None
        self._flat, self._communicator = flat, communicator

    @property
    def empty(self) -> bool:
        """Whether the model has no estimate."""
        return self.model.empty

    def set_scale(self, scale: Tensor) -> None:
        """Discard the estimate, and continue with the positive flat vector `scale`."""
        self.model.clear()
        self.scale = round_to_power_of_two(scale, self._flat.dtype)

    def scale_point(self, point: Point) -> Point:
        """Return `point` in the model's variables. This is a collective under FSDP2."""
        if self.scale is None:
            return point
        grad = point.grad * self.scale
        pseudo = point.pseudo * self.scale if point.has_constraints else grad
        grad_norm = compute_max_norm(pseudo, self._communicator)
        return Point(point.x / self.scale, grad, pseudo, grad, [], [], point.loss, grad_norm)

    def unscale_direction(self, direction: Tensor) -> None:
        """Convert `direction` from the model's variables to the weights, in place."""
        if self.scale is not None:
            direction.mul_(self.scale)

    def learn(self, old: Point, new: Point, predicted_change: float) -> None:
        """Update the model with the step from `old` to `new`."""
        self.model.learn(self.scale_point(old), self.scale_point(new), predicted_change)

    def rebase(self, point: Point) -> None:
        """Move the model to `point`."""
        self.model.rebase(self.scale_point(point))

    def direction(self, point: Point, out: Tensor) -> float:
        """Write -H g to `out` and return -g'H g."""
        slope = self.model.direction(self.scale_point(point), out)
        self.unscale_direction(out)
        return slope

    def first_trial(self, slope: float) -> float:
        """Return the model's initial step length."""
        return self.model.first_trial(slope)

    def clear(self) -> None:
        """Discard the estimate, and keep the scale."""
        self.model.clear()

    def state_dict(self) -> dict[str, Any]:
        """Return the model's state, without the scale."""
        return self.model.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self.model.load_state_dict(state)
