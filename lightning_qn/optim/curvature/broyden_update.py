"""The self-scaled Broyden update, on a factor J of the inverse Hessian estimate H = J J'.

With the step s, the change in gradient y and v = s / s'y - H y / y'Hy, the update is

    H+ = (H - H y y'H / y'Hy + phi (y'Hy) v v') / tau + s s' / s'y

In the coordinates of J the step is z = J^-1 s and the change in gradient is q = J'y. Write p for
q / |q| and e for the unit vector along the part of z that is orthogonal to p. Then H+ = J N N' J':

    N = (I - p p' + (sqrt(1 + phi a) - 1) e e') / sqrt(tau) + z p' / sqrt(s'y)

where a = (z'z)(q'q) / (s'y)^2 - 1. Updating J to J N keeps H positive definite under any rounding,
and J's condition number is only the square root of H's.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_qn.optim.vectors.storage import Array

UpdateRule = Callable[[float, float, int], tuple[float, float]]
"""Maps a, b = z'z / s'y and the number of weights to (tau, phi)."""


def _choose_self_scaled_broyden(a: float, b: float, numel: int) -> tuple[float, float]:
    """Return Al-Baali's (tau, phi), as Urbán, Stefanou and Pons (2025) state them."""
    rho_plus = min(1.0, 1 / b)
    if a < 1e-12 or numel == 1:
        return rho_plus, 1.0
    rho_minus = min(1.0, 1 / (b * (1 + math.sqrt(a / (1 + a)))))
    theta = max((rho_minus - 1) / a, min(1 / rho_minus, (1 - b) / b))
    sigma = max(rho_minus, 1 + a * theta)  # Only rounding could make it less than rho_minus.
    root = sigma ** (-1 / (numel - 1))
    tau = rho_plus * min(root, 1 / theta) if theta > 0 else min(rho_plus * root, sigma)
    return tau, (1 - theta) / sigma


UPDATE_RULES: dict[str, UpdateRule] = {
    "ssbroyden": _choose_self_scaled_broyden,
    "ssbfgs": lambda a, b, numel: (min(1.0, 1 / b), 1.0),
    "bfgs": lambda a, b, numel: (1.0, 1.0),
}


class FactorUpdate(NamedTuple):
    """The matrix N' = scale I + left' right, where `left` and `right` have shape (2, n)."""

    scale: float
    left: Array
    right: Array

    def multiply(self, vector: Array) -> Array:
        """Return N' times a `vector` of shape (n,)."""
        product: Array = self.scale * vector + self.right.dot(vector).dot(self.left)
        return product

    def multiply_in_place(self, matrix: Tensor) -> None:
        """Replace a `matrix` of shape (n, columns), such as J', by N' times it."""
        left, right = (torch.from_numpy(side).to(matrix) for side in (self.left, self.right))
        product = torch.mm(right, matrix, out=matrix.new_empty(2, matrix.shape[1]))
        matrix.addmm_(left.T, product, beta=self.scale)


def compute_factor_update(
    z: Array, q: Array, rule: UpdateRule, numel: int, eps: float
) -> FactorUpdate | None:
    """Return the update for a step `z` and a gradient change `q`, or None unless z'q > 0."""
    sy, zz, qq = float(z.dot(q)), float(z.dot(z)), float(q.dot(q))
    if not (qq > 0 and math.inf > sy > eps * math.sqrt(zz) * math.sqrt(qq) and zz / sy > 0):
        return None
    p, parallel_length = q / math.sqrt(qq), sy / math.sqrt(qq)
    orthogonal = z / parallel_length - p  # This is sqrt(a) e, which needs no division by a.
    a = float(orthogonal.dot(orthogonal))
    tau, phi = rule(a, zz / sy, numel)
    scale = tau**-0.5
    orthogonal_scale = phi / (1 + math.sqrt(max(0.0, 1 + phi * a)))
    right = np.stack([z / math.sqrt(sy) - scale * p, scale * orthogonal_scale * orthogonal])
    return FactorUpdate(scale, np.stack([p, orthogonal]), right)
