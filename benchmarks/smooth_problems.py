"""Smooth neural problems. Each builds a tanh network and its loss from a seed.

A `make_*_loss` function takes the network and `sample_uniform(*shape)`, which draws from [-1, 1].
It samples its data once, and returns a function that computes the loss.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from math import pi
from typing import NamedTuple

import torch
from torch import Tensor, nn


class SmoothProblem(NamedTuple):
    layer_sizes: list[int]
    dtype: torch.dtype
    make_loss: Callable[[nn.Module, Callable[..., Tensor]], Callable[[], Tensor]]
    activation: type[nn.Module] = nn.Tanh

    def build_network_and_loss(
        self, seed: int, device: str = "cpu"
    ) -> tuple[nn.Module, Callable[[], Tensor]]:
        torch.manual_seed(seed)
        layers = []
        for input_size, output_size in pairwise(self.layer_sizes):
            layers += [nn.Linear(input_size, output_size), self.activation()]
        network = nn.Sequential(*layers[:-1]).to(device, self.dtype)

        def sample_uniform(*shape: int) -> Tensor:
            return (2 * torch.rand(shape) - 1).to(device, self.dtype)

        return network, self.make_loss(network, sample_uniform)


def compute_gradient(values: Tensor, points: Tensor) -> Tensor:
    """Return the gradient of each value with respect to its point, shaped like `points`."""
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def project_to_boundary(points: Tensor, axis: int, value: float | None = None) -> Tensor:
    """Set coordinate `axis` in place to `value`, or by default to the nearer of -1 and 1."""
    points[:, axis] = points[:, axis].sign() if value is None else value
    return points


def make_burgers_loss(network, sample_uniform):
    """Build the Burgers loss with penalized initial and boundary conditions.

    The network's inputs are x and s = 2t - 1.
    """
    interior_points = sample_uniform(2000, 2)
    initial_points = project_to_boundary(sample_uniform(100, 2), axis=1, value=-1)
    boundary_points = project_to_boundary(sample_uniform(100, 2), axis=0)
    condition_points = torch.cat([initial_points, boundary_points])
    condition_values = -torch.sin(pi * condition_points[:, 0])

    def compute_loss():
        points = interior_points.detach().requires_grad_()
        u = network(points)[:, 0]
        u_x, u_s = compute_gradient(u, points).T
        residual = 2 * u_s + u * u_x - 0.01 / pi * compute_gradient(u_x, points)[:, 0]
        residual_loss = residual.square().mean()
        return residual_loss + (network(condition_points)[:, 0] - condition_values).square().mean()

    return compute_loss


def make_poisson_loss(network, sample_uniform):
    """Build the loss of Poisson's equation on the square, with zero boundary values."""
    interior_points = sample_uniform(1000, 2)
    boundary_points = torch.cat(
        [project_to_boundary(sample_uniform(100, 2), axis) for axis in (0, 1)]
    )
    source = -2 * pi**2 * torch.sin(pi * interior_points).prod(1)

    def compute_loss():
        points = interior_points.detach().requires_grad_()
        gradient = compute_gradient(network(points), points)
        laplacian = sum(compute_gradient(gradient[:, axis], points)[:, axis] for axis in (0, 1))
        return (laplacian - source).square().mean() + 10 * network(boundary_points).square().mean()

    return compute_loss


def make_fisher_loss(network, sample_uniform):
    """Build the loss of Fisher's equation u_t = u_xx / 20 + 3 u (1 - u), with zero boundary flux.

    The network's inputs are x and s = 2t - 1.
    """
    interior_points = sample_uniform(1000, 2)
    initial_points = project_to_boundary(sample_uniform(100, 2), axis=1, value=-1)
    boundary_points = project_to_boundary(sample_uniform(100, 2), axis=0)
    initial_values = (1 + torch.cos(pi * initial_points[:, 0])) ** 2 / 8

    def compute_loss():
        points = interior_points.detach().requires_grad_()
        flux_points = boundary_points.detach().requires_grad_()
        u = network(points)[:, 0]
        u_x, u_s = compute_gradient(u, points).T
        residual = 2 * u_s - compute_gradient(u_x, points)[:, 0] / 20 - 3 * u * (1 - u)
        initial_error = network(initial_points)[:, 0] - initial_values
        flux = compute_gradient(network(flux_points), flux_points)[:, 0]
        return sum(error.square().mean() for error in (residual, initial_error, flux))

    return compute_loss


def make_force_field_loss(network, sample_uniform):
    """Build a loss on the energy and forces of three atoms with Morse bonds, from distances."""
    inputs = sample_uniform(1500, 3).requires_grad_()
    stretch = 0.2 + 0.5 * inputs
    energy = (1 - (-2 * stretch).exp()).square().sum(1) + 0.5 * (-stretch.sum(1)).exp()
    energy, forces = energy.detach(), compute_gradient(energy, inputs).detach()

    def compute_loss():
        points = inputs.detach().requires_grad_()
        predicted_energy = network(points)[:, 0]
        errors = predicted_energy - energy, compute_gradient(predicted_energy, points) - forces
        return sum(error.square().mean() for error in errors)

    return compute_loss


def make_regression_loss(compute_target, row_count, network, sample_uniform):
    """Build the mean squared error against `compute_target` on `row_count` random points."""
    inputs = sample_uniform(row_count, network[0].in_features)
    targets = compute_target(*inputs.T)
    return lambda: (network(inputs)[:, 0] - targets).square().mean()


def compute_target_2d(x, y):
    return torch.sin(3 * x) * torch.cos(2 * y) + 0.5 * torch.exp(-4 * (x * x + y * y))


def compute_target_3d(x, y, z):
    return torch.sin(2 * x + y * z) / (1 + y * y) + z * torch.cos(2 * y)


TUNING_PROBLEMS = {
    "Burgers PINN": SmoothProblem([2, 22, 22, 22, 1], torch.float64, make_burgers_loss),
    "Poisson PINN": SmoothProblem([2, 40, 40, 40, 1], torch.float32, make_poisson_loss),
    "2-D regression": SmoothProblem(
        [2, 100, 100, 100, 1], torch.float64, partial(make_regression_loss, compute_target_2d, 1000)
    ),
    "3-D regression": SmoothProblem(
        [3, 224, 224, 224, 1], torch.float32, partial(make_regression_loss, compute_target_3d, 2000)
    ),
}
HELD_OUT_PROBLEMS = {  # not used for any tuning
    "Fisher PINN": SmoothProblem([2, 56, 56, 56, 1], torch.float64, make_fisher_loss),
    "Force field": SmoothProblem([3, 96, 96, 1], torch.float32, make_force_field_loss),
}
ALL_PROBLEMS = {**TUNING_PROBLEMS, **HELD_OUT_PROBLEMS}
