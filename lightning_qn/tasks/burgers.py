"""A physics-informed neural network (PINN) for the viscous Burgers equation.

    u_t + u u_x = nu u_xx  on [-1, 1] x [0, 1],    u(x, 0) = -sin(pi x),    u(-1, t) = u(1, t) = 0

To solve another equation, change `forward`, which enforces the initial and boundary conditions,
and `residual`.
"""

import math
from itertools import pairwise
from numbers import Real

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from typing_extensions import override

from lightning_qn import OptimizerConfigMixin, QuasiNewtonMixin

VISCOSITY = 0.01 / math.pi


class BurgersPINN(QuasiNewtonMixin, OptimizerConfigMixin, LightningModule):
    """A multilayer perceptron with tanh activations that approximates u(x, t).

    Args:
        width: Number of units in each hidden layer.
        depth: Number of hidden layers.
    """

    def __init__(self, width: int = 16, depth: int = 6) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        for name, value in {"width": width, "depth": depth}.items():
            if isinstance(value, bool) or not isinstance(value, Real) or value < 1 or value % 1:
                raise ValueError(f"{name} must be an integer of at least 1, got {value!r}.")
        layer_sizes = [2] + [int(width)] * int(depth) + [1]
        self.layers = nn.ModuleList(
            nn.Linear(in_features, out_features)
            for in_features, out_features in pairwise(layer_sizes)
        )

    @override
    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        """Return u(x, t), which satisfies the initial and boundary conditions for any weights.

        `x`, `t` and the result have shape (points,).
        """
        *hidden_layers, output_layer = self.layers
        activations = torch.stack([x, 2 * t - 1], dim=1)
        for layer in hidden_layers:
            activations = layer(activations).tanh()
        u: Tensor = t * (1 - x * x) * output_layer(activations)[:, 0] - torch.sin(math.pi * x)
        return u

    def residual(self, x: Tensor, t: Tensor) -> Tensor:
        """Return u_t + u u_x - nu u_xx. `x`, `t` and the result have shape (points,)."""
        x = x.detach().requires_grad_()
        t = t.detach().requires_grad_()
        u = self(x, t)
        u_x, u_t = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        residual: Tensor = u_t + u * u_x - VISCOSITY * u_xx
        return residual

    @override
    def training_step(self, batch: tuple[Tensor, Tensor, Tensor], batch_idx: int) -> Tensor:
        """Return the mean squared residual, weighted by the points' importance weights."""
        x, t, weights = batch
        loss = (weights * self.residual(x, t).square()).mean()
        self.log(
            "train/loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(x)
        )
        return loss

    @override
    def validation_step(self, batch: tuple[Tensor, Tensor, Tensor], batch_idx: int) -> None:
        """Log the relative L2 error. On every rank, `batch` is the entire reference grid."""
        x, t, exact_u = batch
        relative_error = (self(x, t) - exact_u).norm() / exact_u.norm()
        self.log("relative_l2", relative_error, prog_bar=True, sync_dist=True, batch_size=1)
