"""L1 penalties and box bounds, which both restrict an iteration to where the objective is smooth.

The objective is smooth within one orthant and the box. So an iteration follows its direction until
a weight reaches zero or a bound, and leaves that weight there: the projected path of OWL-QN (Andrew
and Gao 2007). Unlike OWL-QN, it masks the direction only at weights that are already at zero or a
bound, and the curvature model learns only from weights that changed.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_qn.optim.penalties import Penalties
from lightning_qn.optim.vectors.parameters import FlatParameters, Point


class Constraints:
    """The L1 coefficients and bounds of all parameter groups, as flat vectors of `length`."""

    def __init__(self, flat: FlatParameters, groups: Sequence[Penalties], length: int) -> None:
        self._l1: Tensor | None = None
        self._bounds: tuple[Tensor, Tensor] | None = None
        if any(group.l1 for group in groups):
            self._l1 = flat.new_zeros(length)
            for entries, group in zip(flat.group_slices, groups, strict=True):
                self._l1[entries] = group.l1
        if any(group.bounds for group in groups):
            self._bounds = _flatten_bounds(flat, groups, length)

    def clamp(self, x: Tensor) -> None:
        """Project `x` onto the box, in place."""
        if self._bounds is not None:
            x.clamp_(*self._bounds)

    def compute_pseudo_gradient(self, point: Point, l1_term: Tensor) -> None:
        """Set `point.pseudo`, and write the L1 term to the scalar `l1_term` if there is one."""
        x, pseudo = point.x, point.grad
        if self._l1 is not None:
            sign = x.sign()
            l1_grad = self._l1 * sign
            torch.dot(l1_grad, x, out=l1_term)
            # At zero, take the subgradient that cancels as much of the gradient as possible.
            subgradient = pseudo.clamp(-self._l1, self._l1).mul_(sign.abs_().sub_(1))
            pseudo = l1_grad.add_(pseudo).add_(subgradient)
        if self._bounds is not None:
            low, high = self._bounds
            is_free = torch.where(pseudo > 0, x - low, high - x).sign_()
            pseudo = is_free.mul_(pseudo)  # Unlike masking, a product keeps NaN and inf visible.
        point.pseudo = pseudo

    def mask_direction(self, point: Point, direction: Tensor) -> None:
        """Zero `direction` at weights that are at zero or a bound, unless it descends there."""
        x = point.x
        is_at_boundary = torch.zeros_like(direction, dtype=torch.bool)
        if self._l1 is not None:
            is_at_boundary |= (x == 0) & (self._l1 > 0)
        for bound in self._bounds or ():
            is_at_boundary |= x == bound
        direction.masked_fill_(is_at_boundary & (point.pseudo.sign().mul_(direction) >= 0), 0)

    def get_smooth_region(self, point: Point) -> tuple[Tensor, Tensor]:
        """Return the lower and upper limits within which an iteration from `point` stays.

        They are the bounds and the orthant. Both equal the weight where a constraint is active.
        """
        x = point.x
        low, high = self._bounds or (torch.full_like(x, -math.inf), torch.full_like(x, math.inf))
        if self._l1 is not None:
            sign = torch.where(x == 0, -point.pseudo, x)
            low = torch.where((self._l1 > 0) & (sign >= 0), low.clamp(min=0), low)
            high = torch.where((self._l1 > 0) & (sign <= 0), high.clamp(max=0), high)
        is_active = ((x == low) | (x == high)) & (point.pseudo == 0)
        return torch.where(is_active, x, low), torch.where(is_active, x, high)

    def project_step(
        self, origin: Point, x: Tensor, direction: Tensor, out: Sequence[Tensor]
    ) -> Tensor:
        """Project `x` onto the box and the orthant of `origin`, in place.

        Args:
            origin: The start of the step.
            x: The weights after a step along `direction`.
            direction: The search direction.
            out: Two scalars. They receive the projected step's inner product with the gradient at
                `origin`, and a number that is 0 only if the projection changed nothing.

        Returns:
            The tangent of the projected path at `x`: `direction`, zero where it was projected.
        """
        unprojected = x.clone()
        if self._l1 is not None:
            x.masked_fill_((origin.x.sign().mul_(x) < 0) & (self._l1 > 0), 0)
        self.clamp(x)
        is_projected = unprojected.sub_(x).sign_().abs_()
        torch.dot(origin.pseudo, x - origin.x, out=out[0])
        torch.amax(is_projected, dim=0, out=out[1])
        return is_projected.neg_().add_(1).mul_(direction)


def _flatten_bounds(
    flat: FlatParameters, groups: Sequence[Penalties], length: int
) -> tuple[Tensor, Tensor]:
    low, high = flat.new_zeros(length) - math.inf, flat.new_zeros(length) + math.inf
    for group_index, param, low_view, high_view in zip(
        flat.group_indices, flat.params, flat.unflatten(low), flat.unflatten(high), strict=True
    ):
        if bounds := groups[group_index].bounds:
            values = [flat.get_local_values(param, bound) for bound in bounds.round_inward(param)]
            torch._foreach_copy_([low_view, high_view], values)
    return low, high
