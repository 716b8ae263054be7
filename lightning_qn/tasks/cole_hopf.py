"""The exact solution of the Burgers task, by the Cole-Hopf transform.

With y = x - sqrt(4 nu t) z, u(x, t) is the mean over z of -sin(pi y) under the weight
exp(-z^2 - cos(pi y) / (2 pi nu)) (Basdevant et al. 1986).
"""

import math

import torch
from torch import Tensor

from lightning_qn.tasks.burgers import VISCOSITY

GRID_SHAPE = (256, 100)  # points in x and t


def compute_exact_solution(x: Tensor, t: Tensor) -> Tensor:
    """Return u(x, t). `x`, `t` and the result have shape (points,).

    The trapezoidal rule is accurate to rounding error, because the weight is smooth and decays
    rapidly.
    """
    z = torch.linspace(-12, 12, 161, dtype=torch.float64)
    angle = math.pi * (x[:, None] - (4 * VISCOSITY * t[:, None]).sqrt() * z)
    weights = (-z * z - angle.cos() / (2 * math.pi * VISCOSITY)).softmax(dim=1)
    return -(weights * angle.sin()).sum(dim=1)


def compute_reference_solution() -> tuple[Tensor, Tensor, Tensor]:
    """Return x, t and u on the grid of Raissi, Perdikaris and Karniadakis (2019).

    Each is a float64 vector that can be reshaped to `GRID_SHAPE`.
    """
    x_count, t_count = GRID_SHAPE
    x_values = torch.linspace(-1, 1, x_count, dtype=torch.float64)
    t_values = torch.arange(t_count, dtype=torch.float64) / t_count
    x, t = torch.cartesian_prod(x_values, t_values).T
    return x, t, compute_exact_solution(x, t)
