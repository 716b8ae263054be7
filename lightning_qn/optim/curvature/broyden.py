"""The curvature model of the Broyden family."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.curvature.broyden_update import (
    FactorUpdate,
    UpdateRule,
    compute_factor_update,
)
from lightning_qn.optim.curvature.factors import DenseFactor, SubspaceFactor
from lightning_qn.optim.vectors.parameters import FlatParameters, Point
from lightning_qn.optim.vectors.storage import Array, get_row_length

_FIRST_TRIAL_FACTOR = 0.8
_MAX_INITIALLY_DENSE_NUMEL = 512
_DENSE_BREAK_EVEN_RATIO = 4  # weights per basis vector at which a dense iteration is as cheap


class Broyden:
    """A `Curvature` that stores H = J J' in `capacity` vectors.

    Args:
        flat: The layout of the vectors.
        communicator: The ranks that share the model.
        capacity: The maximum number of stored vectors.
        exact: Whether there is a vector for every weight. A large exact estimate also starts on a
            subspace, which loses nothing until it is full, and then becomes dense.
        sharded: Whether each rank holds only some columns of the vectors.
        rule: Chooses the member of the Broyden family for each update.
    """

    def __init__(
        self,
        flat: FlatParameters,
        communicator: Communicator,
        capacity: int,
        exact: bool,
        sharded: bool,
        rule: UpdateRule,
    ) -> None:
        self._flat, self._communicator = flat, communicator
        self._exact, self._sharded, self._rule = exact, sharded, rule
        self._basis_capacity = flat.numel // _DENSE_BREAK_EVEN_RATIO if exact else capacity
        self.nbytes = capacity * get_row_length(flat, communicator, sharded) * flat.dtype.itemsize
        self._factor = self._create_factor(exact and flat.numel <= _MAX_INITIALLY_DENSE_NUMEL)
        self._projected_grad: Array = np.zeros(0)  # J'g at the current point
        # A running geometric mean of twice the decrease at the minimum of each search line.
        self._expected_decrease = math.inf
        self.empty = True

    def _create_factor(self, dense: bool) -> DenseFactor | SubspaceFactor:
        if dense:
            return DenseFactor(self._flat, self._communicator, self._sharded)
        return SubspaceFactor(self._flat, self._communicator, self._basis_capacity, self._sharded)

    def clear(self) -> None:
        """Discard the estimate."""
        self.empty, self._expected_decrease = True, math.inf

    def rebase(self, point: Point) -> None:
        """Recompute J'g at `point`."""
        if self.empty:
            return
        old_square = self._compute_grad_square()
        # A different order of summation must change neither the basis nor the first trial step.
        self._projected_grad = self._factor.project_gradient(point, math.sqrt(self._flat.eps))
        if old_square:
            decrease_ratio = self._expected_decrease / old_square
            self._expected_decrease = decrease_ratio * self._compute_grad_square()
        else:
            self._expected_decrease = math.inf
        self._ensure_capacity(point)

    def learn(self, old: Point, new: Point, predicted_change: float) -> None:
        """Update J with the step from `old` to `new`, unless its curvature is not positive."""
        factor, flat = self._factor, self._flat
        if self.empty:
            factor.reset(old.grad_norm**-0.5)
            self._projected_grad = factor.project_gradient(old)
        new_grad = factor.project_gradient(new)
        old_grad = np.zeros_like(new_grad)
        old_grad[: len(self._projected_grad)] = self._projected_grad
        # The step was a multiple of -H g, and s'g determines the multiple.
        z = old_grad * (predicted_change / (self._compute_grad_square() or math.inf))
        q = new_grad - old_grad
        # The first estimate is s'y / y'y times the identity, as in L-BFGS.
        scale = _compute_initial_scale(z, q) if self.empty else 1.0
        update = compute_factor_update(z / scale, q * scale, self._rule, flat.numel, flat.eps)
        (has_update,) = self._communicator.sync_scalars([float(update is not None)])
        self.empty = self.empty and not has_update
        if update is not None:
            update = FactorUpdate(scale * update.scale, update.left, scale * update.right)
            factor.apply_update(update)
            new_grad = update.multiply(new_grad)
            self._record_decrease(predicted_change * (predicted_change / float(z.dot(q))))
        self._projected_grad = new_grad
        self._ensure_capacity(new)

    def _record_decrease(self, decrease: float) -> None:
        if 0 < self._expected_decrease < math.inf:
            decrease = math.sqrt(decrease) * math.sqrt(self._expected_decrease)
        self._expected_decrease = decrease

    def _ensure_capacity(self, point: Point) -> None:
        """Compress a full basis, or convert it to a dense factor if the estimate is exact."""
        factor = self._factor
        if not (isinstance(factor, SubspaceFactor) and factor.is_full):
            return
        if self._exact:
            self._factor = DenseFactor(self._flat, self._communicator, self._sharded)
            self._factor.copy_from(factor)
        else:
            factor.compress()
        self._projected_grad = self._factor.project_gradient(point)

    def direction(self, point: Point, out: Tensor) -> float:
        """Write -H g to `out` and return -g'H g."""
        self._factor.multiply(-self._projected_grad, out)
        return -self._compute_grad_square()

    def _compute_grad_square(self) -> float:
        """Return g'H g."""
        return float(self._projected_grad.dot(self._projected_grad))

    def first_trial(self, slope: float) -> float:
        """Return the step, at most 1, that would give about the decrease of recent searches.

        This is a heuristic. Self-scaling overestimates H, so most unit steps would overshoot.
        """
        step = min(1.0, _FIRST_TRIAL_FACTOR * self._expected_decrease / -slope)
        return self._communicator.sync_scalars([step])[0] or 1.0

    def state_dict(self) -> dict[str, Any]:
        """Return the factor and J'g. This is a collective if the factor is sharded."""
        return {
            "dense": isinstance(self._factor, DenseFactor),
            "factor": None if self.empty else self._factor.state_dict(),
            "gain": self._expected_decrease,
            "gradient": torch.tensor(self._projected_grad, device="cpu"),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self._factor = self._create_factor(state["dense"])
        self.empty = state["factor"] is None
        if not self.empty:
            self._factor.load_state_dict(state["factor"])
        self._projected_grad = state["gradient"].numpy(force=True).copy()
        self._expected_decrease = state["gain"]


def _compute_initial_scale(z: Array, q: Array) -> float:
    sy, yy = float(z.dot(q)), float(q.dot(q))
    return math.sqrt(sy / yy) if sy > 0 and 0 < yy < math.inf else 1.0
