"""The proximal term that damps steps on small samples of the data.

Such a step minimizes its sample's objective plus `strength / 2 * |w - center|^2`, where the center
is the step's starting point. That prevents it from fitting the sample's noise. It also adds
`strength * s` to every y, which bounds the inverse Hessian in directions where one sample is flat.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.vectors.parameters import FlatParameters, Point

# Heuristics, tuned on small classifiers and regressions.
_MAX_ITERATIONS = 3
_INITIAL_STRENGTH = 0.01  # relative to the curvature along the first gradient
_MIN_RELATIVE_CHANGE = 0.01


class ProximalTerm:
    """An adaptive proximal term about the flat vector `center`.

    Its strength increases if a new sample's objective increases along the previous step, and
    decreases otherwise.
    """

    def __init__(self, flat: FlatParameters, communicator: Communicator, center: Tensor) -> None:
        self._flat, self._communicator = flat, communicator
        self.center = center
        self.strength = 0.0
        self._update_count = 0

    @property
    def max_iterations(self) -> int:
        """The iteration limit of a step. The first step is undamped and only measures the scale."""
        return _MAX_ITERATIONS if self.strength else 1

    def recenter(self, point: Point, previous_decrease: float) -> None:
        """Adapt the strength, and move the center to a new sample's first point.

        Args:
            point: The starting point, evaluated on the new sample.
            previous_decrease: The decrease that the previous step achieved on its own sample.
        """
        step = point.x - self.center
        sums = self._communicator.total(torch.stack([point.pseudo.dot(step), step.dot(step)]))
        slope, step_square = self._communicator.sync_scalars(sums.tolist())
        if step_square and self.strength:
            self._update_count += 1
            factor = 1 + max(_MIN_RELATIVE_CHANGE, 2 / (self._update_count + 4))
            self.strength *= factor if slope > 0 else 1 / factor
        elif step_square:
            self.strength = _INITIAL_STRENGTH * 2 * abs(previous_decrease) / step_square
        self.center.copy_(point.x)

    def state_dict(self) -> dict[str, Any]:
        """Return the center and the strength. This is a collective under FSDP2."""
        return {
            "anchor": self._flat.export_vector(self.center),
            "strength": self.strength,
            "moves": self._update_count,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self._flat.import_vector(state["anchor"], self.center)
        self.strength, self._update_count = state["strength"], state["moves"]
